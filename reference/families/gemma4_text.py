"""Gemma 4's decoder alone, with the kinds of its layers and their rotary settings left to their defaults."""

from reference.families import gemma4
from reference.families.kit.checkpoint import publish
from reference.families.kit.settings import without
from reference.families.kit.text_models import record_text_cases
from reference.families.kit.weights import Tensors


def with_weak_branches(weights: Tensors) -> Tensors:
    """In a model this deep and narrow, branches that each add a vector of full size would magnify every rounding."""
    weak = {name: 0.4 * tensor for name, tensor in weights.items() if ".post_" in name}
    return gemma4.with_layer_scalars(weights | weak)


def build() -> None:
    vocabulary = gemma4.gemma4_vocabulary()
    config = {
        **without(gemma4.decoder_settings(vocabulary), "layer_types", "rope_parameters"),
        "architectures": ["Gemma4ForCausalLM"],
        "num_hidden_layers": 7,
        "num_kv_shared_layers": 1,
    }
    files = {"config.json": config, **gemma4.text_files(vocabulary)}
    record_text_cases(publish("gemma4_text", files, gains=gemma4.GAINS, seed=1, rearrange=with_weak_branches))
