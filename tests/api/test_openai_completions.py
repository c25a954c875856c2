"""`/v1/completions` and `/v1/responses`, through the `openai` client."""

import itertools

import pytest
from openai.types import Completion

from tests.support.openai_api import PICTURE_URL, PROMPTS, SEARCHES, TEXT, chat, client, complete

PROMPT = PROMPTS["text"]["text"]
IDS = PROMPTS["text"]["token_ids"]
[GREEDY] = SEARCHES["text: greedy"]["answers"]
PICTURED_INPUT = [
    {
        "role": "user",
        "content": [
            {"type": "input_image", "image_url": PICTURE_URL, "detail": "auto"},
            {"type": "input_text", "text": PROMPTS["picture"]["messages"][0]["content"][1]["text"]},
        ],
    }
]


@pytest.mark.parametrize("prompt", [PROMPT, IDS, [PROMPT], [IDS]], ids=["text", "ids", "texts", "lists of ids"])
def test_a_prompt_in_each_form_gets_sixteen_tokens(tiny, prompt):
    reply = complete(tiny, prompt)
    Completion.model_validate(reply.to_dict())
    [choice] = reply.choices
    assert (choice.prompt_token_ids, choice.token_ids, choice.finish_reason) == (IDS, GREEDY[:16], "length")
    assert (reply.object, reply.usage.total_tokens) == ("text_completion", len(IDS) + 16)


def test_choices_of_several_prompts_are_numbered_prompt_by_prompt(tiny):
    prompts = ["One", "Two and", "Three"]
    alone = [complete(tiny, prompt) for prompt in prompts]
    reply = complete(tiny, prompts, n=2)
    assert [(c.index, c.text) for c in reply.choices] == [(i, alone[i // 2].choices[0].text) for i in range(6)]
    assert reply.usage.prompt_tokens == sum(each.usage.prompt_tokens for each in alone)


@pytest.mark.parametrize("echo", [False, True])
def test_a_stream_of_completions_equals_the_whole_reply(tiny, echo):
    fields = {"n": 2, "temperature": 1, "seed": 2, "logprobs": 1, "echo": echo}
    whole = complete(tiny, ["One", "Two"], **fields)
    *chunks, last = complete(tiny, ["One", "Two"], stream=True, stream_options={"include_usage": True}, **fields)
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [offset for part in parts for offset in part.logprobs.text_offset] == choice.logprobs.text_offset
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]


@pytest.mark.parametrize("prompt", [PROMPT, IDS], ids=["text", "ids"])
def test_echo_puts_the_prompt_first(tiny, prompt):
    assert complete(tiny, prompt, echo=True).choices[0].text == PROMPT + complete(tiny, prompt).choices[0].text


@pytest.mark.parametrize("top", [0, 3])
def test_logprobs_of_completions(tiny, top):
    fields = {"logprobs": top, "temperature": 2, "seed": 1, "return_tokens_as_token_ids": True}
    [choice] = complete(tiny, PROMPT, **fields).choices
    scores = choice.logprobs
    assert scores.tokens == [f"token_id:{token}" for token in choice.token_ids]
    for token, logprob, others in zip(scores.tokens, scores.token_logprobs, scores.top_logprobs, strict=True):
        assert others[token] == logprob and top <= len(others) <= top + 1


def test_text_offsets_point_into_the_text(tiny):
    [choice] = complete(tiny, "Once upon a time", echo=True, logprobs=0, allowed_token_ids=[70, 71, 72]).choices
    assert "".join(choice.logprobs.tokens) == choice.text
    assert choice.logprobs.text_offset == [0, *itertools.accumulate(map(len, choice.logprobs.tokens))][:-1]


def test_best_of_on_completions(tiny):
    fields = {"temperature": 1, "seed": 9, "logprobs": 0}
    best = max(complete(tiny, PROMPT, n=5, **fields).choices, key=lambda choice: sum(choice.logprobs.token_logprobs))
    assert [choice.text for choice in complete(tiny, PROMPT, best_of=5, **fields).choices] == [best.text]


@pytest.mark.parametrize(("name", "given"), [("text", TEXT[0]["content"]), ("text", TEXT), ("picture", PICTURED_INPUT)])
def test_a_response_is_the_answer_of_transformers(tiny, name, given):
    response = client(tiny).responses.create(model="tiny", input=given, temperature=0, max_output_tokens=20)
    assert response.output_text == chat(tiny, TEXT if name == "text" else PICTURED_INPUT).choices[0].message.content
    assert (response.usage.input_tokens, response.usage.output_tokens) == (len(PROMPTS[name]["token_ids"]), 20)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_responses_and_their_events_have_every_field_that_the_client_requires(tiny):
    fields = {"model": "tiny", "input": "Hello", "max_output_tokens": 4}
    for item in [client(tiny).responses.create(**fields), *client(tiny).responses.create(stream=True, **fields)]:
        assert type(item).model_validate(item.to_dict()).to_dict() == item.to_dict()


def test_instructions_and_earlier_output_become_turns(tiny):
    create = client(tiny).responses.create
    fields = {"model": "tiny", "instructions": "Be brief.", "temperature": 0, "max_output_tokens": 20}
    first = create(input=TEXT, **fields)
    second = create(input=[*TEXT, *first.output, *TEXT], **fields)
    turns = [{"role": "system", "content": "Be brief."}, *TEXT, {"role": "assistant", "content": first.output_text}]
    assert second.output_text == chat(tiny, turns + TEXT).choices[0].message.content


def test_a_streamed_response_has_its_events_in_order(tiny):
    fields = {"model": "tiny", "input": PICTURED_INPUT, "temperature": 0, "extra_body": {"guided_regex": "[a-z]{30}"}}
    whole = client(tiny).responses.create(**fields)
    with client(tiny).responses.stream(**fields) as stream:
        assert stream.get_final_response().output_text == whole.output_text
    events = list(client(tiny).responses.create(stream=True, **fields))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [kind.removeprefix("response.") for kind, _ in itertools.groupby(event.type for event in events)] == [
        *["created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"],
        *["output_text.done", "content_part.done", "output_item.done", "completed"],
    ]
    assert "".join(event.delta for event in events if event.type.endswith(".delta")) == whole.output_text
