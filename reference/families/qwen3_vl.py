"""Qwen3-VL: interpolated position embeddings, features added at several depths, and interleaved rotary axes."""

from reference.cases import Json
from reference.families.kit.answers import record_cases
from reference.families.kit.checkpoint import publish
from reference.families.kit.conversations import with_pictures
from reference.families.kit.counts import placeholder_counter, record_counts
from reference.families.kit.qwen import PICTURE, picture_ids, qwen_vocabulary, template, text_files, text_ids
from reference.families.kit.settings import DECODER, SIGLIP_COLOURS

QWEN3_VL_4B: dict[str, Json] = {
    "config.json": {"vision_config": {"patch_size": 16, "num_position_embeddings": 2304}},
    "preprocessor_config.json": {"patch_size": 16, "size": {"shortest_edge": 65536, "longest_edge": 16777216}},
}


def files() -> dict[str, Json]:
    vocabulary = qwen_vocabulary()
    chat_template = template(default_system=False, parts=True)
    return {
        "config.json": {
            "architectures": ["Qwen3VLForConditionalGeneration"],
            "model_type": "qwen3_vl",
            "tie_word_embeddings": True,
            **picture_ids(vocabulary),
            "text_config": {
                **DECODER,
                **text_ids(vocabulary),
                "model_type": "qwen3_vl_text",
                "dtype": "bfloat16",
                "num_hidden_layers": 3,  # Only two of them take features.
                "intermediate_size": 52,
                "head_dim": 20,
                "tie_word_embeddings": True,
                # Interleaving would give the second axis three of the ten pairs. It gets two, as its section says.
                "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [5, 2, 3]},
            },
            "vision_config": {
                "model_type": "qwen3_vl",
                "depth": 3,
                "deepstack_visual_indexes": [0, 1],
                "hidden_act": "gelu_pytorch_tanh",
                "hidden_size": 24,
                "intermediate_size": 36,
                "num_heads": 2,
                "num_position_embeddings": 49,
                "out_hidden_size": 40,
                "patch_size": 4,
                "spatial_merge_size": 2,
                "temporal_patch_size": 2,
            },
        },
        "preprocessor_config.json": {
            "image_processor_type": "Qwen2VLImageProcessorFast",
            "processor_class": "Qwen3VLProcessor",
            "size": {"shortest_edge": 4 * 8 * 8, "longest_edge": 60 * 8 * 8},  # These are areas, not edges.
            "patch_size": 4,
            "temporal_patch_size": 2,
            "merge_size": 2,
            **SIGLIP_COLOURS,
        },
        "chat_template.json": {"chat_template": chat_template},
        **text_files(vocabulary, chat_template),
    }


def build() -> None:
    checkpoint = publish("qwen3_vl", files())
    record_cases(checkpoint, with_pictures([(257, 27), (75, 7), (20, 36), (342, 304)]))
    record_counts(checkpoint, QWEN3_VL_4B, placeholder_counter(PICTURE))
