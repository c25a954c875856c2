"""Qwen4: Qwen3.5 with several residual streams, and attention to the groups of tokens that an indexer chooses.

No checkpoint of it has been published, so the layout is that of `transformers`' classes.
"""

from reference.cases import Json
from reference.families import qwen3_5, qwen3_vl
from reference.families.kit.answers import record_cases
from reference.families.kit.checkpoint import publish, resave
from reference.families.kit.conversations import for_resaved, with_pictures
from reference.families.kit.counts import placeholder_counter, record_counts
from reference.families.kit.qwen import PICTURE
from reference.families.kit.settings import without

GAINS = qwen3_5.GAINS | {r"input_mix_weight_down|block_inject_weight": 3.0}


def decoder_settings(qwen3_5_settings: Json) -> Json:
    """Every prompt is longer than the budget. With many heads, no two groups tie at a score of zero."""
    return {
        **without(qwen3_5_settings, "attn_output_gate", "mtp_num_hidden_layers", "tie_word_embeddings"),
        "model_type": "qwen4_text",
        "layer_types": ["linear_attention", "full_attention", "linear_attention", "full_attention"],
        "hc_count": 3,
        "hc_lowrank": 10,
        "indexer_n_heads": 13,
        "indexer_head_dim": 18,
        "indexer_budget": 12,
        "indexer_compress_ratio": 4,
        "output_gate_type": "sigmoid",
    }


def files() -> dict[str, Json]:
    earlier = qwen3_5.files()
    config = earlier["config.json"]
    return earlier | {
        "config.json": {
            **config,
            "architectures": ["Qwen4ForConditionalGeneration"],
            "model_type": "qwen4",
            "tie_word_embeddings": False,
            "text_config": decoder_settings(config["text_config"]),
            "vision_config": without(config["vision_config"], "deepstack_visual_indexes") | {"model_type": "qwen4"},
        }
    }


def build() -> None:
    checkpoint = publish("qwen4", files(), gains=GAINS)
    record_cases(checkpoint, with_pictures([(342, 304)]))
    record_counts(checkpoint, qwen3_vl.QWEN3_VL_4B, placeholder_counter(PICTURE))
    record_cases(resave(checkpoint, "bfloat16"), for_resaved())
