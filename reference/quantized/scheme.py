"""What every format offers, and how one is applied to a checkpoint's tensors."""

import re
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from reference.cases import Json
from reference.families.kit.files import read_json, write_files
from reference.families.kit.weights import Tensors

DECODER_LAYERS = r"^(?!.*vis(ion|ual)).*layers\.\d+\.(self_attn|mlp)\."


class Scheme(Protocol):
    def pack(self, layer: str, linear: Any) -> Tensors:
        """The tensors that a checkpoint stores for a linear layer, by their names within it."""

    def unpack(self, stored: Tensors, rows: int, columns: int) -> Any:
        """The weight that they stand for, computed in f32."""

    def write_settings(self, checkpoint: Path, left_alone: list[str]) -> None:
        """Writes the format's settings. `left_alone` names the linear layers that were not quantized."""


def linear_layers(weights: Tensors) -> list[str]:
    matrices = [name for name, tensor in weights.items() if tensor.ndim == 2 and "embed" not in name]
    return [name.removesuffix(".weight") for name in matrices]


def matching(layers: Iterable[str], pattern: str) -> list[str]:
    return [layer for layer in layers if re.search(pattern, layer)]


def take_linear(weights: Tensors, layer: str) -> Any:
    """Moves a layer's tensors out of `weights`, into a module."""
    weight = weights.pop(f"{layer}.weight")
    bias = weights.pop(f"{layer}.bias", None)
    linear = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=bias is not None, device="meta")
    state = {"weight": weight}
    if bias is not None:
        state["bias"] = bias
    linear.load_state_dict(state, assign=True)
    return linear.requires_grad_(False)


def within(layer: str, tensors: Tensors) -> Tensors:
    return {f"{layer}.{name}": tensor.contiguous() for name, tensor in tensors.items()}


def activation_order(layer: str, columns: int) -> Any:
    """A random order of the columns. As after calibration, layers that read the same input get the same one."""
    source = re.sub(r"([qkv]|gate|up)_proj$", "", layer)
    random = np.random.RandomState(zlib.crc32(source.encode()))
    return torch.from_numpy(random.permutation(columns))


def add_to_config(checkpoint: Path, settings: Json) -> None:
    config = read_json(checkpoint / "config.json")
    config["quantization_config"] = settings
    write_files(checkpoint, {"config.json": config})
