"""GLM-OCR: head norms in the tower, a gated merger, and a decoder that rotates neighbouring values."""

from reference.cases import Json
from reference.families.kit.answers import record_cases
from reference.families.kit.checkpoint import publish, resave
from reference.families.kit.conversations import for_resaved, with_pictures
from reference.families.kit.counts import placeholder_counter, record_counts
from reference.families.kit.drafts import add_draft_layer
from reference.families.kit.settings import CLIP_COLOURS, DECODER, without
from reference.families.kit.vocabulary import byte_level, split_by

PICTURE = "<|begin_of_image|><|image|><|end_of_image|>"
WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
PICTURE_TOKENS = {
    "image_start_token_id": "<|begin_of_image|>",
    "image_end_token_id": "<|end_of_image|>",
    "video_start_token_id": "<|begin_of_video|>",
    "video_end_token_id": "<|end_of_video|>",
    "image_token_id": "<|image|>",
    "video_token_id": "<|video|>",
}
TEXT_TOKENS = ["<|endoftext|>", "[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>"]

# No token closes a turn: an answer ends where the user's next turn would start.
TEMPLATE = (
    "[gMASK]<sop>{% for turn in messages %}<|{{ turn.role }}|>\n"
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{% if part.type == 'image' %}" + PICTURE + "{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}{% endfor %}{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)

# The published files have the layer for multi-token prediction after the decoder's last.
DRAFT_NAMES = {
    r"mtp_block\.": "",
    r"^post_norm\.": "shared_head.norm.",
    r"^": f"model.language_model.layers.{DECODER['num_hidden_layers']}.",
}

GLM_OCR: dict[str, Json] = {
    "config.json": {"vision_config": {"patch_size": 14}},
    "preprocessor_config.json": {"patch_size": 14, "size": {"shortest_edge": 12544, "longest_edge": 9633792}},
}


def files() -> dict[str, Json]:
    vocabulary = byte_level(split_by(WORDS), last=[*TEXT_TOKENS, *PICTURE_TOKENS.values()])
    ends = {
        "eos_token_id": [vocabulary["<|endoftext|>"], vocabulary["<|user|>"]],
        "pad_token_id": vocabulary["<|endoftext|>"],
    }
    return {
        "config.json": {
            "architectures": ["GlmOcrForConditionalGeneration"],
            "model_type": "glm_ocr",
            **{key: vocabulary[token] for key, token in PICTURE_TOKENS.items()},
            "text_config": {
                **without(DECODER, "rope_theta"),
                **ends,
                "model_type": "glm_ocr_text",
                "dtype": "bfloat16",
                "vocab_size": len(vocabulary),
                "num_nextn_predict_layers": 1,
                "rope_parameters": {
                    "rope_type": "default",
                    "rope_theta": DECODER["rope_theta"],
                    "mrope_section": [1, 2, 3],
                    "partial_rotary_factor": 1.0,
                },
            },
            "vision_config": {
                "model_type": "glm_ocr_vision",
                "depth": 2,
                "hidden_size": 24,
                "intermediate_size": 52,
                "num_heads": 2,
                "out_hidden_size": DECODER["hidden_size"],
                "patch_size": 4,
                "rms_norm_eps": 0.004,
            },
        },
        "generation_config.json": ends,
        "preprocessor_config.json": {
            "image_processor_type": "Glm46VImageProcessor",
            "processor_class": "Glm46VProcessor",
            # These count two frames, so a picture takes 4 to 50 tokens.
            "size": {"shortest_edge": 2 * 4 * 8 * 8, "longest_edge": 2 * 50 * 8 * 8},
            "patch_size": 4,
            "temporal_patch_size": 2,
            "merge_size": 2,
            **CLIP_COLOURS,
        },
        "chat_template.json": {"chat_template": TEMPLATE},
        **vocabulary.files("PreTrainedTokenizerFast", eos_token="<|endoftext|>", pad_token="<|endoftext|>"),
    }


def build() -> None:
    checkpoint = publish("glm_ocr", files())
    # 7 and 3 are under the side of a token, and 20 and 36 are rounded to even.
    record_cases(checkpoint, with_pictures([(75, 7), (3, 50), (20, 36), (342, 304)]))
    record_counts(checkpoint, GLM_OCR, placeholder_counter(PICTURE))
    record_cases(resave(checkpoint, "bfloat16"), for_resaved())
    add_draft_layer(checkpoint, 0, DRAFT_NAMES, {})
