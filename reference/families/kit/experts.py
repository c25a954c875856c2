"""Settings and tensor layouts that the mixtures of experts share."""

from reference.cases import Json
from reference.families.kit.weights import Tensors

EXPERTS: Json = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 28}

# A stack's spread is worked out from all of an expert's weights, and not from its inputs alone. These make up for that.
# The router's logits are spread wide, so that no choice is a near-tie and the experts' weights differ.
EXPERT_GAINS = {r"experts\.gate_up_proj": 7.5, r"experts\.down_proj": 9.0, r"mlp\.gate\.weight": 1.5}


def transposed_stacks(weights: Tensors) -> Tensors:
    """Stores each stack as `[experts, inputs, outputs]`."""
    return {name: tensor.transpose(1, 2) if ".experts." in name else tensor for name, tensor in weights.items()}


def separate_experts(weights: Tensors) -> Tensors:
    """Stores each expert as an MLP of its own."""
    stored = {}
    for name, tensor in weights.items():
        scope, _, stack = name.rpartition(".")
        if not scope.endswith(".experts"):
            stored[name] = tensor
            continue
        layers = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
        for expert, matrix in enumerate(tensor):
            for layer, part in zip(layers, matrix.chunk(len(layers)), strict=True):
                stored[f"{scope}.{expert}.{layer}.weight"] = part.clone()
    return stored
