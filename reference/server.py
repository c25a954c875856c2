"""Start a built `tapetum serve` on a free loopback port."""

import contextlib
import functools
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import httpx

ROOT = Path(__file__).resolve().parent.parent
BINARY = os.environ.get("TAPETUM", str(ROOT / "target/release/tapetum"))
START_LIMIT_SECONDS = 600  # The first start downloads the model.


@dataclass
class Server:
    url: str
    http: httpx.Client
    process: subprocess.Popen[bytes]


@functools.cache
def instruction_sets() -> list[str]:
    """The instruction sets that this CPU has, the default first. The error for an unknown one lists them."""
    command = [BINARY, "doctor"]
    refused = subprocess.run(command, env={"TAPETUM_CPU": "list"}, capture_output=True, text=True)
    return refused.stderr.strip().split("this CPU has: ")[1].split(", ")


def integer_set() -> str | None:
    """The best of this CPU's instruction sets on which products are in 16-bit integers by default."""
    return next((name for name in instruction_sets() if name in ("avx512", "avx2")), None)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def is_healthy(http: httpx.Client) -> bool:
    try:
        return http.get("/health").status_code == 200
    except httpx.TransportError:
        return False


@contextlib.contextmanager
def serve(
    *arguments: str | Path, env: dict[str, str] | None = None, log_file: Path | None = None, binary: str | None = None
) -> Iterator[Server]:
    """The server appends its log to `log_file`, which several servers may share."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [binary or BINARY, "serve", *map(str, arguments), "--port", str(port)]
    with (
        log_file.open("a+b", buffering=0) if log_file else tempfile.TemporaryFile() as log,
        httpx.Client(base_url=url, timeout=900, trust_env=False) as http,
    ):
        log_start = log.tell()
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | (env or {}))
        try:
            deadline = time.monotonic() + START_LIMIT_SECONDS
            while not is_healthy(http):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(log_start)
                    raise RuntimeError(f"{command} did not start:\n{log.read().decode(errors='replace')}")
                time.sleep(0.01)
            yield Server(url, http, process)
        finally:
            process.kill()
            process.wait()
