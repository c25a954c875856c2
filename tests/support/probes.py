"""Ways to reach a server below its clients: a bare socket, its metrics, and its process."""

import contextlib
import json
import os
import re
import socket
from pathlib import Path

from tests.support.launch import CHAT, LIMIT_SECONDS

PATIENT_FETCHES = ["--allowed-media-domains", "127.0.0.1", "--image-fetch-timeout", str(LIMIT_SECONDS)]


def connect(server, body, declared=None):
    """Sends a chat request and reads nothing. `declared` is a Content-Length to send in place of the true one."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(LIMIT_SECONDS)
    client.connect(("127.0.0.1", server.http.base_url.port))
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {declared or len(data)}\r\n\r\n"
    client.sendall(head.encode() + data)
    return client


@contextlib.contextmanager
def held_request(server, **fields):
    """A request that keeps its place and its model, as its picture never comes. The server needs PATIENT_FETCHES."""
    with socket.create_server(("127.0.0.1", 0)) as host:
        host.settimeout(LIMIT_SECONDS)
        part = {"type": "image_url", "image_url": {"url": f"http://127.0.0.1:{host.getsockname()[1]}/a.png"}}
        with connect(server, {"messages": [{"role": "user", "content": [part]}]} | fields), host.accept()[0]:
            yield


def metric(server, name):
    """The sum of one of vLLM's metrics over all of its labels."""
    page = server.http.get("/metrics").text
    values = re.findall(rf"^vllm:{name}\{{.*\}} (\S+)$", page, re.MULTILINE)
    return sum(map(float, values))


def cpu_seconds(server):
    """The CPU time of all of a server's threads so far. Unlike elapsed time, it leaves out other programs' turns."""
    stat = Path(f"/proc/{server.process.pid}/stat").read_text()
    fields = stat.rpartition(")")[2].split()  # These follow the program's name, which may contain spaces.
    user_ticks, system_ticks = map(int, fields[11:13])
    return (user_ticks + system_ticks) / os.sysconf("SC_CLK_TCK")
