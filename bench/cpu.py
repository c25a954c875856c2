"""Measure this CPU's limits, then tapetum and `transformers` in turn on one photo: `python -m bench.cpu`.

Needs Linux, an otherwise idle machine and a built target/release/tapetum. Progress goes to stderr, the table to stdout.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from bench.client import peak_resident_bytes, time_stream
from bench.costs import Costs
from bench.limits import measure_limits
from bench.peers import start_peer
from bench.report import report
from bench.workload import Request, Timing, photo_request, warm_up_request
from reference.server import BINARY, serve


def median_timings(engines: dict[str, Callable[[Request], Timing]], repeats: int) -> dict[str, Timing]:
    """The engines take turns, so that a slow spell of the machine falls on all of them."""
    for time in engines.values():
        time(warm_up_request())
    runs: dict[str, list[Timing]] = {name: [] for name in engines}
    for repeat in range(1, repeats + 1):
        request = photo_request(seed=repeat)
        for name, time in engines.items():
            timing = time(request)
            runs[name].append(timing)
            progress = f"first token {timing.first_token_seconds:.2f} s, {timing.tokens_per_second:.1f} tokens/s"
            print(f"{repeat}/{repeats} {name}: {progress}", file=sys.stderr)
    lengths = {name: timings[0].prompt_tokens for name, timings in runs.items()}
    if len(set(lengths.values())) != 1:
        raise RuntimeError(f"the engines did not do the same work; their prompt tokens are {lengths}")
    return {
        name: Timing(
            lengths[name],
            median(timing.first_token_seconds for timing in timings),
            median(timing.tokens_per_second for timing in timings),
        )
        for name, timings in runs.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="a SmolVLM hub name or folder")
    parser.add_argument("--repeats", type=int, default=3, help="photos for each engine (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    if not Path(BINARY).is_file():
        parser.error(f"{BINARY} does not exist: run `cargo build --release`")
    model = str(Path(arguments.model).resolve()) if Path(arguments.model).is_dir() else arguments.model

    costs = Costs.of(model)
    limits = measure_limits()
    print(limits, file=sys.stderr)
    with serve(model) as server:
        # The memory figure is that of a fresh server after this one request.
        request = photo_request(seed=0)
        time_stream(server.http, request)
        peak_bytes = peak_resident_bytes(server.process.pid)
        with start_peer("transformers", model, limits.threads) as peer:
            own = partial(time_stream, server.http)
            timings = median_timings({"tapetum": own, "transformers": peer.time}, arguments.repeats)

    print(f"{arguments.model}, {limits.threads} threads, {limits.instruction_set}, median of {arguments.repeats}.")
    print(f"{peer.description}.\n")
    print(report(limits, costs, timings["tapetum"], timings["transformers"], request.answer_tokens, peak_bytes))


if __name__ == "__main__":
    main()
