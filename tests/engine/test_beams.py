"""Beam search, greedy search and prompt scores against `transformers`, as `reference.sampling` recorded them."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from reference.cases import request_messages
from reference.server import serve
from tests.support.checkpoints import TINY
from tests.support.launch import ok
from tests.support.openai_api import END, PROMPTS, SEARCHES

PAGE_TOKENS = 32


def body(search):
    messages = request_messages(PROMPTS[search["prompt"]]["messages"])
    return {"messages": messages, "temperature": 0, "return_token_ids": True} | search["fields"]


def post(server, route, request):
    return ok(server.http.post(route, json=request))


def answers(server, search):
    return [choice["token_ids"] for choice in post(server, "/v1/chat/completions", body(search))["choices"]]


def assert_scores(actual, prompt):
    assert actual[0] is None
    for entry, token, want in zip(actual[1:], prompt["token_ids"][1:], prompt["scores"], strict=True):
        assert set(entry) == {str(other) for other in [token, *want["top"]]}
        assert entry[str(token)]["logprob"] == pytest.approx(want["logprob"], abs=1e-3)
        assert abs(entry[str(token)]["rank"] - want["rank"]) <= 1  # Unlikely tokens lie close together.
        assert [entry[str(other)]["rank"] for other in want["top"]] == [1, 2]
        assert isinstance(entry[str(token)]["decoded_token"], str)


def test_the_record_has_beams_that_end_at_different_lengths():
    beams = [search["answers"] for search in SEARCHES.values() if search["fields"].get("use_beam_search")]
    assert sum(len({len(answer) for answer in found}) > 1 for found in beams) >= 8
    assert sum(any(answer[-1] == END for answer in found) for found in beams) >= 4


@pytest.mark.parametrize("name", SEARCHES)
def test_a_search_finds_what_generate_finds(tiny, name):
    search = SEARCHES[name]
    reply = post(tiny, "/v1/chat/completions", body(search))
    assert reply["prompt_token_ids"] == PROMPTS[search["prompt"]]["token_ids"]
    assert [choice["token_ids"] for choice in reply["choices"]] == search["answers"]
    ends = [END, *search["fields"].get("stop_token_ids", [])]
    reasons = ["stop" if answer[-1] in ends else "length" for answer in search["answers"]]
    assert [choice["finish_reason"] for choice in reply["choices"]] == reasons
    assert reply["usage"]["completion_tokens"] == sum(map(len, search["answers"]))


def test_completions_search_too(tiny):
    search = SEARCHES["text: best 2 of 6 beams"]
    request = {"prompt": PROMPTS["text"]["token_ids"], "return_token_ids": True} | search["fields"]
    assert [choice["token_ids"] for choice in post(tiny, "/v1/completions", request)["choices"]] == search["answers"]


def test_a_search_can_be_streamed(tiny):
    search = SEARCHES["picture: 4 beams"]
    streamed = [[] for _ in search["answers"]]
    for line in tiny.http.post("/v1/chat/completions", json=body(search) | {"stream": True}).iter_lines():
        for choice in json.loads(line.removeprefix("data: "))["choices"] if line.startswith("data: {") else []:
            streamed[choice["index"]] += choice["token_ids"]
    assert streamed == search["answers"]


def small_server(pages, *flags):
    limits = ["--max-batch-total-tokens", pages * PAGE_TOKENS, "--max-num-batched-tokens", 48]
    return serve(TINY, "--dtype", "float32", *limits, *flags)


@pytest.mark.parametrize("flags", [[], ["--no-enable-prefix-caching"]], ids=["cached", "uncached"])
def test_many_searches_at_once_in_a_small_cache(flags):
    with small_server(32, "--max-model-len", 128, *flags) as server, ThreadPoolExecutor(len(SEARCHES)) as pool:
        found = dict(zip(SEARCHES, pool.map(lambda search: answers(server, search), SEARCHES.values()), strict=True))
    assert found == {name: search["answers"] for name, search in SEARCHES.items()}


@pytest.mark.parametrize("fields", [{}, {"use_beam_search": True}], ids=["choices", "beams"])
def test_the_prompt_s_pages_are_shared(tiny, fields):
    """Twenty pages of prompt and three for each of four answers fit in forty pages; four copies would not."""
    prompt = [3 + index % 300 for index in range(20 * PAGE_TOKENS)]
    request = {"prompt": prompt, "n": 4, "temperature": 0, "max_tokens": 8} | fields
    with small_server(40, "--max-model-len", 1024) as server:
        choices = post(server, "/v1/completions", request)["choices"]
    assert choices == post(tiny, "/v1/completions", request)["choices"]


@pytest.mark.parametrize("name", PROMPTS)
@pytest.mark.parametrize("fields", [{}, {"n": 2}, {"n": 2, "use_beam_search": True}], ids=["one", "two", "beams"])
def test_prompt_logprobs_equal_a_forward_pass(tiny, name, fields):
    request = {"messages": request_messages(PROMPTS[name]["messages"]), "max_tokens": 2, "prompt_logprobs": 2} | fields
    for _ in range(2):  # The second time, the prompt is in the prefix cache.
        assert_scores(post(tiny, "/v1/chat/completions", request)["prompt_logprobs"], PROMPTS[name])


def test_prompt_logprobs_of_completions_are_in_the_choice(tiny):
    reply = post(tiny, "/v1/completions", {"prompt": PROMPTS["text"]["token_ids"], "prompt_logprobs": 2})
    assert_scores(reply["choices"][0]["prompt_logprobs"], PROMPTS["text"])


def test_echo_scores_a_prompt_without_generating(tiny):
    prompt = PROMPTS["text"]
    reply = post(tiny, "/v1/completions", {"prompt": prompt["text"], "echo": True, "logprobs": 1, "max_tokens": 0})
    [choice] = reply["choices"]
    first, *rest = choice["logprobs"]["token_logprobs"]
    assert (choice["text"], first, reply["usage"]["completion_tokens"]) == (prompt["text"], None, 0)
    assert rest == pytest.approx([score["logprob"] for score in prompt["scores"]], abs=1e-3)
