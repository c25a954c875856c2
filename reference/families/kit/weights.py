"""Random weights under which every detail of a model moves its logits."""

import math
import re
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

Tensors = dict[str, Any]

# Factors on a tensor's spread, by a pattern in its name. Attention is sharp enough that positions and masks matter,
# and logits spread by about 2.
GAINS = {r"[qk]_proj\.weight|qkv\.weight": 1.4, r"lm_head": 2.0}
# With tied embeddings, a token's own logit would tower over the rest. A last norm of mixed signs prevents that.
TIED_GAINS = {r"embed_tokens": 0.5, r"model\.norm\.": 7.0}


def random_weights(model: Any, seed: int, gains: Mapping[str, float]) -> Tensors:
    """f32 values for a newly made model, by its own names. A tied tensor appears once."""
    tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    factors = list(GAINS.items())
    if tied:
        factors += TIED_GAINS.items()
    return random_parameters(model, seed, [*factors, *gains.items()])


def random_parameters(model: Any, seed: int, factors: list[tuple[str, float]]) -> Tensors:
    """Each factor multiplies the spread of the tensors whose names have its pattern."""
    weights = {}
    for name, parameter in model.named_parameters():
        random = np.random.RandomState([seed, zlib.crc32(name.encode())])
        uniform = random.uniform(-math.sqrt(3), math.sqrt(3), parameter.shape)  # Its variance is 1.
        noise = torch.from_numpy(uniform).float()
        gain = math.prod(value for pattern, value in factors if re.search(pattern, name))
        module = model.get_submodule(name.rpartition(".")[0])
        if "Norm" in type(module).__name__:
            # A new norm has its neutral weight, which is 0 for Gemma.
            weights[name] = parameter.detach() + 0.3 * gain * noise
        elif parameter.ndim == 1 or isinstance(module, torch.nn.Embedding):
            weights[name] = 0.3 * gain * noise
        else:
            weights[name] = gain / math.sqrt(parameter[0].numel()) * noise
    return weights


def renamed(weights: Tensors, renames: Mapping[str, str]) -> Tensors:
    """Applies each regular expression of `renames` to every name, in order."""
    for pattern, replacement in renames.items():
        weights = {re.sub(pattern, replacement, name): tensor for name, tensor in weights.items()}
    return weights
