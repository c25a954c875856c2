"""Qwen3.5 with experts, and a gated shared expert beside them. The published experts are stacked."""

from reference.cases import Json
from reference.families import qwen3_5
from reference.families.kit.answers import record_cases, record_with_every_expert
from reference.families.kit.checkpoint import publish, resave
from reference.families.kit.conversations import for_resaved, with_pictures
from reference.families.kit.drafts import add_draft_layer
from reference.families.kit.experts import EXPERT_GAINS, EXPERTS
from reference.families.kit.settings import without


def files() -> dict[str, Json]:
    dense = qwen3_5.files()
    config = dense["config.json"]
    decoder = without(config["text_config"], "intermediate_size", "tie_word_embeddings")
    return dense | {
        "config.json": {
            **config,
            "architectures": ["Qwen3_5MoeForConditionalGeneration"],
            "model_type": "qwen3_5_moe",
            "tie_word_embeddings": False,
            "text_config": {
                **decoder,
                **EXPERTS,
                "model_type": "qwen3_5_moe_text",
                "num_hidden_layers": 2,
                "layer_types": ["linear_attention", "full_attention"],
                "shared_expert_intermediate_size": 36,
            },
            "vision_config": config["vision_config"] | {"model_type": "qwen3_5_moe"},
        }
    }


def build() -> None:
    gains = qwen3_5.GAINS | EXPERT_GAINS
    checkpoint = publish("qwen3_5_moe", files(), gains=gains)
    for variant, conversations in [(checkpoint, with_pictures()), (resave(checkpoint, "bfloat16"), for_resaved())]:
        record_cases(variant, conversations)
        record_with_every_expert(variant, conversations)
    add_draft_layer(checkpoint, 1, qwen3_5.DRAFT_NAMES, EXPERT_GAINS)
