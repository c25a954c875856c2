"""A progress bar that neither blocks nor fails a call when stderr does."""

import contextlib
import io
import os
import select
import sys
from typing import Any

from tqdm.auto import tqdm


class _Stderr(io.TextIOBase):
    """Drops what stderr cannot take now, because it is closed, its disk is full, or nobody reads its pipe."""

    encoding = "utf-8"

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError, ValueError, AttributeError):
            is_redirected = sys.stderr is not sys.__stderr__
            if is_redirected or os.name != "posix":
                # A notebook or a test has put a stream of its own there.
                sys.stderr.write(text)
                sys.stderr.flush()
            elif self._is_writable():
                # What failed in Python's buffer would stay there, and fail again when the process exits.
                os.write(self.fileno(), text.encode(sys.stderr.encoding, "replace"))
        return len(text)

    def fileno(self) -> int:
        return sys.stderr.fileno()

    def _is_writable(self) -> bool:
        _, writable, _ = select.select([], [self.fileno()], [], 0)
        return bool(writable)


def progress_bar(total: int | None, shown: bool) -> "tqdm[Any]":
    return tqdm(
        total=total,
        desc="Processed prompts",
        unit="prompt",
        smoothing=0,
        disable=not shown,
        file=_Stderr(),
        dynamic_ncols=True,
    )
