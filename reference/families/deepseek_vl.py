"""DeepSeek-VL with one tower: a picture padded to a square, through SigLIP, and a Llama decoder."""

from reference.cases import Json
from reference.families.kit.answers import record_cases
from reference.families.kit.checkpoint import publish
from reference.families.kit.conversations import with_pictures
from reference.families.kit.counts import placeholder_counter, record_counts
from reference.families.kit.settings import BICUBIC, CLIP_COLOURS, DECODER, PIXEL_STEPS, TOWER
from reference.families.kit.vocabulary import byte_level, split_by

SIDE = 20  # 5 by 5 patches.
PICTURE = "<image_placeholder>"
BOS = "<|begin_of_sentence|>"
EOS = "<|end_of_sentence|>"

# The tokenizer adds the BOS.
TEMPLATE = (
    "{% for turn in messages %}{{ '' if turn.role == 'system' else turn.role | capitalize + ': ' }}"
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{{ '<image_placeholder>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "{{ eos_token if turn.role == 'assistant' else '\n\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt else '' }}"
)

CLASS_DEFAULTS: dict[str, Json] = {
    "config.json": {"vision_config": {"image_size": 384, "patch_size": 16}},
    "preprocessor_config.json": {"size": {"height": 384, "width": 384}, "min_size": 14},
    "processor_config.json": {"num_image_tokens": 576},
}


def files() -> dict[str, Json]:
    vocabulary = byte_level(split_by(r"[\r\n]| ?\p{L}+|\p{N}|\s+|[^\s\p{L}\p{N}]+"), last=[BOS, EOS, PICTURE], bos=BOS)
    return {
        "config.json": {
            "architectures": ["DeepseekVLForConditionalGeneration"],
            "model_type": "deepseek_vl",
            "torch_dtype": "bfloat16",
            "image_token_id": vocabulary[PICTURE],
            "text_config": DECODER | {"model_type": "llama", "vocab_size": len(vocabulary)},
            "vision_config": TOWER
            | {"model_type": "siglip_vision_model", "image_size": SIDE, "hidden_act": "gelu", "vision_use_head": False},
        },
        "generation_config.json": {"bos_token_id": vocabulary[BOS], "eos_token_id": vocabulary[EOS]},
        "preprocessor_config.json": {
            "image_processor_type": "DeepseekVLImageProcessor",
            "processor_class": "DeepseekVLProcessor",
            "size": {"height": SIDE, "width": SIDE},
            "min_size": 5,
            "resample": BICUBIC,
            **PIXEL_STEPS,
            **CLIP_COLOURS,
        },
        "processor_config.json": {"processor_class": "DeepseekVLProcessor", "num_image_tokens": 25},
        "chat_template.json": {"chat_template": TEMPLATE},
        **vocabulary.files(
            "PreTrainedTokenizerFast", bos_token=BOS, eos_token=EOS, extra_special_tokens={"image_token": PICTURE}
        ),
    }


def build() -> None:
    checkpoint = publish("deepseek_vl", files())
    # 257x27 is thinner than `min_size`. 80x42 shrinks to a height of 10.5, which is rounded to even.
    record_cases(checkpoint, with_pictures([(257, 27), (80, 42), (7, 13)]))
    record_counts(checkpoint, CLASS_DEFAULTS, placeholder_counter(PICTURE))
