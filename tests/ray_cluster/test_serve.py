"""The Ray Serve application."""

import json
import re
import socket

import httpx
import pytest
from ray import serve

from reference.pictures import data_url, picture
from tapetum.ray.serve import build_app
from tests.support.checkpoints import TINY
from tests.support.launch import (
    CHAT,
    HELLO,
    LIMIT_SECONDS,
    PICTURE_PART,
    PICTURE_URL,
    QUESTION,
    answer_ids,
    events,
    ok,
    recorded,
    wait_for,
)

MAX_BODY_BYTES = 100_000
GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def http():
    flags = {"dtype": "float32", "api_key": "key", "threads": 1}
    app = build_app(TINY, num_gpus=1, num_replicas=2, max_body_bytes=MAX_BODY_BYTES, body_timeout=5, **flags)
    serve.start(proxy_location="HeadOnly")
    serve.run(app, route_prefix="/vision")
    headers = {"Authorization": "Bearer key"}
    with httpx.Client(
        base_url="http://127.0.0.1:8000/vision", headers=headers, timeout=LIMIT_SECONDS, trust_env=False
    ) as client:
        yield client


def about(part, question=QUESTION):
    return [{"role": "user", "content": [part, {"type": "text", "text": question}]}]


def counted(http, series, url):
    """A metric of the replica that has this picture. Any request is routed by its body."""
    page = http.request("GET", "/metrics", json={"url": url}).text
    return sum(map(float, re.findall(rf"^vllm:{series}.* (\S+)$", page, re.MULTILINE)))


def test_whole_and_streamed_answers_are_those_of_transformers(http):
    body = GREEDY | {"messages": about(PICTURE_PART)}
    expected = answer_ids(recorded("one picture"))
    assert ok(http.post(CHAT, json=body))["choices"][0]["token_ids"] == expected
    response = http.post(CHAT, json=body | {"stream": True})
    assert response.headers["content-type"] == "text/event-stream"
    *chunks, end = events(response)
    assert ([token for chunk in chunks for token in chunk["choices"][0]["token_ids"]], end) == (expected, "[DONE]")


def test_requests_about_one_picture_reach_the_replica_that_has_cached_it(http):
    urls = [data_url(picture(seed, 60, 40)) for seed in range(20, 38)]
    total = 0
    before = counted(http, "prompt_tokens_total", urls[0])
    for url in urls:
        part = {"type": "image_url", "image_url": {"url": url}}
        later = [{"role": "assistant", "content": "A box."}, *about(PICTURE_PART, "And this?")]
        raw = {"prompt": "<|im_start|>User:<image>Where?", "multi_modal_data": {"image": [url]}}
        replies = [
            http.post(CHAT, json=GREEDY | {"messages": about(part)}),
            http.post(CHAT, json=GREEDY | {"messages": about(part, "Why?") + later}),
            http.post("/v1/completions", json=raw),
            http.post("/v1/completions", json={"prompt": f"<|im_start|>User:![]({url})When?"}),
        ]
        hits = [ok(reply)["usage"]["prompt_tokens_details"]["cached_tokens"] > 0 for reply in replies]
        assert hits == [False, True, True, True]
        total += sum(reply.json()["usage"]["prompt_tokens"] for reply in replies)
    assert 0 < counted(http, "prompt_tokens_total", urls[0]) - before < total, "one replica took every picture"


def test_the_servers_limits_and_rules_of_access_hold(http, tmp_path):
    assert http.post(CHAT, json={"messages": HELLO}, headers={"Authorization": "Bearer other"}).status_code == 401
    assert http.post(CHAT, content=b"{").status_code == 400
    assert http.post(CHAT, content=b" " * 3 * MAX_BODY_BYTES).status_code == 413
    assert http.get("/no such route").status_code == 404
    picture(1, 9, 9).save(tmp_path / "private.png")
    response = http.post(CHAT, json={"messages": about({"image_url": (tmp_path / "private.png").as_uri()})})
    assert response.status_code == 400 and "--allowed-local-media-path" in response.text


def test_a_body_that_never_ends_is_given_up(http):
    with socket.create_connection((http.base_url.host, http.base_url.port), timeout=LIMIT_SECONDS) as client:
        client.sendall(f"POST /vision{CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100\r\n\r\n{{".encode())
        assert client.recv(12) == b"HTTP/1.1 408"


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_cancels_its_work(http, stream):
    aborted = 'request_success_total.*finished_reason="abort"'
    wait_for(lambda: not counted(http, "num_requests_running", PICTURE_URL))
    before = counted(http, aborted, PICTURE_URL)
    body = {"messages": about(PICTURE_PART), "n": 128, "ignore_eos": True, "stream": stream}
    if stream:
        with http.stream("POST", CHAT, json=body) as response:
            next(response.iter_lines())
    else:
        content = json.dumps(body).encode()
        head = f"POST /vision{CHAT} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer key\r\n"
        with socket.create_connection((http.base_url.host, http.base_url.port), timeout=LIMIT_SECONDS) as client:
            client.sendall(f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content)
            wait_for(lambda: counted(http, "num_requests_running", PICTURE_URL))
    wait_for(lambda: counted(http, aborted, PICTURE_URL) > before)
