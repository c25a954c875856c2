"""Ways to reach a server below its clients: a bare socket, its metrics, and its process."""

import json
import os
import re
import socket
from pathlib import Path

from tests.support.launch import LIMIT_SECONDS
from tests.support.pictures import CHAT


def connect(server, body, declared=None):
    """Sends a chat request and reads nothing."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(LIMIT_SECONDS)
    client.connect(("127.0.0.1", server.http.base_url.port))
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {declared or len(data)}\r\n\r\n"
    client.sendall(head.encode() + data)
    return client


def metric(server, name):
    return sum(map(float, re.findall(rf"^vllm:{name}\{{.*\}} (\S+)$", server.http.get("/metrics").text, re.M)))


def cpu_seconds(server):
    """The CPU time of all of a server's threads so far. Unlike elapsed time, it leaves out other programs' turns."""
    fields = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()
    user_ticks, system_ticks = map(int, fields[11:13])
    return (user_ticks + system_ticks) / os.sysconf("SC_CLK_TCK")
