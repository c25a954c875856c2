"""A Ray Serve application that answers the HTTP API from many engines."""

import asyncio
import hashlib
import ipaddress
import os
import re
import uuid
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias
from urllib.parse import quote

from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from tapetum import _native
from tapetum._flags import to_flags
from tapetum._runner import window_size
from tapetum.ray._resources import engine_keywords

__all__ = ["build_app"]

_Headers: TypeAlias = list[tuple[str, str]]
_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
# This finds a picture's source in chat, responses or `multi_modal_data`, or in `![](source)`. A body is not parsed
# here: it may be large or malformed, and a wrong guess costs only a miss in the caches.
_PICTURE = re.compile(rb'"(?:url|image_url|image)"\s*:[\s\[]*"([^"]+)|!\[\]\(([^)"]+)')


def _routing_key(body: bytes) -> str:
    """The first picture stays the same as a conversation grows. Requests with none are spread at random."""
    found = _PICTURE.search(body)
    if found is None:
        return uuid.uuid4().hex
    source = (found[1] or found[2]).replace(b"\\/", b"/")
    # A data URL and its bare base64 are the same picture.
    _, _, content = source.rpartition(b";base64,")
    return hashlib.sha256(content).hexdigest()


def _forwarded_headers(request: Request, checks_every_host: bool) -> _Headers:
    """The engine checks `Host` as a server on loopback does, so it is renamed if the request came another way."""
    address, _ = request.scope["server"]
    if checks_every_host or ipaddress.ip_address(address).is_loopback:
        return request.headers.items()
    return [("x-forwarded-host" if name == "host" else name, value) for name, value in request.headers.items()]


class _Replica:
    """One engine, behind the server's routes."""

    def __init__(self, flags: list[str], window: int) -> None:
        self._routes = _native.Routes(flags)
        self._waiters = ThreadPoolExecutor(window, thread_name_prefix="tapetum")

    async def answer(
        self, method: str, path: str, body: bytes, headers: _Headers
    ) -> AsyncIterator[tuple[int, _Headers] | bytes]:
        """Gives the status with the headers, and then the pieces of the body."""
        loop = asyncio.get_running_loop()
        reply = self._routes.request(method, path, headers, body)
        try:
            yield await loop.run_in_executor(self._waiters, reply.head)
            while (piece := await loop.run_in_executor(self._waiters, reply.read)) is not None:
                yield piece
        finally:
            reply.cancel()

    async def check_health(self) -> None:
        """Serve replaces a replica that raises here."""
        reply = self._routes.request("GET", "/health", [], b"")
        status, _ = await asyncio.to_thread(reply.head)
        if status != 200:
            raise RuntimeError("the engine has stopped")


class _Ingress:
    """Sends each request to the replica that has its picture."""

    def __init__(self, replicas: Any, max_body_bytes: int, body_timeout: float, checks_every_host: bool) -> None:
        self._replicas = replicas
        self._max_body_bytes = max_body_bytes
        self._body_timeout = body_timeout
        self._checks_every_host = checks_every_host

    async def _read(self, request: Request) -> bytes:
        body = bytearray()
        async for piece in request.stream():
            # One byte too many is enough for the engine to refuse the body.
            body += piece[: self._max_body_bytes + 1 - len(body)]
        return bytes(body)

    async def __call__(self, request: Request) -> Response:
        try:
            content = await asyncio.wait_for(self._read(request), self._body_timeout)
        except asyncio.TimeoutError:
            message = f"the body took more than {self._body_timeout:g}s to arrive (--body-timeout)"
            error = {"message": message, "type": "RequestTimeoutError", "param": None, "code": 408}
            return JSONResponse({"error": error}, 408, {"connection": "close"})
        path = request.scope["path"].removeprefix(request.scope["root_path"])
        replica = self._replicas.options(stream=True, session_id=_routing_key(content))
        forwarded = _forwarded_headers(request, self._checks_every_host)
        reply = replica.answer.remote(request.method, quote(path or "/"), content, forwarded)
        status, headers = await anext(reply)
        response = StreamingResponse(reply, status)
        response.raw_headers = [(name.encode(), value.encode()) for name, value in headers]
        return response


def build_app(
    model: str | os.PathLike[str],
    *,
    num_gpus: float,
    num_cpus: int = 1,
    num_replicas: int = 1,
    max_body_bytes: int = 64 << 20,
    body_timeout: float = 120,
    **flags: Any,
) -> serve.Application:
    """The routes of `tapetum serve`, with its flags as keywords and its limits and rules of access.

    Each of `num_replicas` actors has one engine, `num_gpus` and `num_cpus`. Requests whose first picture is the same go
    to the same one, unless it is full.
    """
    keywords = engine_keywords(model, num_gpus, num_cpus, flags)
    keywords |= {"max_body_bytes": max_body_bytes, "body_timeout": body_timeout}
    window = window_size(keywords)
    replicas = serve.deployment(
        _Replica,
        name="Engine",
        num_replicas=num_replicas,
        ray_actor_options={"num_gpus": num_gpus, "num_cpus": num_cpus},
        max_ongoing_requests=window,
        request_router_config={"request_router_class": _ROUTER},
    )
    ingress = serve.deployment(
        _Ingress,
        name="Ingress",
        num_replicas=num_replicas,
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=window,
        max_queued_requests=window * num_replicas,
    )
    engines = replicas.bind(to_flags(keywords), window)
    checks_every_host = bool(flags.get("allowed_hosts"))
    return ingress.bind(engines, max_body_bytes, float(body_timeout), checks_every_host)
