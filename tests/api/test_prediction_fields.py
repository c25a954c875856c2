"""OpenAI's `prediction` and vLLM's `repetition_detection`, as the routes read and report them."""

import pytest

from tests.support.launch import PICTURE_PART, ok
from tests.support.openai_api import chat, complete, refusal

SENTENCE = "The quick brown fox jumps over the lazy dog and runs far away"
FORCED = {"guided_choice": [SENTENCE], "max_tokens": 100}
LOOP = {"allowed_token_ids": [70], "repetition_detection": {"max_pattern_size": 3, "min_count": 5}}


def counts(usage):
    details = usage.completion_tokens_details
    return details.accepted_prediction_tokens, details.rejected_prediction_tokens


def test_usage_counts_the_predicted_tokens_in_a_stream_too(tiny):
    assert counts(chat(tiny, **FORCED).usage) == (0, 0)
    text = SENTENCE.replace("lazy", "sleepy")
    whole = chat(tiny, prediction={"type": "content", "content": text}, **FORCED)
    accepted, _ = counts(whole.usage)
    assert whole.choices[0].message.content == SENTENCE
    assert 10 < accepted < whole.usage.completion_tokens

    parts = [{"type": "text", "text": text[:9]}, {"type": "text", "text": text[9:]}]
    fields = {"prediction": {"type": "content", "content": parts}, "stream_options": {"include_usage": True}}
    *_, last = chat(tiny, stream=True, **fields, **FORCED)
    assert counts(last.usage) == counts(whole.usage)


def test_a_loop_ends_as_it_does_in_vllm(tiny):
    *_, last = chat(tiny, stream=True, **LOOP)
    whole = [chat(tiny, **LOOP).choices[0], complete(tiny, "Hi", **LOOP).choices[0]]
    for choice in [*whole, last.choices[0]]:
        assert (choice.finish_reason, choice.stop_reason) == ("repetition", "repetition_detected")
    assert [choice.token_ids for choice in whole] == [[70] * 5] * 2
    response = ok(tiny.http.post("/v1/responses", json={"input": "Hi"} | LOOP))
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "repetition"})


@pytest.mark.parametrize(
    ("name", "value", "field"),
    [
        ("prediction", {"type": "file", "content": "a"}, "type"),
        ("prediction", {"type": "content"}, "content"),
        ("prediction", {"type": "content", "content": [PICTURE_PART]}, "content"),
        ("repetition_detection", {"max_pattern_size": -1}, "max_pattern_size"),
        ("repetition_detection", {"max_pattern_size": 2, "min_pattern_size": 3, "min_count": 2}, "min_pattern_size"),
        ("repetition_detection", {"max_pattern_size": 2, "min_count": 1}, "min_count"),
        ("repetition_detection", {"max_pattern_size": 2}, "min_count"),
    ],
)
def test_a_bad_value_is_named(tiny, name, value, field):
    assert refusal(tiny, **{name: value})["param"] == f"{name}.{field}"
