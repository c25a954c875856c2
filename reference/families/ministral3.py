"""Ministral 3, text only: YaRN, and queries that grow with each trained length that has passed."""

from reference.families import mistral
from reference.families.kit.checkpoint import publish
from reference.families.kit.settings import without
from reference.families.kit.text_models import record_text_cases

ROPE = {
    "rope_type": "yarn",
    "rope_theta": 300.0,
    "factor": 64.0,
    "original_max_position_embeddings": 32,
    "beta_fast": 4.0,
    "beta_slow": 0.5,
    "mscale": 1.0,
    "mscale_all_dim": 0.6,
    "llama_4_scaling_beta": 0.3,
}


def build() -> None:
    files = mistral.files()
    files["config.json"] = without(files["config.json"], "rope_theta", "sliding_window") | {
        "architectures": ["Ministral3ForCausalLM"],
        "model_type": "ministral3",
        "rope_parameters": ROPE,
    }
    record_text_cases(publish("ministral3", files))
