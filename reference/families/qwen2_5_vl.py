"""Qwen2.5-VL: Qwen2-VL with RMS norms, gated MLPs and windowed attention in its tower."""

from reference.cases import Json
from reference.families.kit.answers import record_cases
from reference.families.kit.checkpoint import publish
from reference.families.kit.conversations import with_pictures
from reference.families.kit.counts import placeholder_counter, record_counts
from reference.families.kit.qwen import PICTURE
from reference.families.kit.qwen2_vision import ODD_SIZES, PATCHES, PUBLISHED_NAMES, qwen2_vl_files, qwen2_vl_overrides

CONFIG: Json = {
    "model_type": "qwen2_5_vl",
    "tie_word_embeddings": False,
    "vision_config": {
        "depth": 4,
        "hidden_act": "silu",
        "hidden_size": 24,
        "intermediate_size": 36,
        "num_heads": 2,
        "in_chans": 3,
        "out_hidden_size": 48,
        "window_size": 24,  # In pixels: 3 by 3 tokens, so most pictures end in ragged windows.
        "fullatt_block_indexes": [1, 3],
        "tokens_per_second": 2,
        **PATCHES,
    },
}


def build() -> None:
    files = qwen2_vl_files("Qwen2_5_VLForConditionalGeneration", "Qwen2_5_VLProcessor", CONFIG)
    checkpoint = publish("qwen2_5_vl", files, renames=PUBLISHED_NAMES)
    record_cases(checkpoint, with_pictures([*ODD_SIZES, (72, 48)]))  # The last has whole windows only.
    record_counts(checkpoint, qwen2_vl_overrides(window_size=112), placeholder_counter(PICTURE))
