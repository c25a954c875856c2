"""Measure this CPU's limits, then tapetum and its peers in turn, against the project's targets: `python -m bench.cpu`.

Needs Linux, an otherwise idle machine and a built target/release/tapetum. Progress goes to stderr, the table to stdout.
The raw figures are saved after every measurement, and `--report` prints the table from them again.

A round takes these measurements, each on its engines in turn:

  limits   the multiply-add peak and the memory bandwidth, at least once
  shares   the longest of 64 threads' share of the work, counted once
  photo    a new photo's first token and decode, then a second question     tapetum, int8, before, the peers
  pause    another stream's longest pause while a new photo is encoded      no-drafts
  decode   a new answer about the first round's photo                       tapetum, no-drafts, int8-no-drafts
  prefill  1,024 new text tokens                                            tapetum, before
  streams  one stream, then 16, on short prompts                            tapetum, no-drafts, before
  copy     an answer that copies 200 tokens of its prompt                   tapetum, no-drafts
  launch   the time until a new process can answer                          tapetum, transformers
  gap      log-probabilities against the recorded ones, once                int8
  batch    16 requests at once, each with a new photo                       tapetum, the peers

Drafts are speculative tokens. `no-drafts` is tapetum with `--no-speculation`, and `int8` is tapetum with
`--quantization int8`. `before` is the earlier build that `--before` names.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import httpx
from huggingface_hub import snapshot_download

from bench import client, shares
from bench.chart import chart
from bench.costs import Costs
from bench.figures import BEFORE, INT8, INT8_NO_DRAFTS, LABELS, NO_DRAFTS, OWN, Figures, load, save
from bench.limits import CARGO_COMMAND, measure_limits
from bench.peers import PEERS, measure_transformers_launch, start_peer
from bench.report import report
from bench.workload import (
    AT_ONCE,
    FULL_TILES,
    TILES_ACROSS,
    Engine,
    Request,
    Sample,
    measure_answer,
    measure_batch,
    measure_two_questions,
    photo_request,
)
from reference.server import BINARY, ROOT, Server, serve
from reference.smolvlm_cases import FIXTURE, MODELS

SERVER_FLAGS = {
    OWN: [],
    NO_DRAFTS: ["--no-speculation"],
    INT8: ["--quantization", "int8"],
    INT8_NO_DRAFTS: ["--quantization", "int8", "--no-speculation"],
}
# The engines of each measurement. `Bench` has a method of each name.
MEASUREMENTS = {
    "photo": [OWN, INT8, BEFORE, *PEERS],
    "pause": [NO_DRAFTS],
    "decode": [OWN, NO_DRAFTS, INT8_NO_DRAFTS],
    "prefill": [OWN, BEFORE],
    "streams": [OWN, NO_DRAFTS, BEFORE],
    "copy": [OWN, NO_DRAFTS],
    "launch": [OWN, "transformers"],
    "gap": [INT8],
    "batch": [OWN, *PEERS],
}


@dataclass
class Bench:
    """Running engines. A measurement takes an engine's name and the round, from 1, which seeds what is sent."""

    figures: Figures
    transformers_python: str
    engines: dict[str, Engine] = field(default_factory=dict)
    servers: dict[str, Server] = field(default_factory=dict)

    def request(self, seed: int, tiles: int) -> Request:
        return photo_request(seed, TILES_ACROSS[tiles] * self.figures.costs.tile_edge)

    def photo(self, name: str, turn: int) -> Sample:
        sample = measure_two_questions(self.engines[name], self.request(turn, self.figures.photo_tiles))
        if name in self.servers:
            sample["peak_resident_bytes"] = client.peak_resident_bytes(self.servers[name].process.pid)
        return sample

    def pause(self, name: str, turn: int) -> Sample:
        """This runs on the server without drafts, which needs the first photo for `decode` in any case."""
        return client.measure_pause(self.servers[name].http, self.request(turn, self.figures.photo_tiles))

    def decode(self, name: str, turn: int) -> Sample:
        first_photo = self.request(1, self.figures.photo_tiles)
        return measure_answer(self.engines[name], replace(first_photo, seed=turn))

    def prefill(self, name: str, turn: int) -> Sample:
        vocabulary = self.figures.costs.config["text_config"]["vocab_size"]
        return client.measure_prefill(self.servers[name].http, vocabulary, turn)

    def streams(self, name: str, turn: int) -> Sample:
        return client.measure_streams(self.servers[name].http, turn)

    def copy(self, name: str, turn: int) -> Sample:
        return client.measure_copy(self.servers[name].http)

    def launch(self, name: str, turn: int) -> Sample:
        if name in PEERS:
            return measure_transformers_launch(self.transformers_python, self.figures.model)
        start = time.perf_counter()
        with serve(self.figures.model):
            return {"seconds": time.perf_counter() - start}

    def gap(self, name: str, turn: int) -> Sample:
        cases = json.loads(FIXTURE.read_text())["models"][self.figures.model]
        return client.measure_gap(self.servers[name].http, cases)

    def batch(self, name: str, turn: int) -> Sample:
        seeds = range(1000 * turn, 1000 * turn + AT_ONCE)  # They differ from those of `photo`.
        return measure_batch(self.engines[name], [self.request(seed, self.figures.batch_tiles) for seed in seeds])

    def check_same_prompt(self, measurement: str, sample: Sample) -> None:
        """Engines that read prompts of different lengths cannot be compared."""
        own = sample.get("prompt_tokens")
        for other, runs in self.figures.samples.get(measurement, {}).items():
            theirs = runs[0].get("prompt_tokens")
            if own != theirs:
                raise RuntimeError(f"it read {own} prompt tokens, and {LABELS[other]} read {theirs}")

    def take(self, measurement: str, name: str, turn: int) -> None:
        """One engine's failure is recorded, and does not cost the others their run."""
        start = time.perf_counter()
        try:
            sample = getattr(self, measurement)(name, turn)
            self.check_same_prompt(measurement, sample)
            self.figures.add(measurement, name, sample)
            result = ", ".join(f"{figure} {value:.4g}" for figure, value in sample.items())
        except (RuntimeError, httpx.HTTPError, subprocess.CalledProcessError) as error:
            self.figures.failures.append(f"{measurement} on {LABELS[name]} in round {turn}: {error}")
            result = f"failed: {error}"
        print(f"{turn} {measurement}:{name} took {time.perf_counter() - start:.1f} s: {result}", file=sys.stderr)


def peer_commands(options: argparse.Namespace, model: str, folder: Path) -> dict[str, list[str]]:
    """The Python and the worker's arguments, for each peer that is installed."""
    commands = {"transformers": [options.transformers, str(folder)]}
    if options.openvino:
        python, exports = options.openvino
        commands["openvino"] = [python, str(Path(exports, Path(model).name))]
    if options.mistralrs:
        commands["mistralrs"] = [options.mistralrs, str(folder), options.mistralrs_dtype]
    return commands


def most_runs(options: argparse.Namespace, *keys: str) -> int:
    """The number of rounds, lowered by each `--at-most` that names one of the keys."""
    caps = [count for key, count in options.at_most if key in keys]
    return int(min([options.repeats, *caps]))


def plan(options: argparse.Namespace, model: str, engines: list[str]) -> dict[tuple[str, str], int]:
    """The number of runs of each measurement on each engine, in the order of a round."""
    runs = {}
    for measurement, names in MEASUREMENTS.items():
        for name in names:
            if measurement not in options.rows or name not in engines:
                continue
            count = most_runs(options, measurement, name, f"{measurement}:{name}")
            if measurement == "gap":  # The gap is repeatable, and needs recorded answers.
                count = min(count, 1) if model in MODELS else 0
            if count:
                runs[measurement, name] = count
    return runs


def start_server(options: argparse.Namespace, name: str, folder: Path) -> contextlib.AbstractContextManager[Server]:
    if name != BEFORE:
        return serve(folder, *SERVER_FLAGS[name])
    # A build that multiplies floats has no use for VNNI, and no name for doing without it.
    instruction_set = os.environ.get("TAPETUM_CPU", "").removesuffix("-novnni")
    return serve(folder, binary=options.before, env={"TAPETUM_CPU": instruction_set})


def measure(options: argparse.Namespace, figures: Figures, folder: Path, on_progress: Callable[[], None]) -> None:
    peers = peer_commands(options, figures.model, folder)
    earlier = [BEFORE] if options.before else []
    runs = plan(options, figures.model, [*SERVER_FLAGS, *earlier, *peers])
    bench = Bench(figures, options.transformers)
    with contextlib.ExitStack() as running:
        for name in dict.fromkeys(name for _, name in runs):
            if name in peers:
                engine = running.enter_context(start_peer(name, figures.limits[0].threads, *peers[name]))
            else:
                server = running.enter_context(start_server(options, name, folder))
                bench.servers[name] = server
                version = server.http.get("/version").json()["version"]
                engine = Engine(version, partial(client.time_requests, server.http))
            warm_up = replace(bench.request(0, tiles=1), answer_tokens=8)
            engine.time([warm_up])
            bench.engines[name] = engine
            figures.engines[name] = engine.description
        on_progress()
        for turn in range(1, max(runs.values(), default=0) + 1):
            if len(figures.limits) < min(turn, most_runs(options, "limits")):
                figures.limits.append(measure_limits(options.limits))
            for (measurement, name), count in runs.items():
                if turn <= count:
                    bench.take(measurement, name, turn)
                    on_progress()


def run(options: argparse.Namespace) -> list[Figures]:
    models: list[Figures] = []
    options.output.parent.mkdir(parents=True, exist_ok=True)
    for model in options.models:
        if Path(model).is_dir():
            model = absolute(model)
            folder = Path(model)
        else:
            folder = Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors"]))
        costs = Costs.of(folder)
        limits = measure_limits(options.limits)
        figures = Figures(model, costs, options.photo_tiles, options.batch_tiles, [limits])
        figures.shares = shares.count_shares(options.shares)
        models.append(figures)
        measure(options, figures, folder, on_progress=partial(save, options.output, models))
    return models


def absolute(path: str) -> str:
    """Workers run in the repository's root. Links stay, since one makes a virtual environment's Python what it is."""
    return str(Path(path).absolute())


def cap(argument: str) -> tuple[str, int]:
    key, _, count = argument.partition("=")
    pairs = [f"{row}:{name}" for row, names in MEASUREMENTS.items() for name in names]
    if key not in ["limits", *MEASUREMENTS, *LABELS, *pairs] or not count.isdecimal():
        raise argparse.ArgumentTypeError(f"{argument!r} is not MEASUREMENT=N, ENGINE=N or MEASUREMENT:ENGINE=N")
    return key, int(count)


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument_group("what to measure").add_argument
    add("--models", nargs="+", default=MODELS, metavar="MODEL", help="SmolVLM hub names or folders (default: both)")
    add("--rows", nargs="+", default=MEASUREMENTS, choices=MEASUREMENTS, metavar="MEASUREMENT", help="only these")
    add("--repeats", type=int, default=3, help="rounds (default: %(default)s)")
    add("--at-most", nargs="+", default=[], type=cap, metavar="KEY=N", help="fewer: batch=1 int8=0 photo:mistralrs=1")
    add("--photo-tiles", type=int, default=FULL_TILES, choices=TILES_ACROSS, help="in photo, pause and decode")
    add("--batch-tiles", type=int, default=FULL_TILES, choices=TILES_ACROSS, help="of each photo in batch")
    add("--limits", nargs=1, type=absolute, default=CARGO_COMMAND, metavar="PROGRAM", help="the built `limits` example")
    add("--shares", nargs=1, type=absolute, default=shares.CARGO_COMMAND, metavar="PROGRAM", help="and `shares`")
    add("--before", type=absolute, metavar="PROGRAM", help="an earlier build of tapetum, to compare with")
    add = parser.add_argument_group("peers, each by the Python of an environment that has it, and httpx").add_argument
    add("--transformers", type=absolute, default=sys.executable, metavar="PYTHON", help="(default: this one)")
    add(
        "--openvino",
        nargs=2,
        type=absolute,
        metavar=("PYTHON", "EXPORTS"),
        help="EXPORTS has a folder such as SmolVLM-256M-Instruct for each model: see bench/openvino_worker.py",
    )
    add("--mistralrs", type=absolute, metavar="PYTHON", help="it also needs numpy and pillow")
    add("--mistralrs-dtype", default="F32", choices=["F32", "F16", "BF16"], help="(default: F32, its best with AVX2)")
    add = parser.add_argument_group("results").add_argument
    add("--output", type=Path, default=ROOT / "target/bench/cpu.json", metavar="FILE", help="(default: %(default)s)")
    add("--report", nargs="+", type=Path, metavar="FILE", help="measure nothing, and take the figures of earlier runs")
    add("--chart", type=Path, metavar="FILE", help="the SVG chart (default: beside the first file of figures)")
    options = parser.parse_args(arguments)
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    for file in options.report or []:
        if not file.is_file():
            parser.error(f"{file} does not exist")
    if not options.report and not Path(BINARY).is_file():
        parser.error(f"{BINARY} does not exist: run `cargo build --release`")
    return options


def main(arguments: list[str]) -> int:
    options = parse(arguments)
    if options.report:
        models = [figures for file in options.report for figures in load(file)]
        figures_file = options.report[0]
    else:
        models = run(options)
        figures_file = options.output
    print("\n\n".join(map(report, models)))
    chart_file = options.chart or figures_file.with_suffix(".svg")
    chart_file.write_text(chart(models), encoding="utf-8")
    return int(any(figures.failures for figures in models))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
