"""Other engines, each in a process of its own, so that their threads, memory and packages stay apart.

A worker is a module that takes a thread count, a model folder and any settings of its own as arguments. On stdout it
writes one JSON object that describes its set-up, then one `Timing` for each list of `Request`s on stdin, a line each.
"""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

from bench.workload import Engine, Request, Sample, Timing
from reference.server import ROOT

# The label of each peer, by its name. The name's worker is bench/NAME_worker.py.
PEERS = {"transformers": "transformers", "openvino": "OpenVINO", "mistralrs": "mistral.rs"}
# What any server built on `transformers` must do before it can answer.
LOAD_TRANSFORMERS = """
import os, sys, transformers
transformers.logging.disable_progress_bar()
transformers.AutoProcessor.from_pretrained(sys.argv[1])
transformers.AutoModelForImageTextToText.from_pretrained(sys.argv[1])
os._exit(0)
"""


@contextlib.contextmanager
def start_peer(name: str, threads: int, python: str, *arguments: str) -> Iterator[Engine]:
    command = [python, "-m", f"bench.{name}_worker", str(threads), *arguments]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def receive() -> Any:
            assert process.stdout is not None
            line = process.stdout.readline()
            if not line:
                raise RuntimeError(f"the {name} worker stopped with status {process.wait()}")
            return json.loads(line)

        def time_requests(requests: list[Request]) -> Timing:
            if process.poll() is None:
                print(json.dumps([asdict(request) for request in requests]), file=process.stdin, flush=True)
            return Timing(**receive())

        try:
            yield Engine(time=time_requests, **receive())
        finally:
            process.kill()


def measure_transformers_launch(python: str, model: str) -> Sample:
    start = time.perf_counter()
    subprocess.run([python, "-c", LOAD_TRANSFORMERS, model], stdout=sys.stderr, check=True)
    return {"seconds": time.perf_counter() - start}


def work(load: Callable[..., Engine]) -> None:
    """The main function of a worker."""
    with os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1) as replies:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What a library prints must not pass for a reply.
        engine = load(int(sys.argv[1]), *sys.argv[2:])
        print(json.dumps({"description": engine.description, "keeps_prompts": engine.keeps_prompts}), file=replies)
        for line in sys.stdin:
            requests = [Request(**fields) for fields in json.loads(line)]
            timing = engine.time(requests)
            print(json.dumps(asdict(timing)), file=replies)
