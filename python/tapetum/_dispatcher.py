"""Hands the engine's updates to the tasks of an event loop that wait for them."""

import asyncio
import contextlib
import itertools
from collections.abc import Iterator

from tapetum import _native


class Inbox:
    """It receives the updates that are sent to `queue` with `key`."""

    def __init__(self, queue: _native.Queue, key: int) -> None:
        self.queue = queue
        self.key = key
        self._updates: list[_native.Update] = []
        self._has_updates = asyncio.Event()

    def put(self, update: _native.Update) -> None:
        self._updates.append(update)
        self._has_updates.set()

    async def take(self) -> list[_native.Update]:
        """Waits for an update, and gives all that have come."""
        await self._has_updates.wait()
        self._has_updates.clear()
        updates = self._updates
        self._updates = []
        return updates


class _Dispatcher:
    """One native queue for all the requests of one event loop. The loop watches its socket, so no thread waits."""

    def __init__(self) -> None:
        self.queue = _native.Queue()
        self.inboxes: dict[int, Inbox] = {}

    def deliver(self) -> None:
        for update in self.queue.take():
            # A stream that has been closed still gets its last update.
            if inbox := self.inboxes.get(update.key):
                inbox.put(update)


# A loop has an entry only while it has open inboxes.
_dispatchers: dict[asyncio.AbstractEventLoop, _Dispatcher] = {}
_keys = itertools.count()


@contextlib.contextmanager
def open_inbox() -> Iterator[Inbox]:
    """Gives an inbox for one request on the running loop."""
    loop = asyncio.get_running_loop()
    dispatcher = _dispatchers.get(loop)
    if dispatcher is None:
        dispatcher = _Dispatcher()
        loop.add_reader(dispatcher.queue.fileno(), dispatcher.deliver)
        _dispatchers[loop] = dispatcher
    inbox = Inbox(dispatcher.queue, next(_keys))
    dispatcher.inboxes[inbox.key] = inbox
    try:
        yield inbox
    finally:
        del dispatcher.inboxes[inbox.key]
        if not dispatcher.inboxes:
            loop.remove_reader(dispatcher.queue.fileno())
            del _dispatchers[loop]
