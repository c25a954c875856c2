"""Each family's format of calls: what its grammar lets a model write, and what comes back."""

import json

import jsonschema
import pytest

from reference.server import serve
from tests.support.checkpoints import TINY
from tests.support.markers import in_order, with_tokens
from tests.support.openai_api import END, TEXT, chat, client, refusal

SHORT = {"type": "string", "maxLength": 4}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
BOX = {"type": "object", "properties": {"x": DIGIT, "two words": SHORT}, "required": ["x"]}
PARAMETERS = {
    "look": {
        "type": "object",
        "properties": {
            "text": {"type": "string", "maxLength": 12},
            "code": {"type": "string", "pattern": "^[0-9]{2}$"},
            "limit": {"anyOf": [DIGIT, {"type": "null"}, {"enum": ["all", "10"]}]},
            "sharp": {"type": "boolean"},
            "boxes": {"type": "array", "items": {"$ref": "#/$defs/box"}, "maxItems": 2},
            "tags": {"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True},
        },
        "required": ["code", "sharp"],
        "additionalProperties": False,
        "$defs": {"box": BOX},
    },
    "look_up": {"type": "object", "propertyNames": {"maxLength": 2}, "additionalProperties": DIGIT, "maxProperties": 2},
    "wait": {"type": "object", "properties": {}, "additionalProperties": False},
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in PARAMETERS.items()]

# The keys are not in the schema's order.
LOOK = {"sharp": True, "text": 'a "b"\n<é\\', "code": "12", "limit": None, "boxes": [{"x": 1}]}
CALLS = [("look", LOOK), ("wait", {})]
AS_JSON = [json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False) for name, arguments in CALLS]
# For each parser: its first marker, its others, and `CALLS` as the family's published template spells them.
FORMATS = {
    "hermes": ("<tool_call>", ["</tool_call>"], "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in AS_JSON)),
    "qwen3_coder": (
        "<tool_call>",
        ["</tool_call>"],
        "<tool_call>\n<function=look>\n<parameter=sharp>\nTrue\n</parameter>\n"
        '<parameter=text>\na "b"\n<é\\\n</parameter>\n<parameter=code>\n12\n</parameter>\n'
        '<parameter=limit>\nNone\n</parameter>\n<parameter=boxes>\n[{"x": 1}]\n</parameter>\n</function>\n</tool_call>'
        "\n<tool_call>\n<function=wait>\n</function>\n</tool_call>",
    ),
    "glm45": (
        "<tool_call>",
        ["</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"],
        "<tool_call>look\n<arg_key>sharp</arg_key>\n<arg_value>true</arg_value>\n"
        '<arg_key>text</arg_key>\n<arg_value>a "b"\n<é\\</arg_value>\n<arg_key>code</arg_key><arg_value>12</arg_value>'
        '<arg_key>limit</arg_key><arg_value>null</arg_value><arg_key>boxes</arg_key><arg_value>[{"x": 1}]</arg_value>'
        "\n</tool_call>\n<tool_call>wait</tool_call>",
    ),
    "gemma4": (
        "<|tool_call>",
        ["<tool_call|>", '<|"|>'],
        '<|tool_call>call:look{boxes:[{x:1}],code:<|"|>12<|"|>,limit:None,sharp:true,text:<|"|>a "b"\n<é\\<|"|>}'
        "<tool_call|><|tool_call>call:wait{}<tool_call|>",
    ),
    "mistral": (
        "[TOOL_CALLS]",
        ["[ARGS]"],
        f"[TOOL_CALLS]look[ARGS]{json.dumps(LOOK, ensure_ascii=False)}[TOOL_CALLS]wait[ARGS]{{}}",
    ),
    "lfm2": (
        "<|tool_call_start|>",
        ["<|tool_call_end|>"],
        r'<|tool_call_start|>[look(sharp=True, text="a \"b\"\n<é\\", code="12", limit=None, boxes=[{"x": 1}]), wait()]'
        "<|tool_call_end|>",
    ),
}
# It shows no marker, so that a repetition penalty leaves the markers alone.
TEMPLATE = "{# tool_calls #}{{ messages[-1].content }}"


def parsed(calls):
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls or []]


@pytest.fixture(scope="module", params=FORMATS)
def spelled(request, tmp_path_factory):
    """A model whose markers are ordinary tokens, and which has a token for all that follows the first."""
    marker, others, answer = FORMATS[request.param]
    rest = answer.removeprefix(marker)
    folder = tmp_path_factory.mktemp("spelled")
    ids = with_tokens(folder, ["Well.", marker, rest, rest.replace("12", "123"), *others])
    with serve(folder, "--tool-call-parser", request.param, "--chat-template", TEMPLATE) as server:
        yield server, list(ids.values())[:4]


@pytest.fixture(scope="module", params=FORMATS)
def special(request, tmp_path_factory):
    """A model whose markers are special tokens, and the id of the first."""
    marker, others, _ = FORMATS[request.param]
    folder = tmp_path_factory.mktemp("special")
    ids = with_tokens(folder, special=[marker, *others])
    # Only Qwen's XML has no token of its own. The others are found from the tokenizer.
    template = TEMPLATE + ("{# <function= #}" if request.param == "qwen3_coder" else "")
    with serve(folder, "--chat-template", template) as server:
        yield server, ids[marker]


def test_a_model_may_write_its_calls_as_its_template_does(spelled):
    server, (text, marker, valid, _) = spelled
    script = [text, marker, valid, END]
    [choice] = chat(server, tools=TOOLS, **in_order(script)).choices
    assert choice.token_ids == script[: len(choice.token_ids)]
    assert (choice.message.content, parsed(choice.message.tool_calls)) == ("Well.", CALLS)
    assert choice.finish_reason == "tool_calls"


def test_a_call_that_has_begun_cannot_leave_its_schema(spelled):
    server, (_, marker, valid, invalid) = spelled
    [choice] = chat(server, tools=TOOLS, **in_order([marker, invalid, valid, END])).choices
    assert choice.token_ids[:2] == [marker, valid]


def test_an_answer_may_be_a_call_or_in_its_format(spelled):
    server, (text, marker, valid, _) = spelled
    schema = {"const": "<tool_call>"}
    fields = {
        "tools": TOOLS,
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
    }
    [called] = chat(server, **fields, **in_order([text, marker, valid, END])).choices
    assert (called.message.content, parsed(called.message.tool_calls)) == (None, CALLS)
    [quote] = server.http.post("/tokenize", json={"prompt": '"'}).json()["tokens"]
    [answered] = chat(server, **fields, **in_order([text, quote])).choices
    assert (answered.message.content, answered.message.tool_calls) == ('"<tool_call>"', None)
    [forced] = chat(server, tool_choice="required", **fields, **in_order([quote, marker, valid, END])).choices
    assert parsed(forced.message.tool_calls) == CALLS


@pytest.mark.parametrize(("name", "tool_choice"), [("look", "auto"), ("look", "required"), ("look_up", "auto")])
def test_random_weights_write_valid_calls_whole_or_streamed(special, name, tool_choice):
    server, marker = special
    tools = [tool for tool in TOOLS if tool["function"]["name"] == name]
    fields = {"model": "dummy", "messages": TEXT, "tools": tools, "tool_choice": tool_choice, "n": 4, "seed": 0}
    fields |= {"temperature": 2, "max_tokens": 900, "logit_bias": {str(marker): 60}, "parallel_tool_calls": False}
    whole = client(server).chat.completions.create(**fields).choices
    for choice in whole:
        [(called, arguments)] = parsed(choice.message.tool_calls)
        assert called == name
        jsonschema.validate(arguments, PARAMETERS[name])

    pieces = [[] for _ in whole]
    for chunk in client(server).chat.completions.create(stream=True, **fields):
        [part] = chunk.choices
        assert not part.delta.content
        pieces[part.index] += [call.function.arguments for call in part.delta.tool_calls or []]
    assert ["".join(own) for own in pieces] == [choice.message.tool_calls[0].function.arguments for choice in whole]
    assert name != "look" or min(map(len, pieces)) > 4


def test_a_schema_that_cannot_be_enforced_is_refused_only_if_it_is_strict(tiny):
    function = {"name": "echo", "parameters": {"properties": {"a": {"$ref": "#/absent"}}, "required": ["a"]}}
    assert chat(tiny, tools=[{"type": "function", "function": function}]).choices[0].message.content
    message = refusal(tiny, tools=[{"type": "function", "function": function | {"strict": True}}])["message"]
    assert "echo" in message and "$ref" in message
    tool = {"name": "echo", "input_schema": function["parameters"]}
    for strict, status in [(False, 200), (True, 400)]:
        body = {"messages": TEXT, "max_tokens": 1, "tools": [tool | {"strict": strict}]}
        assert tiny.http.post("/v1/messages", json=body).status_code == status


@pytest.mark.parametrize("broken_keywords", [0, 1, 20])
def test_a_keyword_that_cannot_be_enforced_costs_a_call_nothing_else(tmp_path, broken_keywords):
    arguments = {"zip": "12345", "tags": ["a", "b"], "word": "aa", "mode": "none"}
    written = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    tags = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in written.items())
    script = ["<tool_call>", f"\n<function=send>\n{tags}</function>\n</tool_call>"]
    properties = {
        "zip": {"type": "string"},
        "tags": {"type": "array", "items": {"type": "string"}, "uniqueItems": True},
        "word": {"type": "string", "pattern": r"^(.)\1$"},
        "mode": {"oneOf": [{"type": "string", "pattern": r"^(.)\1$"}, {"const": "none"}]},
    }
    properties |= {f"other{number}": {"minLength": "1"} for number in range(broken_keywords)}
    tool = {"type": "function", "function": {"name": "send", "parameters": {"properties": properties}}}
    ids = with_tokens(tmp_path, script)
    with serve(tmp_path, "--tool-call-parser", "qwen3_xml", "--chat-template", TEMPLATE) as server:
        [choice] = chat(server, tools=[tool], **in_order([*ids.values(), END])).choices
    assert parsed(choice.message.tool_calls) == [("send", arguments)]


def test_a_long_number_keeps_its_digits_where_arguments_are_an_object(tmp_path):
    arguments = {"id": 12345678901234567890123}
    script = ["<tool_call>", f'\n{{"name": "get", "arguments": {json.dumps(arguments, indent=1)}}}\n</tool_call>']
    ids = with_tokens(tmp_path, ["".join(script)])
    fields = {"messages": TEXT, **in_order([*ids.values(), END])}
    flags = ["--tool-call-parser", "hermes", "--chat-template", TEMPLATE, "--disable-grammar-support"]
    with serve(tmp_path, *flags) as server:
        tool = {"name": "get", "input_schema": {"type": "object"}}
        reply = server.http.post("/v1/messages", json=fields | {"tools": [tool], "max_tokens": 4}).json()
    assert [block["input"] for block in reply["content"]] == [arguments]


def test_calls_are_read_where_grammars_are_off(tmp_path):
    _, _, answer = FORMATS["qwen3_coder"]
    ids = with_tokens(tmp_path, [answer])
    with serve(tmp_path, "--tool-call-parser", "qwen3_xml", "--disable-grammar-support") as server:
        [choice] = chat(server, tools=TOOLS, **in_order([ids[answer], END])).choices
    assert parsed(choice.message.tool_calls) == CALLS


def test_results_are_paired_with_ids_that_mistral_takes():
    template = (
        "{% for turn in messages %}{% for call in turn.tool_calls or [] %}{{ call.id }} {% endfor %}"
        "{{ turn.tool_call_id or '' }}:{{ turn.content }}|{% endfor %}"
    )
    calls = [{"id": id, "function": {"name": "wait", "arguments": "{}"}} for id in ["toolu_01", "abcDEF123", None]]
    results = [{"role": "tool", "tool_call_id": id, "content": "r"} for id in ["abcDEF123", "toolu_01", None]]
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": calls}, *results]
    with serve(TINY, "--chat-template", template, "--tool-call-parser", "mistral") as server:
        prompt = chat(server, messages, return_prompt_text=True, max_tokens=1).prompt_text
    assert prompt == ":Hi|call00001 abcDEF123 call00003 :|abcDEF123:r|call00001:r|call00003:r|"
