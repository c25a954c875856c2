"""What is particular to quantized mixtures of experts: their sizes, and experts that are stored in stacks."""

import re

import torch

from reference.cases import Json
from reference.families.kit.weights import Tensors

# Publishers quantize neither the routers nor the two gates of a delta rule.
EXPERT_MODEL_LAYERS = r"language_model.*\.(\w+_proj|in_proj_qkv|in_proj_z)$"
# Some leave attention and the shared expert alone too.
ROUTED_EXPERT_LAYERS = r"\.experts\.\d+\.\w+_proj$"
EXPERT_TENSOR = re.compile(r"(.*\.experts)\.0\.(gate|down)_proj\.weight(_scale_inv)?")


def resized(config: Json, width: int, expert_width: int) -> Json:
    """Every size is then a whole number of groups."""
    sizes = {
        "hidden_size": width,
        "intermediate_size": expert_width,
        "moe_intermediate_size": expert_width,
        "shared_expert_intermediate_size": expert_width,
        "num_experts": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "head_dim": 32,
    }
    text = config["text_config"]
    text = text | {key: size for key, size in sizes.items() if key in text}
    rope_key = "rope_scaling" if "rope_scaling" in text else "rope_parameters"
    pairs = int(16 * text[rope_key].get("partial_rotary_factor", 1))
    text[rope_key] = text[rope_key] | {"mrope_section": [pairs - 4, 2, 2]}
    return config | {"text_config": text, "vision_config": config["vision_config"] | {"out_hidden_size": width}}


def stacked(tensors: Tensors) -> Tensors:
    """Joins the experts' weights, and any scales of theirs, into two stacks for each layer."""
    joined = {name: tensor for name, tensor in tensors.items() if not re.search(r"\.experts\.\d", name)}
    for scope, first, suffix in (match.groups("") for match in map(EXPERT_TENSOR.fullmatch, tensors) if match):
        layers = ["gate", "up"] if first == "gate" else ["down"]
        experts: list[torch.Tensor] = []
        while f"{scope}.{len(experts)}.down_proj.weight" in tensors:
            parts = [tensors[f"{scope}.{len(experts)}.{layer}_proj.weight{suffix}"] for layer in layers]
            experts.append(torch.cat(parts))
        joined[f"{scope}.{'_'.join(layers)}_proj{suffix}"] = torch.stack(experts)
    return joined
