"""Qwen2-VL: pictures at their own size, merged 2 by 2, and positions with three axes."""

from reference.cases import Json
from reference.families.kit.answers import record_cases
from reference.families.kit.checkpoint import publish, resave
from reference.families.kit.conversations import for_resaved, with_pictures
from reference.families.kit.counts import placeholder_counter, record_counts
from reference.families.kit.qwen import PICTURE
from reference.families.kit.qwen2_vision import ODD_SIZES, PATCHES, PUBLISHED_NAMES, qwen2_vl_files, qwen2_vl_overrides

CONFIG: Json = {
    "model_type": "qwen2_vl",
    "tie_word_embeddings": True,
    # Here `hidden_size` is the merger's output. `mlp_ratio` and `hidden_act` are left to their defaults.
    "vision_config": {"depth": 2, "embed_dim": 24, "num_heads": 2, "in_chans": 3, "hidden_size": 48, **PATCHES},
}


def build() -> None:
    files = qwen2_vl_files("Qwen2VLForConditionalGeneration", "Qwen2VLProcessor", CONFIG)
    checkpoint = publish("qwen2_vl", files, renames=PUBLISHED_NAMES)
    record_cases(checkpoint, with_pictures(ODD_SIZES))
    record_counts(checkpoint, qwen2_vl_overrides(), placeholder_counter(PICTURE))
    record_cases(resave(checkpoint, "bfloat16", save_original_format=False, max_shard_size="80KB"), for_resaved())
