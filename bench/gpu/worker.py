"""Child processes whose work can be cut off, together with every process that it started."""

import contextlib
import ctypes
import importlib
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NoReturn, ParamSpec, TypeVar, cast

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

PR_SET_CHILD_SUBREAPER = 36
EXIT_LIMIT_SECONDS = 15  # A process that is stuck in the driver may never end.


class Failure(Exception):
    """Work raised an error, or its process died."""


class OutOfTime(Failure):
    """Work was cut off at its limit."""


def adopt_orphans() -> None:
    """Lets `Worker.stop` wait for a worker's children too. A server holds the card's memory until it has ended."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(os.getpid(), signal.SIGKILL)


def answer_calls(connection: Connection, parent: int, preload: Sequence[str]) -> NoReturn:
    try:
        os.setpgid(0, 0)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        threading.Thread(target=end_with, args=[parent], daemon=True).start()
        for module in preload:
            # The call that needs the module will meet the same error, and report it.
            with contextlib.suppress(Exception):
                importlib.import_module(module)
        while True:
            function, arguments, keywords = connection.recv()
            try:
                connection.send(function(*arguments, **keywords))
            except Exception as error:
                traceback.print_exc()
                connection.send(Failure(f"{type(error).__name__}: {error}"))
    finally:
        # A forked child must never return into its parent's code.
        os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(1)


class Worker:
    """A forked process that leads its own process group, and runs one call at a time. It imports `preload` at once."""

    def __init__(self, *preload: str) -> None:
        self.connection, theirs = Pipe()
        parent = os.getpid()
        self.pid = os.fork()
        if self.pid == 0:
            answer_calls(theirs, parent, preload)
        # The child does the same, so the group exists whichever of the two runs first.
        os.setpgid(self.pid, self.pid)
        theirs.close()

    @property
    def is_stopped(self) -> bool:
        return self.connection.closed

    def submit(
        self, function: Callable[Arguments, Any], *arguments: Arguments.args, **keywords: Arguments.kwargs
    ) -> None:
        # `result` reports a process that has died.
        with contextlib.suppress(ConnectionError):
            self.connection.send((function, arguments, keywords))

    def result(self, deadline: float) -> Any:
        """What the submitted call returned. Any failure stops the worker. `deadline` is in `time.monotonic`."""
        try:
            if self.connection.poll(max(0, deadline - time.monotonic())):
                reply = self.connection.recv()
            else:
                reply = OutOfTime("cut off at its time limit")
        except (EOFError, ConnectionError):
            reply = Failure("its process died")
        if isinstance(reply, Failure):
            self.stop()
            raise reply
        return reply

    def call(
        self,
        deadline: float,
        function: Callable[Arguments, Result],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        self.submit(function, *arguments, **keywords)
        return cast(Result, self.result(deadline))

    def stop(self) -> None:
        if self.is_stopped:
            return
        os.killpg(self.pid, signal.SIGKILL)
        self.connection.close()
        deadline = time.monotonic() + EXIT_LIMIT_SECONDS
        # The error says that no process of the group is left.
        with contextlib.suppress(ChildProcessError):
            while time.monotonic() < deadline:
                os.waitpid(-self.pid, os.WNOHANG)
                time.sleep(0.005)
