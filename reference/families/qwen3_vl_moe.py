"""Qwen3-VL with experts. The published stacks are transposed against those that `transformers` computes with."""

from reference.cases import Json
from reference.families import qwen3_vl
from reference.families.kit.answers import record_cases
from reference.families.kit.checkpoint import publish, resave
from reference.families.kit.conversations import for_resaved, with_pictures
from reference.families.kit.experts import EXPERT_GAINS, EXPERTS, transposed_stacks
from reference.families.kit.settings import without


def files() -> dict[str, Json]:
    dense = qwen3_vl.files()
    config = dense["config.json"]
    return dense | {
        "config.json": {
            **config,
            "architectures": ["Qwen3VLMoeForConditionalGeneration"],
            "model_type": "qwen3_vl_moe",
            "tie_word_embeddings": False,
            "text_config": {
                **without(config["text_config"], "tie_word_embeddings"),
                **EXPERTS,
                "model_type": "qwen3_vl_moe_text",
                "decoder_sparse_step": 1,
                "mlp_only_layers": [1],
                "norm_topk_prob": True,
            },
            "vision_config": config["vision_config"] | {"model_type": "qwen3_vl_moe"},
        }
    }


def build() -> None:
    checkpoint = publish("qwen3_vl_moe", files(), gains=EXPERT_GAINS, rearrange=transposed_stacks)
    record_cases(checkpoint, with_pictures())
    record_cases(resave(checkpoint, "bfloat16", save_original_format=False), for_resaved())
