"""Measure a running `tapetum serve` from outside, as its clients see it."""

import json
import re
import time
from pathlib import Path

import httpx

from bench.workload import QUESTION, TEMPERATURE, TOP_P, Request, Timing


def time_stream(http: httpx.Client, request: Request) -> Timing:
    photo = {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{request.jpeg_base64}"}}
    body = {
        "messages": [{"role": "user", "content": [photo, {"type": "text", "text": QUESTION}]}],
        "max_tokens": request.answer_tokens,
        "temperature": TEMPERATURE,
        "top_p": TOP_P,
        "seed": request.seed,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    arrivals: list[float] = []
    usage = None
    start = time.perf_counter()
    with http.stream("POST", "/v1/chat/completions", json=body) as response:
        if response.status_code != 200:
            raise RuntimeError(f"{response.status_code}: {response.read().decode()}")
        for line in response.iter_lines():
            now = time.perf_counter()
            if not line.startswith("data: {"):
                continue
            chunk = json.loads(line.removeprefix("data: "))
            if "error" in chunk:
                raise RuntimeError(f"the stream failed: {chunk['error']}")
            usage = chunk.get("usage") or usage
            # The opening chunk holds only the role. After it, a chunk with no text is a token all the same.
            if chunk["choices"] and (arrivals or chunk["choices"][0]["delta"].get("content")):
                arrivals.append(now)
    if usage is None or usage["completion_tokens"] != request.answer_tokens or len(arrivals) < 2:
        raise RuntimeError(f"asked for {request.answer_tokens} tokens, got {len(arrivals)} chunks and usage {usage}")
    rate = (request.answer_tokens - 1) / (arrivals[-1] - arrivals[0])
    return Timing(usage["prompt_tokens"], arrivals[0] - start, rate)


def peak_resident_bytes(pid: int) -> int:
    """The most memory that a process has held, mapped files included. Linux only."""
    [kibibytes] = re.findall(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(kibibytes) * 1024
