"""Write one variant: its quantized files, and what `transformers` answers with a dequantized copy, its twin."""

import shutil
import tempfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from reference.cases import Json
from reference.families.kit import llava_layout, qwen2_vision
from reference.families.kit.answers import record_cases
from reference.families.kit.checkpoint import new_model, save_weights
from reference.families.kit.conversations import for_resaved
from reference.families.kit.experts import EXPERT_GAINS, separate_experts
from reference.families.kit.files import FIXTURES, read_json, write_files
from reference.families.kit.weights import Tensors, random_weights, renamed
from reference.quantized import experts
from reference.quantized.scheme import linear_layers, matching, take_linear, within
from reference.quantized.variants import Variant

QUANTIZED = FIXTURES.parent / "quantized"
PUBLISHED_NAMES = {"llava": llava_layout.PUBLISHED_NAMES, "qwen2_vl": qwen2_vision.PUBLISHED_NAMES}
SEED = 0
# A dequantized weight may be this far from the original, as a share of its norm. 4 bits give about half of this.
MOST_ERROR = 0.25


def build(name: str, variant: Variant) -> None:
    family = name.partition("-")[0]
    shutil.rmtree(QUANTIZED / name, ignore_errors=True)
    checkpoint = QUANTIZED / name / "checkpoint"
    checkpoint.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        twin = shutil.copytree(FIXTURES / family / "checkpoint", Path(scratch, name, "checkpoint"))
        config = _resized(read_json(twin / "config.json"), *variant.widths) | {"torch_dtype": variant.dtype}
        for folder in (checkpoint, twin):
            write_files(folder, {"config.json": config})
        weights = separate_experts(random_weights(new_model(twin), SEED, EXPERT_GAINS))
        weights = renamed(weights, PUBLISHED_NAMES.get(family, {}))
        weights = {key: tensor.to(getattr(torch, variant.dtype)) for key, tensor in weights.items()}
        layers = matching(linear_layers(weights), variant.layers)
        left_alone = {*linear_layers(weights), *_tied_head(config)} - set(layers)
        variant.scheme.write_settings(checkpoint, sorted(left_alone))
        stored, dequantized = _quantize(weights, layers, variant)
        stored = {key: tensor.contiguous() for key, tensor in variant.rearrange(stored).items()}
        save_file(stored, checkpoint / "model.safetensors", metadata={"format": "pt"})
        save_weights(twin / "model.safetensors", experts.stacked(dequantized), "float32")
        record_cases(twin, for_resaved())
        shutil.copy(twin.parent / "cases.json", checkpoint.parent)


def _resized(config: Json, width: int, mlp_width: int) -> Json:
    """The tower loses a layer, to keep the files small."""
    if "moe" in config["model_type"]:
        return experts.resized(config, width, mlp_width)
    widths = {"hidden_size": width, "intermediate_size": mlp_width}
    tower = config["vision_config"]
    if config["model_type"] != "qwen2_vl":
        tower = tower | {"num_hidden_layers": tower["num_hidden_layers"] - 1}
        return config | {"text_config": config["text_config"] | widths, "vision_config": tower}
    pairs = width // config["num_attention_heads"] // 2
    rope = config["rope_scaling"] | {"mrope_section": [1, 2, pairs - 3]}
    tower = tower | {"depth": tower["depth"] - 1, "hidden_size": width}
    return config | widths | {"rope_scaling": rope, "vision_config": tower}


def _tied_head(config: Json) -> list[str]:
    return ["lm_head"] if config["tie_word_embeddings"] else []


def _quantize(weights: Tensors, layers: list[str], variant: Variant) -> tuple[Tensors, Tensors]:
    """The tensors of the checkpoint, and of its twin."""
    plain = dict(weights)
    stored: Tensors = {}
    dequantized: Tensors = {}
    for layer in layers:
        original = _uneven(layer, weights[f"{layer}.weight"])
        plain[f"{layer}.weight"] = original
        packed = variant.scheme.pack(layer, take_linear(plain, layer))
        weight = variant.scheme.unpack(packed, *original.shape)
        is_near = (weight - original).norm() < MOST_ERROR * original.float().norm()
        if weight.dtype != torch.float32 or not is_near:
            raise ValueError(f"{layer} does not come back in f32, near to what was packed")
        stored |= within(layer, packed)
        unpacked = {"weight": weight}
        if f"{layer}.bias" in weights:
            unpacked["bias"] = packed["bias"]
        dequantized |= within(layer, unpacked)
    return plain | stored, plain | dequantized


def _uneven(layer: str, weight: Any) -> Any:
    """Makes neighbouring scales differ. Two rows keep one sign, so that zero points reach both ends of their range."""
    random = np.random.RandomState(zlib.crc32(layer.encode()))
    rows, columns = weight.shape
    row_factors = torch.from_numpy(random.uniform(0.5, 1.4, rows))
    column_factors = torch.from_numpy(random.uniform(0.5, 1.4, columns))
    uneven = weight * row_factors[:, None] * column_factors
    uneven[1] = uneven[1].abs()
    uneven[10] = -uneven[10].abs()
    return uneven.to(weight.dtype)
