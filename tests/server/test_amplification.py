"""Small requests that would multiply into great work or memory are refused, and the server goes on."""

import json
import re
from pathlib import Path

import pytest

from tests.support.checkpoints import TINY
from tests.support.launch import CHAT, launch, ok, wait_for
from tests.support.openai_api import TEXT, chat, refusal
from tests.support.probes import connect, metric

COMPLETIONS = "/v1/completions"


def nested(depth, schema):
    return schema if depth == 0 else {"items": nested(depth - 1, schema)}


@pytest.mark.parametrize(
    "route, body, named",
    [
        (CHAT, {"guided_json": json.dumps(nested(120, {"$ref": "#", "properties": {}}))}, "guided_json"),
        (CHAT, {"use_beam_search": True, "n": 2, "stop_token_ids": list(range(400))}, "stop_token_ids"),
        (COMPLETIONS, {"prompt": ["a"] * 200, "cache_salt": "s" * 100_000}, "cache_salt"),
        (COMPLETIONS, {"prompt": ["a"] * 200, "n": 100}, "answers"),
        (COMPLETIONS, {"prompt": [5] * 900, "n": 128, "max_tokens": 1, "prompt_logprobs": 20}, "log-probabilities"),
    ],
)
def test_refused_by_name(tiny, route, body, named):
    assert named in json.dumps(refusal(tiny, route, **body))
    assert chat(tiny).usage.completion_tokens > 0


def test_a_schema_that_merges_itself_ends(tiny):
    schema = nested(40, {"$ref": "#", "properties": {}})
    reply = tiny.http.post(CHAT, json={"messages": TEXT, "max_tokens": 2, "guided_json": schema})
    assert reply.status_code in (200, 400)
    assert chat(tiny).usage.completion_tokens > 0


def peak_bytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+) kB", status)[1]) << 10


def test_a_large_reply_takes_little_more_memory_than_its_text():
    """The same answers are first made without log-probabilities, so that the KV cache has already been touched."""
    body = {"messages": TEXT, "n": 64, "max_tokens": 300, "ignore_eos": True}
    with launch("serve", TINY) as server:
        assert server.http.post(CHAT, json=body).status_code == 200
        before = peak_bytes(server)
        reply = server.http.post(CHAT, json=body | {"logprobs": True, "top_logprobs": 20})
        assert len(reply.content) > 20e6
        assert peak_bytes(server) - before < 2 * len(reply.content)


SCORED = {"messages": TEXT, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
# Replies may then take 1 MB.
LITTLE_MEMORY = ["--max-body-bytes", "1M", "--max-waiting-bytes", "4M"]


def test_a_reply_that_does_not_fit_is_refused_but_may_be_streamed():
    large = SCORED | {"n": 8, "max_tokens": 200}
    with launch("serve", TINY, *LITTLE_MEMORY) as server:
        refused = server.http.post(CHAT, json=large)
        assert refused.status_code == 400 and "lower `n`, `max_tokens`" in refused.text
        streamed = server.http.post(CHAT, json=large | {"stream": True})
        assert len(streamed.content) > 2e6 and "--max-waiting-bytes" not in streamed.text
        assert len(server.http.post(CHAT, json=large | {"n": 2}).content) > 4e5


@pytest.mark.parametrize(
    "route, body, is_sure",
    [
        (CHAT, SCORED | {"n": 8, "max_tokens": 200}, True),
        (CHAT, SCORED | {"n": 8, "max_tokens": 200, "min_tokens": 200, "ignore_eos": False}, True),
        (COMPLETIONS, {"prompt": ["a"] * 64, "max_tokens": 500, "ignore_eos": True}, True),
        (CHAT, SCORED | {"n": 8, "max_tokens": 200, "stop": "This text never comes."}, False),
    ],
)
def test_a_reply_that_can_never_fit_is_refused_as_soon_as_that_is_sure(route, body, is_sure):
    with launch("serve", TINY, *LITTLE_MEMORY) as server:
        refused = server.http.post(route, json=body)
        assert refused.status_code == 400 and "--max-waiting-bytes" in refused.text
        wait_for(lambda: "generated=" in server.log)
        assert (set(re.findall(r"generated=(\d+)", server.log)) == {"0"}) == is_sure


def test_a_stream_of_many_prompts_starts_before_all_have_begun():
    """The prompts run one at a time, so the last begins after 229,500 steps."""
    body = {"prompt": ["a"] * 256, "max_tokens": 900, "ignore_eos": True, "stream": True}
    with (
        launch("serve", TINY, "--max-num-seqs", 1, *LITTLE_MEMORY) as server,
        server.http.stream("POST", COMPLETIONS, json=body) as reply,
    ):
        assert reply.status_code == 200
        lines = reply.iter_lines()
        assert json.loads(next(lines).removeprefix("data:"))["choices"]
        assert metric(server, "iteration_tokens_total_count") < 255 * 900


def test_a_stream_that_is_never_read_is_ended_and_gives_its_memory_back():
    unread = SCORED | {"n": 64, "max_tokens": 900, "stream": True}
    medium = SCORED | {"n": 2, "max_tokens": 200}
    with launch("serve", TINY, *LITTLE_MEMORY, "--body-timeout", 1) as server, connect(server, unread):
        ok(server.chat())
        wait_for(lambda: 'finish="abort"' in server.log or "finish=abort" in server.log)
        assert all(int(count) < 64 * 900 / 4 for count in re.findall(r"generated=(\d+)", server.log))
        ok(server.http.post(CHAT, json=medium))


def test_the_prompts_of_a_request_share_its_lists():
    """A copy of any one of them for each prompt would take more than 60 MB."""
    body = {"prompt": ["a"] * 256, "max_tokens": 4, "ignore_eos": True}
    lists = {
        "bad_words": [f"{number} is a long phrase that no answer may have" for number in range(1000)],
        "allowed_token_ids": [5, 6] * 100_000,
        "prediction": {"type": "content", "content": "copy " * 50_000},
    }
    with launch("serve", TINY) as server:
        ok(server.http.post(COMPLETIONS, json=body))
        before = peak_bytes(server)
        ok(server.http.post(COMPLETIONS, json=body | lists))
        assert peak_bytes(server) - before < 50e6
