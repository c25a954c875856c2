"""What stages share: the checkpoint, the photos, the server and `transformers`. Set-up starts as early as it can."""

import contextlib
import time
from collections.abc import Callable

import httpx

from bench.gpu.checkpoint import INDEX
from bench.gpu.report import append
from bench.gpu.settings import Settings
from bench.gpu.trace import build_tracer, tracer_variables
from bench.gpu.traffic import write_photos
from bench.gpu.worker import Failure, Worker
from reference.server import is_healthy, serve

MEMORY_SHARE = 0.85
HEALTH_LIMIT_SECONDS = 30  # A busy host must not make a sound server look dead.

# In a worker, this keeps the server running after the call that started it. Both end when the worker is stopped.
running_server = contextlib.ExitStack()


def write_weights(settings: Settings) -> str:
    start = time.monotonic()
    from bench.gpu.weights import write_checkpoint

    imported = time.monotonic()
    write_checkpoint(settings.checkpoint, settings.shape, settings.device)
    return f"checkpoint, {time.monotonic() - imported:.1f} s after {imported - start:.1f} s to import `torch`"


def write_bandwidth(settings: Settings) -> str:
    start = time.monotonic()
    from bench.gpu.bandwidth import measure_bandwidth

    bandwidth = measure_bandwidth(settings.device)
    settings.bandwidth_file.write_text(str(bandwidth))
    return f"bandwidth of {bandwidth / 1e9:.1f} GB/s, {time.monotonic() - start:.1f} s"


def encode_photos(settings: Settings) -> str:
    start = time.monotonic()
    write_photos(settings)
    return f"photos, {time.monotonic() - start:.1f} s"


def compile_tracer(settings: Settings) -> str:
    start = time.monotonic()
    build_tracer(settings.scratch)
    return f"tracer, {time.monotonic() - start:.1f} s"


def start_server(settings: Settings, variables: dict[str, str]) -> str:
    """Gives its URL. Both caches are off, so a request that is sent again is computed again."""
    flags = ["--device", settings.device, "--dtype", settings.dtype, "--gpu-memory-utilization", str(MEMORY_SHARE)]
    flags += ["--no-enable-prefix-caching", *settings.server_flags]
    log = settings.report.server_log
    append(log, f"$ tapetum serve {settings.checkpoint} {' '.join(flags)}")
    server = running_server.enter_context(serve(settings.checkpoint, *flags, env=variables, log_file=log))
    return server.url


class Resources:
    """The process that owns this only waits, with a limit. All work is in its workers."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.workers: list[Worker] = []
        self.photos: Worker | None = None
        self.weights: Worker | None = None
        self.tracer: Worker | None = None
        self.peer: Worker | None = None
        self.server: Worker | None = None
        self.url = ""
        self.is_broken = False  # Set-up that has failed would only take the time of later stages to fail again.

    def worker(self, *preload: str) -> Worker:
        self.workers.append(Worker(*preload))
        return self.workers[-1]

    def close(self) -> None:
        for worker in self.workers:
            worker.stop()

    def begin(self, work: Callable[[Settings], str]) -> Worker:
        worker = self.worker()
        worker.submit(work, self.settings)
        return worker

    def setup_deadline(self) -> float:
        return time.monotonic() + self.settings.setup_limit

    def note(self, text: str) -> None:
        self.settings.report.write(f"- Set-up: {text}")

    def begin_inputs(self) -> None:
        self.photos = self.begin(encode_photos)
        if not (self.settings.checkpoint / INDEX).exists():
            self.weights = self.begin(write_weights)

    def begin_tracer(self) -> None:
        self.tracer = self.begin(compile_tracer)

    def finish_inputs(self) -> None:
        """No other stage is on the card by now, so this is when the bandwidth is measured."""
        if self.photos is None:
            return
        self.note(self.photos.result(self.setup_deadline()))
        self.photos.stop()
        self.photos = None
        if self.weights is None and self.settings.bandwidth_file.exists():
            self.note("the checkpoint and the measured bandwidth are those of an earlier run")
            return
        if self.weights:
            self.note(self.weights.result(self.setup_deadline()))
        with_torch = self.weights or self.worker()
        self.note(with_torch.call(self.setup_deadline(), write_bandwidth, self.settings))
        with_torch.stop()

    def restart_server(self, variables: dict[str, str]) -> None:
        if self.is_broken:
            raise Failure("it needs the set-up that failed above")
        self.stop_server()
        try:
            self.finish_inputs()
            start = time.monotonic()
            self.server = self.worker()
            self.url = self.server.call(self.setup_deadline(), start_server, self.settings, variables)
        except Failure as failure:
            self.is_broken = True
            raise Failure(f"set-up: {failure}") from None
        self.note(f"server start, {time.monotonic() - start:.1f} s")

    def server_is_healthy(self) -> bool:
        if self.server is None:
            return False
        with httpx.Client(base_url=self.url, timeout=HEALTH_LIMIT_SECONDS, trust_env=False) as http:
            return is_healthy(http)

    def shared_server(self) -> None:
        if not self.server_is_healthy():
            self.restart_server({})

    def traced_server(self) -> None:
        self.stop_peer()
        tracer = self.tracer or self.begin(compile_tracer)
        self.note(tracer.result(self.setup_deadline()))
        self.restart_server(tracer_variables(self.settings.scratch))

    def stop_server(self) -> None:
        if self.server:
            self.server.stop()
            self.server = None

    def peer_worker(self) -> Worker:
        """It imports `transformers` at once, but stays off the card until it is called."""
        if self.peer is None or self.peer.is_stopped:
            self.peer = self.worker("bench.gpu.peer")
        return self.peer

    def stop_peer(self) -> None:
        if self.peer:
            self.peer.stop()
