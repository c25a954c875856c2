"""The quantized fixtures. A name starts with the family fixture that lends its tokenizer and picture settings."""

from collections.abc import Callable
from dataclasses import dataclass

from reference.families.kit.experts import transposed_stacks
from reference.families.kit.weights import Tensors
from reference.quantized.awq_gemm import Awq
from reference.quantized.compressed import Compressed
from reference.quantized.experts import EXPERT_MODEL_LAYERS, ROUTED_EXPERT_LAYERS, stacked
from reference.quantized.fp8 import FP8, BlockFp8, FbgemmFp8, TensorFp8
from reference.quantized.gptq import Gptq
from reference.quantized.scheme import DECODER_LAYERS, Scheme

WITH_HEAD = f"{DECODER_LAYERS}|lm_head"
ALL_BUT_HEAD = "^(?!.*lm_head)"

INT4 = {"num_bits": 4, "type": "int"}
INT8 = {"num_bits": 8, "type": "int"}
TENSOR = {"strategy": "tensor"}
CHANNEL = {"strategy": "channel"}
EACH_TOKEN = {"strategy": "token", "dynamic": True}
ASYMMETRIC = {"symmetric": False}


@dataclass
class Variant:
    scheme: Scheme
    widths: tuple[int, int]  # These are the widths of the decoder and of its MLP.
    dtype: str = "bfloat16"
    layers: str = DECODER_LAYERS  # The layers whose names have this pattern are quantized.
    rearrange: Callable[[Tensors], Tensors] = dict  # It is applied to the tensors that are stored.


VARIANTS = {
    "qwen2_vl-gptq-4bit-g128": Variant(Gptq(4, 128, sym=True, writer="auto-gptq"), (48, 256), "float16"),
    "qwen2_vl-gptq-8bit-channel": Variant(Gptq(8, -1, sym=False, writer="early auto-gptq"), (48, 96), "float16"),
    "idefics3-gptq-4bit-g32-act-order": Variant(Gptq(4, 32, sym=False, desc_act=True), (40, 88)),
    "idefics3-gptq-v2-8bit-g16-head": Variant(
        Gptq(8, 16, sym=False, format="gptq_v2", lm_head=True), (48, 80), "float16", WITH_HEAD
    ),
    "qwen2_vl-awq-g32": Variant(Awq(32, ["visual"]), (64, 96), "float16"),
    "llava-awq-g16": Variant(Awq(16, ["vision_tower", "multi_modal_projector"]), (32, 96), "float16"),
    "qwen2_vl-fp8-tensor": Variant(TensorFp8(), (48, 88)),
    "qwen2_vl-fp8-block": Variant(BlockFp8((16, 32)), (64, 64)),
    "idefics3-fbgemm-fp8": Variant(FbgemmFp8(), (40, 88)),
    "qwen2_vl-compressed-w4a16-g32": Variant(Compressed("pack-quantized", INT4 | {"group_size": 32}), (64, 96)),
    "idefics3-compressed-w4a16-g16-act-order": Variant(
        Compressed("pack-quantized", INT4 | ASYMMETRIC | {"group_size": 16, "actorder": "group"}), (48, 80)
    ),
    "llava-compressed-w8a16-channel-tower": Variant(
        Compressed("pack-quantized", INT8 | ASYMMETRIC | CHANNEL), (40, 88), "float16", ALL_BUT_HEAD
    ),
    "qwen2_vl-compressed-w8a8-channel-tower": Variant(
        Compressed("int-quantized", INT8 | CHANNEL, INT8 | EACH_TOKEN), (48, 88), layers=ALL_BUT_HEAD
    ),
    "idefics3-compressed-w8a8-tensor": Variant(Compressed("int-quantized", INT8 | TENSOR, INT8 | TENSOR), (40, 88)),
    "idefics3-compressed-fp8-channel": Variant(
        Compressed("float-quantized", FP8 | CHANNEL, FP8 | EACH_TOKEN), (40, 88)
    ),
    "idefics3-compressed-fp8-block": Variant(
        Compressed("float-quantized", FP8 | {"strategy": "block", "block_structure": [32, 16]}, FP8 | EACH_TOKEN),
        (48, 80),
    ),
    "qwen3_5_moe-awq-g16": Variant(Awq(16, ["visual"]), (32, 32), "float16", EXPERT_MODEL_LAYERS),
    "qwen3_5_moe-gptq-4bit-g16-act-order": Variant(
        Gptq(4, 16, sym=False, desc_act=True), (32, 32), layers=ROUTED_EXPERT_LAYERS
    ),
    "qwen3_5_moe-compressed-w4a16-g16": Variant(
        Compressed("pack-quantized", INT4 | {"group_size": 16}), (32, 32), layers=EXPERT_MODEL_LAYERS
    ),
    "qwen3_5_moe-fp8-block": Variant(BlockFp8((16, 16)), (48, 32), layers=EXPERT_MODEL_LAYERS),
    "qwen3_vl_moe-fp8-block-stacked": Variant(
        BlockFp8((16, 16)), (48, 32), layers=EXPERT_MODEL_LAYERS, rearrange=lambda x: transposed_stacks(stacked(x))
    ),
}
