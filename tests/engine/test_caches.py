"""Caches and speculation save work, and change no bit of an answer."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from reference.cases import ask, image, request_messages, text
from reference.server import serve
from tests.support.checkpoints import FAMILIES, TINY
from tests.support.pictures import post
from tests.support.probes import metric

# The cache shares whole blocks, and the last token is always computed.
BLOCK = 64
PLAIN = ["--dtype", "float32", "--no-enable-prefix-caching", "--no-speculation"]
PREAMBLE = "Look closely, and then answer in one short sentence. " * 6


def question(seed, words="What is it?"):
    return [{"role": "user", "content": [image(seed, 90, 70), text(PREAMBLE + words)]}]


def usage(server, conversation, **fields):
    """The tokens of the prompt, and those of them that were cached."""
    reply = post(server, request_messages(conversation), **fields).json()["usage"]
    return reply["prompt_tokens"], reply["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture(scope="module")
def plain():
    with serve(TINY, *PLAIN) as server:
        yield server


def test_a_repeated_prompt_is_cached_and_counted(tiny):
    length, cached = usage(tiny, question(101))
    assert cached == 0
    before = metric(tiny, "prefix_cache_hits_total")
    _, cached = usage(tiny, question(101))
    assert length - BLOCK <= cached < length
    assert metric(tiny, "prefix_cache_hits_total") - before == cached


def test_a_second_question_reuses_the_picture_and_another_picture_does_not(tiny):
    length, _ = usage(tiny, question(102, ""))
    assert usage(tiny, question(102, "What colour is it?"))[1] >= length - 2 * BLOCK > BLOCK
    assert usage(tiny, question(103, ""))[1] == 0


def test_a_salt_partitions_the_cache(tiny):
    salts = [{}, {"cache_salt": "one"}, {"cache_salt": "two"}]
    assert [usage(tiny, question(104), **salt)[1] for salt in salts] == [0, 0, 0]
    assert all(usage(tiny, question(104), **salt)[1] > 0 for salt in salts)


def test_caching_can_be_turned_off(plain):
    assert [usage(plain, question(105))[1] for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("name", ["idefics3", "gemma3", "qwen2_vl", "qwen3_vl", "pixtral", "llava_next"])
def test_answers_have_the_same_bits_cached_or_not(name):
    def turn(*parts):
        return [{"role": "user", "content": list(parts)}]

    first = image(1, 90, 70)
    second = image(2, 90, 70)
    conversations = [
        question(1),
        question(1),
        question(1, "What colour is it?"),
        question(2),
        turn(text("The same picture, further on:"), first),
        turn(first, second, text(PREAMBLE)),
        turn(first, first, text(PREAMBLE)),
        turn(second, first, text(PREAMBLE)),
        [*question(1), {"role": "assistant", "content": [text("A box.")]}, *turn(second, text("And this?"))],
    ]
    checkpoint = FAMILIES / name / "checkpoint"
    with serve(checkpoint, "--dtype", "float32") as caching, serve(checkpoint, *PLAIN) as plain:
        for conversation in conversations:
            assert ask(caching.http, conversation, 6) == ask(plain.http, conversation, 6)
        assert metric(caching, "prefix_cache_hits_total") > 0


def test_one_picture_in_two_layouts_is_not_confused(tiny, plain):
    for edge in [72, 48, 24, 72]:
        kwargs = {"mm_processor_kwargs": {"size": {"longest_edge": edge}}}
        assert ask(tiny.http, question(106), 4, **kwargs) == ask(plain.http, question(106), 4, **kwargs)


def test_a_tiny_kv_cache_changes_no_answer(plain):
    """It holds any one of these requests, but not two."""

    def answer(server, index):
        return ask(server.http, question(index % 4, f"Number {index}?"), 150, temperature=index % 2, seed=index)

    expected = [answer(plain, index) for index in range(8)]
    size = str(len(expected[0].prompt_token_ids) + 200)
    flags = ["--dtype", "float32", "--max-model-len", size, "--max-batch-total-tokens", size]
    with serve(TINY, *flags) as small, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda index: answer(small, index), range(8))) == expected


@pytest.mark.parametrize(
    "sampling",
    [{}, {"temperature": 1, "seed": 1}, {"temperature": 0.7, "top_p": 0.9, "seed": 2, "frequency_penalty": 0.1}],
    ids=["greedy", "sampled", "penalised"],
)
def test_speculation_changes_no_token(tiny, plain, sampling):
    """With two tokens to choose from, an answer repeats itself, and drafts are sometimes right and sometimes wrong."""
    fields = sampling | {"logit_bias": {"70": 50, "71": 50}}
    expected = ask(plain.http, question(107), 300, **fields)
    assert {step["token"] for step in expected.steps} <= {70, 71}
    assert ask(tiny.http, question(107), 300, **fields) == expected


@pytest.mark.parametrize("length", range(20, 29))
def test_a_draft_does_not_run_past_the_end(tiny, plain, length):
    fields = {"logit_bias": {"70": 100}}
    assert ask(tiny.http, question(108), length, **fields) == ask(plain.http, question(108), length, **fields)
