"""The formats of `compressed-tensors`, through that library. Weights are rounded to the nearest level."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from compressed_tensors.compressors import ModelCompressor, PackedQuantizationCompressor, compress_module
from compressed_tensors.quantization import (
    QuantizationConfig,
    QuantizationScheme,
    dequantize,
    initialize_module_for_quantization,
)
from compressed_tensors.quantization.utils import calculate_qparams

from reference.cases import Json
from reference.families.kit.weights import Tensors
from reference.quantized.scheme import activation_order

INPUT_RANGE = 8.0  # This stands for what calibration would find, where the scale of the inputs is stored.


@dataclass
class Compressed:
    format: Literal["pack-quantized", "int-quantized", "float-quantized"]
    weights: Json
    input_activations: Json | None = None

    def pack(self, layer: str, linear: Any) -> Tensors:
        scheme = self._scheme()
        initialize_module_for_quantization(linear, scheme, force_zero_point=False)
        weight = linear.weight
        if scheme.weights.actorder == "group":
            order = activation_order(layer, linear.in_features)
            linear.weight_g_idx.copy_(order.argsort() // scheme.weights.group_size)
            weight = weight[:, order]
        least = -_maxima(-weight, scheme.weights)
        most = _maxima(weight, scheme.weights)
        scale, zero_point = calculate_qparams(least, most, scheme.weights)
        linear.weight_scale.copy_(scale.reshape_as(linear.weight_scale))
        if not scheme.weights.symmetric:
            linear.weight_zero_point.copy_(zero_point.reshape_as(linear.weight_scale))
        if scheme.input_activations and not scheme.input_activations.dynamic:
            extreme = torch.tensor(INPUT_RANGE)
            input_scale, _ = calculate_qparams(-extreme, extreme, scheme.input_activations)
            linear.input_scale.copy_(input_scale)
        compress_module(linear)
        return dict(linear.state_dict())

    def unpack(self, stored: Tensors, rows: int, columns: int) -> Any:
        scheme = self._scheme()
        scale = stored["weight_scale"].float()
        if self.format == "pack-quantized":
            return PackedQuantizationCompressor.decompress(stored | {"weight_scale": scale}, scheme)["weight"]
        # The other compressors guess the block from the shapes, wrongly where the last block is short.
        return dequantize(stored["weight"].float(), scale, stored.get("weight_zero_point"), scheme.weights)

    def write_settings(self, checkpoint: Path, left_alone: list[str]) -> None:
        config = QuantizationConfig(
            config_groups={"group_0": self._scheme()},
            format=self.format,
            quantization_status="compressed",
            ignore=left_alone,
        )
        ModelCompressor(quantization_config=config).update_config(checkpoint)

    def _scheme(self) -> Any:
        return QuantizationScheme(
            targets=["Linear"], weights=self.weights, input_activations=self.input_activations, format=self.format
        )


def _maxima(weight: Any, arguments: Any) -> Any:
    """The largest value of each set of weights that share a scale."""
    rows, columns = weight.shape
    block = {
        "tensor": (rows, columns),
        "channel": (1, columns),
        "group": (1, arguments.group_size),
        "block": arguments.block_structure,
    }[arguments.strategy]
    return torch.nn.functional.max_pool2d(weight[None].float(), block, ceil_mode=True)[0]
