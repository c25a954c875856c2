"""Real clients in an agent's loop, whose tool returns a screenshot. The model answers only once it has seen one."""

import asyncio
import json
from typing import Literal

import anthropic
import openai
import pytest
from pydantic_ai import Agent, BinaryImage
from pydantic_ai.messages import ThinkingPart
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from reference.cases import text
from tests.support import puppet
from tests.support.clients import anthropic_client, bare, image_block, ollama_client
from tests.support.launch import PICTURE_PART, PICTURE_URL, launch
from tests.support.openai_api import client, user
from tests.support.puppet import ANSWER, ARGUMENTS, REMARK, THOUGHT

MODEL = "puppet"
QUESTION = "What is on the screen?"
SCHEMA = {"type": "object", "properties": {"area": {"enum": ["top", "all"]}}, "required": ["area"]}
FUNCTION = {"name": "screenshot", "parameters": SCHEMA}
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]

whole_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = puppet.write(tmp_path_factory.mktemp("agents") / MODEL)
    with launch("serve", folder, "--served-model-name", MODEL) as launched:
        yield launched


@pytest.fixture(scope="module")
def last_prompt_tokens(server):
    """The length of the loop's last prompt, which has all that was said before."""
    call = {"id": "a", "function": {"name": "screenshot", "arguments": json.dumps(ARGUMENTS)}}
    messages = [
        *user(QUESTION),
        {"role": "assistant", "reasoning": THOUGHT, "content": REMARK, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": [PICTURE_PART, text("Taken.")]},
    ]
    prompt = server.templated(messages, tools=CHAT_TOOLS)
    assert all(words in prompt for words in [THOUGHT, REMARK, json.dumps(ARGUMENTS), "<image>", "Taken."])
    return server.chat(messages, tools=CHAT_TOOLS).json()["usage"]["prompt_tokens"]


def ask_anthropic(server, messages, stream, **fields):
    messages_api = anthropic_client(server.url).messages
    tools = [{"name": "screenshot", "input_schema": SCHEMA}]
    fields |= {"model": MODEL, "messages": messages, "tools": tools, "max_tokens": 2000}
    if not stream:
        return messages_api.create(**fields)
    with messages_api.stream(**fields) as events:
        return events.get_final_message()


@whole_and_streamed
def test_anthropic_s_client(server, last_prompt_tokens, stream):
    first = ask_anthropic(server, user(QUESTION), stream, thinking={"type": "enabled", "budget_tokens": 1024})
    thinking, remark, call = first.content
    assert (thinking.thinking, remark.text, call.name, call.input) == (THOUGHT, REMARK, "screenshot", ARGUMENTS)
    assert thinking.signature and first.stop_reason == "tool_use"

    def after(*blocks):
        result = {"type": "tool_result", "tool_use_id": call.id, "content": blocks}
        messages = [*user(QUESTION), {"role": "assistant", "content": first.content}, *user([result])]
        return ask_anthropic(server, messages, stream)

    assert after(text("No picture.")).stop_reason == "tool_use"
    last = after(image_block(PICTURE_URL), text("Taken."))
    thinking, answer = last.content
    assert (thinking.thinking, answer.text, last.stop_reason) == (THOUGHT, ANSWER, "end_turn")
    assert last.usage.input_tokens + last.usage.cache_read_input_tokens == last_prompt_tokens


def test_anthropic_s_input_comes_in_pieces(server):
    tools = [{"name": "screenshot", "input_schema": SCHEMA}]
    messages_api = anthropic_client(server.url).messages
    events = list(messages_api.create(model=MODEL, messages=user(QUESTION), tools=tools, max_tokens=99, stream=True))
    deltas = [event.delta for event in events if event.type == "content_block_delta"]
    pieces = [delta.partial_json for delta in deltas if delta.type == "input_json_delta"]
    assert len(pieces) > 1 and json.loads("".join(pieces)) == ARGUMENTS
    for edge in ("content_block_start", "content_block_stop"):
        assert [event.index for event in events if event.type == edge] == [0, 1, 2]


def test_anthropic_s_thinking_is_turned_off_or_limited(server):
    pictured = user([image_block(PICTURE_URL)])
    for kind in ("disabled", "between_tools"):
        [answer] = ask_anthropic(server, pictured, False, thinking={"type": kind}).content
        assert answer.text == ANSWER
    thinking, answer = ask_anthropic(server, pictured, False, thinking={"type": "enabled", "budget_tokens": 1}).content
    assert (thinking.thinking, answer.text) == (puppet.THINKING[1], ANSWER)


def ask_ollama(server, messages, stream):
    """The last reply, and the message that the replies add up to."""
    replies = ollama_client(server.url).chat(MODEL, messages, tools=CHAT_TOOLS, think=True, stream=stream)
    replies = list(replies) if stream else [replies]
    parts = [reply.message for reply in replies]
    return replies[-1], {
        "role": "assistant",
        "thinking": "".join(part.thinking or "" for part in parts),
        "content": "".join(part.content for part in parts),
        "tool_calls": [call for part in parts for call in part.tool_calls or []],
    }


@whole_and_streamed
def test_ollama_s_client(server, stream):
    _, first = ask_ollama(server, user(QUESTION), stream)
    [call] = first["tool_calls"]
    assert (first["thinking"], first["content"]) == (THOUGHT, REMARK)
    assert (call.function.name, call.function.arguments) == ("screenshot", ARGUMENTS)

    result = {"role": "tool", "tool_name": "screenshot", "content": "Taken.", "images": [bare(PICTURE_URL)]}
    reply, last = ask_ollama(server, [*user(QUESTION), first, result], stream)
    assert (last["thinking"], last["content"], last["tool_calls"], reply.done_reason) == (THOUGHT, ANSWER, [], "stop")
    forgetful, _ = ask_ollama(server, [*user(QUESTION), first | {"thinking": None}, result], stream)
    assert forgetful.prompt_eval_count < reply.prompt_eval_count


def test_ollama_s_client_makes_a_tool_of_a_function(server):
    def screenshot(area: str, scale: int | float | None = None):
        """Takes a screenshot.

        Args:
            area: Which part.
            scale: How large.
        """

    [call] = ollama_client(server.url).chat(MODEL, user(QUESTION), tools=[screenshot]).message.tool_calls
    assert call.function.arguments == ARGUMENTS


def test_ollama_s_generate_thinks_unless_told_not_to(server):
    ollama = ollama_client(server.url)
    assert "thinking" in ollama.show(MODEL).capabilities
    for think, thinking in [(None, THOUGHT), ("high", THOUGHT), (False, None)]:
        reply = ollama.generate(MODEL, QUESTION, images=[bare(PICTURE_URL)], think=think)
        assert (reply.thinking, reply.response) == (thinking, ANSWER)


def ask_chat(server, messages, stream):
    completions = client(server).chat.completions
    fields = {"model": MODEL, "messages": messages, "tools": CHAT_TOOLS}
    if not stream:
        return completions.create(**fields)
    with completions.stream(**fields, stream_options={"include_usage": True}) as events:
        return events.get_final_completion()


@whole_and_streamed
def test_openai_s_client_in_chat(server, last_prompt_tokens, stream):
    [first] = ask_chat(server, user(QUESTION), stream).choices
    [call] = first.message.tool_calls
    assert (first.message.reasoning, first.message.content, first.finish_reason) == (THOUGHT, REMARK, "tool_calls")
    assert (call.function.name, json.loads(call.function.arguments)) == ("screenshot", ARGUMENTS)

    result = {"role": "tool", "tool_call_id": call.id, "content": [PICTURE_PART, text("Taken.")]}
    last = ask_chat(server, [*user(QUESTION), first.message, result], stream)
    assert (last.choices[0].message.content, last.choices[0].finish_reason) == (ANSWER, "stop")
    assert last.usage.prompt_tokens == last_prompt_tokens


def ask_responses(server, items, stream):
    responses = client(server).responses
    fields = {"model": MODEL, "input": items, "tools": [{"type": "function"} | FUNCTION]}
    if not stream:
        return responses.create(**fields)
    with responses.stream(**fields) as events:
        return events.get_final_response()


@whole_and_streamed
def test_openai_s_client_in_responses(server, last_prompt_tokens, stream):
    first = ask_responses(server, user(QUESTION), stream)
    reasoning, _, call = first.output
    assert (reasoning.content[0].text, first.output_text) == (THOUGHT, REMARK)
    assert (call.name, json.loads(call.arguments)) == ("screenshot", ARGUMENTS)

    output = [{"type": "input_image", "image_url": PICTURE_URL}, {"type": "input_text", "text": "Taken."}]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": output}
    last = ask_responses(server, [*user(QUESTION), *first.output, result], stream)
    assert (last.output_text, last.usage.input_tokens) == (ANSWER, last_prompt_tokens)


def model_over(dialect, url):
    if dialect == "messages":
        direct = anthropic.DefaultAsyncHttpxClient(trust_env=False)
        connection = anthropic.AsyncAnthropic(base_url=url, api_key="EMPTY", http_client=direct)
        provider = AnthropicProvider(anthropic_client=connection)
        return connection, AnthropicModel(MODEL, provider=provider)
    direct = openai.DefaultAsyncHttpxClient(trust_env=False)
    connection = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="EMPTY", http_client=direct)
    model_class = OpenAIChatModel if dialect == "chat" else OpenAIResponsesModel
    return connection, model_class(MODEL, provider=OpenAIProvider(openai_client=connection))


@whole_and_streamed
@pytest.mark.parametrize("dialect", ["chat", "responses", "messages"])
def test_pydantic_ai(server, dialect, stream):
    areas = []

    def screenshot(area: Literal["top", "all"]) -> BinaryImage:
        """Takes a screenshot."""
        areas.append(area)
        return BinaryImage.from_data_uri(PICTURE_URL)

    async def drain(context, events):
        async for _ in events:
            pass

    async def run():
        connection, model = model_over(dialect, server.url)
        agent = Agent(model, instructions="Look before you answer.", tools=[screenshot])
        async with connection:
            # A handler of events makes it ask for streams.
            return await agent.run(QUESTION, event_stream_handler=drain if stream else None)

    result = asyncio.run(run())
    assert (result.output, areas) == (ANSWER, ["top"])
    parts = [part for message in result.all_messages() for part in message.parts]
    assert sum(isinstance(part, ThinkingPart) for part in parts) == 2
