"""LFM2-VL: a position table that is resized with antialiasing, and tiles with a thumbnail for large pictures."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image
from transformers import AutoProcessor
from transformers.image_processing_backends import TorchvisionBackend
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from reference import oracle
from reference.cases import Json
from reference.families.kit.answers import record_cases
from reference.families.kit.checkpoint import publish, resave
from reference.families.kit.conversations import Conversations, for_resaved, with_pictures
from reference.families.kit.counts import Counter, record_counts
from reference.families.kit.qwen import PICTURE as QWEN_PICTURE
from reference.families.kit.qwen import template
from reference.families.kit.settings import BICUBIC, PIXEL_STEPS, SIGLIP_COLOURS, TOWER
from reference.families.kit.vocabulary import byte_level, split_by
from reference.families.lfm2 import LFM2_DECODER, LFM2_GAINS

PICTURE = "<image>"
BOS = "<|startoftext|>"
# These are the places that a grid of up to 10 tiles has.
TILE_TOKENS = [f"<|img_row_{row}_col_{column}|>" for row in range(1, 11) for column in range(1, 10 // row + 1)]
PICTURE_TOKENS = [PICTURE, *TILE_TOKENS, "<|image_start|>", "<|image_end|>", "<|img_thumbnail|>"]

PUBLISHED_NAMES = {r"^model\.vision_tower\.(vision_model\.)?": "model.vision_tower.vision_model."}
GAINS = LFM2_GAINS | {r"position_embedding": 3.0}

LFM2_VL_450M: dict[str, Json] = {
    "config.json": {"vision_config": {"patch_size": 16, "num_patches": 256}},
    "preprocessor_config.json": {
        "encoder_patch_size": 16,
        "tile_size": 512,
        "min_image_tokens": 64,
        "max_image_tokens": 256,
        "max_tiles": 10,
        "max_pixels_tolerance": 2.0,
    },
}


def files() -> dict[str, Json]:
    special = ["<|pad|>", BOS, "<|endoftext|>", "<|im_start|>", "<|im_end|>", *PICTURE_TOKENS]
    vocabulary = byte_level(split_by(PRETOKENIZE_REGEX), first=special, bos=BOS)
    turns = template(default_system=False, parts=True).replace(QWEN_PICTURE, PICTURE)
    return {
        "config.json": {
            "architectures": ["Lfm2VlForConditionalGeneration"],
            "model_type": "lfm2_vl",
            "dtype": "bfloat16",
            "image_token_id": vocabulary[PICTURE],
            "projector_hidden_size": 36,
            "text_config": LFM2_DECODER | {"vocab_size": len(vocabulary), "eos_token_id": vocabulary["<|im_end|>"]},
            # The table has 7 entries a side, so that some pictures stretch it and others shrink it.
            "vision_config": TOWER
            | {
                "model_type": "siglip2_vision_model",
                "num_patches": 49,
                "layer_norm_eps": 0.004,
                "vision_use_head": False,
            },
        },
        "preprocessor_config.json": {
            "image_processor_type": "Lfm2VlImageProcessorFast",
            "processor_class": "Lfm2VlProcessor",
            "encoder_patch_size": 4,
            "tile_size": 32,
            "min_image_tokens": 6,
            "max_image_tokens": 30,
            "max_tiles": 6,
            "max_pixels_tolerance": 1.5,
            "resample": BICUBIC,
            **PIXEL_STEPS,
            **SIGLIP_COLOURS,
            "do_resize": False,  # The published files say so, and the processor takes no notice.
        },
        "chat_template.json": {"chat_template": "{{ bos_token }}" + turns},
        **vocabulary.files("PreTrainedTokenizerFast", bos_token=BOS, eos_token="<|im_end|>", pad_token="<|pad|>"),
    }


def resizing_with(resize: Callable[..., Any]) -> Any:
    return mock.patch.object(TorchvisionBackend, "resize", staticmethod(resize))


def resize_with_pillow(images: Any, size: Any, resample: int, **_: Any) -> Any:
    """This processor has no Pillow backend, and torchvision rounds its filters' weights in another way."""
    pictures = [Image.fromarray(levels) for levels in images.permute(0, 2, 3, 1).numpy()]
    resized = np.stack([np.asarray(picture.resize((size.width, size.height), resample)) for picture in pictures])
    return torch.from_numpy(resized).permute(0, 3, 1, 2)


def resize_to_blank(images: Any, size: Any, **_: Any) -> Any:
    return images.new_zeros(len(images), 3, size.height, size.width)


def record(checkpoint: Path, conversations: Conversations) -> None:
    with resizing_with(resize_with_pillow):
        record_cases(checkpoint, conversations, partial(oracle.prepare, AutoProcessor.from_pretrained(checkpoint)))


def load_counter(checkpoint: Path) -> Counter:
    processor = AutoProcessor.from_pretrained(checkpoint)

    def count(picture: Image.Image) -> int:
        with resizing_with(resize_to_blank):
            inputs = processor(images=[picture], text=PICTURE, do_rescale=False, do_normalize=False)
        return len(inputs["input_ids"][0])

    return count


def build() -> None:
    checkpoint = publish("lfm2_vl", files(), renames=PUBLISHED_NAMES, gains=GAINS)
    # The first two are just within the tolerance and just past it.
    record(checkpoint, with_pictures([(72, 40), (64, 47), (75, 3), (257, 27), (342, 304)]))
    record_counts(checkpoint, LFM2_VL_450M, load_counter)
    record(resave(checkpoint, "bfloat16", save_original_format=False), for_resaved())
