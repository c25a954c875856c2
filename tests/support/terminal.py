"""Runs the binary on a pseudo-terminal, and types at it as a user does."""

import contextlib
import fcntl
import os
import re
import select
import struct
import subprocess
import termios

from reference.server import BINARY
from tests.support.launch import LIMIT_SECONDS, environment

ENTER = "\r"
ALT_ENTER = "\x1b\r"
UP = "\x1b[A"
LEFT = "\x1b[D"
CTRL_C = "\x03"
CTRL_D = "\x04"
# The line editor asks the terminal to mark pasted text each time that it begins to read.
READY = re.escape("\x1b[?2004h")


def pasted(text):
    """A terminal sends a paste between two marks, with carriage returns for its line ends."""
    return "\x1b[200~" + text.replace("\n", "\r") + "\x1b[201~"


class Terminal:
    def __init__(self, process, master):
        self.process = process
        self.master = master
        self.unread = b""

    def type(self, keys):
        os.write(self.master, keys.encode())

    def receive(self):
        assert select.select([self.master], [], [], LIMIT_SECONDS)[0], self.unread
        try:
            received = os.read(self.master, 1 << 16)
        except OSError:
            # This is how Linux reports that the other side has closed.
            received = b""
        self.unread += received
        return received

    def until(self, pattern):
        """All that is shown up to the end of the pattern's first match."""
        while not (match := re.search(pattern.encode(), self.unread)):
            assert self.receive(), self.unread
        shown = self.unread[: match.end()]
        self.unread = self.unread[match.end() :]
        return shown.decode(errors="replace")

    def say(self, keys):
        """Types a line, and returns what is shown until the next can be typed."""
        self.type(keys + ENTER)
        return self.until(READY)

    def finish(self):
        """Waits for the end of the process, and returns the rest of what it has shown."""
        while self.receive():
            pass
        self.process.wait(LIMIT_SECONDS)
        return self.unread.decode(errors="replace")


@contextlib.contextmanager
def terminal(*arguments, env=None, **options):
    master, slave = os.openpty()
    fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", 40, 400, 0, 0))
    streams = {"stdin": slave, "stdout": slave, "stderr": slave}
    # Ctrl-C becomes a signal only on a process's controlling terminal.
    control = {"start_new_session": True, "preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)}
    process = subprocess.Popen(
        [BINARY, *map(str, arguments)],
        env=environment({"TERM": "xterm"} | (env or {})),
        **streams | control | options,
    )
    os.close(slave)
    try:
        yield Terminal(process, master)
    finally:
        process.kill()
        process.wait()
        os.close(master)
