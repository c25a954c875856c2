"""MiniCPM-V 4.6: slices whose patches are merged inside the tower and again after it, in front of Qwen3.5."""

from tokenizers import normalizers
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

from reference.cases import Json
from reference.families import qwen3_5
from reference.families.kit.answers import record_cases
from reference.families.kit.checkpoint import publish, resave
from reference.families.kit.conversations import for_resaved, with_pictures
from reference.families.kit.counts import placeholder_counter, record_counts
from reference.families.kit.qwen import PICTURE as QWEN_PICTURE
from reference.families.kit.qwen import template
from reference.families.kit.settings import SIGLIP_COLOURS, TOWER, without
from reference.families.kit.vocabulary import byte_level, split_by

PICTURE = "<|image_pad|>"
NAMED_TOKENS = {
    "image_token": PICTURE,
    "video_token": "<|video_pad|>",
    "image_start_token": "<image>",
    "image_end_token": "</image>",
    "slice_start_token": "<slice>",
    "slice_end_token": "</slice>",
    "image_id_start_token": "<image_id>",
    "image_id_end_token": "</image_id>",
}
GAINS = qwen3_5.GAINS | {r"position_embedding": 3.0}

MINICPM_V_4_6: dict[str, Json] = {
    "config.json": {"vision_config": {"patch_size": 14, "image_size": 980}},
    "preprocessor_config.json": {"patch_size": 14, "scale_resolution": 448, "max_slice_nums": 9},
}


def files(**mode: str) -> dict[str, Json]:
    """`mode` goes into the settings of both the model and the image processor."""
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *NAMED_TOKENS.values()]
    vocabulary = byte_level(split_by(PRETOKENIZE_REGEX), last=special, normalizer=normalizers.NFC())
    text = qwen3_5.decoder_settings(vocabulary)
    text["rope_parameters"] = without(text["rope_parameters"], "mrope_interleaved", "mrope_section")
    text |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    tower = {"num_hidden_layers": 3, "intermediate_size": 28, "image_size": 40, "layer_norm_eps": 0.004}
    return {
        "config.json": {
            "architectures": ["MiniCPMV4_6ForConditionalGeneration"],
            "model_type": "minicpmv4_6",
            "tie_word_embeddings": True,
            "insert_layer_id": 1,
            "image_token_id": vocabulary[PICTURE],
            "video_token_id": vocabulary["<|video_pad|>"],
            "text_config": text | {"tie_word_embeddings": True},
            "vision_config": TOWER | tower | {"model_type": "minicpmv4_6_vision"},
            **mode,
        },
        "generation_config.json": {"eos_token_id": [vocabulary["<|endoftext|>"], vocabulary["<|im_end|>"]]},
        "preprocessor_config.json": {
            "image_processor_type": "MiniCPMV4_6ImageProcessor",
            "processor_class": "MiniCPMV4_6Processor",
            "max_slice_nums": 6,
            "scale_resolution": 48,
            "patch_size": 4,
            **SIGLIP_COLOURS,
            **mode,
        },
        "chat_template.json": {
            "chat_template": template(default_system=False, parts=True).replace(QWEN_PICTURE, PICTURE)
        },
        **vocabulary.files(
            "TokenizersBackend", eos_token="<|im_end|>", pad_token="<|endoftext|>", extra_special_tokens=NAMED_TOKENS
        ),
    }


def build() -> None:
    checkpoint = publish("minicpm4_6", files(), gains=GAINS)
    # The square has two grids that are equally good.
    record_cases(checkpoint, with_pictures([(257, 27), (60, 60), (342, 304)]))
    record_counts(checkpoint, MINICPM_V_4_6, placeholder_counter(PICTURE))
    record_cases(resave(checkpoint, "bfloat16"), for_resaved())
    record_cases(publish("minicpm4_6_4x", files(downsample_mode="4x"), gains=GAINS), for_resaved())
