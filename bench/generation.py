"""Time the `generate` method of `transformers`, which OpenVINO's models have too."""

import base64
import io
import time
from dataclasses import dataclass, field
from typing import Any

import torch
from PIL import Image

from bench.workload import TEMPERATURE, TOP_P, Request, Timing


@dataclass
class Clock:
    """A streamer that notes when `generate` hands over the prompt, and then each step's tokens."""

    times: list[float] = field(default_factory=list)

    def put(self, tokens: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def prepare(processor: Any, requests: list[Request]) -> Any:
    """One batch. The requests have the same size and question, so none is padded."""
    photos = []
    for request in requests:
        jpeg = io.BytesIO(base64.b64decode(request.jpeg_base64))
        photos.append([Image.open(jpeg).convert("RGB")])
    content = [{"type": "image"}, {"type": "text", "text": requests[0].question}]
    prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    size = {"longest_edge": requests[0].longest_edge}
    return processor(text=[prompt] * len(requests), images=photos, size=size, return_tensors="pt")


def generate(model: Any, steps: int, **inputs: Any) -> tuple[Any, list[float]]:
    """The sequences, and the times of the start and of each step."""
    clock = Clock()
    model.generation_config.eos_token_id = None
    with torch.inference_mode():
        sequences = model.generate(
            **inputs,
            max_new_tokens=steps,
            do_sample=True,
            temperature=TEMPERATURE,
            top_p=TOP_P,
            top_k=0,  # This turns it off, as in the request to tapetum. The default is 50.
            streamer=clock,
        )
    if len(clock.times) != 1 + steps:
        raise RuntimeError(f"asked for {steps} tokens, got {len(clock.times) - 1}")
    return sequences, clock.times


def time_batch(processor: Any, model: Any, requests: list[Request]) -> Timing:
    torch.manual_seed(requests[0].seed)
    start = time.perf_counter()
    inputs = prepare(processor, requests)
    _, times = generate(model, requests[0].answer_tokens, **inputs)
    return Timing(inputs["input_ids"].numel(), times[1] - start, times[-1] - start)
