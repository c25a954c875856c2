"""Runs a test's own HTTP server, such as a host of pictures or a mock hub."""

import contextlib
import threading

# Shutting down waits for the next poll, and the default of half a second would add up over the tests.
POLL_SECONDS = 0.005


@contextlib.contextmanager
def serving(server):
    """Serves from a thread until the block ends, and then closes the server's socket."""
    with server:
        threading.Thread(target=server.serve_forever, args=[POLL_SECONDS], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
