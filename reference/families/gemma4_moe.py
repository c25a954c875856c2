"""Gemma 4's large models: experts beside the MLP, keys that are also values, and two-way sliding attention."""

from reference.cases import Json
from reference.families import gemma4
from reference.families.kit.answers import record_cases
from reference.families.kit.checkpoint import publish, resave
from reference.families.kit.conversations import for_resaved, with_pictures
from reference.families.kit.experts import EXPERT_GAINS
from reference.families.kit.weights import Tensors

GAINS = gemma4.GAINS | EXPERT_GAINS | {r"router\.scale": 30.0, r"per_expert_scale": 3.0}


def files() -> dict[str, Json]:
    files = gemma4.files()
    config = files["config.json"]
    config["vision_config"] |= {"use_clipped_linears": False, "standardize": True}
    config["text_config"] |= {
        "num_hidden_layers": 3,
        "layer_types": ["full_attention", "sliding_attention", "full_attention"],
        "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 0,
        "use_bidirectional_attention": "vision",
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 24,
    }
    return files


def with_buffers(weights: Tensors) -> Tensors:
    width = files()["config.json"]["vision_config"]["hidden_size"]
    bias = gemma4.uniform("model.vision_tower.std_bias", -6, 6, width)
    scale = gemma4.uniform("model.vision_tower.std_scale", 0.005, 0.02, width)
    return gemma4.with_layer_scalars(weights) | bias | scale


def build() -> None:
    checkpoint = publish("gemma4_moe", files(), gains=GAINS, rearrange=with_buffers)
    record_cases(checkpoint, with_pictures())
    record_cases(resave(checkpoint, "bfloat16"), for_resaved())
