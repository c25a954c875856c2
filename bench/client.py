"""Measure a running `tapetum serve` from outside, as its clients see it."""

import json
import random
import re
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import pairwise
from os.path import commonprefix
from pathlib import Path
from statistics import fmean

import httpx

from bench import workload
from bench.workload import Request, Sample, Timing
from reference.cases import Json, ask, step_gaps, text

CUE_TOKENS = 8  # This many of a passage's first tokens set a model copying it.


@dataclass
class Stream:
    start: float
    tokens: list[int]
    arrivals: list[float]  # One for each token.
    prompt_tokens: int

    @property
    def tokens_per_second(self) -> float:
        return (len(self.tokens) - 1) / (self.arrivals[-1] - self.arrivals[0])


def chunks(http: httpx.Client, body: Json) -> Iterator[Json]:
    route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    fields = {"ignore_eos": True, "return_token_ids": True, "stream": True, "stream_options": {"include_usage": True}}
    with http.stream("POST", route, json=body | fields) as response:
        if response.status_code != 200:
            raise RuntimeError(f"{response.status_code}: {response.read().decode()}")
        for line in response.iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data: "))
                if "error" in chunk:
                    raise RuntimeError(f"the stream failed: {chunk['error']}")
                yield chunk


def tokens_of(chunk: Json) -> list[int]:
    return [token for choice in chunk["choices"] for token in choice.get("token_ids") or []]


def read_stream(http: httpx.Client, body: Json) -> Stream:
    stream = Stream(start=time.perf_counter(), tokens=[], arrivals=[], prompt_tokens=0)
    for chunk in chunks(http, body):
        tokens = tokens_of(chunk)
        stream.tokens += tokens
        stream.arrivals += [time.perf_counter()] * len(tokens)
        if chunk.get("usage"):
            stream.prompt_tokens = chunk["usage"]["prompt_tokens"]
    if len(stream.tokens) != body["max_tokens"]:
        raise RuntimeError(f"asked for {body['max_tokens']} tokens, got {len(stream.tokens)}")
    return stream


def read_streams(http: httpx.Client, bodies: list[Json]) -> list[Stream]:
    with ThreadPoolExecutor(len(bodies)) as pool:
        return list(pool.map(lambda body: read_stream(http, body), bodies))


def sampled_chat(content: list[Json], answer_tokens: int, seed: int) -> Json:
    return {
        "messages": [{"role": "user", "content": content}],
        "max_tokens": answer_tokens,
        "temperature": workload.TEMPERATURE,
        "top_p": workload.TOP_P,
        "seed": seed,
    }


def photo_chat(request: Request) -> Json:
    photo = {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{request.jpeg_base64}"}}
    body = sampled_chat([photo, text(request.question)], request.answer_tokens, request.seed)
    return body | {"mm_processor_kwargs": {"size": {"longest_edge": request.longest_edge}}}


def story_chat(topic: str, seed: int) -> Json:
    return sampled_chat([text(f"Tell a long story about {topic}.")], workload.ANSWER_TOKENS, seed)


def time_requests(http: httpx.Client, requests: list[Request]) -> Timing:
    streams = read_streams(http, [photo_chat(request) for request in requests])
    start = min(stream.start for stream in streams)
    return Timing(
        prompt_tokens=sum(stream.prompt_tokens for stream in streams),
        first_token_seconds=min(stream.arrivals[0] for stream in streams) - start,
        last_token_seconds=max(stream.arrivals[-1] for stream in streams) - start,
    )


def measure_pause(http: httpx.Client, request: Request) -> Sample:
    """The longest wait of another client's stream, between the sending of a photo and its first token."""
    arrivals: list[float] = []
    flowing = threading.Event()
    finished = threading.Event()

    story = story_chat(workload.TOPICS[0], request.seed) | {"max_tokens": 1024}

    def listen() -> None:
        try:
            while True:  # If an answer ends too soon, the wait for the next one counts as a pause.
                for chunk in chunks(http, story):
                    if not tokens_of(chunk):
                        continue
                    is_last = finished.is_set()
                    arrivals.append(time.perf_counter())
                    flowing.set()
                    if is_last:
                        return
        finally:
            flowing.set()

    with ThreadPoolExecutor(1) as pool:
        listener = pool.submit(listen)
        flowing.wait()
        try:
            photo = read_stream(http, photo_chat(replace(request, answer_tokens=1)))
        finally:
            finished.set()
        listener.result()
    return {
        "pause_seconds": longest_pause(arrivals, photo.start, photo.arrivals[0]),
        "photo_seconds": photo.arrivals[0] - photo.start,
    }


def longest_pause(arrivals: list[float], start: float, end: float) -> float:
    """A pause that lies partly between `start` and `end` counts in full."""
    return max(later - earlier for earlier, later in pairwise(arrivals) if later > start and earlier < end)


def measure_prefill(http: httpx.Client, vocabulary: int, seed: int) -> Sample:
    # The tokens are from the lower half of the vocabulary, which has no picture placeholder.
    prompt = random.Random(seed).choices(range(vocabulary // 2), k=workload.PREFILL_TOKENS)
    stream = read_stream(http, {"prompt": prompt, "max_tokens": 1})
    return {"prompt_tokens": stream.prompt_tokens, "seconds": stream.arrivals[0] - stream.start}


def measure_streams(http: httpx.Client, seed: int) -> Sample:
    """One stream alone, then many at once. Their rate is taken from the moment when the last prompt has been read."""
    alone = read_stream(http, story_chat(workload.TOPICS[seed % workload.AT_ONCE], seed))
    streams = read_streams(http, [story_chat(topic, seed) for topic in workload.TOPICS])
    all_started = max(stream.arrivals[0] for stream in streams)
    later = [arrival for stream in streams for arrival in stream.arrivals if arrival > all_started]
    return {
        "context_tokens": fmean(stream.prompt_tokens for stream in streams) + workload.ANSWER_TOKENS / 2,
        "alone_tokens_per_second": alone.tokens_per_second,
        "tokens_per_second": len(later) / (max(later) - all_started),
    }


def measure_copy(http: httpx.Client) -> Sample:
    """The prompt has a passage twice, and then its first words. If it is merely asked to copy, SmolVLM stops early."""
    response = http.post("/tokenize", json={"prompt": f"\n{workload.PASSAGE}\n"})
    passage = response.raise_for_status().json()["tokens"]
    prompt = 2 * passage + passage[:CUE_TOKENS]
    stream = read_stream(http, {"prompt": prompt, "max_tokens": workload.COPIED_TOKENS, "temperature": 0})
    copied = commonprefix([stream.tokens, passage[CUE_TOKENS:]])
    return {"copied_tokens": len(copied), "tokens_per_second": stream.tokens_per_second}


def measure_gap(http: httpx.Client, cases: list[Json]) -> Sample:
    """The mean log-probability gap, and that of `transformers` in bf16, on the case in which their ratio is worst."""

    def compare(case: Json) -> Sample:
        answer = ask(http, case["messages"], len(case["steps"]))
        if answer.prompt_token_ids != case["prompt_token_ids"]:
            raise RuntimeError(f"the prompt of {case['name']!r} is not the recorded one")
        gaps = step_gaps(case["steps"], answer.steps)
        return {"gap": fmean(gaps), "bf16_gap": fmean(case["bf16_gaps"][: len(gaps)]), "steps": len(gaps)}

    return max(map(compare, cases), key=lambda sample: sample["gap"] / sample["bf16_gap"])


def peak_resident_bytes(pid: int) -> int:
    """The most memory that a process has held, mapped files included. Linux only."""
    [kibibytes] = re.findall(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(kibibytes) * 1024
