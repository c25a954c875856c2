"""A model with recurrent state keeps the engine's promises: caching, forks, preemption and speculation."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from reference.cases import ask, image, request_messages, text
from reference.server import serve
from tests.support.checkpoints import FAMILIES, patched
from tests.support.families import MAX_GAP, cases_of, gap
from tests.support.launch import launch, ok
from tests.support.weights import tensors_of

RECURRENT = ["qwen3_5", "qwen3_5_moe", "qwen4"]
PAGE_TOKENS = 32
# The fixtures' processor then takes a picture of this size as it is, with a token for each 8×8 pixels.
PICTURE = image(1, 160, 128)
PICTURE_TOKENS = 20 * 16
FULL_SIZE = {"preprocessor_config.json": {"size": {"longest_edge": 160 * 128}}}


def chat(server, messages, length=8):
    """The answer with its log-probabilities, and the reply's usage."""
    request = {"messages": request_messages(messages), "max_tokens": length, "temperature": 0, "ignore_eos": True}
    reply = ok(server.http.post("/v1/chat/completions", json=request | {"logprobs": True, "top_logprobs": 5}))
    return reply["choices"][0], reply["usage"]


def cached_tokens(usage):
    return usage["prompt_tokens_details"]["cached_tokens"]


def question(words):
    return {"role": "user", "content": [PICTURE, text(words)]}


@pytest.mark.parametrize("variant", RECURRENT)
def test_a_second_question_about_a_picture_is_cached_with_the_bits_of_an_uncached_run(variant, tmp_path):
    folder = patched(variant, tmp_path / "model", FULL_SIZE)
    first = [question("What is in the picture? Take your time, and say it in as many words as it needs. " * 3)]
    second = [question("Is it night?")]
    with serve(folder, "--no-enable-prefix-caching") as server:
        expected, usage = chat(server, second)
        assert cached_tokens(usage) == 0
    with serve(folder) as server:
        chat(server, first)
        actual, usage = chat(server, second)
    assert cached_tokens(usage) >= PICTURE_TOKENS - PAGE_TOKENS
    assert actual == expected


def test_each_later_turn_is_cached_with_the_bits_of_an_uncached_run(tmp_path):
    folder = patched("qwen3_5", tmp_path / "model", FULL_SIZE)
    messages = [question("What is in the picture?")]
    with serve(folder, "--no-enable-prefix-caching") as uncached, serve(folder) as server:
        _, earlier = chat(server, messages)
        for turn in range(4):
            messages.append({"role": "assistant", "content": f"A box, for the {turn}th time. " * 4})
            messages.append({"role": "user", "content": "Look again, and tell me what else there is."})
            actual, usage = chat(server, messages)
            assert cached_tokens(usage) >= earlier["prompt_tokens"] - PAGE_TOKENS
            assert actual == chat(uncached, messages)[0]
            earlier = usage


@pytest.mark.parametrize("variant", RECURRENT)
def test_forks_beams_preemption_and_speculation_leave_the_answers_as_they_are(variant):
    kinds = [{}, {"n": 3, "temperature": 1}, {"use_beam_search": True, "n": 2}, {"guided_regex": "(ab cd ){5}[a-z ]*"}]
    # A few tokens repeat themselves, so that the drafter guesses, and is right only at times.
    kinds.append({"allowed_token_ids": [70, 71, 72]})
    conversations = [request_messages(case["messages"]) for case in cases_of(variant)[:2]]
    common = {"temperature": 0, "seed": 1, "return_token_ids": True, "max_tokens": 70, "ignore_eos": True}
    bodies = [common | kind | {"messages": messages} for kind in kinds for messages in conversations]

    def answers(clients, *flags):
        checkpoint = FAMILIES / variant / "checkpoint"
        with launch("serve", checkpoint, "--max-model-len=256", *flags) as server, ThreadPoolExecutor(clients) as pool:
            replies = list(pool.map(lambda body: ok(server.chat(**body)), bodies))
        return [[choice["token_ids"] for choice in reply["choices"]] for reply in replies]

    plain = answers(1, "--no-enable-prefix-caching", "--no-speculation")
    assert answers(len(bodies), "--speculation", "--max-batch-total-tokens=384", "--max-num-batched-tokens=37") == plain


def test_an_answer_goes_on_as_its_prompt_would_have():
    """Decoding carries the state from step to step, where a prompt has it within one."""
    [case] = [case for case in cases_of("qwen3_5") if case["name"] == "text alone"]
    with serve(FAMILIES / "qwen3_5/checkpoint", "--no-enable-prefix-caching") as server:
        answer = ask(server.http, case["messages"], 40)
        *earlier, last = answer.steps
        prompt = answer.prompt_token_ids + [step["token"] for step in earlier]
        request = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 0, "ignore_eos": True}
        [choice] = ok(server.http.post("/v1/completions", json=request))["choices"]
    assert choice["logprobs"]["token_logprobs"] == [last["top"][str(last["token"])]]


def to_bfloat16(values):
    return (np.float32(values).view(np.uint32) >> 16).astype(np.uint16).tobytes()


@pytest.mark.parametrize("fault", ["the delta rule's state", "the convolution's earlier tokens"])
def test_a_lost_recurrent_state_would_be_caught(fault, tmp_path):
    """A state that decays at once, or taps of zero, are what the loss comes to. Only the last layer has the fault."""
    folder = patched("qwen3_5", tmp_path / "model", {})
    layers = json.loads((folder / "config.json").read_text())["text_config"]["num_hidden_layers"]
    scope = f"model.language_model.layers.{layers - 1}.linear_attn"
    with tensors_of(folder) as tensors:
        if fault == "the delta rule's state":
            dtype, shape, _ = tensors[f"{scope}.A_log"]
            tensors[f"{scope}.A_log"] = (dtype, shape, to_bfloat16(np.full(shape, 20)))
        else:
            dtype, shape, values = tensors[f"{scope}.conv1d.weight"]
            taps = np.frombuffer(values, np.uint16).reshape(shape).copy()
            taps[..., 0] = 0
            tensors[f"{scope}.conv1d.weight"] = (dtype, shape, taps.tobytes())
    with serve(folder, "--dtype", "float32") as server:
        assert gap(server, cases_of("qwen3_5")[0]) > 100 * MAX_GAP
