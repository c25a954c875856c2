"""A load client that keeps up with a card. While the clock runs, its one thread only notes bytes and their times."""

import contextlib
import json
import selectors
import socket
import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from urllib.parse import urlsplit

READ_BYTES = 1 << 16


@dataclass(frozen=True)
class Request:
    body: bytes
    tokens: int  # The answer must have exactly this many.


@dataclass
class Stream:
    prompt_tokens: int
    arrivals: list[float]  # Each token has one. All times here are from `time.monotonic`.


@dataclass
class Round:
    """Requests that were sent together."""

    start: float
    streams: list[Stream]

    @property
    def end(self) -> float:
        return max(stream.arrivals[-1] for stream in self.streams)

    @property
    def seconds(self) -> float:
        return self.end - self.start


@dataclass
class Exchange:
    unsent: memoryview
    pieces: list[bytes] = field(default_factory=list)
    times: list[float] = field(default_factory=list)  # Each piece has one.


def http_request(host: str, body: bytes) -> bytes:
    lines = [
        "POST /v1/chat/completions HTTP/1.1",
        f"Host: {host}",
        "Content-Type: application/json",
        f"Content-Length: {len(body)}",
        "Connection: close",
    ]
    return "\r\n".join(lines).encode() + b"\r\n\r\n" + body


def transfer(selector: selectors.BaseSelector) -> None:
    """Send each request and read its reply, until the server has closed every connection."""
    while selector.get_map():
        for key, _ in selector.select():
            connection, exchange = key.data
            if exchange.unsent:
                sent = connection.send(exchange.unsent)
                exchange.unsent = exchange.unsent[sent:]
                if not exchange.unsent:
                    selector.modify(connection, selectors.EVENT_READ, key.data)
            elif piece := connection.recv(READ_BYTES):
                exchange.times.append(time.monotonic())
                exchange.pieces.append(piece)
            else:
                selector.unregister(connection)


def body_lines(pieces: list[bytes], times: list[float]) -> Iterator[tuple[bytes, float]]:
    """Each line of a chunked reply's body, with the time at which its chunk was complete."""
    reply = b"".join(pieces)
    if not reply.startswith(b"HTTP/1.1 200"):
        raise RuntimeError(f"the server replied: {reply.decode(errors='replace') or 'nothing'}")
    piece_ends = list(accumulate(map(len, pieces)))
    place = reply.index(b"\r\n\r\n") + 4
    unfinished = b""
    while (size_end := reply.find(b"\r\n", place)) >= 0:
        start = size_end + 2
        end = start + int(reply[place:size_end], 16)
        if end > len(reply):
            return
        *lines, unfinished = (unfinished + reply[start:end]).split(b"\n")
        for line in lines:
            yield line, times[bisect_left(piece_ends, end)]
        place = end + 2


def parse(pieces: list[bytes], times: list[float], tokens: int) -> Stream:
    """Tokens are counted by id, because few of the model's ids have text in this vocabulary."""
    stream = Stream(prompt_tokens=0, arrivals=[])
    for line, arrival in body_lines(pieces, times):
        if not line.startswith(b"data: {"):
            continue
        event = json.loads(line.removeprefix(b"data: "))
        if "error" in event:
            raise RuntimeError(f"the stream failed: {event['error']}")
        if event.get("usage"):
            stream.prompt_tokens = event["usage"]["prompt_tokens"]
        stream.arrivals += [arrival for choice in event["choices"] for _ in choice.get("token_ids") or []]
    if len(stream.arrivals) != tokens:
        raise RuntimeError(f"asked for {tokens} tokens, got {len(stream.arrivals)}")
    return stream


def send(url: str, requests: Sequence[Request]) -> Round:
    """Send the requests at once. The clock starts when all are connected."""
    address = urlsplit(url)
    exchanges = [Exchange(memoryview(http_request(address.netloc, request.body))) for request in requests]
    with selectors.DefaultSelector() as selector, contextlib.ExitStack() as connections:
        for exchange in exchanges:
            connection = connections.enter_context(socket.create_connection((address.hostname, address.port or 80)))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setblocking(False)
            selector.register(connection, selectors.EVENT_WRITE, (connection, exchange))
        start = time.monotonic()
        transfer(selector)
    pairs = zip(exchanges, requests, strict=True)
    return Round(start, [parse(exchange.pieces, exchange.times, request.tokens) for exchange, request in pairs])
