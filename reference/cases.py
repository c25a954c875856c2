"""Conversations with recorded answers, and how far a server is from them. Needs no `torch`.

A case is a JSON object:

    name              what it covers
    messages          chat messages; a picture is {"type": "image", "seed", "width", "height"}, and a clip is
                      {"type": "video", "seed", "width", "height", "frames"}, at 24 frames a second
    options           `mm_processor_kwargs`, if there are any
    prompt_token_ids  from the `transformers` processor
    steps             its greedy answer in f32: [{"token": id, "top": {"<id>": log-probability}}]
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import httpx
from PIL import Image

from reference.pictures import data_url, picture

Json = dict[str, Any]
FRAME_RATE = 24
RECORDED_TOP = 10
# A request asks for more than were recorded, so that a near-tie at the last rank drops no token from the reply.
ASKED_TOP = 20


def text(value: str) -> Json:
    return {"type": "text", "text": value}


def image(seed: int, width: int, height: int) -> Json:
    return {"type": "image", "seed": seed, "width": width, "height": height}


def clip(seed: int, width: int, height: int, frames: int) -> Json:
    return {"type": "video", "seed": seed, "width": width, "height": height, "frames": frames}


def map_pictures(messages: list[Json], change: Callable[[Json], Json], kind: str = "image") -> list[Json]:
    """Copies a case's messages, with `change` applied to each picture's part, or to each part of another `kind`."""
    changed = []
    for message in messages:
        if isinstance(message["content"], list):
            parts = [change(part) if part["type"] == kind else part for part in message["content"]]
            message = message | {"content": parts}
        changed.append(message)
    return changed


def picture_of(part: Json) -> Image.Image:
    """The pixels that a part made by `image` stands for."""
    return picture(part["seed"], part["width"], part["height"])


def frames_of(part: Json) -> list[Image.Image]:
    """The frames that a part made by `clip` stands for. No two are alike, so a wrong choice among them shows."""
    return [picture(1000 * part["seed"] + index, part["width"], part["height"]) for index in range(part["frames"])]


def frames_part(frames: list[Image.Image]) -> Json:
    """A clip as vLLM's list of frames. They are PNG files, so that the server gets exactly these pixels."""
    encoded = ",".join(data_url(frame).partition(",")[2] for frame in frames)
    return {"type": "video_url", "video_url": {"url": f"data:video/jpeg;base64,{encoded}"}}


def request_messages(messages: list[Json]) -> list[Json]:
    """A case's messages as an OpenAI client sends them."""

    def as_url(part: Json) -> Json:
        return {"type": "image_url", "image_url": {"url": data_url(picture_of(part))}}

    return map_pictures(map_pictures(messages, as_url), lambda part: frames_part(frames_of(part)), "video")


def tokens_of(steps: list[Json]) -> list[int]:
    return [step["token"] for step in steps]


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
    steps = []
    for token, step in zip(choice["token_ids"], choice["logprobs"]["content"], strict=True):
        top = {entry["token"].removeprefix("token_id:"): entry["logprob"] for entry in step["top_logprobs"]}
        steps.append({"token": token, "top": top})
    return Answer(reply["prompt_token_ids"], steps)


def ask_case(http: httpx.Client, case: Json) -> Answer:
    """The server's answer to a recorded case, with that one's options and length."""
    fields = {"mm_processor_kwargs": case.get("options"), "media_io_kwargs": {"video": {"fps": FRAME_RATE}}}
    return ask(http, case["messages"], len(case["steps"]), **fields)


def step_gaps(expected: list[Json], actual: list[Json]) -> list[float]:
    """For each step up to the one at which two answers diverge, the mean gap over the expected top tokens."""
    gaps = []
    for want, got in zip(expected, actual, strict=True):
        # A token that the reply does not list is no likelier than the least that it does.
        floor = min(got["top"].values())
        differences = [abs(logprob - got["top"].get(token, floor)) for token, logprob in want["top"].items()]
        gaps.append(sum(differences) / len(differences))
        if want["token"] != got["token"]:
            break
    return gaps
