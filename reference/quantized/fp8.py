"""The methods `fp8` and `fbgemm_fp8`."""

from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from transformers import FbgemmFp8Config, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from reference.families.kit.weights import Tensors
from reference.quantized.compressed import Compressed
from reference.quantized.scheme import add_to_config

FP8 = {"num_bits": 8, "type": "float"}


@dataclass
class BlockFp8:
    """Through `transformers`."""

    block: tuple[int, int]

    def pack(self, layer: str, linear: Any) -> Tensors:
        quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=self.block))
        return dict(Fp8Quantize(quantizer).convert(linear.state_dict()))

    def unpack(self, stored: Tensors, rows: int, columns: int) -> Any:
        return Fp8Dequantize(None).convert(stored)["weight"]

    def write_settings(self, checkpoint: Path, left_alone: list[str]) -> None:
        config = FineGrainedFP8Config(weight_block_size=self.block, modules_to_not_convert=left_alone)
        add_to_config(checkpoint, config.to_dict())


class TensorFp8(Compressed):
    """AutoFP8's layout: f32 scales of rank 0, for the weights and the inputs. `compressed-tensors` makes the values."""

    def __init__(self) -> None:
        super().__init__("float-quantized", FP8 | {"strategy": "tensor"}, FP8 | {"strategy": "tensor"})

    def pack(self, layer: str, linear: Any) -> Tensors:
        bias = {} if linear.bias is None else {"bias": linear.bias.data}
        stored = super().pack(layer, linear.float())
        return stored | bias | {name: stored[name].squeeze() for name in ("weight_scale", "input_scale")}

    def write_settings(self, checkpoint: Path, left_alone: list[str]) -> None:
        add_to_config(checkpoint, {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": left_alone})


class FbgemmFp8(Compressed):
    """An f32 scale for each row. FBGEMM's own quantizer needs a GPU, so `compressed-tensors` makes the values."""

    def __init__(self) -> None:
        super().__init__("float-quantized", FP8 | {"strategy": "channel"})

    def pack(self, layer: str, linear: Any) -> Tensors:
        return super().pack(layer, linear.float())

    def write_settings(self, checkpoint: Path, left_alone: list[str]) -> None:
        add_to_config(checkpoint, FbgemmFp8Config(modules_to_not_convert=left_alone).to_dict())
