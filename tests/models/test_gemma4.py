"""What is particular to Gemma 4: its masks, its budget of tokens, layers that skip rows, and audio that is not run."""

import pytest

from reference.cases import ask, image, request_messages, text
from reference.server import serve
from tests.support.checkpoints import FAMILIES, patched
from tests.support.families import MAX_GAP, cases_of, gap
from tests.support.launch import ok
from tests.support.weights import tensors_of

SMALL = FAMILIES / "gemma4/checkpoint"


def one_picture(variant):
    return next(case for case in cases_of(variant) if case["name"] == "one picture")


@pytest.mark.parametrize(
    ("variant", "fault"),
    [
        ("gemma4", {"use_bidirectional_attention": "vision"}),
        ("gemma4_moe", {"use_bidirectional_attention": None}),
        ("gemma4_moe", {"sliding_window": 54}),
    ],
)
def test_a_wrong_mask_would_be_caught(variant, fault, tmp_path):
    folder = patched(variant, tmp_path / "model", {"config.json": {"text_config": fault}})
    with serve(folder, "--dtype", "float32") as server:
        assert gap(server, one_picture(variant)) > 10 * MAX_GAP


def test_a_request_sets_the_budget_of_tokens():
    messages = request_messages([{"role": "user", "content": [image(1, 64, 48), text("Hi")]}])
    with serve(SMALL) as server:

        def reply(budget):
            request = {"messages": messages, "max_tokens": 1, "mm_processor_kwargs": {"max_soft_tokens": budget}}
            return server.http.post("/v1/chat/completions", json=request)

        tokens = {budget: ok(reply(budget))["usage"]["prompt_tokens"] for budget in [70, 280, 1120]}
        assert reply(4000).status_code == 400
    # The processor gives a picture of 4:3 these grids.
    assert (tokens[280] - tokens[70], tokens[1120] - tokens[70]) == (19 * 14 - 9 * 7, 38 * 28 - 9 * 7)


def test_a_prompt_s_log_probabilities_come_from_the_layers_that_share_keys_too():
    """Those layers skip the rows whose logits nobody wants, and here every row is wanted."""
    [case] = [case for case in cases_of("gemma4") if case["name"] == "text alone"]
    answer = [step["token"] for step in case["steps"]]
    request = {"prompt": case["prompt_token_ids"] + answer, "max_tokens": 1, "prompt_logprobs": 0}
    with serve(SMALL, "--dtype", "float32", "--max-num-batched-tokens", "37") as server:
        [choice] = ok(server.http.post("/v1/completions", json=request))["choices"]
    for step, scored in zip(case["steps"], choice["prompt_logprobs"][-len(answer) :], strict=True):
        token = str(step["token"])
        assert scored[token]["logprob"] == pytest.approx(step["top"][token], abs=MAX_GAP)


def test_the_audio_tower_is_ignored_and_audio_is_refused_by_name(tmp_path):
    folder = patched("gemma4", tmp_path / "model", {"config.json": {"audio_config": {"model_type": "gemma4_audio"}}})
    with tensors_of(folder) as tensors:
        for name in ["audio_tower.output_proj.weight", "embed_audio.embedding_projection.weight"]:
            tensors[f"model.{name}"] = ("BF16", [2, 2], bytes(8))
    audio = {"type": "input_audio", "input_audio": {"data": "UklGRg==", "format": "wav"}}
    with serve(folder, "--dtype", "float32") as server:
        assert gap(server, one_picture("gemma4")) < MAX_GAP
        with pytest.raises(RuntimeError, match="400.*audio"):
            ask(server.http, [{"role": "user", "content": [audio, text("What is said?")]}], 1)
