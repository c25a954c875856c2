"""Qwen2, text only: biases on queries, keys and values."""

from reference.cases import Json
from reference.families.kit.checkpoint import publish
from reference.families.kit.qwen import QWEN2_DECODER, qwen_vocabulary, template, text_files, text_ids
from reference.families.kit.text_models import record_text_cases


def files() -> dict[str, Json]:
    vocabulary = qwen_vocabulary()
    return {
        "config.json": {
            "architectures": ["Qwen2ForCausalLM"],
            "model_type": "qwen2",
            "torch_dtype": "bfloat16",
            **QWEN2_DECODER,
            **text_ids(vocabulary),
        },
        **text_files(vocabulary, template(default_system=True, parts=False)),
    }


def build() -> None:
    record_text_cases(publish("qwen2", files()))
