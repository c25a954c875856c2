"""Conversations with recorded answers, and how far a server is from them. Needs no `torch`.

A case is a JSON object:

    name              what it covers
    messages          chat messages; a picture is {"type": "image", "seed", "width", "height"}
    prompt_token_ids  from the `transformers` processor
    steps             its greedy answer in f32: [{"token": id, "top": {"<id>": log-probability}}]
"""

from dataclasses import dataclass
from typing import Any

import httpx

from reference.pictures import data_url, picture

Json = dict[str, Any]
RECORDED_TOP = 10
# More than were recorded, so that a near-tie at the last recorded rank does not drop a token from the reply.
ASKED_TOP = 20


def text(value: str) -> Json:
    return {"type": "text", "text": value}


def image(seed: int, width: int, height: int) -> Json:
    return {"type": "image", "seed": seed, "width": width, "height": height}


def request_messages(messages: list[Json]) -> list[Json]:
    """A case's messages as an OpenAI client sends them."""

    def part(item: Json) -> Json:
        if item["type"] != "image":
            return item
        url = data_url(picture(item["seed"], item["width"], item["height"]))
        return {"type": "image_url", "image_url": {"url": url}}

    return [m | {"content": [part(p) for p in m["content"]]} if isinstance(m["content"], list) else m for m in messages]


@dataclass
class Answer:
    prompt_token_ids: list[int]
    steps: list[Json]


def ask(http: httpx.Client, messages: list[Json], length: int, **fields: Any) -> Answer:
    """The server's greedy answer of exactly `length` tokens, in the form of a case."""
    request = {
        "messages": request_messages(messages),
        "max_tokens": length,
        "temperature": 0,
        "repetition_penalty": 1,
        "ignore_eos": True,
        "logprobs": True,
        "top_logprobs": ASKED_TOP,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
    }
    response = http.post("/v1/chat/completions", json=request | fields)
    if response.status_code != 200:
        raise RuntimeError(f"{response.status_code}: {response.text}")
    reply = response.json()
    [choice] = reply["choices"]
    steps = [
        {
            "token": token,
            "top": {top["token"].removeprefix("token_id:"): top["logprob"] for top in step["top_logprobs"]},
        }
        for token, step in zip(choice["token_ids"], choice["logprobs"]["content"], strict=True)
    ]
    return Answer(reply["prompt_token_ids"], steps)


def step_gaps(expected: list[Json], actual: list[Json]) -> list[float]:
    """For each step up to the one at which two answers part, the mean gap over the expected top tokens."""
    gaps = []
    for want, got in zip(expected, actual, strict=True):
        floor = min(got["top"].values())
        gaps.append(sum(abs(p - got["top"].get(token, floor)) for token, p in want["top"].items()) / len(want["top"]))
        if want["token"] != got["token"]:
            break
    return gaps
