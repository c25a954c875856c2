"""A request that is too large, too slow or abandoned costs only its sender."""

import json
import re
import select
import socket
import struct
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from bench.client import peak_resident_bytes
from reference.cases import ask, image, request_messages, text
from reference.server import serve
from tests.support.checkpoints import TINY
from tests.support.launch import CHAT, wait_for
from tests.support.pictures import PNG, blank, encode, messages, post, refusal
from tests.support.probes import PATIENT_FETCHES, connect, cpu_seconds, held_request, metric

QUICK_CPU_SECONDS = 10
# The default of --body-timeout is 120, so a reply within this time shows that the flag was obeyed.
BEFORE_DEFAULT_TIMEOUT_SECONDS = 100
HELLO = [{"role": "user", "content": [text("Hello")]}]
LIMITS = {
    "--max-body-bytes": 100_000,
    "--max-json-depth": 12,
    "--max-best-of": 3,
    "--max-client-batch-size": 3,
    "--max-stop-sequences": 3,
    "--max-logprobs": 3,
    "--limit-mm-per-prompt": 3,
    "--max-image-pixels": 10_000,
    "--max-input-tokens": 400,
    "--max-prompt-bytes": 5000,
}
# Far more work than any test waits for.
ENDLESS = {"messages": HELLO, "max_tokens": 2000, "n": 64, "ignore_eos": True}


@pytest.fixture(scope="module")
def strict():
    with serve(TINY, *[str(word) for pair in LIMITS.items() for word in pair]) as server:
        yield server


@pytest.fixture(scope="module")
def impatient():
    """It gets only requests that never end, since on a busy machine a sound one could miss its time-out too."""
    with serve(TINY, "--body-timeout", "5") as server:
        yield server


def is_idle(server):
    return not any(
        metric(server, name) for name in ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"]
    )


def has_reply(client):
    readable, _, _ = select.select([client], [], [], 0)
    return bool(readable)


def chat(**fields):
    return CHAT, {"messages": HELLO} | fields


def complete(prompt):
    return "/v1/completions", {"prompt": prompt}


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


# For each limit: a request at it, one over it, and what the error must name.
EDGES = {
    "body": (chat(user="x" * 99_000), chat(user="x" * 100_000), "--max-body-bytes"),
    "depth": (chat(unread=nested(11)), chat(unread=nested(12)), "--max-json-depth"),
    "choices": (chat(n=3), chat(n=4), r"\bn\b.*\b3\b"),
    "prompts": (complete(["a"] * 3), complete(["a"] * 4), r"prompt.*\b3\b"),
    "stops": (chat(stop=list("abc")), chat(stop=list("abcd")), r"stop.*\b3\b"),
    "logprobs": (chat(logprobs=True, top_logprobs=3), chat(logprobs=True, top_logprobs=4), r"top_logprobs.*\b3\b"),
    "pictures": (
        chat(messages=messages(*[encode(PNG)] * 3)),
        chat(messages=messages(*[encode(PNG)] * 4)),
        "--limit-mm-per-prompt",
    ),
    "pixels": (chat(messages=messages(blank(100, 100))), chat(messages=messages(blank(100, 101))), "100x101.*10000"),
    "tokens": (complete([9] * 400), complete([9] * 401), "--max-input-tokens"),
    "text": (complete("a"), complete("a" * 5001), "--max-prompt-bytes"),
}


@pytest.mark.parametrize("limit", EDGES)
def test_each_limit_holds_at_its_edge(strict, limit):
    (path, within), (_, over), named = EDGES[limit]
    before = cpu_seconds(strict)
    accepted, refused = (strict.http.post(path, json=body | {"max_tokens": 1}) for body in [within, over])
    assert accepted.status_code == 200, accepted.text
    assert re.search(named, refusal(refused, 413 if limit == "body" else 400))
    assert cpu_seconds(strict) - before < QUICK_CPU_SECONDS


def test_refusals_leave_a_running_answer_as_it_was(strict):
    def answer(salt):
        return ask(strict.http, HELLO, 300, top_logprobs=3, cache_salt=salt)

    alone = answer("alone")
    with ThreadPoolExecutor(1) as pool:
        beside = pool.submit(answer, "beside")
        while not beside.done():
            for _, (path, over), _ in EDGES.values():
                assert strict.http.post(path, json=over).status_code in [400, 413]
    assert beside.result() == alone


def test_a_body_is_refused_by_its_declared_length_before_it_is_sent(tiny):
    with connect(tiny, b"{", declared=70 << 20) as client:
        assert client.recv(12) == b"HTTP/1.1 413"


def test_a_body_of_undeclared_length_is_limited_too(strict):
    assert "--max-body-bytes" in refusal(strict.http.post(CHAT, content=iter([b" " * 60_000] * 3)), 413)


def test_a_body_that_never_ends_is_given_up_and_holds_nobody_up(strict, impatient):
    with connect(strict, b"{", declared=100) as client:
        assert post(strict, HELLO).status_code == 200
        assert not has_reply(client)
    with connect(impatient, b"{", declared=100) as client:
        client.settimeout(BEFORE_DEFAULT_TIMEOUT_SECONDS)
        assert client.recv(12) == b"HTTP/1.1 408"


def test_waiting_bodies_share_one_budget_and_give_it_back():
    body = json.dumps({"messages": HELLO, "max_tokens": 1}).encode().ljust(90_000)
    with serve(TINY, "--max-body-bytes", "100k", "--max-waiting-bytes", "300k") as server:

        def send():
            return server.http.post(CHAT, content=body)

        def is_refused_beside_an_unfinished_body():
            """A body counts twice until it is parsed, so one that is nearly whole leaves no room for another."""
            with connect(server, body[:-1], declared=len(body)):
                time.sleep(0.1)
                refused = send()
                if refused.status_code == 200:
                    return False  # The server had not yet read the unfinished one.
                assert refused.status_code == 503 and "--max-waiting-bytes" in refused.text
                assert server.http.post(CHAT, json={"messages": HELLO, "max_tokens": 1}).status_code == 200
                return True

        assert [send().status_code for _ in range(5)] == [200] * 5
        wait_for(is_refused_beside_an_unfinished_body)
        wait_for(lambda: send().status_code == 200)


def test_many_long_prompts_take_the_memory_of_a_few():
    def growth(clients):
        with serve(TINY) as server, ThreadPoolExecutor(clients) as pool:
            before = peak_resident_bytes(server.process.pid)
            body = {"prompt": "word " * 40_000}
            replies = pool.map(lambda _: server.http.post("/v1/completions", json=body), range(clients))
            assert {reply.status_code for reply in replies} == {400}
            return peak_resident_bytes(server.process.pid) - before

    assert growth(16) < 4 * growth(1)


@pytest.mark.parametrize(
    ("path", "marker", "body"),
    [
        ("/v1/completions", "<image>", lambda run: {"prompt": run * 20, "multi_modal_data": {"image": [encode(PNG)]}}),
        (CHAT, "a![](b)", lambda run: {"messages": [{"role": "user", "content": run}] * 20}),
    ],
)
def test_countless_picture_markers_take_no_more_memory_than_text(path, marker, body):
    def growth(word):
        with serve(TINY, "--dialect", "tgi") as server:
            before = peak_resident_bytes(server.process.pid)
            assert server.http.post(path, json=body(word * 90_000)).status_code == 422
            return peak_resident_bytes(server.process.pid) - before

    assert growth(marker) < 1.5 * growth("x" * len(marker))


@pytest.mark.parametrize("most", [12, 127])
def test_a_schema_in_a_string_nests_as_deeply_as_the_flag_allows(most):
    def schema(depth, innermost="{}"):
        return '{"items":' * (depth - 1) + innermost + "}" * (depth - 1)

    with serve(TINY, "--max-json-depth", str(most)) as server:
        assert post(server, HELLO, guided_json=schema(most)).status_code == 200
        merging = schema(most - 1, '{"$ref": "#", "properties": {}}')
        assert post(server, HELLO, guided_json=merging).status_code in [200, 400]
        assert "guided_json" in refusal(post(server, HELLO, guided_json=schema(most + 1)))
        body = {"inputs": "a", "parameters": {"grammar": {"type": "json", "value": schema(most + 1)}}}
        assert server.http.post("/generate", json=body).status_code == 422


def test_headers_that_never_end_are_given_up(impatient):
    address = ("127.0.0.1", impatient.http.base_url.port)
    with socket.create_connection(address, timeout=BEFORE_DEFAULT_TIMEOUT_SECONDS) as client:
        client.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: local".encode())
        assert client.recv(12) in [b"", b"HTTP/1.1 408"]


def test_pixels_are_refused_by_the_header(tiny):
    header = b"IHDR" + struct.pack(">II", 13_500, 13_500) + PNG[24:29]
    huge = PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]
    assert re.search("picture 1 is 13500x13500.*180000000", refusal(post(tiny, messages(encode(huge)))))


@pytest.mark.parametrize("depth", [100, 100_000])
def test_any_depth_of_nesting_names_the_limit(tiny, depth):
    body = '{"messages": ' + "[" * depth + "]" * depth + "}"
    assert "--max-json-depth" in refusal(tiny.http.post(CHAT, content=body))


def test_size_settings_cannot_make_a_small_request_costly_to_refuse():
    with serve(TINY) as server:
        before = peak_resident_bytes(server.process.pid)
        response = post(server, messages(*[encode(PNG)] * 2), mm_processor_kwargs={"size": {"longest_edge": 1 << 30}})
        assert response.status_code == 400
        assert peak_resident_bytes(server.process.pid) - before < 64 << 20


def test_a_body_as_windows_saves_it_reads_like_a_clean_one(tiny):
    clean = json.dumps({"messages": HELLO, "max_tokens": 5, "temperature": 0}, indent=2)
    saved = "\ufeff\r\n" + clean.replace("\n", "\r\n") + "\r\n\r\n"
    first, second = (tiny.http.post(CHAT, content=body).json()["choices"] for body in [clean, saved])
    assert first == second
    assert "UTF-8" in refusal(tiny.http.post(CHAT, content=clean.encode("utf-16")))


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_work(tiny, stream):
    before = metric(tiny, "generation_tokens_total")
    with connect(tiny, ENDLESS | {"stream": stream}):
        wait_for(lambda: metric(tiny, "num_requests_running"))
    wait_for(lambda: is_idle(tiny))
    assert metric(tiny, "generation_tokens_total") - before < ENDLESS["n"] * ENDLESS["max_tokens"] / 2


def test_a_client_that_leaves_the_queue_frees_its_place():
    """With more places, the second request would get its share of them at once."""
    with serve(TINY, "--max-num-seqs", "1") as server, connect(server, ENDLESS):
        wait_for(lambda: metric(server, "num_requests_running") == 64)
        with connect(server, ENDLESS):
            wait_for(lambda: metric(server, "num_requests_waiting"))
        wait_for(lambda: not metric(server, "num_requests_waiting"))
        assert metric(server, "num_requests_running") == 64


def test_a_client_that_leaves_in_the_middle_of_a_picture_frees_its_work(smol):
    """With real weights, the tiles are nearly all of the work. This picture has 65, and the limit is that of 20."""
    before = cpu_seconds(smol)
    assert post(smol, messages(blank(300, 300))).status_code == 200
    cpu_seconds_per_tile = cpu_seconds(smol) - before

    before = cpu_seconds(smol)
    conversation = request_messages([{"role": "user", "content": [image(8, 300, 300), text("What is it?")]}])
    with connect(smol, {"messages": conversation, "mm_processor_kwargs": {"size": {"longest_edge": 4096}}}):
        wait_for(lambda: not is_idle(smol))
        assert post(smol, HELLO).status_code == 200
    wait_for(lambda: is_idle(smol))
    assert cpu_seconds(smol) - before < 20 * cpu_seconds_per_tile


def test_a_client_that_stops_reading_holds_nobody_up(tiny):
    alone = ask(tiny.http, HELLO, 20)
    before = metric(tiny, "generation_tokens_total")
    with connect(tiny, ENDLESS | {"stream": True, "logprobs": True, "top_logprobs": 20}):
        counts = [before]

        def has_stalled():
            time.sleep(0.3)
            counts.append(metric(tiny, "generation_tokens_total"))
            return counts[-1] == counts[-2] > before

        wait_for(has_stalled)
        assert ask(tiny.http, HELLO, 20) == alone
    wait_for(lambda: is_idle(tiny))


@pytest.mark.parametrize(
    ("flags", "status"),
    [
        (["--max-concurrent-requests", "2"], 503),
        (["--max-num-seqs", "1", "--max-num-queued-reqs", "1"], 503),
        (["--max-concurrent-requests", "2", "--dialect", "tgi"], 429),
    ],
)
def test_overload_is_refused_at_once_and_passes(flags, status):
    with serve(TINY, *flags, *PATIENT_FETCHES) as server:
        with held_request(server), held_request(server):
            assert post(server, HELLO).status_code == status
            assert "overloaded" in post(server, HELLO).text
            assert server.http.get("/health").status_code == 200
        wait_for(lambda: post(server, HELLO).status_code == 200)
