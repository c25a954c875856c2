"""`transformers` as a peer (see `bench.peers`), in the dtype that is faster here for each phase."""

import copy
import sys
import time
from os.path import commonprefix
from typing import Any

import torch
import transformers

from bench.generation import generate, prepare, time_batch
from bench.peers import work
from bench.workload import Engine, Request, Timing

PROBE_PROMPT_TOKENS = 64
PROBE_STEPS = 8


def probe(model: Any) -> tuple[float, float]:
    """Seconds to read a short prompt, and for a step after it."""
    prompt = torch.arange(PROBE_PROMPT_TOKENS)[None]
    mask = torch.ones_like(prompt)
    # The better of two runs counts, because the first also reads the weights and sets up kernels.
    runs = [generate(model, 1 + PROBE_STEPS, input_ids=prompt, attention_mask=mask) for _ in range(2)]
    prefill = min(times[1] - times[0] for _, times in runs)
    step = min(times[-1] - times[1] for _, times in runs) / PROBE_STEPS
    print(f"transformers in {model.dtype}: prompt {prefill:.3f} s, step {step:.3f} s", file=sys.stderr)
    return prefill, step


class Transformers:
    def __init__(self, folder: str) -> None:
        self.processor = transformers.AutoProcessor.from_pretrained(folder)
        models = [
            transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype, attn_implementation="sdpa")
            for dtype in (torch.float32, torch.bfloat16)
        ]
        seconds = {model: probe(model) for model in models}
        self.for_prompts = min(models, key=lambda model: seconds[model][0])
        self.for_decode = min(models, key=lambda model: seconds[model][1])
        # `generate` keeps nothing by itself, but takes a cache from its caller. These describe the last prompt.
        self.photo: tuple[str, int] | None = None
        self.prompt: list[int] = []
        self.cache: Any = None

    def time(self, requests: list[Request]) -> Timing:
        if len(requests) > 1:  # A batch's decode is bound by arithmetic, as a prompt is.
            return time_batch(self.processor, self.for_prompts, requests)
        [request] = requests
        torch.manual_seed(request.seed)
        start = time.perf_counter()
        sequence, first_token_time = self._first_token(request)
        first = first_token_time - start
        decode = self._decode_seconds(sequence, request.answer_tokens - 1)
        return Timing(len(self.prompt), first, first + decode)

    def _first_token(self, request: Request) -> tuple[Any, float]:
        inputs = prepare(self.processor, [request])
        photo = (request.jpeg_base64, request.longest_edge)
        prompt = inputs["input_ids"][0].tolist()
        if photo == self.photo:
            shared = len(commonprefix([self.prompt, prompt[:-1]]))
            self.cache.crop(shared - len(self.prompt))
            inputs = {name: inputs[name] for name in ("input_ids", "attention_mask")}
        else:
            self.cache = transformers.DynamicCache(config=self.for_prompts.config)
        self.photo = photo
        self.prompt = prompt
        sequence, times = generate(self.for_prompts, 1, cache=self.cache, **inputs)
        return sequence, times[1]

    def _decode_seconds(self, sequence: Any, steps: int) -> float:
        """Handing the cache from one dtype to the other is not timed."""
        if steps == 0:
            return 0.0
        cache = copy.deepcopy(self.cache)
        dtype = self.for_decode.dtype
        for layer in cache.layers:
            layer.keys = layer.keys.to(dtype)
            layer.values = layer.values.to(dtype)
        inputs = {"input_ids": sequence, "attention_mask": torch.ones_like(sequence)}
        _, times = generate(self.for_decode, steps, cache=cache, **inputs)
        return times[-1] - times[0]


def load(threads: int, folder: str) -> Engine:
    torch.set_num_threads(threads)
    transformers.logging.disable_progress_bar()
    peer = Transformers(folder)
    description = (
        f"{transformers.__version__} on torch {torch.__version__}, {peer.for_prompts.dtype} for prompts and batches, "
        f"{peer.for_decode.dtype} for one stream, and handed the last prompt's KV cache"
    )
    return Engine(description, peer.time)


if __name__ == "__main__":
    work(load)
