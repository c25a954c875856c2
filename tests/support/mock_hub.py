"""A model hub on loopback that serves the tiny checkpoint, and can be told to fail."""

import contextlib
import functools
import hashlib
import json
import math
import re
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from tests.support.checkpoints import TINY
from tests.support.launch import run
from tests.support.loopback import serving

NAME = "some/tiny"
OLD_NAME = "former/tiny"
COMMIT = "c0ffee" + "0" * 34
WEIGHTS = "model.safetensors"
SIGNATURE = "s1gnature"
ANY_FILE = "*"
ASK = ["Hello", "--max-tokens", 4]


@dataclass
class Status:
    code: int
    headers: dict = field(default_factory=dict)


@dataclass
class Cut:
    """The reply ends after this many bytes of its body, once `then` has returned."""

    length: int
    then: Callable = lambda: None


@dataclass
class Body:
    """The reply has other bytes than those that the hub has described."""

    content: bytes


class HangUp:
    """The connection closes with no reply."""


@dataclass
class Rule:
    file: str
    method: str | None
    fault: Status | Cut | Body | HangUp
    times: float


def etag_of(file, content):
    """The object id that Git LFS gives to weights, or that git gives to a small file."""
    if file.endswith(".safetensors"):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def not_found(self, code, headers=None):
        if self.server.has_error_codes:
            self.answer(404, {"X-Error-Code": code} | (headers or {}))
        else:
            self.answer(404)

    def list_files(self):
        if not self.server.has_listing:
            return self.answer(404)
        listing = {"sha": self.server.commit, "siblings": [{"rfilename": file} for file in self.server.files]}
        self.answer(200, body=json.dumps(listing).encode())

    @property
    def is_storage(self):
        """The hub redirects requests for weights to its storage, which is this server under another name."""
        return self.headers["Host"].startswith("localhost")

    def is_authorized(self):
        token = self.server.token
        if not token:
            return True
        # The storage takes no token.
        expected = None if self.is_storage else f"Bearer {token}"
        return self.headers["Authorization"] == expected

    def range_start(self):
        if not self.server.has_ranges:
            return 0
        asked = self.headers.get("Range", "bytes=0-")
        return int(re.fullmatch(r"bytes=(\d+)-", asked)[1])

    def do_GET(self):
        hub = self.server
        path = urlsplit(self.path).path
        if path.startswith(f"/api/models/{NAME}/revision/"):
            return self.list_files()
        name, revision, file = re.fullmatch("/(.+)/resolve/([^/]+)/(.+)", path).groups()
        start = self.range_start()
        hub.requests.append((file, self.command, start))
        is_redirected = file.endswith(".safetensors") and file in hub.files and not self.is_storage
        # The body of weights comes from the storage, and so do its faults.
        fault = None if is_redirected and self.command == "GET" else hub.take_fault(file, self.command)
        if isinstance(fault, HangUp):
            return None
        if isinstance(fault, Status):
            return self.answer(fault.code, fault.headers)

        if name == OLD_NAME:
            return self.answer(307, {"Location": path.replace(OLD_NAME, NAME)})
        # The hub answers for a name that it does not know as it does for a private one.
        if name != NAME or not self.is_authorized():
            return self.answer(401)
        if revision not in ["main", "v2", hub.commit]:
            return self.not_found("RevisionNotFound")
        if file not in hub.files:
            return self.not_found("EntryNotFound", {"X-Repo-Commit": hub.commit})

        whole = hub.files[file]
        etag = hub.etag or f'"{etag_of(file, whole)}"'
        if is_redirected:
            linked = {"X-Repo-Commit": hub.commit, "X-Linked-Etag": etag, "X-Linked-Size": len(whole)}
            location = f"http://localhost:{hub.server_port}{path}?Signature={SIGNATURE}"
            return self.answer(302, linked | {"Location": location})
        # As on some mirrors, only HEAD describes a file.
        if self.command == "HEAD":
            return self.answer(200, {"X-Repo-Commit": hub.commit, "ETag": f"W/{etag}", "Content-Length": len(whole)})
        self.send_file(whole, start, fault)

    do_HEAD = do_GET

    def send_file(self, content, start, fault):
        if isinstance(fault, Body):
            content = fault.content
        body = content[start:]
        status = 206 if start else 200
        if isinstance(fault, Cut):
            self.answer(status, {"Content-Length": len(body)}, body[: fault.length])
            fault.then()
        else:
            self.answer(status, body=body)


class Hub(ThreadingHTTPServer):
    commit = COMMIT
    token = None
    etag = None
    has_ranges = True
    # Mirrors may lack these two.
    has_error_codes = True
    has_listing = True

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = {path.name: path.read_bytes() for path in TINY.iterdir()}
        self.files |= dict.fromkeys(["README.md", "pytorch_model.bin", "onnx/model.onnx"], b"not needed")
        self.requests = []
        self.rules = []
        self.cache = home / "hub"
        self.folder = self.cache / "models--some--tiny"
        self.snapshot = self.folder / "snapshots" / COMMIT
        self.url = f"http://127.0.0.1:{self.server_port}"
        # One retry keeps the tests in which tapetum gives up short.
        self.env = {"HF_ENDPOINT": self.url, "HF_HOME": home, "HF_HUB_OFFLINE": "0", "TAPETUM_HUB_RETRIES": 1}

    def fail(self, file, fault, method=None, times=math.inf):
        self.rules.append(Rule(file, method, fault, times))

    def heal(self):
        self.rules.clear()
        self.requests.clear()

    def take_fault(self, file, method):
        for rule in self.rules:
            if rule.file in (file, ANY_FILE) and rule.method in (method, None) and rule.times > 0:
                rule.times -= 1
                return rule.fault
        return None

    def fetched(self):
        return {file for file, _, _ in self.requests if file in self.files}

    def blob(self, file):
        return self.folder / "blobs" / etag_of(file, self.files[file])

    def ask(self, *flags, name=NAME, **env):
        return run("run", name, *ASK, *flags, env=self.env | env)


def mock_hub(home):
    return serving(Hub(home))


@contextlib.contextmanager
def dead_endpoint():
    """Yields the URL of a port that is reserved, and on which nothing listens."""
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unheard.getsockname()[1]}"


@functools.cache
def tiny_answer():
    """What the hub's files give when they are read from a folder."""
    result = run("run", TINY, *ASK)
    assert result.returncode == 0 and result.stdout.strip()
    return result.stdout
