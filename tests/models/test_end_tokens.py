"""Which tokens end an answer, when a checkpoint's list of them is wrong or incomplete."""

import json

import pytest

from tests.support.checkpoints import edit_json, patched
from tests.support.launch import launch, ok

DEEPSEEK_END = "<|end_of_sentence|>"


def token_id(checkpoint, name):
    vocabulary = json.loads((checkpoint / "tokenizer.json").read_text())
    return {token["content"]: token["id"] for token in vocabulary["added_tokens"]}[name]


def ends(server, token):
    reply = ok(server.chat(logit_bias={str(token): 100}, temperature=0))
    return reply["choices"][0]["finish_reason"] == "stop"


# The published generation_config.json has 2, the default of Llama's class, which is an ordinary token here too.
@pytest.mark.parametrize(
    "overrides",
    [
        {"generation_config.json": {"eos_token_id": 2}},
        {"generation_config.json": {"eos_token_id": [2, 367]}},
        {"generation_config.json": {"eos_token_id": None}, "config.json": {"text_config": {"eos_token_id": 2}}},
    ],
)
def test_an_ordinary_token_does_not_end_an_answer(overrides, tmp_path):
    checkpoint = patched("deepseek_vl", tmp_path / "model", overrides)
    with launch("serve", checkpoint) as server:
        assert not ends(server, 2)
        assert ends(server, token_id(checkpoint, DEEPSEEK_END))


# Llama 3 Instruct was first published so, and fine-tunes of base models often are.
@pytest.mark.parametrize(
    ("family", "end_of_text", "end_of_turn"),
    [("llama", "<|end_of_text|>", "<|eot_id|>"), ("qwen2", "<|endoftext|>", "<|im_end|>")],
)
def test_the_template_s_end_of_a_turn_ends_an_answer_though_no_file_lists_it(
    family, end_of_text, end_of_turn, tmp_path
):
    unlisted = {"eos_token_id": None}
    overrides = {"generation_config.json": unlisted, "config.json": unlisted}
    checkpoint = patched(family, tmp_path / "model", overrides | {"tokenizer_config.json": {"eos_token": end_of_text}})
    with launch("serve", checkpoint) as server:
        assert ends(server, token_id(checkpoint, end_of_turn))
        assert ends(server, token_id(checkpoint, end_of_text))


def test_an_added_token_that_is_listed_ends_an_answer_though_it_is_not_special(tmp_path):
    checkpoint = patched("phi3_v", tmp_path / "model", {})
    with launch("serve", checkpoint) as server:
        assert ends(server, token_id(checkpoint, "</s>"))


def test_a_listed_marker_among_the_ordinary_pieces_ends_an_answer(tmp_path):
    def make_ordinary(tokenizer):
        tokenizer["model"]["vocab"] |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
        tokenizer["added_tokens"] = [token for token in tokenizer["added_tokens"] if token["id"] != end_of_turn]

    settings = {"eos_token": "<|end_of_text|>", "added_tokens_decoder": None}
    checkpoint = patched("llama", tmp_path / "model", {"tokenizer_config.json": settings})
    end_of_turn = token_id(checkpoint, "<|eot_id|>")
    edit_json(checkpoint / "tokenizer.json", make_ordinary)
    with launch("serve", checkpoint) as server:
        assert ends(server, end_of_turn)
