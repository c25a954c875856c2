"""Qwen3.5: Gated DeltaNet in most layers, and gated attention that rotates a part of each head in the others."""

from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

from reference.cases import Json
from reference.families import qwen3_vl
from reference.families.kit.answers import record_cases
from reference.families.kit.checkpoint import publish, resave
from reference.families.kit.conversations import for_resaved, with_pictures
from reference.families.kit.counts import placeholder_counter, record_counts
from reference.families.kit.drafts import add_draft_layer
from reference.families.kit.qwen import PICTURE, picture_ids, qwen_vocabulary, template, text_files, text_ids
from reference.families.kit.settings import DECODER, without
from reference.families.kit.vocabulary import Vocabulary

# Some heads forget within a token, and others remember the whole prompt.
GAINS = {r"A_log": 9.0, r"dt_bias": 2.0}
DRAFT_NAMES = {
    r"^": "mtp.",
    r"mtp_block\.": "layers.0.",
    r"\.enorm\.": ".pre_fc_norm_embedding.",
    r"\.hnorm\.": ".pre_fc_norm_hidden.",
    r"\.eh_proj\.": ".fc.",
    r"\.post_norm\.": ".norm.",
}


def decoder_settings(vocabulary: Vocabulary) -> Json:
    return {
        **without(DECODER, "rope_theta"),
        **text_ids(vocabulary),
        "model_type": "qwen3_5_text",
        "dtype": "bfloat16",
        "attn_output_gate": True,
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
        "intermediate_size": 52,
        "head_dim": 28,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 10,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_value_head_dim": 14,
        "mtp_num_hidden_layers": 1,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": DECODER["rope_theta"],
            "partial_rotary_factor": 0.5,
            "mrope_interleaved": True,
            "mrope_section": [3, 2, 2],
        },
    }


def files() -> dict[str, Json]:
    vocabulary = qwen_vocabulary(PRETOKENIZE_REGEX)
    chat_template = template(default_system=False, parts=True)
    qwen3_vl_files = qwen3_vl.files()
    tower = qwen3_vl_files["config.json"]["vision_config"]
    return {
        "config.json": {
            "architectures": ["Qwen3_5ForConditionalGeneration"],
            "model_type": "qwen3_5",
            "tie_word_embeddings": True,
            **picture_ids(vocabulary),
            "text_config": decoder_settings(vocabulary) | {"tie_word_embeddings": True},
            "vision_config": tower | {"model_type": "qwen3_5", "depth": 2, "deepstack_visual_indexes": []},
        },
        "preprocessor_config.json": qwen3_vl_files["preprocessor_config.json"],
        "chat_template.json": {"chat_template": chat_template},
        **text_files(vocabulary, chat_template),
    }


def build() -> None:
    checkpoint = publish("qwen3_5", files(), gains=GAINS, seed=1)
    record_cases(checkpoint, with_pictures([(257, 27), (342, 304)]))
    record_counts(checkpoint, qwen3_vl.QWEN3_VL_4B, placeholder_counter(PICTURE))
    record_cases(resave(checkpoint, "bfloat16"), for_resaved())
    add_draft_layer(checkpoint, 1, DRAFT_NAMES, {})
