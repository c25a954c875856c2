"""Layers for multi-token prediction save steps, and change no answer. Their logits are checked in tapetum-models."""

import re

import numpy as np

from tests.support.checkpoints import FAMILIES, patched
from tests.support.launch import launch, ok
from tests.support.weights import tensors_of

TOKENS = 12
ONE = 0x3F80  # These are the bits of 1.0 in bf16.


def answer_and_steps(folder, *flags):
    with launch("serve", folder, *flags) as server:
        request = {"prompt": [70, 90], "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
        [choice] = ok(server.http.post("/v1/completions", json=request | {"return_token_ids": True}))["choices"]
        # The counter moves at the end of a step, so a request of one step waits for the last.
        ok(server.http.post("/v1/completions", json=request | {"max_tokens": 1}))
        steps = re.search(r"^vllm:iteration_tokens_total_count\S* (\d+)", server.http.get("/metrics").text, re.M)
    return choice["token_ids"], int(steps[1])


def test_a_layer_that_always_guesses_right_halves_the_steps(tmp_path):
    """No block adds anything to the residual stream, so a token alone decides the next, in both models."""
    folder = patched("qwen3_5_moe", tmp_path / "model", {})
    with tensors_of(folder) as tensors:
        for name, (dtype, shape, values) in tensors.items():
            if re.search(r"(language_model|mtp).*(o_proj|out_proj|down_proj|pre_fc_norm)", name):
                tensors[name] = (dtype, shape, bytes(len(values)))
        dtype, shape, _ = tensors["mtp.fc.weight"]
        tensors["mtp.fc.weight"] = (dtype, shape, (ONE * np.eye(*shape, dtype=np.uint16)).tobytes())
        tensors["mtp.norm.weight"] = tensors["model.language_model.norm.weight"]
    plain, plain_steps = answer_and_steps(folder, "--dtype=float32", "--no-speculation")
    drafted, steps = answer_and_steps(folder, "--dtype=float32")
    assert drafted == plain
    assert plain_steps >= TOKENS
    assert steps <= TOKENS // 2 + 2


def test_a_layer_that_cannot_be_read_is_left_out_with_a_warning(tmp_path):
    folder = patched("qwen3_5", tmp_path / "model", {})
    with tensors_of(folder) as tensors:
        del tensors["mtp.layers.0.mlp.up_proj.weight"]
    with launch("serve", folder) as server:
        assert re.search("multi-token prediction is left out.*mtp.layers.0.mlp.up_proj", server.log)
    assert answer_and_steps(folder)[0] == answer_and_steps(FAMILIES / "qwen3_5/checkpoint")[0]
