"""What `transformers` does on the same device: the right answer, and a batch."""

import gc
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, Qwen2VLImageProcessorPil, Qwen2VLProcessor

from bench.gpu.bandwidth import time_work
from bench.gpu.settings import Settings
from reference import oracle
from reference.cases import RECORDED_TOP, Answer
from reference.families.kit.files import read_json


class PictureProcessor(Qwen2VLProcessor):  # type: ignore[misc]
    """Without the part for video, which needs `torchvision`."""

    def __init__(self, image_processor: Any, tokenizer: Any, chat_template: str) -> None:
        super().__init__(image_processor, tokenizer, chat_template=chat_template)


def load_processor(folder: Path) -> PictureProcessor:
    template = read_json(folder / "chat_template.json")["chat_template"]
    return PictureProcessor(
        Qwen2VLImageProcessorPil.from_pretrained(folder), AutoTokenizer.from_pretrained(folder), template
    )


def load_prompt(settings: Settings) -> oracle.Inputs:
    inputs = oracle.prepare(load_processor(settings.checkpoint), settings.shape.scored_messages())
    return {name: value.to(settings.device) for name, value in inputs.items()}


def load_model(settings: Settings, dtype: str) -> Any:
    gc.collect()  # An earlier model may still be on the card.
    torch.cuda.empty_cache()
    return oracle.load_model(settings.checkpoint, dtype).to(settings.device)


def score(settings: Settings, tokens: list[int]) -> tuple[Answer, Answer]:
    """The answer in f32 and in 16 bits. Both follow tapetum's `tokens`, so that every step is compared."""
    # Otherwise cuDNN would round the inputs of the f32 patch embedding to 10 bits.
    torch.backends.cudnn.allow_tf32 = False
    prompt = load_prompt(settings)
    model = load_model(settings, settings.dtype)
    rounded = oracle.score(model, prompt, tokens)
    # The file is in bf16, so widening that type on the card is exact.
    if settings.dtype != "bfloat16":
        del model
        model = load_model(settings, "bfloat16")
    exact = oracle.score(model.float(), prompt, tokens, RECORDED_TOP)
    prompt_token_ids = oracle.prompt_token_ids(prompt)
    return Answer(prompt_token_ids, exact), Answer(prompt_token_ids, rounded)


def time_batch(settings: Settings) -> float:
    """Only `generate` is timed, with its inputs on the card. It shares no work between rows, so they are copies."""
    tokens = settings.shape.answer_tokens
    model = load_model(settings, settings.dtype)
    batch = {name: torch.cat([value] * settings.shape.requests) for name, value in load_prompt(settings).items()}

    def generate() -> None:
        with torch.inference_mode():
            sequences = model.generate(**batch, do_sample=False, max_new_tokens=tokens)
        if sequences.shape[1] != batch["input_ids"].shape[1] + tokens:
            raise RuntimeError(f"`generate` stopped before {tokens} tokens")

    generate()  # Libraries choose their kernels anew for each length.
    return time_work(settings.device, generate)
