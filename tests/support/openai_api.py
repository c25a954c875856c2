"""What the tests of the OpenAI dialect share."""

import functools
import json
import warnings

import openai

from reference.cases import request_messages
from reference.pictures import data_url, picture
from reference.server import ROOT
from tests.support.launch import CHAT, LIMIT_SECONDS

# `reference.sampling` records this from `transformers`, on the tiny checkpoint.
RECORD = json.loads((ROOT / "tests/fixtures/search.json").read_text())
PROMPTS = {prompt["name"]: prompt for prompt in RECORD["prompts"]}
SEARCHES = {search["name"]: search for search in RECORD["searches"]}
END = 408  # This is the tiny checkpoint's end token.

TEXT = PROMPTS["text"]["messages"]
PICTURED = request_messages(PROMPTS["picture"]["messages"])
PICTURE_URL = PICTURED[0]["content"][0]["image_url"]["url"]
OTHER_URL = data_url(picture(4, 20, 60))


@functools.cache
def _client(url, key):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=LIMIT_SECONDS, http_client=direct)


def client(server, key="EMPTY"):
    """Clients are cached, since making one takes longer than a tiny model's answer."""
    return _client(server.url, key)


def user(content):
    return [{"role": "user", "content": content}]


def chat(server, messages=TEXT, stream=False, **fields):
    """The answer is greedy and short, unless `fields` say otherwise."""
    body = {"temperature": 0, "max_tokens": 20, "return_token_ids": True} | fields
    return client(server).chat.completions.create(model="dummy", messages=messages, stream=stream, extra_body=body)


def complete(server, prompt, stream=False, **fields):
    body = {"temperature": 0, "return_token_ids": True} | fields
    # The client warns that this route is deprecated.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return client(server).completions.create(model="dummy", prompt=prompt, stream=stream, extra_body=body)


def refusal(server, route=CHAT, status=400, **body):
    """The error that a request gets, once its shape is checked."""
    defaults = {"messages": TEXT} if "chat" in route else {}
    response = server.http.post(route, json=defaults | body)
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert error["code"] == status
    return error
