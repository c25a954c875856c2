"""Other engines, each in a process of its own, so that their threads, memory and packages stay apart.

A worker is a module that takes a model and a thread count as arguments. On stdout it writes one JSON string that
describes its set-up, then one `Timing` for each `Request` on stdin, a line each.
"""

import contextlib
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

from bench.workload import Request, Timing
from reference.server import ROOT

WORKERS = {"transformers": "bench.transformers_worker"}


@dataclass
class Peer:
    description: str
    time: Callable[[Request], Timing]


@contextlib.contextmanager
def start_peer(name: str, model: str, threads: int) -> Iterator[Peer]:
    command = [sys.executable, "-m", WORKERS[name], model, str(threads)]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def receive() -> Any:
            assert process.stdout is not None
            line = process.stdout.readline()
            if not line:
                raise RuntimeError(f"the {name} worker stopped with status {process.wait()}")
            return json.loads(line)

        def time(request: Request) -> Timing:
            print(json.dumps(asdict(request)), file=process.stdin, flush=True)
            return Timing(**receive())

        try:
            yield Peer(receive(), time)
        finally:
            process.kill()


def work(load: Callable[[str, int], Peer]) -> None:
    """The main function of a worker."""
    replies = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):  # What a library prints must not pass for a reply.
        peer = load(sys.argv[1], int(sys.argv[2]))
        print(json.dumps(peer.description), file=replies, flush=True)
        for line in sys.stdin:
            print(json.dumps(asdict(peer.time(Request(**json.loads(line))))), file=replies, flush=True)
