"""Pixtral in the layout of `transformers`: pictures at their own size, with a token after each row of patches."""

from reference.cases import Json
from reference.families.kit.answers import record_cases
from reference.families.kit.checkpoint import publish
from reference.families.kit.conversations import with_pictures
from reference.families.kit.counts import placeholder_counter, record_counts
from reference.families.kit.llava_layout import PUBLISHED_NAMES
from reference.families.kit.settings import BICUBIC, CLIP_COLOURS, DECODER, PIXEL_STEPS, TOWER
from reference.families.kit.tekken import SPECIAL_TOKENS, WORD_PATTERN
from reference.families.kit.vocabulary import byte_level, split_by

SIDE = 36  # At most 9 by 9 patches.

# The template writes the BOS, and puts a system message at the start of the last question.
TEMPLATE = (
    "{% macro body(content) %}{% if content is string %}{{ content }}{% else %}{% for part in content %}"
    "{{ '[IMG]' if part.type == 'image' else part.text }}{% endfor %}{% endif %}{% endmacro %}"
    "{% set has_system = messages[0].role == 'system' %}"
    "{{ bos_token }}{% for turn in (messages[1:] if has_system else messages) %}"
    "{% if turn.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('The user and the assistant must take turns.') }}"
    "{% elif turn.role == 'user' %}[INST]"
    "{% if has_system and loop.last %}{{ body(messages[0].content) }}\n\n{% endif %}{{ body(turn.content) }}[/INST]"
    "{% else %}{{ body(turn.content) }}{{ eos_token }}{% endif %}{% endfor %}"
)

PIXTRAL_12B: dict[str, Json] = {
    "config.json": {"vision_config": {"image_size": 1024, "patch_size": 16}},
    "preprocessor_config.json": {"size": {"longest_edge": 1024}, "patch_size": {"height": 16, "width": 16}},
    "processor_config.json": {"patch_size": 16},
}


def model_config(decoder: Json, tower: Json) -> Json:
    return {
        "architectures": ["LlavaForConditionalGeneration"],
        "model_type": "llava",
        "torch_dtype": "bfloat16",
        "image_seq_length": 1,
        "image_token_index": SPECIAL_TOKENS.index("[IMG]"),
        "projector_hidden_act": "gelu",
        "vision_feature_layer": -1,
        "vision_feature_select_strategy": "full",
        "text_config": decoder | {"model_type": "mistral", "sliding_window": None},
        "vision_config": tower | {"model_type": "pixtral", "hidden_act": "silu"},
    }


def files() -> dict[str, Json]:
    vocabulary = byte_level(split_by(WORD_PATTERN), first=SPECIAL_TOKENS, bos="<s>", ignore_merges=True)
    return {
        "config.json": model_config(
            DECODER | {"vocab_size": len(vocabulary)}, TOWER | {"image_size": SIDE, "head_dim": 12, "rope_theta": 50.0}
        ),
        "generation_config.json": {"bos_token_id": 1, "eos_token_id": 2},
        "preprocessor_config.json": {
            "image_processor_type": "PixtralImageProcessor",
            "processor_class": "PixtralProcessor",
            "do_convert_rgb": True,
            "size": {"longest_edge": SIDE},
            "patch_size": {"height": 4, "width": 4},
            "resample": BICUBIC,
            **PIXEL_STEPS,
            **CLIP_COLOURS,
        },
        "processor_config.json": {
            "processor_class": "PixtralProcessor",
            "image_token": "[IMG]",
            "image_break_token": "[IMG_BREAK]",
            "image_end_token": "[IMG_END]",
            "patch_size": 4,
        },
        "chat_template.json": {"chat_template": TEMPLATE},
        **vocabulary.files("PreTrainedTokenizerFast", bos_token="<s>", eos_token="</s>", unk_token="<unk>"),
    }


def build() -> None:
    checkpoint = publish("pixtral", files(), renames=PUBLISHED_NAMES)
    # 100x47 shrinks to a height of 16.9, which is 4 rows when rounded down and 5 when rounded to nearest.
    record_cases(checkpoint, with_pictures([(257, 27), (100, 47), (21, 10)]))
    record_counts(checkpoint, PIXTRAL_12B, placeholder_counter("[IMG]"))
