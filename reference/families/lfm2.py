"""LFM2, text only: a gated short convolution in most layers."""

from reference.cases import Json
from reference.families.kit.checkpoint import publish
from reference.families.kit.qwen import qwen_vocabulary, template, text_files, text_ids
from reference.families.kit.settings import DECODER, without
from reference.families.kit.text_models import record_text_cases

# The MLP is then 56 wide: two thirds of 60, times 1.25, rounded up to a multiple of 8.
LFM2_DECODER: Json = without(DECODER, "head_dim", "rms_norm_eps") | {
    "model_type": "lfm2",
    "norm_eps": DECODER["rms_norm_eps"],
    "num_hidden_layers": 4,
    "layer_types": ["conv", "conv", "full_attention", "conv"],
    "conv_L_cache": 3,
    "conv_bias": False,
    "block_ff_dim": 60,
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1.25,
    "block_multiple_of": 8,
}
# The head is tied, and this is the last norm's name.
LFM2_GAINS = {r"embedding_norm": 7.0}


def build() -> None:
    vocabulary = qwen_vocabulary()
    config = {"architectures": ["Lfm2ForCausalLM"], **LFM2_DECODER, **text_ids(vocabulary)}
    files = {"config.json": config, **text_files(vocabulary, template(default_system=False, parts=False))}
    record_text_cases(publish("lfm2", files, gains=LFM2_GAINS))
