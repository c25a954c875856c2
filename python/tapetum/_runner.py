"""One engine, and the bounded window of requests that keeps it busy during a call."""

import dataclasses
import itertools
import random
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeAlias, TypeVar

from tapetum import _native
from tapetum._flags import to_flags
from tapetum._output_builder import OutputBuilder
from tapetum._requests import Request
from tapetum.outputs import RequestOutput

Outcome: TypeAlias = RequestOutput | TypeError | ValueError
"""A request's output, or why it was refused."""

_Output = TypeVar("_Output")
Reader: TypeAlias = Callable[[str], Callable[[_native.Update], _Output]]
"""It is given a request's id when that arrives, and what it returns makes the output from the request's one update."""

_DEFAULT_MAX_NUM_SEQS = 256
# This many requests wait beyond those that run, so that a place in the batch is filled as soon as it is free.
_WAITING_REQUESTS = 32
# This bounds the pictures in a window. A PIL image is held uncompressed, and a 12-megapixel photo is 36 MB.
_WINDOW_BYTES = 1 << 30


def window_size(keywords: Mapping[str, Any]) -> int:
    """How many requests an engine with these keywords should have at once."""
    running = keywords.get("max_num_seqs")
    if not isinstance(running, int):
        running = _DEFAULT_MAX_NUM_SEQS
    return running + _WAITING_REQUESTS


def answer_reader(request_id: str) -> Callable[[_native.Update], RequestOutput]:
    builder = OutputBuilder(request_id)

    def read(update: _native.Update) -> RequestOutput:
        builder.add(update)
        return builder.whole()

    return read


@dataclasses.dataclass
class _Running(Generic[_Output]):
    submission: _native.Submission
    read: Callable[[_native.Update], _Output]
    picture_bytes: int


class Runner:
    def __init__(self, keywords: Mapping[str, Any]) -> None:
        self._engine = _native.Engine(to_flags({"disable_log_stats": True, **keywords, "dialect": "vllm"}))
        self._window = window_size(keywords)
        self._request_ids = itertools.count()
        seed = keywords.get("seed")
        self._seeds = random.Random(None if seed is None else str(seed))

    def next_seed(self) -> int:
        """Draws a seed for a request that has none. The engine would draw them in the order of its threads."""
        return self._seeds.getrandbits(63)

    def submit(self, request: Request, queue: _native.Queue, key: int, *, streams: bool) -> _native.Submission:
        return self._engine.submit(request, queue, key, streams)

    def shutdown(self) -> None:
        self._engine.shutdown()

    def run(
        self, requests: Iterable[tuple[int, Request]], reader: Reader[_Output]
    ) -> Generator[tuple[int, _Output | TypeError | ValueError], None, None]:
        """Gives each request's key with its outcome, as it finishes. Closing this cancels those that have not.

        `requests` is read as there is room, so the next pictures are prepared while the model works. A failure of the
        engine raises `RuntimeError`.
        """
        queue = _native.Queue()
        running: dict[int, _Running[_Output]] = {}
        try:
            for key, request in requests:
                try:
                    running[key] = self._start(request, queue, key, reader)
                except (TypeError, ValueError) as error:
                    yield key, error
                yield from _outcomes(queue.take(), running)
                while self._is_full(running):
                    yield from _outcomes(queue.wait(), running)
            while running:
                yield from _outcomes(queue.wait(), running)
        finally:
            for unfinished in running.values():
                unfinished.submission.cancel()

    def _start(self, request: Request, queue: _native.Queue, key: int, reader: Reader[_Output]) -> _Running[_Output]:
        if request.fields.get("seed") is None:
            request.fields["seed"] = self.next_seed()
        read = reader(str(next(self._request_ids)))
        submission = self.submit(request, queue, key, streams=False)
        return _Running(submission, read, request.picture_bytes())

    def _is_full(self, running: Mapping[int, _Running[_Output]]) -> bool:
        picture_bytes = sum(request.picture_bytes for request in running.values())
        return len(running) >= self._window or picture_bytes >= _WINDOW_BYTES


def _outcomes(
    updates: list[_native.Update], running: dict[int, _Running[_Output]]
) -> Iterator[tuple[int, _Output | ValueError]]:
    """Each update is the only one of its request, which it removes from `running`."""
    for update in updates:
        try:
            output = running.pop(update.key).read(update)
        except ValueError as error:
            yield update.key, error
        else:
            yield update.key, output
