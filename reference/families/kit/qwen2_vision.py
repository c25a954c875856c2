"""The files that Qwen2-VL and Qwen2.5-VL have in common."""

from reference.cases import Json
from reference.families.kit.qwen import QWEN2_DECODER, picture_ids, qwen_vocabulary, template, text_files, text_ids
from reference.families.kit.settings import CLIP_COLOURS

PUBLISHED_NAMES = {r"^model\.visual\.": "visual.", r"^model\.language_model\.": "model."}
PATCHES: Json = {"patch_size": 4, "spatial_patch_size": 4, "spatial_merge_size": 2, "temporal_patch_size": 2}
# 27 is under the real merged patch of 28 pixels, and 7 under the tiny one of 8. 20 and 36 are rounded to even.
ODD_SIZES = [(257, 27), (75, 7), (20, 36), (342, 304)]


def qwen2_vl_files(architecture: str, processor: str, config: Json) -> dict[str, Json]:
    """`config` adds to a flat config.json. A picture takes 4 to 60 tokens."""
    vocabulary = qwen_vocabulary()
    chat_template = template(default_system=True, parts=True)
    return {
        "config.json": {
            "architectures": [architecture],
            "torch_dtype": "bfloat16",
            **QWEN2_DECODER,
            **text_ids(vocabulary),
            **picture_ids(vocabulary),
            "rope_scaling": {"type": "mrope", "mrope_section": [1, 2, 3]},
            **config,
        },
        "preprocessor_config.json": {
            "image_processor_type": "Qwen2VLImageProcessor",
            "processor_class": processor,
            "min_pixels": 4 * 8 * 8,
            "max_pixels": 60 * 8 * 8,
            "patch_size": 4,
            "temporal_patch_size": 2,
            "merge_size": 2,
            **CLIP_COLOURS,
        },
        "chat_template.json": {"chat_template": chat_template},
        **text_files(vocabulary, chat_template),
    }


def qwen2_vl_overrides(**vision: int) -> dict[str, Json]:
    """The picture settings of the 7B checkpoints."""
    return {
        "config.json": {"vision_config": {"patch_size": 14, "spatial_patch_size": 14, **vision}},
        "preprocessor_config.json": {"patch_size": 14, "min_pixels": 3136, "max_pixels": 12845056},
    }
