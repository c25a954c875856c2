"""InternVL in the layout of `transformers`: the small tower on Qwen2, and the large one on Qwen3 with experts."""

from tokenizers import normalizers
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from reference.cases import Json
from reference.families.kit.answers import record_cases
from reference.families.kit.checkpoint import publish, resave
from reference.families.kit.conversations import for_resaved, with_pictures
from reference.families.kit.counts import placeholder_counter, record_counts
from reference.families.kit.experts import EXPERT_GAINS, EXPERTS, separate_experts
from reference.families.kit.qwen import PICTURE, QWEN2_DECODER, SPECIAL_TOKENS, template, text_files, text_ids
from reference.families.kit.settings import BICUBIC, DECODER, PIXEL_STEPS, TOWER
from reference.families.kit.vocabulary import byte_level, split_by

SIDE = 16  # A tile has 4 tokens.
SLOT = "<IMG_CONTEXT>"
TOKENS = {
    "start_image_token": "<img>",
    "end_image_token": "</img>",
    "context_image_token": SLOT,
    "video_token": "<video>",
}
# The first two are square, and only the larger has enough pixels for more than one tile.
ODD_SIZES = [(20, 20), (30, 30), (257, 27)]

QWEN2 = QWEN2_DECODER | {"model_type": "qwen2"}
QWEN3 = DECODER | {"model_type": "qwen3"}
QWEN3_MOE = DECODER | EXPERTS | {"model_type": "qwen3_moe", "norm_topk_prob": True}
SMALL_TOWER: Json = {"norm_type": "layer_norm", "attention_bias": True, "use_qk_norm": False, "layer_norm_eps": 0.01}
LARGE_TOWER: Json = {"norm_type": "rms_norm", "attention_bias": False, "use_qk_norm": True, "layer_norm_eps": 1e-6}

PUBLISHED_NAMES = {
    r"^model\.language_model\.": "language_model.model.",
    r"^lm_head\.": "language_model.lm_head.",
    r"^model\.": "",
}
# These are stored as batches of one, so their spread is worked out from all their values.
GAINS = {r"position_embeddings": 8.0, r"cls_token": 3.0, r"lambda_": 2.5}

INTERNVL_3: dict[str, Json] = {
    "config.json": {"image_seq_length": 256, "vision_config": {"image_size": [448, 448], "patch_size": [14, 14]}},
    "preprocessor_config.json": {"size": {"height": 448, "width": 448}, "max_patches": 12},
    "processor_config.json": {"image_seq_length": 256},
}


def files(decoder: Json, tower: Json) -> dict[str, Json]:
    vocabulary = byte_level(
        split_by(PRETOKENIZE_REGEX), last=[*SPECIAL_TOKENS, *TOKENS.values()], normalizer=normalizers.NFC()
    )
    chat_template = template(default_system=False, parts=True).replace(PICTURE, f"{SLOT}\n")
    sizes = {"image_size": [SIDE, SIDE], "patch_size": [TOWER["patch_size"]] * 2}
    files = {
        "config.json": {
            "architectures": ["InternVLForConditionalGeneration"],
            "model_type": "internvl",
            "downsample_ratio": 0.5,
            "image_seq_length": 4,
            "image_token_id": vocabulary[SLOT],
            "tie_word_embeddings": False,
            "text_config": decoder | text_ids(vocabulary),
            "vision_config": TOWER | tower | sizes | {"model_type": "internvl_vision"},
        },
        "preprocessor_config.json": {
            "image_processor_type": "GotOcr2ImageProcessorFast",
            "processor_class": "InternVLProcessor",
            "crop_to_patches": False,
            "min_patches": 1,
            "max_patches": 6,
            "size": {"height": SIDE, "width": SIDE},
            "resample": BICUBIC,
            "image_mean": [0.485, 0.456, 0.406],
            "image_std": [0.229, 0.224, 0.225],
            **PIXEL_STEPS,
        },
        "processor_config.json": {"processor_class": "InternVLProcessor", "image_seq_length": 4},
        "chat_template.json": {"chat_template": chat_template},
        **text_files(vocabulary, chat_template),
    }
    files["tokenizer_config.json"] |= {"extra_special_tokens": TOKENS}
    return files


def build() -> None:
    # No published tower has the last norm that `use_mean_pooling` leaves out, but the class has.
    small = files(QWEN2, SMALL_TOWER | {"use_mean_pooling": False})
    checkpoint = publish("internvl", small, renames=PUBLISHED_NAMES, gains=GAINS)
    record_cases(checkpoint, with_pictures(ODD_SIZES))
    record_counts(checkpoint, INTERNVL_3, placeholder_counter(SLOT))
    record_cases(resave(checkpoint, "bfloat16", save_original_format=False), for_resaved())

    large = files(QWEN3_MOE, LARGE_TOWER)
    checkpoint = publish(
        "internvl_moe", large, renames=PUBLISHED_NAMES, gains=GAINS | EXPERT_GAINS, rearrange=separate_experts
    )
    record_cases(checkpoint, with_pictures())
