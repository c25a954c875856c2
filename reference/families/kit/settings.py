"""Settings that several families have in common.

The sizes are no multiple of a vector register, and the query heads together are wider than the decoder.
"""

from reference.cases import Json

DECODER: Json = {
    "hidden_size": 40,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 0.002,  # Large enough that another norm's epsilon in its place shows.
    "rope_theta": 300.0,  # Small enough that the slowest pair turns within a short prompt.
}

TOWER: Json = {
    "hidden_size": 24,
    "intermediate_size": 52,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 4,
}

CLIP_COLOURS: Json = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
SIGLIP_COLOURS: Json = {"image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5]}
PIXEL_STEPS: Json = {"do_resize": True, "do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True}

# Pillow's numbers for its filters.
LANCZOS = 1
BILINEAR = 2
BICUBIC = 3


def without(settings: Json, *keys: str) -> Json:
    return {key: value for key, value in settings.items() if key not in keys}
