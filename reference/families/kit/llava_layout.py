"""The tensor names of the families that are built like LLaVA, and the CLIP settings of LLaVA itself."""

from reference.cases import Json
from reference.families.kit.settings import BICUBIC, CLIP_COLOURS, PIXEL_STEPS, TOWER

PUBLISHED_NAMES = {
    r"^model\.language_model\.": "language_model.model.",
    r"^lm_head\.": "language_model.lm_head.",
    r"^model\.": "",
    # CLIP and SigLIP towers have one more level in the published files.
    r"^vision_tower\.(?=embeddings|encoder|pre_layrnorm|post_layernorm)": "vision_tower.vision_model.",
}

# For a turn of a chat template: its pictures come before its text, wherever they were.
PICTURES_FIRST = "{% for _ in turn.content | selectattr('type', 'equalto', 'image') %}<image>\n{% endfor %}"


def clip_config(side: int) -> Json:
    """For config.json. Of the tower's three layers, the last is shipped and never run."""
    return {
        "projector_hidden_act": "gelu",
        "vision_feature_layer": -2,
        "vision_feature_select_strategy": "default",
        "vision_config": TOWER | {"model_type": "clip_vision_model", "image_size": side, "num_hidden_layers": 3},
    }


def clip_sizes(side: int) -> Json:
    return {"size": {"shortest_edge": side}, "crop_size": {"height": side, "width": side}}


def clip_preprocessor(side: int) -> Json:
    steps = {"do_center_crop": True, "do_convert_rgb": True, "resample": BICUBIC}
    return clip_sizes(side) | steps | PIXEL_STEPS | CLIP_COLOURS


def clip_processor(processor_class: str) -> Json:
    return {
        "processor_class": processor_class,
        "image_token": "<image>",
        "patch_size": TOWER["patch_size"],
        "num_additional_image_tokens": 1,
        "vision_feature_select_strategy": "default",
    }
