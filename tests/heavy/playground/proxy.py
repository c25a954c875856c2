"""Stands between the page and a server. It notes what the page sends, and can script or hold back an answer."""

import contextlib
import json
import secrets
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.launch import CHAT, LIMIT_SECONDS
from tests.support.loopback import serving

REQUEST_HEADERS = ["Authorization", "Content-Type"]
REPLY_HEADERS = ["Content-Type", "Content-Security-Policy", "X-DNS-Prefetch-Control"]


def stream_of(deltas):
    """Chat chunks of one token each. A string is a piece of the text."""
    lines = []
    for count, delta in enumerate(deltas, 1):
        choice = {"delta": {"content": delta} if isinstance(delta, str) else delta}
        lines.append(json.dumps({"choices": [choice], "usage": {"completion_tokens": count}}))
    return "".join(f"data: {line}\n\n" for line in [*lines, "[DONE]"]).encode()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = self.path.removeprefix(proxy.prefix)
        proxy.requests.append((path, body))
        if path == self.path:
            return self.send_error(404)
        if path == CHAT and proxy.script is not None:
            status, headers, content = 200, {"Content-Type": "text/event-stream"}, stream_of(proxy.script)
        else:
            status, headers, content = self.forward(path, body)
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            if path == CHAT and proxy.held_after is not None:
                self.wfile.writelines(content.splitlines(keepends=True)[: 2 * proxy.held_after])
                proxy.broken.wait(LIMIT_SECONDS)
            else:
                self.wfile.write(content)

    do_POST = do_GET

    def forward(self, path, body):
        headers = {name: self.headers[name] for name in REQUEST_HEADERS if name in self.headers}
        reply = self.server.upstream.request(self.command, path, content=body, headers=headers)
        passed = {name: reply.headers[name] for name in REPLY_HEADERS if name in reply.headers}
        return reply.status_code, passed, reply.content

    def log_message(self, *_):
        pass


class Proxy(ThreadingHTTPServer):
    # The page asks for all its modules at once.
    request_queue_size = 64

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), Handler)
        self.upstream = server.http
        # The page keeps its conversation by its path, so each test starts with none.
        self.prefix = f"/{secrets.token_hex(4)}"
        self.url = f"http://127.0.0.1:{self.server_port}{self.prefix}"
        self.requests = []  # Each is a path and a body.
        self.script = None  # The deltas that take the place of the model's.
        self.held_after = None  # A stream waits after this many events, and ends when `broken` is set.
        self.broken = threading.Event()

    @property
    def chats(self):
        return [json.loads(body) for path, body in self.requests if path == CHAT]

    @property
    def uploaded_bytes(self):
        return sum(len(body) for _, body in self.requests)


@contextlib.contextmanager
def proxy_to(server):
    with serving(Proxy(server)) as proxy:
        try:
            yield proxy
        finally:
            proxy.broken.set()
