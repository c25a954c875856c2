"""Gemma 3: two-way attention inside a picture, and local and global layers with rotary settings of their own."""

from reference.cases import Json
from reference.families.kit.answers import record_cases
from reference.families.kit.checkpoint import publish, resave
from reference.families.kit.conversations import for_resaved, with_pictures
from reference.families.kit.counts import placeholder_counter, record_counts
from reference.families.kit.llava_layout import PUBLISHED_NAMES
from reference.families.kit.settings import BILINEAR, DECODER, PIXEL_STEPS, SIGLIP_COLOURS, TOWER, without
from reference.families.kit.vocabulary import sentencepiece_style

SIDE = 56  # 14 by 14 patches, averaged 2 by 2.
PICTURE_TOKENS = 49

# The template writes the BOS, trims each text, and puts a system message at the start of the first question.
TEMPLATE = (
    "{% macro body(content) %}{% if content is string %}{{ content | trim }}{% else %}{% for part in content %}"
    "{{ '<start_of_image>' if part.type == 'image' else part.text | trim }}{% endfor %}{% endif %}{% endmacro %}"
    "{% set has_system = messages[0].role == 'system' %}"
    "{{ bos_token }}{% for turn in (messages[1:] if has_system else messages) %}"
    "{% if turn.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('The user and the assistant must take turns.') }}{% endif %}"
    "<start_of_turn>{{ loop.cycle('user', 'model') }}\n"
    "{% if has_system and loop.first %}{{ body(messages[0].content) }}\n\n{% endif %}"
    "{{ body(turn.content) }}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)

# Left to their defaults: every sixth layer is global, the rotary bases, and tied embeddings.
TEXT = without(DECODER, "rope_theta") | {
    "model_type": "gemma3_text",
    "num_hidden_layers": 7,
    "intermediate_size": 44,
    "query_pre_attn_scalar": 7,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "sliding_window": 53,  # Holds a picture, as the real one does, and no whole prompt.
}

# The decoder multiplies embeddings by the root of its width, and they would drown what the layers add.
GAINS = {"embed_tokens": 0.6}

GEMMA_3_4B: dict[str, Json] = {
    "config.json": {"mm_tokens_per_image": 256, "vision_config": {"image_size": 896, "patch_size": 14}},
    "preprocessor_config.json": {"image_seq_length": 256, "size": {"height": 896, "width": 896}},
    "processor_config.json": {"image_seq_length": 256},
}


def files() -> dict[str, Json]:
    picture = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    vocabulary = sentencepiece_style(
        "never",
        first=["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<start_of_turn>", "<end_of_turn>"],
        last=list(picture.values()),
        bos="<bos>",
        newline_tokens=True,
    )
    stops = [vocabulary["<eos>"], vocabulary["<end_of_turn>"]]
    return {
        "config.json": {
            "architectures": ["Gemma3ForConditionalGeneration"],
            "model_type": "gemma3",
            "torch_dtype": "bfloat16",
            **{f"{name}_index": vocabulary[token] for name, token in picture.items()},
            "eos_token_id": stops,
            "mm_tokens_per_image": PICTURE_TOKENS,
            "text_config": TEXT | {"vocab_size": len(vocabulary)},
            "vision_config": TOWER
            | {"model_type": "siglip_vision_model", "image_size": SIDE, "vision_use_head": False},
        },
        "generation_config.json": {"bos_token_id": 2, "eos_token_id": stops, "pad_token_id": 0},
        "preprocessor_config.json": {
            "image_processor_type": "Gemma3ImageProcessor",
            "processor_class": "Gemma3Processor",
            "do_convert_rgb": None,
            "do_pan_and_scan": None,
            "image_seq_length": PICTURE_TOKENS,
            "size": {"height": SIDE, "width": SIDE},
            "resample": BILINEAR,
            **PIXEL_STEPS,
            **SIGLIP_COLOURS,
        },
        "processor_config.json": {"processor_class": "Gemma3Processor", "image_seq_length": PICTURE_TOKENS},
        "chat_template.json": {"chat_template": TEMPLATE},
        **vocabulary.files(
            "GemmaTokenizer",
            add_bos_token=True,
            **{f"{name}_token": f"<{name}>" for name in ("bos", "eos", "pad", "unk")},
            **picture,
            extra_special_tokens=picture,
        ),
    }


def build() -> None:
    checkpoint = publish("gemma3", files(), renames=PUBLISHED_NAMES, gains=GAINS)
    record_cases(checkpoint, with_pictures([(257, 27)]))
    record_counts(checkpoint, GEMMA_3_4B, placeholder_counter("<start_of_image>"))
    record_cases(resave(checkpoint, "bfloat16"), for_resaved())
