"""Legal requests that would each take the whole server if it let them. The soak sends them beside a bystander."""

import contextlib
import json
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import httpx

from reference.cases import Json, text
from reference.server import Server

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
GREETING = {"messages": [{"role": "user", "content": [text("Hello.")]}], "ignore_eos": True}
LONG_REPLY = GREETING | {"n": 128, "max_tokens": 500, "temperature": 1, "logprobs": True, "top_logprobs": 20}
MANY_PROMPTS = {"prompt": [f"Story {number}" for number in range(256)], "n": 8, "max_tokens": 100, "ignore_eos": True}
LONG_LISTS = MANY_PROMPTS | {
    "n": 1,
    "bad_words": [f"word{number}" for number in range(1024)],
    "allowed_token_ids": list(range(100, 200)) * 2000,
}
AMBIGUOUS_GRAMMAR = GREETING | {
    "guided_grammar": "root ::= s\ns ::= s s | [a-z ]",
    "min_tokens": 200,
    "max_tokens": 200,
}
SLOW_MODEL = "slow"

# It gives a function that tells whether the server has done all that the client asks for at least once.
Client = contextlib.AbstractContextManager[Callable[[], bool]]


@contextlib.contextmanager
def server_settings() -> Iterator[tuple[list[str], dict[str, str]]]:
    """The flags and variables with which a server waits for a picture host, and for a hub that never answers."""
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as hub:
        model_file = Path(folder, "slow.yaml")
        model_file.write_text(json.dumps({"name": SLOW_MODEL, "parameters": {"model": "example/slow"}}))
        fetches = ["--allowed-media-domains", "127.0.0.1", "--image-fetch-timeout", "600"]
        variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}",
            "HF_HOME": folder,
            "HF_HUB_OFFLINE": "0",
        }
        yield ["--config-file", str(model_file), *fetches], variables


def send_only(server: Server, body: bytes, declared: int | None = None) -> socket.socket:
    client = socket.create_connection(("127.0.0.1", server.http.base_url.port))
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {declared or len(body)}\r\n\r\n"
    client.sendall(head.encode() + body)
    return client


@contextlib.contextmanager
def repeated(server: Server, route: str, body: Json, statuses: list[int]) -> Iterator[Callable[[], bool]]:
    """Sends a request again and again. The last one is left to the server's end, and gives no status."""
    content = json.dumps(body).encode()
    stop = threading.Event()

    def run() -> None:
        with httpx.Client(timeout=None, trust_env=False) as http, contextlib.suppress(httpx.TransportError):
            while not stop.is_set():
                with http.stream("POST", server.url + route, content=content) as reply:
                    for _ in reply.iter_raw():
                        pass
                statuses.append(reply.status_code)

    threading.Thread(target=run, daemon=True).start()
    yield lambda: bool(statuses)
    stop.set()


@contextlib.contextmanager
def ambiguous_grammar(server: Server, statuses: list[int]) -> Iterator[Callable[[], bool]]:
    """Its reply is not waited for, since a busy server leaves its grammar little time."""
    with repeated(server, CHAT, AMBIGUOUS_GRAMMAR, statuses):
        yield lambda: True


@contextlib.contextmanager
def silent(server: Server, count: int, body: bytes, declared: int | None = None) -> Iterator[Callable[[], bool]]:
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(send_only(server, body, declared))
        yield lambda: True


@contextlib.contextmanager
def slow_pictures(server: Server, count: int) -> Iterator[Callable[[], bool]]:
    with socket.create_server(("127.0.0.1", 0), backlog=count) as host:
        part = {"type": "image_url", "image_url": {"url": f"http://127.0.0.1:{host.getsockname()[1]}/a.png"}}
        with silent(server, count, json.dumps({"messages": [{"role": "user", "content": [part]}]}).encode()):
            yield lambda: True


def clients(many_pictures: Json, statuses: list[int]) -> dict[str, Callable[[Server], Client]]:
    """The statuses of the replies that are read go to `statuses`."""
    unread = json.dumps(LONG_REPLY | {"stream": True}).encode()
    for_slow_model = json.dumps(GREETING | {"model": SLOW_MODEL}).encode()
    return {
        "a long reply": lambda server: repeated(server, CHAT, LONG_REPLY, statuses),
        "256 prompts with n: 8": lambda server: repeated(server, COMPLETIONS, MANY_PROMPTS, statuses),
        "60 large pictures": lambda server: repeated(server, CHAT, many_pictures, statuses),
        "long lists": lambda server: repeated(server, COMPLETIONS, LONG_LISTS, statuses),
        "an ambiguous grammar": lambda server: ambiguous_grammar(server, statuses),
        "600 slow pictures": lambda server: slow_pictures(server, 600),
        "600 requests behind a slow download": lambda server: silent(server, 600, for_slow_model),
        "128 uploads of headers": lambda server: silent(server, 128, b"", declared=100),
        "4 unread streams": lambda server: silent(server, 4, unread),
    }
