"""GPTQ's format, through `gptqmodel`. Weights are rounded to the nearest level, without calibration."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from gptqmodel import QuantizeConfig
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.quantization.quantizer import Quantizer
from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module, convert_gptq_v2_to_v1_format_module

from reference.families.kit.files import write_files
from reference.families.kit.weights import Tensors
from reference.quantized.scheme import activation_order, add_to_config

AUTO_GPTQ_KEYS = ("bits", "group_size", "desc_act", "sym")


@dataclass
class Gptq:
    bits: int
    group_size: int
    sym: bool
    desc_act: bool = False
    format: Literal["gptq", "gptq_v2"] = "gptq"
    lm_head: bool = False
    # The files follow this program's habits. auto-gptq names no format and gives every layer a bias, as in
    # Qwen-VL-Chat-Int4. Its early releases leave config.json alone.
    writer: Literal["gptqmodel", "auto-gptq", "early auto-gptq"] = "gptqmodel"

    def pack(self, layer: str, linear: Any) -> Tensors:
        rows, columns = linear.weight.shape
        order = activation_order(layer, columns) if self.desc_act else torch.arange(columns)
        group_size = columns if self.group_size == -1 else self.group_size
        quantizer = Quantizer(self._config())
        scales = []
        zeros = []
        quantizer.configure(perchannel=True)
        for group in linear.float().weight[:, order].split(group_size, dim=1):
            quantizer.find_params(group, weight=True)
            scales.append(quantizer.scale)
            zeros.append(quantizer.zero)
        g_idx = (order.argsort() // group_size).int()
        packed = self._module(rows, columns, bias=linear.bias is not None or self.writer != "gptqmodel")
        packed.pack_original(linear, torch.cat(scales, dim=1), torch.cat(zeros, dim=1), g_idx)
        stored = {name: tensor.clone() for name, tensor in packed.state_dict().items()}
        if self.format == "gptq":
            packed.qzeros = stored["qzeros"]
            convert_gptq_v2_to_v1_format_module(packed, self._config())
        return stored

    def unpack(self, stored: Tensors, rows: int, columns: int) -> Any:
        packed = self._module(rows, columns, bias="bias" in stored)
        packed.load_state_dict(stored)
        if self.format == "gptq":
            convert_gptq_v1_to_v2_format_module(packed, self.bits, torch.int32)
        return packed.float().dequantize_weight().T

    def write_settings(self, checkpoint: Path, left_alone: list[str]) -> None:
        settings = self._config().to_dict()
        if self.writer != "gptqmodel":
            settings = {key: settings[key] for key in AUTO_GPTQ_KEYS}
        write_files(checkpoint, {"quantize_config.json": settings})
        if self.writer != "early auto-gptq":
            add_to_config(checkpoint, settings | {"quant_method": "gptq"})

    def _config(self) -> Any:
        settings = {key: getattr(self, key) for key in (*AUTO_GPTQ_KEYS, "format", "lm_head")}
        return QuantizeConfig(**settings, act_group_aware=False, offload_to_disk=False)

    def _module(self, rows: int, columns: int, bias: bool) -> Any:
        return TorchLinear(self.bits, self.group_size, self.sym, self.desc_act, columns, rows, bias)
