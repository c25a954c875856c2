"""Gemma 4's decoder alone, with the kinds of its layers and their rotary settings left to their defaults."""

from reference.families import gemma4
from reference.families.kit.checkpoint import publish
from reference.families.kit.settings import without
from reference.families.kit.text_models import record_text_cases


def build() -> None:
    vocabulary = gemma4.gemma4_vocabulary()
    config = {
        **without(gemma4.decoder_settings(vocabulary), "layer_types", "rope_parameters"),
        "architectures": ["Gemma4ForCausalLM"],
        "num_hidden_layers": 8,
        "intermediate_size": 12,
    }
    files = {"config.json": config, **gemma4.text_files(vocabulary)}
    record_text_cases(publish("gemma4_text", files, gains=gemma4.GAINS, rearrange=gemma4.with_layer_scalars))
