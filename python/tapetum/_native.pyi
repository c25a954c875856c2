"""The engine, in this process.

Every call that blocks releases the GIL, and one that waits raises `KeyboardInterrupt` on Ctrl-C.
"""

from typing import TypeAlias

from tapetum._requests import Request

VERSION: str

def main(arguments: list[str]) -> int:
    """Runs the `tapetum` command and gives its exit status. `arguments[0]` is the program's name."""

def fetch_pixels(url: str) -> tuple[int, int, bytes]:
    """Gives the width, height and RGB values of the picture at a URL, read as `Engine` does. Raises `ValueError`."""

class Engine:
    """A model for the user's own requests. Dropping it is a shutdown."""

    def __init__(self, flags: list[str]) -> None:
        """Loads a model, given the flags of `tapetum serve`. Raises `ValueError`.

        A request's chat template is obeyed, the queue has no limit, and any host and file may be read unless a flag
        names those allowed. A request's fetched pictures may have 1 GiB, and a fetch may take 120 s; flags only raise
        these limits.
        """

    def submit(self, request: Request, queue: Queue, key: int, streams: bool) -> Submission:
        """Copies the request and returns. Its updates come to `queue` with `key`.

        With `streams` each token is an update, unless `best_of` is above `n`. Otherwise there is only the last update.
        Raises `TypeError` or `ValueError` for a value that cannot be copied, and `RuntimeError` after a shutdown.
        """

    def shutdown(self) -> None:
        """Cancels every request, and frees the model."""

class Submission:
    """Dropping it cancels the request."""

    def cancel(self) -> None:
        """Stops the work, from any thread. The request's last update still comes."""

class Queue:
    """The updates of any number of requests, in the order in which they were sent."""

    def take(self) -> list[Update]:
        """Removes and gives all the updates that are there, which may be none."""

    def wait(self) -> list[Update]:
        """Like `take`, but waits until there is at least one."""

    def fileno(self) -> int:
        """A file descriptor that is readable while the queue has updates."""

class Update:
    """All that has happened to one request since its last update."""

    key: int
    seconds: float
    """The time since the request was submitted."""
    prompt: Prompt | None
    """Only the first update has it, unless the request has ended before its prompt was built."""
    prefill: Prefill | None
    """Only the first update has it, unless the request has ended before its first token."""
    answers: list[AnswerPart]
    pooled: Pooled | None
    """A request to a pooling model has one update, with this in place of the three fields above."""
    is_last: bool
    """If the last update leaves an answer unfinished and has no error, the request was cancelled."""

    def check(self) -> None:
        """Raises `ValueError` if the request was refused, and `RuntimeError` if the engine has failed."""

Position: TypeAlias = list[tuple[int, float, int, str]]
"""The id, log-probability, rank and text of the token at a position, and then of the likeliest others."""

class Prompt:
    text: str
    token_ids: list[int]
    images_shrunk_to_tokens: int | None
    videos_cut_to_frames: int | None
    answer_count: int
    reports_logprobs: bool
    """Whether the request has asked for the log-probabilities of its answers."""

class Prefill:
    cached_tokens: int
    queued_seconds: float
    first_token_seconds: float
    logprobs: list[Position] | None
    """One for each token of the prompt but the first, if the request has asked for them."""

class AnswerPart:
    """The next tokens of one answer."""

    index: int
    text: str
    reasoning: str
    token_ids: list[int]
    logprobs: list[Position]
    """One for each token if they are scored, as beams and `best_of` also need, and otherwise none."""
    finish_reason: str | None
    stop_reason: int | str | None

class Pooled:
    values: list[float]
    """An embedding, or one score."""
    token_ids: list[int]
    cached_tokens: int
    images_shrunk_to_tokens: int | None
    videos_cut_to_frames: int | None

class Routes:
    """The routes of `tapetum serve` without a socket. Dropping it frees the model."""

    def __init__(self, flags: list[str]) -> None:
        """Loads a model, given the flags of `tapetum serve`. Raises `ValueError`."""

    def request(self, method: str, path: str, headers: list[tuple[str, str]], body: bytes) -> Reply:
        """Returns at once."""

class Reply:
    """Dropping it cancels the work."""

    def head(self) -> tuple[int, list[tuple[str, str]]]:
        """Waits for the status and the headers."""

    def read(self) -> bytes | None:
        """Waits for the next piece of the body. `None` is its end."""

    def cancel(self) -> None:
        """Stops the work, from any thread. A `head` that waits then raises `RuntimeError`, and `read` gives `None`."""
