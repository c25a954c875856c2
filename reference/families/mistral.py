"""Mistral, text only: a sliding window that is shorter than the prompts."""

from reference.cases import Json
from reference.families.kit.checkpoint import publish
from reference.families.kit.settings import DECODER
from reference.families.kit.text_models import record_text_cases
from reference.families.kit.vocabulary import sentencepiece_style

# The template writes the BOS. A system message joins the first question, and the roles must alternate.
TEMPLATE = (
    "{% set has_system = messages[0].role == 'system' %}"
    "{{ bos_token }}{% for turn in (messages[1:] if has_system else messages) %}"
    "{% if turn.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('The user and the assistant must take turns.') }}"
    "{% elif turn.role == 'user' %}"
    "{{ ' [INST] ' + (messages[0].content + '\\n\\n' if has_system and loop.first else '') }}"
    "{{ turn.content + ' [/INST]' }}"
    "{% else %}{{ ' ' + turn.content + eos_token }}{% endif %}"
    "{% endfor %}"
)


def files() -> dict[str, Json]:
    vocabulary = sentencepiece_style("first")
    return {
        "config.json": {
            "architectures": ["MistralForCausalLM"],
            "model_type": "mistral",
            "torch_dtype": "bfloat16",
            **DECODER,
            "vocab_size": len(vocabulary),
            "sliding_window": 21,
        },
        "generation_config.json": {"bos_token_id": 1, "eos_token_id": 2},
        **vocabulary.llama_files(legacy=False, chat_template=TEMPLATE),
    }


def build() -> None:
    record_text_cases(publish("mistral", files()))
