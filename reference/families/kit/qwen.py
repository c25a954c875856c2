"""The tokenizer, turn format and decoder settings that the Qwen families share."""

from tokenizers import normalizers
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from reference.cases import Json
from reference.families.kit.settings import DECODER, without
from reference.families.kit.vocabulary import Vocabulary, byte_level, split_by

PICTURE = "<|vision_start|><|image_pad|><|vision_end|>"
SPECIAL_TOKENS = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|object_ref_start|>",
    "<|object_ref_end|>",
    "<|box_start|>",
    "<|box_end|>",
    "<|quad_start|>",
    "<|quad_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|vision_pad|>",
    "<|image_pad|>",
    "<|video_pad|>",
]
SPARE_ROWS = 7  # The embedding table is longer than the tokenizer.

# Qwen2 has no head size of its own: it is the width over the heads, 12 here.
QWEN2_DECODER = without(DECODER, "head_dim") | {
    "hidden_size": 48,
    # A window is named but switched off, as in the published files.
    "sliding_window": 16,
    "use_sliding_window": False,
    "max_window_layers": 1,
}


def qwen_vocabulary(pattern: str = PRETOKENIZE_REGEX) -> Vocabulary:
    return byte_level(split_by(pattern), last=SPECIAL_TOKENS, normalizer=normalizers.NFC())


def template(*, default_system: bool, parts: bool) -> str:
    """A ChatML template. Without `parts`, content that is not a string is an error."""
    system = ""
    if default_system:
        system = "{% if messages[0].role != 'system' %}<|im_start|>system\nYou answer with care.<|im_end|>\n{% endif %}"
    if parts:
        content = (
            "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
            "{% if part.type == 'image' %}" + PICTURE + "{% else %}{{ part.text }}{% endif %}"
            "{% endfor %}{% endif %}"
        )
    else:
        content = "{{ '' + turn.content }}"
    turns = "{% for turn in messages %}<|im_start|>{{ turn.role }}\n" + content + "<|im_end|>\n{% endfor %}"
    return system + turns + "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def text_files(vocabulary: Vocabulary, chat_template: str) -> dict[str, Json]:
    """The tokenizer's files and generation_config.json."""
    end_of_text = vocabulary["<|endoftext|>"]
    return {
        "generation_config.json": {
            "bos_token_id": end_of_text,
            "pad_token_id": end_of_text,
            "eos_token_id": [vocabulary["<|im_end|>"], end_of_text],
        },
        **vocabulary.files(
            "Qwen2Tokenizer",
            add_prefix_space=False,
            bos_token=None,
            eos_token="<|im_end|>",
            pad_token="<|endoftext|>",
            unk_token=None,
            chat_template=chat_template,
        ),
    }


def text_ids(vocabulary: Vocabulary) -> Json:
    return {
        "vocab_size": len(vocabulary) + SPARE_ROWS,
        "bos_token_id": vocabulary["<|endoftext|>"],
        "eos_token_id": vocabulary["<|im_end|>"],
    }


def picture_ids(vocabulary: Vocabulary) -> Json:
    return {
        "vision_start_token_id": vocabulary["<|vision_start|>"],
        "vision_end_token_id": vocabulary["<|vision_end|>"],
        "image_token_id": vocabulary["<|image_pad|>"],
        "video_token_id": vocabulary["<|video_pad|>"],
    }
