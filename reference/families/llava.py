"""LLaVA 1.5: a centre crop through a CLIP tower, and a Llama decoder."""

from reference.cases import Json
from reference.families.kit.answers import record_cases
from reference.families.kit.checkpoint import publish, resave
from reference.families.kit.conversations import for_resaved, with_pictures
from reference.families.kit.counts import placeholder_counter, record_counts
from reference.families.kit.llava_layout import (
    PICTURES_FIRST,
    PUBLISHED_NAMES,
    clip_config,
    clip_preprocessor,
    clip_processor,
    clip_sizes,
)
from reference.families.kit.settings import DECODER, without
from reference.families.kit.vocabulary import sentencepiece_style

SIDE = 20  # 5 by 5 patches.

# The tokenizer adds the BOS. Content must be a list: a string gives an empty turn.
TEMPLATE = (
    "{% for turn in messages %}{{ '' if turn.role == 'system' else turn.role.upper() + ': ' }}"
    + PICTURES_FIRST
    + "{% for part in turn.content | selectattr('type', 'equalto', 'text') %}"
    "{% if turn.role == 'assistant' %}{% generation %}{{ part.text + ' ' }}{% endgeneration %}"
    "{% else %}{{ part.text + ' ' }}{% endif %}"
    "{% endfor %}{% endfor %}{{ 'ASSISTANT:' if add_generation_prompt else '' }}"
)

LLAVA_7B: dict[str, Json] = {
    "config.json": {"vision_config": {"image_size": 336, "patch_size": 14}},
    "preprocessor_config.json": clip_sizes(336),
    "processor_config.json": {"patch_size": 14},
}


def files() -> dict[str, Json]:
    vocabulary = sentencepiece_style("first", last=["<image>", "<pad>"])
    rows = len(vocabulary) + 9
    # Left to their defaults: as many KV heads as heads, a head size of 40 / 2, and a rotary base of 10000.
    decoder = without(DECODER, "num_key_value_heads", "head_dim", "rope_theta") | {"num_attention_heads": 2}
    return {
        "config.json": {
            "architectures": ["LlavaForConditionalGeneration"],
            "model_type": "llava",
            "torch_dtype": "float16",
            "image_token_index": vocabulary["<image>"],
            "pad_token_id": vocabulary["<pad>"],
            "tie_word_embeddings": False,
            "vocab_size": rows,
            "text_config": decoder | {"model_type": "llama", "vocab_size": rows},
            **clip_config(SIDE),
        },
        "generation_config.json": {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": vocabulary["<pad>"]},
        "preprocessor_config.json": {
            "image_processor_type": "CLIPImageProcessor",
            "processor_class": "LlavaProcessor",
            **clip_preprocessor(SIDE),
        },
        "processor_config.json": clip_processor("LlavaProcessor"),
        "chat_template.json": {"chat_template": TEMPLATE},
        **vocabulary.llama_files(legacy=False, pad_token="<pad>", extra_special_tokens={"image_token": "<image>"}),
    }


def build() -> None:
    checkpoint = publish("llava", files(), renames=PUBLISHED_NAMES, seed=1)
    record_cases(checkpoint, with_pictures([(161, 184), (342, 304)]))
    record_counts(checkpoint, LLAVA_7B, placeholder_counter("<image>"))
    record_cases(resave(checkpoint, "float16", save_original_format=False), for_resaved())
