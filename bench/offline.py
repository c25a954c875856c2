"""Pictures a second of the server, the Python package and `tapetum batch`: `python -m bench.offline`.

Needs an otherwise idle machine, a built target/release/tapetum and the package installed. Progress goes to stderr, the
table to stdout.
"""

import argparse
import base64
import io
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import httpx
from PIL import Image

from bench.workload import PHOTO_SIZE, QUESTION
from reference.pictures import picture
from reference.server import BINARY, serve
from tapetum import LLM, SamplingParams

ONE_TILE = {"size": {"longest_edge": 512}}
# The same photos are answered many times, so nothing may be cached.
FLAGS = [f"--mm-processor-kwargs={json.dumps(ONE_TILE)}", "--no-enable-prefix-caching"]
SAMPLING: dict[str, Any] = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
TARGET = 0.95
SLOW_READ_SECONDS = 0.4  # Reading a photo is made to take this long, to see whether the model works meanwhile.


def jpeg(seed: int) -> bytes:
    file = io.BytesIO()
    picture(seed, *PHOTO_SIZE).save(file, "JPEG", quality=90)
    return file.getvalue()


def body(photo: bytes) -> dict[str, Any]:
    url = "data:image/jpeg;base64," + base64.b64encode(photo).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    return {"messages": [{"role": "user", "content": content}], **SAMPLING}


def check(lengths: list[int], photos: list[bytes]) -> None:
    if lengths != [SAMPLING["max_tokens"]] * len(photos):
        raise RuntimeError(f"the answers to {len(photos)} photos have these lengths: {lengths}")


def time_server(http: httpx.Client, photos: list[bytes]) -> float:
    def ask(request: dict[str, Any]) -> int:
        reply = http.post("/v1/chat/completions", json=request).raise_for_status().json()
        return int(reply["usage"]["completion_tokens"])

    bodies = [body(photo) for photo in photos]
    start = time.perf_counter()
    with ThreadPoolExecutor(len(bodies)) as clients:
        check(list(clients.map(ask, bodies)), photos)
    return time.perf_counter() - start


def time_python(llm: LLM, photos: list[bytes], read_seconds: float = 0) -> float:
    """The photos are PIL images that are not decoded yet, which is the slowest form."""

    def conversation(photo: bytes) -> list[dict[str, Any]]:
        time.sleep(read_seconds)
        return [{"role": "user", "content": QUESTION, "images": [Image.open(io.BytesIO(photo))]}]

    start = time.perf_counter()
    results = llm.chat(map(conversation, photos), SamplingParams(**SAMPLING), use_tqdm=False)
    check([len(result.outputs[0].token_ids) for result in results], photos)
    return time.perf_counter() - start


def run_batch(model: str, bodies: list[dict[str, Any]]) -> tuple[float, list[dict[str, Any]]]:
    """The seconds of the whole command, and its records."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "in.jsonl")
        output = Path(folder, "out.jsonl")
        requests = (
            {"custom_id": str(index), "method": "POST", "url": "/v1/chat/completions", "body": request}
            for index, request in enumerate(bodies)
        )
        source.write_text("".join(json.dumps(request) + "\n" for request in requests))
        start = time.perf_counter()
        done = subprocess.run([BINARY, "batch", model, "-i", source, "-o", output, *FLAGS], capture_output=True)
        # A request that is refused fails the command too, but has a record.
        if not output.exists() or output.stat().st_size == 0:
            done.check_returncode()
        seconds = time.perf_counter() - start
        return seconds, [json.loads(line) for line in output.read_bytes().splitlines()]


def time_batch(model: str, photos: list[bytes]) -> float:
    seconds, records = run_batch(model, [body(photo) for photo in photos])
    check([record["response"]["body"]["usage"]["completion_tokens"] for record in records], photos)
    return seconds


def time_start(model: str) -> float:
    """The time to load the model, as the server and `LLM` have before they are timed, and to fingerprint its files."""
    seconds, _ = run_batch(model, [{"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}])
    return seconds


def row(measure: str, own: str, against: str, ratio: float, target: str, met: bool) -> str:
    return f"| {measure} | {own} | {against} | {ratio:.1%} | {target} | {'met' if met else 'missed'} |"


def report(seconds: dict[str, float], photos: int) -> str:
    def against_server(measure: str, own_seconds: float) -> str:
        own = f"{photos / own_seconds:.3f} pictures/s"
        server = f"the server, {photos / seconds['server']:.3f} pictures/s"
        ratio = seconds["server"] / own_seconds
        return row(measure, own, server, ratio, f"at least {TARGET:.0%}", ratio >= TARGET)

    def overlap_of_reading() -> str:
        measure = f"Time added by {SLOW_READ_SECONDS} s of reading for each picture"
        reading = SLOW_READ_SECONDS * photos
        added = seconds["slow reads"] - seconds["Python"]
        share = added / reading
        return row(measure, f"{added:.2f} s", f"the reading, {reading:.2f} s", share, "under 50%", share < 0.5)

    lines = [
        "| Measure | tapetum | Against | Ratio | Target | Result |",
        "| --- | --- | --- | --- | --- | --- |",
        against_server("`LLM.chat` on PIL images", seconds["Python"]),
        against_server("`tapetum batch`, less its start", seconds["batch"] - seconds["start"]),
        overlap_of_reading(),
        "",
        f"The start of `tapetum batch`, with an answer of one token, takes {seconds['start']:.2f} s.",
    ]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="a SmolVLM hub name or folder")
    parser.add_argument("--photos", type=int, default=6, help="photos in a run (default: %(default)s)")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each way (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.photos < 2 or arguments.repeats < 1:
        parser.error("--photos must be at least 2, and --repeats at least 1")
    if not Path(BINARY).is_file():
        parser.error(f"{BINARY} does not exist: run `cargo build --release`")

    photos = [jpeg(seed) for seed in range(arguments.photos)]
    llm = LLM(arguments.model, mm_processor_kwargs=ONE_TILE, enable_prefix_caching=False)
    with serve(arguments.model, *FLAGS) as server:
        time_server(server.http, photos[:1])
        time_python(llm, photos[:1])
        ways: dict[str, Callable[[], float]] = {
            "server": partial(time_server, server.http, photos),
            "Python": partial(time_python, llm, photos),
            "slow reads": partial(time_python, llm, photos, SLOW_READ_SECONDS),
            "batch": partial(time_batch, arguments.model, photos),
            "start": partial(time_start, arguments.model),
        }
        # They take turns, so that a slow spell of the machine falls on all of them.
        runs: dict[str, list[float]] = {name: [] for name in ways}
        for repeat in range(1, arguments.repeats + 1):
            for name, way in ways.items():
                runs[name].append(way())
                print(f"{repeat}/{arguments.repeats} {name}: {runs[name][-1]:.2f} s", file=sys.stderr)

    print(f"{arguments.model}, {len(photos)} photos of one tile at once, median of {arguments.repeats}.\n")
    print(report({name: median(seconds) for name, seconds in runs.items()}, len(photos)))


if __name__ == "__main__":
    main()
