"""mistral.rs as a peer (see `bench.peers`), through its Python package."""

import json
import os
import tempfile
import time
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mistralrs  # type: ignore[import-not-found]

from bench.client import photo_chat
from bench.peers import work
from bench.workload import TEMPERATURE, TOP_P, Engine, Request, Timing

SETTINGS = "preprocessor_config.json"


@cache
def runner(folder: Path, dtype: str, longest_edge: int) -> Any:
    """A request cannot set a picture's size, so each size has a view of the checkpoint and a runner of its own."""
    with tempfile.TemporaryDirectory() as view:
        for file in folder.iterdir():
            if file.name != SETTINGS:
                Path(view, file.name).symlink_to(file.resolve())
        settings = json.loads((folder / SETTINGS).read_text()) | {"size": {"longest_edge": longest_edge}}
        Path(view, SETTINGS).write_text(json.dumps(settings))
        which = mistralrs.Which.MultimodalPlain(model_id=view, dtype=getattr(mistralrs.ModelDType, dtype))
        return mistralrs.Runner(which, token_source="none")


def chat(request: Request) -> Any:
    return mistralrs.ChatCompletionRequest(
        model="default",
        messages=photo_chat(request)["messages"],
        max_tokens=request.answer_tokens,
        temperature=TEMPERATURE,
        top_p=TOP_P,
        ignore_eos=True,
        stream=True,
    )


def time_requests(loaded: Any, requests: list[Request]) -> Timing:
    arrivals = []
    prompt_tokens = 0
    start = time.perf_counter()
    # All are sent before any is read, so the engine batches them.
    streams = [loaded.send_chat_completion_request(chat(request)) for request in requests]
    for request, stream in zip(requests, streams, strict=True):
        for chunk in stream:
            arrivals.append(time.perf_counter())
            usage = chunk.usage
        if usage.completion_tokens != request.answer_tokens:
            raise RuntimeError(f"asked for {request.answer_tokens} tokens, got {usage.completion_tokens}")
        prompt_tokens += usage.prompt_tokens
    return Timing(prompt_tokens, arrivals[0] - start, arrivals[-1] - start)


def load(threads: int, folder: str, dtype: str) -> Engine:
    os.environ["RAYON_NUM_THREADS"] = str(threads)

    def time_at_their_size(requests: list[Request]) -> Timing:
        loaded = runner(Path(folder), dtype, requests[0].longest_edge)
        return time_requests(loaded, requests)

    return Engine(f"{version('mistralrs')} in {dtype}", time_at_their_size)


if __name__ == "__main__":
    work(load)
