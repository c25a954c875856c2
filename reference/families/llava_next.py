"""LLaVA-NeXT: an overview and a grid of tiles that loses its padding again, and a Mistral decoder."""

from reference.cases import Json
from reference.families.kit.answers import record_cases
from reference.families.kit.checkpoint import publish
from reference.families.kit.conversations import with_pictures
from reference.families.kit.counts import placeholder_counter, record_counts
from reference.families.kit.llava_layout import (
    PICTURES_FIRST,
    PUBLISHED_NAMES,
    clip_config,
    clip_preprocessor,
    clip_processor,
    clip_sizes,
)
from reference.families.kit.settings import DECODER
from reference.families.kit.vocabulary import sentencepiece_style

SIDE = 20  # 5 by 5 patches.

# The tokenizer adds the BOS. Content must be a list.
TEMPLATE = (
    "{% for turn in messages %}{% if turn.role == 'user' %}[INST] "
    + PICTURES_FIRST
    + "{{ turn.content | selectattr('type', 'equalto', 'text') | map(attribute='text') | join }} [/INST]"
    "{% elif turn.role == 'assistant' %}{{ ' ' + turn.content[0].text + eos_token + ' ' }}"
    "{% else %}{{ raise_exception('This model knows no role but user and assistant.') }}{% endif %}{% endfor %}"
)


def pinpoints(side: int) -> Json:
    grids = [(1, 2), (2, 1), (2, 2), (3, 1), (1, 3)]
    return {"image_grid_pinpoints": [[rows * side, columns * side] for rows, columns in grids]}


LLAVA_NEXT_7B: dict[str, Json] = {
    "config.json": {"vision_config": {"image_size": 336, "patch_size": 14}, **pinpoints(336)},
    "preprocessor_config.json": clip_sizes(336) | pinpoints(336),
    "processor_config.json": {"patch_size": 14},
}


def files() -> dict[str, Json]:
    vocabulary = sentencepiece_style("every", last=["<image>", "<pad>"])
    return {
        "config.json": {
            "architectures": ["LlavaNextForConditionalGeneration"],
            "model_type": "llava_next",
            "torch_dtype": "float16",
            "image_token_index": vocabulary["<image>"],
            "use_image_newline_parameter": True,
            "text_config": DECODER | {"model_type": "mistral", "vocab_size": len(vocabulary), "sliding_window": None},
            **clip_config(SIDE),
            **pinpoints(SIDE),
        },
        "generation_config.json": {"bos_token_id": 1, "eos_token_id": 2},
        "preprocessor_config.json": {
            "image_processor_type": "LlavaNextImageProcessor",
            "processor_class": "LlavaNextProcessor",
            "aspect_ratio_setting": "anyres",
            "do_pad": True,
            **clip_preprocessor(SIDE),
            **pinpoints(SIDE),
        },
        "processor_config.json": clip_processor("LlavaNextProcessor"),
        "chat_template.json": {"chat_template": TEMPLATE},
        **vocabulary.llama_files(legacy=True, pad_token="<pad>"),
    }


def build() -> None:
    checkpoint = publish("llava_next", files(), renames=PUBLISHED_NAMES)
    record_cases(checkpoint, with_pictures([(161, 184), (342, 304), (18, 33), (35, 17)], system=False))
    record_counts(checkpoint, LLAVA_NEXT_7B, placeholder_counter("<image>"))
