"""The answers that `transformers` gave for each family, and how far a server's are from them."""

import contextlib
import functools
import json
from statistics import mean

from reference.cases import ask, step_gaps
from reference.server import instruction_sets, serve
from tests.support.checkpoints import FAMILIES

VARIANTS = sorted(folder.name for folder in FAMILIES.iterdir())
MAX_GAP = 1e-4


def cases_of(variant):
    return json.loads((FAMILIES / variant / "cases.json").read_text())["cases"]


def answer(server, case):
    return ask(server.http, case["messages"], len(case["steps"]))


def gap(server, case):
    return mean(step_gaps(case["steps"], answer(server, case).steps))


@contextlib.contextmanager
def family_servers(*common_flags):
    """Yields a function that gives a family's server in f32, and starts it when those flags are first asked for."""
    with contextlib.ExitStack() as servers:

        @functools.cache
        def start(family, *flags):
            checkpoint = FAMILIES / family / "checkpoint"
            return servers.enter_context(serve(checkpoint, "--dtype", "float32", *common_flags, *flags))

        yield start


def cpu_paths():
    """The instruction sets that this CPU has. VNNI makes no difference in f32, so those without it are left out."""
    return [name for name in instruction_sets() if not name.endswith("-novnni")]
