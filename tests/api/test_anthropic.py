"""Anthropic's routes, through its own client. A request must get the answer that its twin in OpenAI's chat gets."""

import base64
import json

import anthropic
import pytest
from pydantic import BaseModel, Field

from reference.cases import text
from tests.support.attachments import PAGES, file_part, scan
from tests.support.clients import MESSAGES, answer_text, anthropic_client, image_block
from tests.support.documents import INVOICE, pdf
from tests.support.launch import HELLO, PICTURE_PART, PICTURE_URL, QUESTION, recorded
from tests.support.openai_api import chat, user

PICTURE = image_block(PICTURE_URL)
CACHED = {"cache_control": {"type": "ephemeral"}}
SCHEMA = {"type": "object", "properties": {"word": {"enum": ["cat", "dog"]}}, "required": ["word"]}
TOOL = {"name": "label", "description": "Labels it.", "input_schema": SCHEMA}
FUNCTION = {"type": "function", "function": {"name": "label", "description": "Labels it.", "parameters": SCHEMA}}
USE = {"type": "tool_use", "id": "abcDEF123", "name": "label", "input": {"word": "cat"}}
CALL = {"id": "abcDEF123", "type": "function", "function": {"name": "label", "arguments": '{"word": "cat"}'}}


def create(server, messages=HELLO, max_tokens=12, **fields):
    body = {"temperature": 0} | fields
    messages_api = anthropic_client(server.url).messages
    return messages_api.create(model="tiny", messages=messages, max_tokens=max_tokens, extra_body=body)


def streamed(server, messages=HELLO, max_tokens=12, **fields):
    body = {"temperature": 0} | fields
    messages_api = anthropic_client(server.url).messages
    with messages_api.stream(model="tiny", messages=messages, max_tokens=max_tokens, extra_body=body) as stream:
        return stream.get_final_message()


def prompt_tokens(reply):
    return reply.usage.input_tokens + reply.usage.cache_read_input_tokens


def turn(role, content, **fields):
    return {"role": role, "content": content} | fields


def document(source, **fields):
    return {"type": "document", "source": source} | fields


def as_pdf(data):
    return {"type": "base64", "media_type": "application/pdf", "data": base64.b64encode(data).decode()}


def result(content, **fields):
    return {"type": "tool_result", "tool_use_id": USE["id"], "content": content} | fields


@pytest.mark.parametrize("ask", [create, streamed])
def test_a_picture_gets_the_answer_of_transformers(tiny, ask):
    case = recorded("one picture")
    expected = answer_text(tiny, case)
    reply = ask(tiny, user([PICTURE, text(QUESTION)]), len(case["steps"]))
    assert [block.text for block in reply.content] == [expected]
    assert (prompt_tokens(reply), reply.usage.output_tokens) == (len(case["prompt_token_ids"]), len(case["steps"]))
    assert (reply.role, reply.model, reply.stop_reason) == ("assistant", "tiny", "max_tokens")


BILLING = text("x-anthropic-billing-header: cc_version=2.1.1; cch=1fdf3;")
SEARCH_RESULT = {"type": "search_result", "source": "kb/7", "title": "Cats", "content": [text("They purr.")]}
CALLED = [*HELLO, turn("assistant", [text("Well."), USE])]
CALLED_IN_CHAT = [*HELLO, turn("assistant", "Well.", tool_calls=[CALL])]
TWINS = {
    "system": ({"system": "Be brief.", "messages": HELLO}, {"messages": [turn("system", "Be brief."), *HELLO]}),
    "system blocks": (
        {"system": [BILLING, text("Be brief.") | CACHED, text("Be kind.")], "messages": HELLO},
        {"messages": [turn("system", "Be brief.\n\nBe kind."), *HELLO]},
    ),
    "system messages": (
        {"messages": [*HELLO, turn("system", "Old.", clear_at="next_user_message"), *HELLO, turn("system", "New.")]},
        {"messages": [*HELLO, *HELLO, turn("system", "New.")]},
    ),
    "picture by URL": (
        {"messages": user([{"type": "image", "source": {"type": "url", "url": PICTURE_URL}} | CACHED, text("What?")])},
        {"messages": user([PICTURE_PART, text("What?")])},
    ),
    "PDF": (
        {"messages": user([document(as_pdf(pdf(INVOICE)), citations={"enabled": False}), text("What?")])},
        {"messages": user([file_part(pdf(INVOICE)), text("What?")])},
    ),
    "pages with a title": (
        {"messages": user([document(as_pdf(scan(*PAGES)), title="Fax", context="Old")])},
        {"messages": user([text("Fax\n\nOld\n\n"), file_part(scan(*PAGES))])},
    ),
    "documents of text": (
        {
            "messages": user(
                [
                    document({"type": "text", "media_type": "text/plain", "data": "One."}),
                    document({"type": "content", "content": [text("Two."), PICTURE]}),
                    SEARCH_RESULT,
                ]
            )
        },
        {"messages": user([text("One.\n\nTwo.\n\n"), PICTURE_PART, text("Cats\n\nkb/7\n\nThey purr.\n\n")])},
    ),
    "prefill": (
        {"messages": [*HELLO, turn("assistant", "It is")]},
        {"messages": [*HELLO, turn("assistant", "It is")], "continue_final_message": True},
    ),
    "blank prefill": ({"messages": [*HELLO, turn("assistant", "")]}, {"messages": HELLO}),
    "a result with a picture": (
        {"messages": [*CALLED, turn("user", [result([text("Here:"), PICTURE]), text("Go on.")])]},
        {
            "messages": [
                *CALLED_IN_CHAT,
                turn("tool", [text("Here:"), PICTURE_PART], tool_call_id=USE["id"]),
                turn("user", "Go on."),
            ]
        },
    ),
    "a failed result, with tools that may not be called": (
        {
            "messages": [*CALLED, *user([result("No.", is_error=True)])],
            "tools": [TOOL],
            "tool_choice": {"type": "none"},
        },
        {
            "messages": [*CALLED_IN_CHAT, turn("tool", "Error: No.", tool_call_id=USE["id"])],
            "tools": [FUNCTION],
            "tool_choice": "none",
        },
    ),
}


@pytest.mark.parametrize("name", TWINS)
def test_a_prompt_is_that_of_its_twin_in_chat(tiny, name):
    fields, twin = TWINS[name]
    expected = chat(tiny, max_tokens=12, **twin)
    reply = create(tiny, **fields)
    count = anthropic_client(tiny.url).messages.count_tokens(model="tiny", **fields)
    assert reply.content[0].text == expected.choices[0].message.content
    assert count.input_tokens == prompt_tokens(reply) == expected.usage.prompt_tokens


@pytest.mark.parametrize("ask", [create, streamed])
def test_a_stop_sequence_is_cut_and_named(tiny, ask):
    whole = create(tiny, max_tokens=30).content[0].text
    stop = next(letter for letter in whole[5:] if letter.isascii() and letter.isalpha())
    reply = ask(tiny, max_tokens=30, stop_sequences=["never", stop])
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", stop)
    assert reply.content[0].text == whole.partition(stop)[0]


@pytest.mark.parametrize("ask", [create, streamed])
def test_an_empty_answer_has_one_block(tiny, ask):
    reply = ask(tiny, logit_bias={"408": 100})
    assert ([block.text for block in reply.content], reply.stop_reason) == ([""], "end_turn")


def test_tokens_from_the_cache_are_counted_apart(tiny):
    first, second = (streamed(tiny, user("Count these. " * 20), cache_salt="apart") for _ in range(2))
    assert first.usage.cache_read_input_tokens == 0 < second.usage.cache_read_input_tokens
    assert prompt_tokens(first) == prompt_tokens(second)


@pytest.mark.parametrize("ask", [create, streamed])
@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "label"}], ids=["any", "tool"])
def test_a_forced_call(tiny, ask, choice):
    reply = ask(tiny, max_tokens=400, tools=[TOOL], tool_choice=choice | {"disable_parallel_tool_use": True})
    [call] = reply.content
    assert (call.type, call.name, reply.stop_reason) == ("tool_use", "label", "tool_use")
    assert call.id and call.input in ({"word": "cat"}, {"word": "dog"})


def test_a_call_that_is_cut_off_says_so(tiny):
    fields = {"tools": [TOOL], "tool_choice": {"type": "tool", "name": "label"}}
    length = create(tiny, max_tokens=400, **fields).usage.output_tokens
    assert create(tiny, max_tokens=length // 2, **fields).stop_reason == "max_tokens"


class Point(BaseModel):
    inside: bool = Field(description="Whether it is inside.")


def test_structured_output(tiny):
    messages_api = anthropic_client(tiny.url).messages
    fields = {"model": "tiny", "messages": HELLO, "max_tokens": 400, "extra_body": {"temperature": 0}}
    assert isinstance(messages_api.parse(output_format=Point, **fields).parsed_output, Point)
    older = create(tiny, max_tokens=400, output_format={"type": "json_schema", "schema": SCHEMA})
    assert json.loads(older.content[0].text)["word"] in ("cat", "dog")


def test_what_a_coding_agent_sends_changes_nothing(tiny):
    reply = anthropic_client(tiny.url).beta.messages.create(
        model="tiny",
        max_tokens=12,
        messages=user([text("Hello") | CACHED]),
        metadata={"user_id": "someone"},
        thinking={"type": "adaptive", "display": "omitted"},
        output_config={"effort": "high"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        tools=[],
        betas=["interleaved-thinking-2025-05-14"],
        extra_body={"temperature": 0},
    )
    assert reply.content[0].text == create(tiny).content[0].text


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"max_tokens": None}, "`max_tokens` is missing"),
        ({"max_tokens": 0}, "`max_tokens` is 0"),
        ({"messages": []}, "`messages`"),
        ({"messages": [turn("tool", "a")]}, "`messages[0].role`"),
        ({"messages": [turn("assistant", "a", tool_calls=[CALL])]}, "`messages[0].tool_calls`"),
        ({"messages": user([PICTURE_PART])}, "`messages[0].content[0].type`"),
        ({"messages": user([USE])}, "`messages[0].content[0]` belongs"),
        ({"messages": user([result([{"type": "text"}])])}, "`messages[0].content[0].content[0].text`"),
        ({"messages": user([{"type": "image", "source": {"type": "file", "file_id": "f"}}])}, "file_id"),
        ({"messages": user([image_block("data:,AAAA")])}, "picture 1"),
        ({"messages": user([document(as_pdf(pdf(INVOICE)), citations={"enabled": True})])}, "citations"),
        ({"messages": user("long " * 3000)}, "prompt is too long"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"tools": [{"name": "label"}]}, "`tools[0].input_schema`"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "absent"}}, "absent"),
        ({"tool_choice": {"type": "any"}}, "`tool_choice.type`"),
        ({"thinking": {"type": "deep"}}, "`thinking.type`"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "`context_management.edits[0]`"),
        ({"mcp_servers": [{"name": "a"}]}, "`mcp_servers`"),
        ({"n": 2}, "`n`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_is_explained_in_anthropic_s_shape(tiny, fields, named, stream):
    response = tiny.http.post(MESSAGES, json={"messages": HELLO, "max_tokens": 1, "stream": stream} | fields)
    assert response.status_code == 400
    body = response.json()
    assert named in body["error"].pop("message")
    assert body == {"type": "error", "error": {"type": "invalid_request_error"}}


def test_an_unknown_model(tiny):
    with pytest.raises(anthropic.NotFoundError, match="served: tiny") as error:
        anthropic_client(tiny.url).messages.create(model="claude", messages=HELLO, max_tokens=1)
    assert error.value.body["error"]["type"] == "not_found_error"
