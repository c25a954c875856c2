"""Reasoning comes back apart from the answer, keeps to its budget, and is taken back in later turns."""

import json

import pytest

from reference.server import serve
from tests.support import batch
from tests.support.markers import in_order, with_tokens
from tests.support.openai_api import END, TEXT, chat, client

TURNS = (
    "{% for turn in messages %}{% if turn.reasoning_content %}({{ turn.reasoning_content }}){% endif %}"
    "{{ turn.content }}{% for call in turn.tool_calls or [] %}!{% endfor %}|{% endfor %}"
)
# Like Qwen's, it opens the reasoning itself, and knows only some levels of effort.
TEMPLATE = TURNS + (
    "{% if reasoning_effort in ['low', 'medium', 'xhigh'] %}{{ reasoning_effort }}{% endif %}"
    "<think>\n{% if enable_thinking is false %}</think>\n\n{% endif %}"
)
THOUGHT, CLOSE, GAP, ANSWER = " I wonder. \n", "</think>", "\n\n", "It is so."
SCHEMA = {"type": "object", "properties": {"sure": {"type": "boolean"}}, "required": ["sure"]}
FORMAT = {"type": "json_schema", "json_schema": {"name": "verdict", "schema": SCHEMA}}
TOOL = {"name": "judge", "parameters": SCHEMA}


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """A server, and the fields that make its model reason and then answer."""
    folder = tmp_path_factory.mktemp("thinker")
    ids = with_tokens(folder, [THOUGHT, CLOSE, GAP, ANSWER, "<think>"])
    with serve(folder, "--chat-template", TEMPLATE) as server:
        yield server, in_order([ids[THOUGHT], ids[CLOSE], ids[GAP], ids[ANSWER], END])


def test_chat_gives_reasoning_apart(thinker):
    server, script = thinker
    reply = chat(server, **script)
    message = reply.choices[0].message
    assert (message.reasoning, message.reasoning_content, message.content) == ("I wonder.", "I wonder.", ANSWER)
    assert reply.usage.completion_tokens_details.reasoning_tokens == 1
    deltas = [chunk.choices[0].delta for chunk in chat(server, stream=True, **script)]
    assert "".join(getattr(delta, "reasoning", "") for delta in deltas) == "I wonder."
    assert "".join(delta.content for delta in deltas) == ANSWER
    hidden = chat(server, include_reasoning=False, **script).choices[0].message
    assert (hidden.reasoning, hidden.content) == (None, ANSWER)


def test_responses_give_reasoning_apart_and_take_it_back(thinker):
    server, script = thinker
    responses = client(server).responses
    fields = {"model": "dummy", "temperature": 0, "extra_body": script}
    whole = responses.create(input="Hi", **fields)
    thought, _ = whole.output
    assert (thought.type, thought.content[0].text, whole.output_text) == ("reasoning", "I wonder.", ANSWER)
    assert whole.usage.output_tokens_details.reasoning_tokens == 1
    with responses.stream(input="Hi", **fields) as stream:
        events = list(stream)
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert [item.content[0].text for item in done] == ["I wonder.", ANSWER]
    assert [event.delta for event in events if event.type == "response.reasoning_text.delta"] == ["I wonder."]

    hi, again = {"role": "user", "content": "Hi"}, {"role": "user", "content": "Again"}
    later = responses.create(input=[hi, *whole.output, again], max_output_tokens=1, **fields)
    answer = {"role": "assistant", "reasoning": "I wonder.", "content": ANSWER}
    same = chat(server, [hi, answer, again], return_prompt_text=True)
    assert same.prompt_text.startswith(f"Hi|(I wonder.){ANSWER}|Again|")
    assert later.usage.input_tokens == same.usage.prompt_tokens
    assert [(item.type, item.status) for item in later.output] == [("reasoning", "incomplete")]


@pytest.mark.parametrize(
    "off",
    [{"reasoning_effort": "none"}, {"enable_thinking": False}, {"chat_template_kwargs": {"enable_thinking": False}}],
    ids=str,
)
def test_reasoning_can_be_turned_off(thinker, off):
    server, script = thinker
    message = chat(server, max_tokens=1, **script, **off).choices[0].message
    assert (message.reasoning, message.content) == (None, THOUGHT)


@pytest.mark.parametrize(("asked", "given"), [("low", "low"), ("minimal", "low"), ("high", "xhigh")])
def test_a_template_gets_the_nearest_effort_that_it_knows(thinker, asked, given):
    server, _ = thinker
    assert f"|{given}<think>" in chat(server, reasoning_effort=asked, return_prompt_text=True).prompt_text


@pytest.mark.parametrize("budget", [0, 7])
def test_a_schema_applies_once_the_budget_has_ended_the_reasoning(thinker, budget):
    server, script = thinker
    _, close, *_ = script["logit_bias"]
    # The model would end at once if it could, and would never close its reasoning.
    biases = {str(END): 100, close: -100}
    fields = {"thinking_token_budget": budget, "logit_bias": biases, "max_tokens": 60, "temperature": 1, "seed": 0}
    reply = chat(server, response_format=FORMAT, n=3, **fields)
    assert reply.usage.completion_tokens_details.reasoning_tokens == 3 * budget
    for choice in reply.choices:
        assert choice.token_ids[budget] == int(close)
        assert json.loads(choice.message.content)["sure"] in (True, False)


def test_a_forced_call_follows_the_reasoning(thinker):
    server, script = thinker
    tools = [{"type": "function", "function": TOOL}]
    message = chat(server, tools=tools, tool_choice="judge", max_tokens=60, **script).choices[0].message
    assert (message.reasoning, message.content) == ("I wonder.", None)
    assert json.loads(message.tool_calls[0].function.arguments)["sure"] in (True, False)


def test_a_continued_answer_is_text(thinker):
    server, script = thinker
    messages = [*TEXT, {"role": "assistant", "content": "<think>"}]
    message = chat(server, messages, continue_final_message=True, max_tokens=1, **script).choices[0].message
    assert (message.reasoning, message.content) == (None, THOUGHT)


@pytest.mark.parametrize(
    ("parser", "opening", "closing"),
    [
        ("qwen3", ["<think>"], "</think>"),
        ("gemma4", ["<|channel>", "thought\n"], "<channel|>"),
        ("mistral", ["[THINK]"], "[/THINK]"),
    ],
)
def test_a_model_may_open_its_reasoning_itself(tmp_path, parser, opening, closing):
    pieces = [*opening, THOUGHT, closing, '{"sure": true}']
    ids = with_tokens(tmp_path, pieces, special=[opening[0], closing])
    script = in_order(ids.values())
    with serve(tmp_path, "--reasoning-parser", parser) as server:
        for fields in [{}, {"response_format": FORMAT}]:
            message = chat(server, max_tokens=len(pieces), **script, **fields).choices[0].message
            assert (message.reasoning, message.content) == ("I wonder.", pieces[-1])
        # This template has no switch.
        [off] = chat(server, enable_thinking=False, max_tokens=len(opening) + 1, **script).choices
        assert off.token_ids == [ids[piece] for piece in [*opening, closing]]
        raw = server.http.post("/v1/completions", json={"prompt": "Hi", "temperature": 0} | script).json()
        assert THOUGHT in raw["choices"][0]["text"]


def test_the_parser_can_be_turned_off(tmp_path):
    ids = with_tokens(tmp_path, [THOUGHT, CLOSE, ANSWER])
    with serve(tmp_path, "--chat-template", TEMPLATE, "--reasoning-parser", "off") as server:
        message = chat(server, **in_order([*ids.values(), END])).choices[0].message
    assert (message.reasoning, message.content) == (None, THOUGHT + CLOSE + ANSWER)


def test_a_batch_keeps_reasoning_apart_and_fails_an_answer_that_has_nothing_else(tmp_path):
    whole = batch.line("whole", thinking_token_budget=4, guided_choice=["yes"], max_tokens=40)
    source = batch.write(tmp_path / "in.jsonl", [whole, batch.line("cut", max_tokens=4)])
    records = batch.batch(source, tmp_path / "out.jsonl", "--chat-template", TEMPLATE)
    by_id = {record["custom_id"]: record for record in records}
    message = batch.choice(by_id["whole"])["message"]
    assert message["reasoning"] and message["content"] == "yes"
    assert "while the model was reasoning" in batch.message(by_id["cut"])
