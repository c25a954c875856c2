"""A bad request gets a 4xx that names the field, the value and what is allowed."""

import json

import openai
import pytest

from reference.server import serve
from tests.support.checkpoints import TINY
from tests.support.launch import LIMIT_SECONDS
from tests.support.openai_api import END, PICTURE_URL, TEXT, chat, client, refusal, user


def pictured(url):
    return user([{"type": "image_url", "image_url": {"url": url}}])


@pytest.mark.parametrize(
    ("field", "value", "allowed"),
    [
        ("temperature", 2.5, "0 to 2"),
        ("temperature", "hot", "number"),
        ("top_p", 0, "above 0"),
        ("top_p", 1.5, "at most 1"),
        ("top_k", -2, "-1"),
        ("min_p", 1.5, "0 to 1"),
        ("repetition_penalty", 0, "above 0"),
        ("presence_penalty", 3, "-2 to 2"),
        ("frequency_penalty", -3, "-2 to 2"),
        ("n", 0, "1 to"),
        ("max_tokens", 0, "from 1"),
        ("max_completion_tokens", 1.5, "whole number"),
        ("top_logprobs", 21, "20"),
        ("prompt_logprobs", 21, "20"),
        ("stream", "yes", "true or false"),
        ("seed", "x", "number"),
        ("stop", 5, "string"),
        ("messages", "hello", "list"),
        ("truncate_prompt_tokens", 0, "1"),
    ],
)
def test_a_value_out_of_range(tiny, field, value, allowed):
    error = refusal(tiny, **{field: value})
    assert error["param"] == field
    assert all(piece in error["message"] for piece in [field, json.dumps(value), allowed]), error


@pytest.mark.parametrize(
    ("body", "pieces"),
    [
        ({"messages": []}, ["messages"]),
        ({"messages": [{"role": "robot", "content": "x"}]}, ["messages[0].role", "robot", "assistant"]),
        ({"messages": [{"role": "user"}]}, ["messages[0].content"]),
        ({"messages": user([{"type": "audio_url"}])}, ["messages[0].content[0].type", "audio_url", "image_url"]),
        ({"messages": pictured("data:image/png;base64,AAAA")}, ["picture"]),
        ({"messages": pictured("file:///picture.png")}, ["--allowed-local-media-path"]),
        ({"n": 3, "best_of": 2}, ["best_of", "2", "3"]),
        ({"best_of": 2, "stream": True}, ["best_of", "stream"]),
        ({"prompt_logprobs": 1, "stream": True}, ["prompt_logprobs", "stream"]),
        ({"min_tokens": 9, "max_tokens": 4}, ["min_tokens", "9", "4"]),
        ({"top_logprobs": 2}, ["top_logprobs", "`logprobs`"]),
        ({"logit_bias": {"9999": 1}}, ["logit_bias", "9999"]),
        ({"allowed_token_ids": [9999]}, ["allowed_token_ids", "9999"]),
        ({"stop_token_ids": [9999]}, ["stop_token_ids", "9999"]),
        ({"allowed_token_ids": []}, ["allowed_token_ids"]),
        ({"add_generation_prompt": True, "continue_final_message": True}, ["add_generation_prompt", "continue_final"]),
        ({"chat_template": "x"}, ["chat_template", "--trust-request-chat-template"]),
        ({"mm_processor_kwargs": {"do_normalize": False}}, ["do_normalize"]),
        ({"logits_processors": ["mine"]}, ["logits_processors"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_a_chat_request_that_cannot_be_served(tiny, body, pieces):
    message = refusal(tiny, **body)["message"]
    assert all(piece in message for piece in pieces), message


@pytest.mark.parametrize(
    ("route", "body", "piece"),
    [
        ("/v1/completions", {}, "prompt"),
        ("/v1/completions", {"prompt": []}, "prompt"),
        ("/v1/completions", {"prompt": ""}, "prompt"),
        ("/v1/completions", {"prompt": [5, 9999]}, "9999"),
        ("/v1/completions", {"prompt": "a", "suffix": "b"}, "suffix"),
        ("/v1/responses", {}, "input"),
        ("/v1/responses", {"input": "a", "previous_response_id": "resp_1"}, "previous_response_id"),
        ("/tokenize", {}, "prompt"),
        ("/detokenize", {"tokens": [9999]}, "9999"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
    ],
)
def test_other_routes_name_the_field(tiny, route, body, piece):
    assert piece in refusal(tiny, route, **body)["message"]


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b"\xff"])
def test_a_body_that_is_no_json_object(tiny, content):
    response = tiny.http.post("/v1/chat/completions", content=content, headers={"content-type": "application/json"})
    assert (response.status_code, response.json()["error"]["code"]) == (400, 400)


def test_an_unknown_model_is_not_found(tiny):
    with pytest.raises(openai.NotFoundError, match="other.*tiny"):
        client(tiny).chat.completions.create(model="other", messages=TEXT)


def test_a_stream_is_refused_before_it_begins(tiny):
    with pytest.raises(openai.BadRequestError, match="2048"):
        chat(tiny, user("x " * 3000), stream=True)


def test_base64_pasted_as_text_is_recognised(tiny):
    message = refusal(tiny, messages=user(f"Describe {PICTURE_URL}"))["message"]
    assert "picture" in message and "image_url" in message and PICTURE_URL[30:130] not in message


def test_a_picture_that_cannot_be_fetched():
    with serve(TINY, "--allowed-media-domains", "127.0.0.1", "--image-fetch-timeout", str(LIMIT_SECONDS)) as server:
        assert "404" in refusal(server, status=422, messages=pictured(f"{server.url}/absent.png"))["message"]


def test_an_error_in_mid_stream_is_an_event_and_then_done(tiny):
    [first] = tiny.http.post("/tokenize", json={"prompt": "a"}).json()["tokens"]
    body = {"messages": TEXT, "stream": True, "guided_regex": "ab", "allowed_token_ids": [first, END]}
    *_, error, done = tiny.http.post("/v1/chat/completions", json=body).text.strip().split("\n\n")
    assert (json.loads(error.removeprefix("data: "))["error"]["code"], done) == (400, "data: [DONE]")
