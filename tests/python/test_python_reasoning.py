"""A chat's reasoning, apart from its text."""

from tapetum import LLM, SamplingParams
from tests.support.launch import HELLO
from tests.support.markers import in_order, with_tokens


def test_reasoning_is_apart_from_the_text_and_keeps_to_its_budget(tmp_path):
    ids = with_tokens(tmp_path, ["I wonder.", "</think>", "It is so."])
    llm = LLM(tmp_path, chat_template="{{ messages[-1].content }}<think>")
    script = in_order(ids.values()) | {"temperature": 0}
    [result] = llm.chat(HELLO, SamplingParams(max_tokens=3, **script))
    assert (result.outputs[0].reasoning, result.outputs[0].text) == ("I wonder.", "It is so.")
    [result] = llm.chat(HELLO, SamplingParams(max_tokens=2, thinking_token_budget=0, **script))
    assert (result.outputs[0].reasoning, result.outputs[0].text) == ("", "I wonder.")
