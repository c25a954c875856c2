"""AWQ's `gemm` format, through `autoawq`. Weights are rounded to the nearest level, without calibration."""

from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from awq.models._config import AwqConfig
from awq.modules.linear.gemm import WQLinear_GEMM
from awq.quantize.quantizer import AwqQuantizer
from awq.utils.packing_utils import dequantize_gemm

from reference.families.kit.weights import Tensors
from reference.quantized.scheme import add_to_config

BITS = 4


@dataclass
class Awq:
    group_size: int
    modules_to_not_convert: list[str]

    def pack(self, layer: str, linear: Any) -> Tensors:
        # A whole AwqQuantizer would load a calibration set. Rounding reads only these three of its fields.
        settings = SimpleNamespace(w_bit=BITS, group_size=self.group_size, zero_point=True)
        linear.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(settings, linear.float().weight)
        packed = WQLinear_GEMM.from_linear(linear, BITS, self.group_size, scales=scales.T, zeros=zeros.T)
        return dict(packed.state_dict())

    def unpack(self, stored: Tensors, rows: int, columns: int) -> Any:
        return dequantize_gemm(stored["qweight"], stored["qzeros"], stored["scales"].float(), BITS, self.group_size).T

    def write_settings(self, checkpoint: Path, left_alone: list[str]) -> None:
        config = AwqConfig(w_bit=BITS, q_group_size=self.group_size, modules_to_not_convert=self.modules_to_not_convert)
        add_to_config(checkpoint, config.to_transformers_dict())
