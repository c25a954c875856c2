"""Qwen3.5's decoder alone, with the kinds of its layers given as an interval."""

from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

from reference.families import qwen3_5
from reference.families.kit.checkpoint import publish
from reference.families.kit.qwen import qwen_vocabulary, template, text_files
from reference.families.kit.settings import without
from reference.families.kit.text_models import record_text_cases


def build() -> None:
    vocabulary = qwen_vocabulary(PRETOKENIZE_REGEX)
    config = {
        **without(qwen3_5.decoder_settings(vocabulary), "layer_types"),
        "architectures": ["Qwen3_5ForCausalLM"],
        "num_hidden_layers": 3,
        "full_attention_interval": 3,
        "linear_conv_kernel_dim": 3,
    }
    files = {"config.json": config, **text_files(vocabulary, template(default_system=False, parts=False))}
    record_text_cases(publish("qwen3_5_text", files, gains=qwen3_5.GAINS))
