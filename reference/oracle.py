"""What `transformers` makes of a case (see `reference.cases`), for any family. Needs `torch`."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoImageProcessor, AutoModelForImageTextToText, AutoProcessor, GenerationConfig
from transformers.utils.logging import disable_progress_bar
from transformers.video_utils import VideoMetadata

from reference.cases import ASKED_TOP, FRAME_RATE, RECORDED_TOP, Json, frames_of, map_pictures, picture_of

# The tensors that a processor gives for one conversation, each with a batch of one.
Inputs = dict[str, Any]

# Log-probabilities are stored with this many decimals, which is about the spacing of f32 values at -10.
DECIMALS = 6


def load_processor(checkpoint: str | Path) -> Any:
    """Resizes with Pillow. That cannot be asked of a whole Qwen processor, whose video part has no such backend."""
    processor = AutoProcessor.from_pretrained(checkpoint)
    processor.image_processor = AutoImageProcessor.from_pretrained(checkpoint, backend="pil")
    if processor.image_processor.backend != "pil":
        raise ValueError(f"the image processor of {checkpoint} has no Pillow backend")
    return processor


def load_model(checkpoint: str | Path, dtype: str = "float32") -> Any:
    disable_progress_bar()
    model = AutoModelForImageTextToText.from_pretrained(checkpoint, dtype=getattr(torch, dtype)).eval()
    # The published settings would bring stop tokens, penalties and sampling into `generate`.
    model.generation_config = GenerationConfig()
    return model


def video_metadata(frames: int, rate: float) -> VideoMetadata:
    return VideoMetadata(total_num_frames=frames, fps=rate, duration=frames / rate)


def prepare(processor: Any, messages: list[Json], options: Json | None = None) -> Inputs:
    """The model's inputs for a case's messages, ending where the answer starts. `options` go to the processor."""
    metadata = []

    def as_frames(part: Json) -> Json:
        metadata.append(video_metadata(part["frames"], FRAME_RATE))
        metadata[-1].frames_indices = list(range(part["frames"]))
        return {"type": "video", "video": np.array(frames_of(part))}

    chat = map_pictures(messages, lambda part: {"type": "image", "image": picture_of(part)})
    chat = map_pictures(chat, as_frames, "video")
    options = dict(options or {})
    if metadata:
        options["video_metadata"] = metadata
    inputs = processor.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt", processor_kwargs=options
    )
    inputs.pop("video_metadata", None)
    return dict(inputs)


def prompt_token_ids(inputs: Inputs) -> list[int]:
    return list(inputs["input_ids"][0].tolist())


def greedy(model: Any, inputs: Inputs, length: int) -> list[Json]:
    """The steps of the greedy answer, `length` of them whatever tokens it holds."""
    return _steps(model, inputs, length, RECORDED_TOP)


def score(model: Any, inputs: Inputs, tokens: Sequence[int], top: int = ASKED_TOP) -> list[Json]:
    """The steps of an answer that is made to follow `tokens`, each with the model's own `top` choices.

    Going through `generate` leaves positions, masks and caches to each family's own code.
    """
    prompt_length = inputs["input_ids"].shape[1]

    def allowed_tokens(_row: int, ids: Any) -> list[int]:
        return [tokens[len(ids) - prompt_length]]

    return _steps(model, inputs, len(tokens), top, prefix_allowed_tokens_fn=allowed_tokens)


def record(
    processor: Any, model: Any, name: str, messages: list[Json], length: int, options: Json | None = None
) -> Json:
    """A whole case, from a model in f32."""
    inputs = prepare(processor, messages, options)
    steps = greedy(model, inputs, length)
    case = {"name": name, "messages": messages, "prompt_token_ids": prompt_token_ids(inputs), "steps": steps}
    return case | {"options": options} if options else case


def _steps(model: Any, inputs: Inputs, length: int, top: int, **options: Any) -> list[Json]:
    inputs = {name: _cast(value, torch.float32, model.dtype) for name, value in inputs.items()}
    widen = model.device.type == "cpu" and model.dtype == torch.bfloat16 and not torch.cpu._is_avx512_bf16_supported()
    products = _ProductsInFloat32() if widen else contextlib.nullcontext()
    with torch.inference_mode(), products:
        output = model.generate(
            **inputs,
            do_sample=False,
            max_new_tokens=length,
            output_logits=True,  # These are as the model gave them, before a token is forced.
            return_dict_in_generate=True,
            **options,
        )
    steps = []
    for token, logits in zip(output.sequences[0, -length:].tolist(), output.logits, strict=True):
        values, ids = logits[0].double().log_softmax(-1).topk(top)
        choices = {str(i): round(value, DECIMALS) for i, value in zip(ids.tolist(), values.tolist(), strict=True)}
        steps.append({"token": token, "top": choices})
    return steps


def _cast(value: Any, source: Any, target: Any) -> Any:
    if torch.is_tensor(value) and value.dtype == source:
        return value.to(target)
    return value


class _ProductsInFloat32(TorchFunctionMode):  # type: ignore[misc]
    """Runs bf16 products in f32 and rounds each result, as a CPU with bf16 instructions does.

    Without those instructions, `torch`'s own bf16 products are several times slower than its f32 ones. Its attention
    is not, and is left alone.
    """

    PRODUCTS = (torch.nn.functional.linear, torch.conv2d, torch.conv3d)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Json | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function not in self.PRODUCTS or not args or args[0].dtype != torch.bfloat16:
            return function(*args, **kwargs)
        wide_args = [_cast(value, torch.bfloat16, torch.float32) for value in args]
        wide_kwargs = {name: _cast(value, torch.bfloat16, torch.float32) for name, value in kwargs.items()}
        return function(*wide_args, **wide_kwargs).to(torch.bfloat16)
