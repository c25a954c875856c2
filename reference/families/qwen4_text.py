"""Qwen4's decoder alone, with groups of two tokens, the default gate, and heads that are rotated whole."""

from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

from reference.families import qwen3_5, qwen4
from reference.families.kit.checkpoint import publish
from reference.families.kit.qwen import qwen_vocabulary, template, text_files
from reference.families.kit.settings import DECODER, without
from reference.families.kit.text_models import record_text_cases


def build() -> None:
    vocabulary = qwen_vocabulary(PRETOKENIZE_REGEX)
    decoder = qwen4.decoder_settings(qwen3_5.decoder_settings(vocabulary))
    config = {
        **without(decoder, "layer_types", "output_gate_type"),
        "architectures": ["Qwen4ForCausalLM"],
        "num_hidden_layers": 2,
        "full_attention_interval": 2,
        "hc_count": 4,
        "indexer_head_dim": 36,
        "indexer_compress_ratio": 2,
        "rope_parameters": {"rope_type": "default", "rope_theta": DECODER["rope_theta"], "mrope_section": [6, 4, 4]},
    }
    files = {"config.json": config, **text_files(vocabulary, template(default_system=False, parts=False))}
    record_text_cases(publish("qwen4_text", files, gains=qwen4.GAINS))
