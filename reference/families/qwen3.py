"""Qwen3, text only: a norm on each head's queries and keys."""

from reference.cases import Json
from reference.families.kit.checkpoint import publish
from reference.families.kit.qwen import qwen_vocabulary, template, text_files, text_ids
from reference.families.kit.settings import DECODER
from reference.families.kit.text_models import record_text_cases


def files() -> dict[str, Json]:
    vocabulary = qwen_vocabulary()
    return {
        "config.json": {
            "architectures": ["Qwen3ForCausalLM"],
            "model_type": "qwen3",
            "torch_dtype": "bfloat16",
            **DECODER,
            **text_ids(vocabulary),
            "num_attention_heads": 6,
            "head_dim": 20,
            "rope_scaling": None,
            "sliding_window": None,
            "tie_word_embeddings": True,
        },
        **text_files(vocabulary, template(default_system=False, parts=False)),
    }


def build() -> None:
    record_text_cases(publish("qwen3", files()))
