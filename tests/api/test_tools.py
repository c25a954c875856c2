"""Tool calls, with pictures and tool results in the conversation."""

import contextlib
import json
import shutil

import jsonschema
import openai
import pytest
from pydantic import BaseModel, Field

from reference.cases import text
from reference.server import serve
from tests.support.checkpoints import FAMILIES, TINY, edit_json, widen_vocabulary
from tests.support.openai_api import PICTURED, PROMPTS, TEXT, chat, client, refusal

IMAGE = 407
VOCABULARY = 409


class Point(BaseModel):
    x: int = Field(ge=0, le=9)
    y: int = Field(ge=0, le=9)


class Zoom(BaseModel):
    centre: Point


PARAMETERS = {
    "label": {"type": "object", "properties": {"word": {"enum": ["cat", "dog"]}}, "required": ["word"]},
    "zoom": Zoom.model_json_schema(),
    "wait": None,
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": f"Does {name}.", "parameters": parameters}}
    for name, parameters in PARAMETERS.items()
]
CALL = {"id": "abcDEF123", "type": "function", "function": {"name": "label", "arguments": '{"word": "cat"}'}}
HISTORY = [
    *PICTURED,
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": CALL["id"], "content": "labelled 42"},
]
SAMPLED = {"tools": TOOLS, "temperature": 2, "seed": 0, "max_tokens": 600}


@pytest.fixture(scope="module")
def brief(tiny):
    """Random weights may add call after call until they are cut off, so the end of the list is favoured."""
    [bracket] = tiny.http.post("/tokenize", json={"prompt": "]"}).json()["tokens"]
    return SAMPLED | {"logit_bias": {str(bracket): 4}, "max_tokens": 1200}


def named(name):
    return {"type": "function", "function": {"name": name}}


def assert_valid(function):
    schema = PARAMETERS[function.name] or {"const": {}}
    jsonschema.validate(json.loads(function.arguments), schema)


def prompt_text(server, messages, **fields):
    tokens = chat(server, messages, max_tokens=1, **fields).prompt_token_ids
    return server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]


@pytest.mark.parametrize("name", PARAMETERS)
@pytest.mark.parametrize("messages", [PICTURED, HISTORY], ids=["picture", "after a result"])
def test_a_named_choice(tiny, name, messages):
    for choice in chat(tiny, messages, tool_choice=named(name), n=4, **SAMPLED).choices:
        [call] = choice.message.tool_calls
        assert (call.type, call.function.name, choice.finish_reason) == ("function", name, "stop")
        assert call.id and not choice.message.content
        assert_valid(call.function)


@pytest.mark.parametrize("parallel", [True, False])
def test_a_required_call(tiny, brief, parallel):
    choices = chat(tiny, HISTORY, tool_choice="required", parallel_tool_calls=parallel, n=32, **brief).choices
    calls = [call for choice in choices for call in choice.message.tool_calls]
    assert {choice.finish_reason for choice in choices} == {"tool_calls"}
    assert {call.function.name for call in calls} == set(PARAMETERS)
    assert len({call.id for call in calls}) == len(calls)
    assert (len(calls) > len(choices)) == parallel
    for call in calls:
        assert_valid(call.function)


@pytest.mark.parametrize("tool_choice", ["required", named("zoom")], ids=["required", "named"])
def test_streamed_calls_equal_whole_ones(tiny, brief, tool_choice):
    fields = {"model": "tiny", "messages": PICTURED, "tool_choice": tool_choice, "n": 3} | brief
    whole = client(tiny).chat.completions.create(**fields)
    with client(tiny).chat.completions.stream(**fields) as stream:
        streamed = stream.get_final_completion()

    def summary(choice):
        return choice.finish_reason, [(c.function.name, c.function.arguments) for c in choice.message.tool_calls]

    assert list(map(summary, streamed.choices)) == list(map(summary, whole.choices))


def test_a_reply_can_be_sent_back_with_its_result(tiny):
    message = chat(tiny, PICTURED, tool_choice=named("zoom"), **SAMPLED).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "zoomed 42"}
    prompt = prompt_text(tiny, [*PICTURED, message, result], tools=TOOLS, tool_choice="required")
    _, after = prompt.split("Assistant:", 1)
    assert "Does zoom." in prompt and "centre" in after and "zoomed 42" in after


def test_a_tool_s_result_may_hold_a_picture(tiny):
    result = HISTORY[-1] | {"content": [text("Closer:"), PICTURED[0]["content"][0]]}
    tokens = chat(tiny, [*HISTORY[:-1], result], tools=TOOLS, tool_choice="none").prompt_token_ids
    assert tokens.count(IMAGE) == 2 * PROMPTS["picture"]["token_ids"].count(IMAGE)


@pytest.mark.parametrize("alternates", [False, True])
def test_a_result_s_picture_follows_it_if_the_template_shows_only_its_text(alternates):
    template = (
        "{% for turn in messages %}"
        "{% if alternates and turn.role == 'user' and loop.previtem and loop.previtem.role == 'tool' %}"
        "{{ raise_exception('roles must alternate') }}{% endif %}"
        "|{{ turn.role }}{{ '!' if turn.tool_calls else '' }}:{% for part in turn.content %}"
        "{{ '<image>' if part.type == 'image' and turn.role == 'user' else part.text }}{% endfor %}{% endfor %}"
    )
    result = HISTORY[-1] | {"content": [text("Closer:"), PICTURED[0]["content"][0]]}
    fields = {"chat_template_kwargs": {"alternates": alternates}, "return_prompt_text": True}
    with serve(TINY, "--chat-template", template) as server:
        prompt = chat(server, [*TEXT, HISTORY[1], result], tools=TOOLS, **fields).prompt_text
    answer = "|assistant:I have the result." if alternates else ""
    assert prompt.endswith(f"|assistant!:|tool:Closer:{answer}|user:<image>")


def test_none_gives_text(tiny):
    [choice] = chat(tiny, tools=TOOLS, tool_choice="none").choices
    assert choice.message.content and not choice.message.tool_calls


def test_a_template_that_knows_tools_gets_them_as_transformers_passes_them():
    template = (
        "{{ tools | map(attribute='function.name') | join(',') }}{% for turn in messages %}"
        "{% for call in turn.tool_calls or [] %}|{{ call.id }} {{ call.function.arguments.word }}{% endfor %}"
        "{% if turn.role == 'tool' %}|{{ turn.tool_call_id }} {{ turn.content }}{% endif %}{% endfor %}"
    )
    with serve(TINY, "--chat-template", template) as server:
        prompt = prompt_text(server, [*TEXT, *HISTORY[1:]], tools=TOOLS, tool_choice="required")
    assert prompt == "label,zoom,wait|abcDEF123 cat|abcDEF123 labelled 42"


def test_responses_call_and_take_results(tiny):
    fields = {"model": "tiny", "tools": [{"type": "function"} | tool["function"] for tool in TOOLS], "temperature": 0}
    create = client(tiny).responses.create
    choice = {"type": "function", "name": "zoom"}
    first = create(input=TEXT, tool_choice=choice, **fields)
    [call] = first.output
    assert (call.type, call.name) == ("function_call", "zoom")
    assert_valid(call)
    with client(tiny).responses.stream(input=TEXT, tool_choice=choice, **fields) as stream:
        assert [item.arguments for item in stream.get_final_response().output] == [call.arguments]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "zoomed"}
    second = create(input=[*TEXT, call, result], tool_choice=choice, **fields)
    assert second.usage.input_tokens > first.usage.input_tokens


@contextlib.contextmanager
def scripted(folder, pieces, marker, *flags):
    """A model that answers with `pieces`, and the fields that make it. Each piece is a new token: falling biases put
    them in order, and the repetition penalty lets each come once. `marker` is a token that tells the format."""
    folder = shutil.copytree(TINY, folder / "model")
    names = list(dict.fromkeys([*pieces, "<stop>", *marker]))
    flags_of_token = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [
        {"id": VOCABULARY + index, "content": name, "special": name in ("[TOOL_CALLS]", "<stop>")} | flags_of_token
        for index, name in enumerate(names)
    ]
    edit_json(folder / "tokenizer.json", lambda tokenizer: tokenizer["added_tokens"].extend(added))
    edit_json(folder / "config.json", lambda config: config["text_config"].update(vocab_size=VOCABULARY + len(names)))
    edit_json(folder / "generation_config.json", lambda config: config.update(eos_token_id=VOCABULARY + len(pieces)))
    widen_vocabulary(TINY / "model.safetensors", folder / "model.safetensors", VOCABULARY + len(names))
    biases = {str(VOCABULARY + index): 100 - 18 * index for index in range(len(pieces) + 1)}
    with serve(folder, *flags) as server:
        yield server, {"tools": TOOLS, "logit_bias": biases, "repetition_penalty": 1000}


LABEL = '{"name": "label", "arguments": {"word": "cat"}}'
WAIT = '{"name": "wait", "arguments": {}}'
BOTH = [("label", {"word": "cat"}), ("wait", {})]
QWEN = ["I see. <tool", f"_call>\n{LABEL}\n</tool_call>", f"\n<tool_call>\n{WAIT}\n</tool_call>"]
BROKEN = ["I see. <tool", '_call>\n{"name": oops']


@pytest.mark.parametrize(
    ("pieces", "marker", "flags", "content", "calls"),
    [
        (QWEN, ["<tool_call>"], [], "I see. ", BOTH),
        (QWEN, [], ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"], "I see. ", BOTH),
        (QWEN, [], [], "I see. ", BOTH),
        (["[TOOL_CALLS]", f"[{LABEL},", f" {WAIT}]"], [], [], "", BOTH),
        (["No need: 1 <", " 2 <tool"], ["<tool_call>"], [], "No need: 1 < 2 <tool", []),
        (BROKEN, ["<tool_call>"], [], "".join(BROKEN), []),
    ],
    ids=["qwen", "by flag", "plain", "mistral", "no call", "malformed"],
)
def test_auto_reads_the_model_s_own_format(tmp_path, pieces, marker, flags, content, calls):
    # An earlier call would put the pieces into the prompt, where the repetition penalty rules them out.
    messages = PICTURED
    with scripted(tmp_path, pieces, marker, *flags) as (server, fields):
        [choice] = chat(server, messages, **fields).choices
        parts = [chunk.choices[0] for chunk in chat(server, messages, stream=True, tool_choice="auto", **fields)]
    assert choice.token_ids[: len(pieces)] == list(range(VOCABULARY, VOCABULARY + len(pieces)))
    streamed = [call for part in parts for call in part.delta.tool_calls or []]
    for found in (choice.message.tool_calls or [], streamed):
        assert [(call.function.name, json.loads(call.function.arguments)) for call in found] == calls
    assert [call.index for call in streamed] == list(range(len(calls)))
    assert (choice.message.content or "") == "".join(part.delta.content or "" for part in parts) == content
    assert choice.finish_reason == parts[-1].finish_reason == ("tool_calls" if calls else "stop")


def test_mistral_s_prompt_holds_tools_calls_and_results():
    with serve(FAMILIES / "pixtral_mistral/checkpoint", "--tokenizer-mode", "mistral") as server:
        names = server.http.post("/tokenize", json={"messages": HISTORY, "tools": TOOLS, "return_token_strs": True})
        [call] = chat(server, HISTORY, tool_choice=named("zoom"), **SAMPLED).choices[0].message.tool_calls
    markers = ["[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[IMG_END]", "[TOOL_CALLS]", "[TOOL_RESULTS]"]
    assert [name for name in names.json()["token_strs"] if name in markers] == markers
    assert_valid(call.function)


@pytest.mark.parametrize(
    ("fields", "piece"),
    [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": named("absent")}, "absent"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tools": TOOLS, "tool_choice": "required", "guided_regex": "a"}, "tool_choice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_for_tools_is_explained(tiny, fields, piece):
    assert piece in refusal(tiny, **fields)["message"]


def test_a_tool_as_the_client_builds_it_from_a_class(tiny):
    fields = {"tools": [openai.pydantic_function_tool(Zoom)], "tool_choice": "required", "seed": 0}
    reply = client(tiny).chat.completions.parse(model="tiny", messages=PICTURED, parallel_tool_calls=False, **fields)
    [call] = reply.choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Zoom)
