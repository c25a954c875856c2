"""`transformers` as a peer (see `bench.peers`), in the dtype that is faster here for each phase."""

import base64
import io
import sys
import time
from dataclasses import replace
from typing import Any

import torch
import transformers
from PIL import Image

from bench.peers import Peer, work
from bench.workload import QUESTION, TEMPERATURE, TOP_P, Request, Timing, photo_request

DTYPES = ("float32", "bfloat16")
PROBE_TOKENS = 24


class Clock:
    """A streamer that notes when `generate` hands over the prompt, and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class Engine:
    """The model in one dtype."""

    def __init__(self, name: str, dtype: str) -> None:
        self.dtype = dtype
        self.processor = transformers.AutoProcessor.from_pretrained(name)
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            name, dtype=getattr(torch, dtype), attn_implementation="sdpa"
        ).eval()
        self.model.generation_config.eos_token_id = None

    def time_all(self, request: Request, **processor_options: Any) -> Timing:
        start = time.perf_counter()
        return self._generate(self._prepare(request, processor_options), request, start)

    def time_first_token(self, request: Request, **processor_options: Any) -> float:
        return self.time_all(replace(request, answer_tokens=1), **processor_options).first_token_seconds

    def time_decode(self, request: Request) -> float:
        """Tokens a second after the same prompt tokens. Only their number matters, so the tower is not run."""
        inputs = self._prepare(request, {})
        text = {name: inputs[name] for name in ("input_ids", "attention_mask")}
        return self._generate(text, request, time.perf_counter()).tokens_per_second

    def _prepare(self, request: Request, processor_options: dict[str, Any]) -> Any:
        photo = Image.open(io.BytesIO(base64.b64decode(request.jpeg_base64))).convert("RGB")
        content = [{"type": "image", "image": photo}, {"type": "text", "text": QUESTION}]
        return self.processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs=processor_options,
        ).to(self.model.dtype)

    def _generate(self, inputs: Any, request: Request, start: float) -> Timing:
        clock = Clock()
        torch.manual_seed(request.seed)
        with torch.inference_mode():
            self.model.generate(
                **inputs,
                max_new_tokens=request.answer_tokens,
                do_sample=True,
                temperature=TEMPERATURE,
                top_p=TOP_P,
                top_k=0,  # Off, as in the request to tapetum. The default is 50.
                streamer=clock,
            )
        _prompt, first, *later = clock.times
        if 1 + len(later) != request.answer_tokens:
            raise RuntimeError(f"asked for {request.answer_tokens} tokens, got {1 + len(later)}")
        rate = len(later) / (later[-1] - first) if later else 0.0
        return Timing(inputs["input_ids"].shape[1], first - start, rate)


def fastest(engines: list[Engine]) -> tuple[Engine, Engine]:
    """The engines for the first token and for decode, by a probe of one tile and of a short answer."""
    request = replace(photo_request(0), answer_tokens=PROBE_TOKENS)
    seconds, rates = {}, {}
    for engine in engines:
        # The better of two, because the first run also reads the weights and sets up kernels.
        seconds[engine] = min(engine.time_first_token(request, do_image_splitting=False) for _ in range(2))
        rates[engine] = engine.time_decode(request)
        print(f"probe, {engine.dtype}: one tile {seconds[engine]:.2f} s, {rates[engine]:.1f} tokens/s", file=sys.stderr)
    return min(engines, key=seconds.__getitem__), max(engines, key=rates.__getitem__)


def load(name: str, threads: int) -> Peer:
    torch.set_num_threads(threads)
    transformers.logging.disable_progress_bar()
    for_first_token, for_decode = fastest([Engine(name, dtype) for dtype in DTYPES])

    def time_request(request: Request) -> Timing:
        if for_first_token is for_decode:
            return for_decode.time_all(request)
        first = for_first_token.time_all(replace(request, answer_tokens=1))
        return replace(first, tokens_per_second=for_decode.time_decode(request))

    description = (
        f"transformers {transformers.__version__} on torch {torch.__version__}: "
        f"{for_first_token.dtype} for the first token, {for_decode.dtype} for decode"
    )
    return Peer(description, time_request)


if __name__ == "__main__":
    work(load)
