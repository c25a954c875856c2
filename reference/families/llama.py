"""Llama 3, text only: tied embeddings and its own scaling of the rotary frequencies."""

from transformers.convert_slow_tokenizer import TikTokenConverter

from reference.cases import Json
from reference.families.kit.checkpoint import publish
from reference.families.kit.settings import DECODER
from reference.families.kit.text_models import record_text_cases
from reference.families.kit.vocabulary import byte_level, split_by

# The template writes the BOS, which the tokenizer would add too. It trims each message.
TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}"
    "<|start_header_id|>{{ turn.role }}<|end_header_id|>\n\n{{ turn.content | trim }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)

# Of the wavelengths 6, 16, 42, 109, 282 and 729, two are under 96 / 4 and stay, one is blended and three are stretched.
ROPE_SCALING: Json = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 96,
}


def files() -> dict[str, Json]:
    bos = "<|begin_of_text|>"
    vocabulary = byte_level(
        split_by(TikTokenConverter().pattern),
        last=[bos, "<|end_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
        bos=bos,
        ignore_merges=True,
    )
    ids = {"bos_token_id": vocabulary[bos], "eos_token_id": [vocabulary["<|end_of_text|>"], vocabulary["<|eot_id|>"]]}
    return {
        "config.json": {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "torch_dtype": "bfloat16",
            **DECODER,
            **ids,
            "vocab_size": len(vocabulary),
            "rope_scaling": ROPE_SCALING,
            "tie_word_embeddings": True,
        },
        "generation_config.json": ids,
        **vocabulary.files("PreTrainedTokenizerFast", bos_token=bos, eos_token="<|eot_id|>", chat_template=TEMPLATE),
    }


def build() -> None:
    record_text_cases(publish("llama", files()))
