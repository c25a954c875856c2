"""Qwen3 with experts, text only. Each expert is published as an MLP of its own."""

from reference.families import qwen3
from reference.families.kit.checkpoint import publish
from reference.families.kit.experts import EXPERT_GAINS, EXPERTS, separate_experts
from reference.families.kit.text_models import record_text_cases


def build() -> None:
    files = qwen3.files()
    files["config.json"] |= {
        **EXPERTS,
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "decoder_sparse_step": 2,
        "norm_topk_prob": False,
    }
    record_text_cases(publish("qwen3_moe", files, gains=EXPERT_GAINS, rearrange=separate_experts))
