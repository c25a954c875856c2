"""Runs the binary as a user does: with any command line, a clean environment and a log that tests can read."""

import contextlib
import json
import os
import socket
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx

from reference.pictures import data_url, picture
from reference.server import BINARY, Server, free_port
from tests.support.checkpoints import FAMILIES

# Only a hang reaches this, however busy the machine is. A test that bounds work counts it, or measures CPU time.
LIMIT_SECONDS = 600
PORT = "{port}"  # This stands for a free port, in an argument or a variable.
CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]


def recorded(name, family="idefics3"):
    """A conversation with the prompt and the answer that `transformers` gives."""
    cases = json.loads((FAMILIES / family / "cases.json").read_text())["cases"]
    return next(case for case in cases if case["name"] == name)


def answer_ids(case):
    return [step["token"] for step in case["steps"]]


# The picture and the question of the recorded case "one picture".
PICTURE = picture(1, 64, 48)
PICTURE_URL = data_url(PICTURE)
PICTURE_PART = {"type": "image_url", "image_url": {"url": PICTURE_URL}}
QUESTION = "What is in the picture?"


def environment(variables):
    """Only two variables are inherited, because a shell's HOSTNAME would open a TGI launch to the network."""
    inherited = {name: os.environ[name] for name in ["PATH", "TAPETUM_CPU"] if name in os.environ}
    defaults = {"HOME": tempfile.gettempdir(), "HF_HUB_OFFLINE": "1"}
    given = {name: str(value) for name, value in variables.items()}
    return inherited | defaults | given


def run(*arguments, env=None, stdin="", program=BINARY, seconds=LIMIT_SECONDS):
    return subprocess.run(
        [program, *map(str, arguments)],
        env=environment(env or {}),
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        timeout=seconds,
    )


def failure(result):
    """The one line with which a command gave up."""
    assert result.returncode == 1, result
    assert result.stdout == ""
    assert "panicked" not in result.stderr
    lines = [line for line in result.stderr.splitlines() if " WARN " not in line and " INFO " not in line]
    assert len(lines) == 1 and lines[0].startswith("error: "), result.stderr
    return lines[0]


def wait_for(condition):
    deadline = time.monotonic() + LIMIT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)


@dataclass
class Launched(Server):
    log_file: Path

    @property
    def log(self):
        return self.log_file.read_text()

    def chat(self, messages=HELLO, **fields):
        return self.http.post(CHAT, json={"messages": messages, "max_tokens": 2} | fields)

    def templated(self, messages=HELLO, **fields):
        return ok(self.http.post("/chat_tokenize", json={"messages": messages} | fields))["templated_text"]


@contextlib.contextmanager
def launch(*arguments, env=None, program=BINARY, until="/health"):
    """Starts a server on a free port. That is given by `--port`, unless an argument or a variable contains PORT."""
    port = free_port()
    env = env or {}
    if not any(PORT in str(word) for word in [*arguments, *env.values()]):
        arguments = [*arguments, "--port", PORT]
    command = [program, *(str(word).replace(PORT, str(port)) for word in arguments)]
    env = environment({name: str(value).replace(PORT, str(port)) for name, value in env.items()})
    url = f"http://127.0.0.1:{port}"
    with (
        tempfile.NamedTemporaryFile() as log,
        httpx.Client(base_url=url, timeout=LIMIT_SECONDS, trust_env=False, verify=False) as http,
    ):
        process = subprocess.Popen(command, stdout=log, stderr=log, env=env)
        server = Launched(url, http, process, Path(log.name))

        def is_up():
            assert server.process.poll() is None, server.log
            try:
                return http.get(until).status_code == 200
            except httpx.TransportError:
                return False

        try:
            wait_for(is_up)
            yield server
        finally:
            server.process.kill()
            server.process.wait()


def ok(response):
    """The JSON of a reply that must have status 200."""
    assert response.status_code == 200, response.text
    return response.json()


def events(response):
    """The data of each server-sent event."""
    assert response.status_code == 200, response.text
    data = [line.removeprefix("data:").strip() for line in response.text.split("\n") if line.startswith("data:")]
    return [item if item == "[DONE]" else json.loads(item) for item in data]


@contextlib.contextmanager
def unfinished_request(server, path, body):
    """A request that the server has admitted. Calling what is yielded sends its body, and returns the whole reply."""
    content = json.dumps(body).encode()
    address = httpx.URL(server.url)
    head = f"POST {path} HTTP/1.1\r\nHost: {address.host}\r\nContent-Length: {len(content)}\r\n"
    with socket.create_connection((address.host, address.port), LIMIT_SECONDS) as link, link.makefile("rb") as reply:
        link.sendall(f"{head}Expect: 100-continue\r\nConnection: close\r\n\r\n".encode())
        assert reply.readline().startswith(b"HTTP/1.1 100")
        assert reply.readline() == b"\r\n"

        def finish():
            link.sendall(content)
            return reply.read().decode()

        yield finish
