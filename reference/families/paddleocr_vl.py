"""PaddleOCR-VL: a flat config.json, and a tower with both a position table and rotary positions."""

import torch

from reference.cases import Json
from reference.families.kit.answers import record_cases
from reference.families.kit.checkpoint import publish, resave
from reference.families.kit.conversations import for_resaved, with_pictures
from reference.families.kit.counts import placeholder_counter, record_counts
from reference.families.kit.settings import BICUBIC, DECODER, PIXEL_STEPS, SIGLIP_COLOURS, TOWER
from reference.families.kit.vocabulary import sentencepiece_style
from reference.families.kit.weights import Tensors

PICTURE = "<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>"

# As in the published template, content must be a list, and a turn's pictures go before its texts.
TEMPLATE = (
    "<|begin_of_sentence|>{% for turn in messages %}"
    "{{ {'user': 'User: ', 'assistant': 'Assistant: ', 'system': ''}[turn.role] }}"
    "{% for part in turn.content if part.type == 'image' %}" + PICTURE + "{% endfor %}"
    "{% for part in turn.content if part.type == 'text' %}{{ part.text }}{% endfor %}"
    "{{ eos_token if turn.role == 'assistant' else '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant: {% endif %}"
)

PUBLISHED_NAMES = {
    r"^model\.visual\.": "visual.",
    r"^model\.projector\.": "mlp_AR.",
    r"^model\.language_model\.": "model.",
}
# `transformers` ties the head of a model that is made from a flat config. This undoes the gain that comes with that.
GAINS = {r"model\.norm\.": 1 / 7, r"position_embedding": 3.0}

PADDLEOCR_VL: dict[str, Json] = {
    "config.json": {"vision_config": {"patch_size": 14, "image_size": 384}},
    "preprocessor_config.json": {"patch_size": 14, "min_pixels": 147384, "max_pixels": 2822400},
}
PADDLEOCR_VL_1_5 = PADDLEOCR_VL | {
    "preprocessor_config.json": {"patch_size": 14, "min_pixels": 112896, "max_pixels": 1003520}
}


def files() -> dict[str, Json]:
    special = ["<|begin_of_sentence|>", "<|IMAGE_PLACEHOLDER|>", "<|IMAGE_START|>", "<|IMAGE_END|>", "<|video_pad|>"]
    vocabulary = sentencepiece_style("never", last=special)
    vocabulary.tokenizer.post_processor = None  # It adds no BOS token.
    return {
        "config.json": {
            "architectures": ["PaddleOCRVLForConditionalGeneration"],
            "model_type": "paddleocr_vl",
            "torch_dtype": "bfloat16",
            **DECODER,
            "vocab_size": len(vocabulary),
            "tie_word_embeddings": False,
            "use_bias": True,
            "rope_scaling": {"mrope_section": [1, 2, 3], "rope_type": "default", "type": "default"},
            "image_token_id": vocabulary["<|IMAGE_PLACEHOLDER|>"],
            "video_token_id": vocabulary["<|video_pad|>"],
            "vision_start_token_id": vocabulary["<|IMAGE_START|>"],
            "vision_end_token_id": vocabulary["<|IMAGE_END|>"],
            # The table has 7 entries a side, so that some pictures stretch it and others shrink it.
            "vision_config": TOWER | {"model_type": "paddleocr_vl", "image_size": 30, "layer_norm_eps": 0.004},
        },
        "generation_config.json": {"eos_token_id": vocabulary["</s>"], "pad_token_id": 0},
        "preprocessor_config.json": {
            "image_processor_type": "PaddleOCRVLImageProcessor",
            "processor_class": "PaddleOCRVLProcessor",
            "min_pixels": 4 * 8 * 8,
            "max_pixels": 50 * 8 * 8,
            "patch_size": 4,
            "merge_size": 2,
            "temporal_patch_size": 1,
            "resample": BICUBIC,
            **PIXEL_STEPS,
            **SIGLIP_COLOURS,
        },
        "processor_config.json": {"processor_class": "PaddleOCRVLProcessor"},
        "chat_template.json": {"chat_template": TEMPLATE},
        **vocabulary.files(
            "LlamaTokenizer",
            add_bos_token=False,
            add_prefix_space=False,
            legacy=True,
            bos_token="<s>",
            eos_token="</s>",
            unk_token="<unk>",
            pad_token="<unk>",
            cls_token="<|begin_of_sentence|>",
            image_token="<|IMAGE_PLACEHOLDER|>",
        ),
    }


def as_published(weights: Tensors) -> Tensors:
    """The published files have a head of their own, and tensors in the tower that nothing reads."""
    embeddings = weights["model.language_model.embed_tokens.weight"]
    width = TOWER["hidden_size"]
    return weights | {
        "lm_head.weight": 2 * embeddings.flip(0, 1),
        "model.visual.vision_model.embeddings.packing_position_embedding.weight": torch.ones(3, width),
        "model.visual.vision_model.head.probe": torch.ones(1, 1, width),
    }


def build() -> None:
    checkpoint = publish("paddleocr_vl", files(), renames=PUBLISHED_NAMES, gains=GAINS, rearrange=as_published)
    # 7 and 3 are under the side of a token, and 20 and 36 are rounded to even.
    record_cases(checkpoint, with_pictures([(75, 7), (3, 50), (20, 36), (342, 304)]))
    record_counts(checkpoint, PADDLEOCR_VL_1_5, placeholder_counter(PICTURE))
    (checkpoint.parent / "counts.json").rename(checkpoint.parent / "counts-1.5.json")
    record_counts(checkpoint, PADDLEOCR_VL, placeholder_counter(PICTURE))
    record_cases(resave(checkpoint, "bfloat16", save_original_format=False), for_resaved())
