"""Anthropic's and Ollama's own clients. They are cached, since making one takes longer than a tiny model's answer."""

import functools
import json

import anthropic
import ollama

from reference.cases import request_messages
from tests.support.launch import LIMIT_SECONDS, answer_ids
from tests.support.openai_api import chat

MESSAGES = "/v1/messages"


@functools.cache
def anthropic_client(url, key="EMPTY"):
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, timeout=LIMIT_SECONDS, http_client=direct)


@functools.cache
def ollama_client(url):
    return ollama.Client(url, timeout=LIMIT_SECONDS, trust_env=False)


def answer_text(server, case):
    """The tokens that `transformers` gave in a recorded case, as chat spells them."""
    [choice] = chat(server, request_messages(case["messages"]), max_tokens=len(case["steps"])).choices
    assert choice.token_ids == answer_ids(case)
    return choice.message.content


def bare(data_url):
    """The base64 of a `data:` URL."""
    return data_url.partition(",")[2]


def image_block(data_url):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": bare(data_url)}}


def lines(response):
    """Each object of a reply that is streamed as Ollama does."""
    assert response.status_code == 200, response.text
    assert response.headers["content-type"] == "application/x-ndjson"
    assert response.content.endswith(b"\n")
    return [json.loads(line) for line in response.content.splitlines()]
