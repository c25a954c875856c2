"""The peak memory of a process together with its children, which render pages and decode clips. Linux only."""

import contextlib
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

SAMPLE_SECONDS = 0.02


@dataclass
class Peak:
    own: int = 0
    children: int = 0  # The most that they held at one time, apart from the program's file, which all share.

    @property
    def total(self) -> int:
        """The two peaks may have come at different times, so this errs on the high side."""
        return self.own + self.children


def status_bytes(pid: int, field: str) -> int:
    """A field of /proc/PID/status, or 0 if the process has ended."""
    with contextlib.suppress(OSError):
        if found := re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text()):
            return int(found[1]) * 1024
    return 0


def children_of(pid: int) -> Iterator[int]:
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            _state, parent, *_ = (process / "stat").read_text().rpartition(")")[2].split()
            # Until a child has started its own program, it shows its parent's memory, and its command line.
            if int(parent) == pid and (process / "cmdline").read_bytes() != Path(f"/proc/{pid}/cmdline").read_bytes():
                yield int(process.name)


@contextlib.contextmanager
def watch(pid: int) -> Iterator[Peak]:
    """The kernel keeps the process's own peak. Its children come and go, so they are sampled."""
    peak = Peak()
    is_done = threading.Event()

    def sample() -> None:
        peak.own = max(peak.own, status_bytes(pid, "VmHWM"))
        peak.children = max(peak.children, sum(status_bytes(child, "RssAnon") for child in children_of(pid)))

    def keep_sampling() -> None:
        while not is_done.wait(SAMPLE_SECONDS):
            sample()

    sampler = threading.Thread(target=keep_sampling)
    sampler.start()
    try:
        yield peak
    finally:
        is_done.set()
        sampler.join()
        sample()
