"""Run the chosen stages, each within its time limit, and carry on after one that fails."""

import contextlib
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

from bench.gpu import comparison, timing
from bench.gpu.checkpoint import INDEX
from bench.gpu.experts import report_experts
from bench.gpu.families import report_families
from bench.gpu.operations import report_operations
from bench.gpu.profile import report_profile
from bench.gpu.resources import Resources
from bench.gpu.settings import Settings
from bench.gpu.worker import Failure, OutOfTime


def operations(resources: Resources, deadline: float) -> bool:
    return resources.worker().call(deadline, report_operations, resources.settings)


def families(resources: Resources, deadline: float) -> bool:
    settings = resources.settings
    return resources.worker().call(
        deadline, report_families, settings.report, settings.families, settings.device, settings.family_dtypes
    )


def as_client(work: Callable[[Settings, str], bool], resources: Resources, deadline: float) -> bool:
    resources.settings.report.begin_rows()
    return resources.worker().call(deadline, work, resources.settings, resources.url)


def accuracy(resources: Resources, deadline: float) -> bool:
    resources.settings.report.begin_rows()
    own = resources.worker().call(deadline, comparison.ask_alone, resources.settings, resources.url)
    resources.stop_server()  # `transformers` needs the card's memory.
    return resources.peer_worker().call(deadline, comparison.accuracy, resources.settings, own)


def peer(resources: Resources, deadline: float) -> bool:
    if not (resources.settings.checkpoint / INDEX).exists():
        raise Failure("the checkpoint was not written")
    resources.settings.report.begin_rows()
    return resources.peer_worker().call(deadline, comparison.speed_up, resources.settings)


def experts(resources: Resources, deadline: float) -> bool:
    resources.stop_server()
    resources.stop_peer()
    resources.settings.report.begin_rows()
    worker = resources.worker()
    try:
        return worker.call(deadline, report_experts, resources.settings)
    finally:
        worker.stop()


@dataclass(frozen=True)
class Stage:
    run: Callable[[Resources, float], bool]  # It takes a deadline, and says whether the stage passed.
    limit: float  # In seconds, from the end of its set-up.
    set_up: Callable[[Resources], None] | None = None
    needs_card: bool = False


STAGES = {
    "operations": Stage(operations, limit=90),
    "families": Stage(families, limit=180),
    "first-token": Stage(partial(as_client, timing.first_token), limit=20, set_up=Resources.shared_server),
    "decode": Stage(partial(as_client, timing.decode), limit=30, set_up=Resources.shared_server),
    "streams": Stage(partial(as_client, timing.streams), limit=60, set_up=Resources.shared_server),
    "batch": Stage(partial(as_client, timing.batch), limit=45, set_up=Resources.shared_server),
    "accuracy": Stage(accuracy, limit=120, set_up=Resources.shared_server),
    "peer": Stage(peer, limit=120, set_up=Resources.stop_server),
    "experts": Stage(experts, limit=150),
    "profile": Stage(partial(as_client, report_profile), limit=60, set_up=Resources.traced_server, needs_card=True),
}


def can_run(name: str, settings: Settings) -> bool:
    return settings.device != "cpu" or not STAGES[name].needs_card


def begin_setup(resources: Resources, names: list[str]) -> None:
    """It runs beside the first two stages, which time nothing, and beside the server's start."""
    if any(STAGES[name].set_up for name in names):
        resources.begin_inputs()
    if "accuracy" in names or "peer" in names:
        resources.peer_worker()
    if "profile" in names:
        resources.begin_tracer()


def run_stage(resources: Resources, name: str) -> bool:
    settings = resources.settings
    stage = STAGES[name]
    limit = settings.stage_limits.get(name, stage.limit)
    settings.report.write(f"\n## {name}")
    if not can_run(name, settings):
        settings.report.write(f"\n{name}: skipped, because it needs a card.")
        return True
    start = time.monotonic()
    passed = False
    try:
        if stage.set_up:
            stage.set_up(resources)
        passed = stage.run(resources, time.monotonic() + limit)
        verdict = "passed" if passed else "failed"
    except OutOfTime:
        # A server whose card hangs may still say that it is healthy.
        resources.stop_server()
        verdict = f"cut off at its limit of {limit:g} s"
    except Failure as failure:
        verdict = f"failed: {failure}"
    settings.report.write(f"\n{name}: {verdict} ({time.monotonic() - start:.1f} s with its set-up).")
    return passed


def run_stages(settings: Settings, chosen: Collection[str]) -> bool:
    """Say whether all passed. They run in the order of `STAGES`, which loads the server the fewest times."""
    wanted = {*chosen, "batch"} if "peer" in chosen else chosen
    names = [name for name in STAGES if name in wanted]
    start = time.monotonic()
    title = " ".join([f"# {settings.folder.name}, {settings.dtype}, {settings.device}", *settings.server_flags])
    settings.report.write(title)
    with contextlib.closing(Resources(settings)) as resources:
        begin_setup(resources, [name for name in names if can_run(name, settings)])
        failed = []
        for name in names:
            if not run_stage(resources, name):
                failed.append(name)
    verdict = f"Failed: {', '.join(failed)}" if failed else "All stages passed"
    settings.report.write(f"\n{verdict} ({time.monotonic() - start:.1f} s in all).\n")
    return not failed
