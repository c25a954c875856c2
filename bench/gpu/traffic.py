"""The requests that are timed. They are encoded ahead, so that the clock sees only the server."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from bench.gpu.load import Request
from bench.gpu.settings import Settings
from bench.workload import QUESTION
from reference.cases import Json, text
from reference.pictures import picture

PHOTO_THREADS = 8


@dataclass(frozen=True)
class Sampling:
    name: str
    temperature: float
    top_p: float = 1


GREEDY = Sampling("greedy", temperature=0)
SAMPLED = Sampling("temperature 1", temperature=1)
NUCLEUS = Sampling("top_p 0.9", temperature=1, top_p=0.9)


def photo_file(settings: Settings, seed: int) -> Path:
    return settings.photos / f"{seed}.jpg"


def write_photos(settings: Settings) -> None:
    def write(seed: int) -> None:
        path = photo_file(settings, seed)
        if not path.exists():
            partial = path.with_suffix(".partial")
            picture(seed, *settings.shape.photo).save(partial, "JPEG", quality=90)
            partial.rename(path)

    settings.photos.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(PHOTO_THREADS) as pool:
        list(pool.map(write, range(settings.shape.requests)))


def request(content: list[Json], tokens: int, sampling: Sampling, seed: int) -> Request:
    """It names every filter, so no default of the checkpoint applies. Log-probabilities would cost time."""
    body = {
        "messages": [{"role": "user", "content": content}],
        "max_tokens": tokens,
        "ignore_eos": True,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": -1,
        "min_p": 0,
        "repetition_penalty": 1,
        "presence_penalty": 0,
        "frequency_penalty": 0,
        "seed": seed,
        "stream": True,
        "stream_options": {"include_usage": True},
        "return_token_ids": True,
    }
    return Request(json.dumps(body).encode(), tokens)


def photo_request(settings: Settings, seed: int, tokens: int, sampling: Sampling) -> Request:
    url = "data:image/jpeg;base64," + base64.b64encode(photo_file(settings, seed).read_bytes()).decode()
    return request([{"type": "image_url", "image_url": {"url": url}}, text(QUESTION)], tokens, sampling, seed)


def photo_requests(settings: Settings, tokens: int, sampling: Sampling) -> list[Request]:
    return [photo_request(settings, seed, tokens, sampling) for seed in range(settings.shape.requests)]


def text_requests(settings: Settings, tokens: int, sampling: Sampling) -> list[Request]:
    return [request([text(f"Count from {seed}.")], tokens, sampling, seed) for seed in range(settings.shape.requests)]
