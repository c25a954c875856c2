"""Requests that wait for their body, their model or a picture host hold no thread, and nobody up."""

import contextlib
import json
import os
import re
import resource
import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from reference.server import BINARY
from tests.support.checkpoints import TINY
from tests.support.launch import CHAT, HELLO, LIMIT_SECONDS, failure, launch, ok, run, unfinished_request, wait_for
from tests.support.mock_hub import NAME, WEIGHTS, Cut, mock_hub
from tests.support.probes import PATIENT_FETCHES, connect, held_request

LOBBY = 1024
SHORT = {"messages": HELLO, "max_tokens": 1}


def arrivals(server):
    return float(re.search(r"^tgi_request_count (\S+)$", server.http.get("/metrics").text, re.MULTILINE)[1])


def thread_count(server):
    return len(os.listdir(f"/proc/{server.process.pid}/task"))


def write_models(folder, **sources):
    for name, source in sources.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"name": name, "parameters": {"model": str(source)}}))


@pytest.fixture
def many_files():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(before[0], 2 * LOBBY), before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_uploads_that_never_come_are_bounded_and_hold_no_place(many_files):
    extra = 20
    with launch("serve", TINY, "--max-concurrent-requests", 1) as server, contextlib.ExitStack() as stack:
        head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100\r\nExpect: 100-continue\r\n\r\n"
        uploads = []
        for _ in range(LOBBY + extra):
            upload = stack.enter_context(
                socket.create_connection(("127.0.0.1", server.http.base_url.port), LIMIT_SECONDS)
            )
            upload.sendall(head.encode())
            assert upload.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
            uploads.append(upload)
        ok(server.chat())

        # The oldest have made room for the later ones, and for the chat.
        assert {upload.recv(12) for upload in uploads[: extra + 1]} == {b"HTTP/1.1 503"}
        others = select.poll()
        for upload in uploads[extra + 1 :]:
            others.register(upload, select.POLLIN)
        assert others.poll(0) == []


def test_a_request_is_counted_when_it_arrives():
    with launch("serve", TINY) as server, unfinished_request(server, CHAT, SHORT) as finish:
        assert arrivals(server) == 1
        assert finish().startswith("HTTP/1.1 200")
        assert server.chat(top_p=7).status_code == 400
        ok(server.http.post("/tokenize", json={"prompt": "a"}))
        assert arrivals(server) == 2


def test_a_slow_download_stalls_no_other_model(tmp_path):
    waiters = 100
    is_stalled = threading.Event()
    may_go_on = threading.Event()

    def stall():
        is_stalled.set()
        may_go_on.wait(LIMIT_SECONDS)

    write_models(tmp_path, slow=NAME, loaded=TINY, later=TINY)
    flags = ["--models-path", tmp_path, "--max-batch-total-tokens", 4096, "--max-concurrent-requests", waiters]
    with mock_hub(tmp_path) as hub, launch(*flags, env=hub.env) as server, contextlib.ExitStack() as stack:
        stack.callback(may_go_on.set)
        hub.fail(WEIGHTS, Cut(100, stall), "GET", times=1)
        ok(server.chat(model="loaded"))
        threads_before = thread_count(server)
        clients = [stack.enter_context(connect(server, SHORT | {"model": "slow"})) for _ in range(waiters)]
        assert is_stalled.wait(LIMIT_SECONDS)
        wait_for(lambda: arrivals(server) == waiters + 1)
        assert thread_count(server) < threads_before + waiters // 10

        ok(server.chat(model="loaded"))
        ok(server.chat(model="later"))
        may_go_on.set()
        assert {client.recv(12) for client in clients} == {b"HTTP/1.1 200"}
        assert server.log.count("loaded slow") == 1


def test_a_model_that_has_no_room_waits_for_a_busy_one(tmp_path):
    # A cache is only reserved, so planning for most of the memory does not use it.
    advice = failure(run("run", TINY, "Hello", "--max-batch-total-tokens", "900g"))
    most = int(re.search(r"--max-batch-total-tokens (\d+)", advice)[1])
    write_models(tmp_path, busy=TINY, other=TINY)
    flags = ["--models-path", tmp_path, "--max-batch-total-tokens", most * 6 // 10, *PATIENT_FETCHES]
    with ThreadPoolExecutor() as pool, launch(*flags) as server:
        with held_request(server, model="busy"):
            waiting = pool.submit(server.chat, model="other")
            wait_for(lambda: "other waits for room" in server.log)
            ok(server.chat(model="busy"))
            assert not waiting.done()
        ok(waiting.result())
        assert re.findall(r"unloading (\w+)", server.log) == ["busy"]


def test_models_that_wait_for_room_leave_the_threads_to_requests(tmp_path):
    """Under this limit on addresses, only four threads prepare requests."""
    limited = ["-c", f'ulimit -v {2 << 20} && exec "$0" "$@"', BINARY]
    advice = failure(run(*limited, "run", TINY, "Hello", "--max-batch-total-tokens", "900g", program="sh"))
    most = int(re.search(r"--max-batch-total-tokens (\d+)", advice)[1])
    others = [f"other{number}" for number in range(5)]
    write_models(tmp_path, **dict.fromkeys(["busy", *others], TINY))
    flags = ["--models-path", tmp_path, "--max-batch-total-tokens", most * 6 // 10, *PATIENT_FETCHES]
    with launch(*limited, *flags, program="sh") as server, contextlib.ExitStack() as stack:
        with held_request(server, model="busy"):
            clients = [stack.enter_context(connect(server, SHORT | {"model": name})) for name in others]
            wait_for(lambda: "waits for room" in server.log and arrivals(server) == 1 + len(others))
            ok(server.chat(model="busy"))
            assert "unloading" not in server.log
        assert {client.recv(12) for client in clients} == {b"HTTP/1.1 200"}


def test_requests_that_wait_for_a_picture_host_take_no_thread(many_files):
    with launch("serve", TINY, *PATIENT_FETCHES) as server, contextlib.ExitStack() as stack:
        ok(server.chat())
        before = thread_count(server)
        for _ in range(600):
            stack.enter_context(held_request(server))
        assert thread_count(server) < before + 20
        ok(server.chat())
