"""Gemma 4's small models: per-layer embeddings, layers that share keys, and a tower whose linear layers are clipped."""

import zlib

import numpy as np
import torch

from reference.cases import Json
from reference.families.kit.answers import record_cases
from reference.families.kit.checkpoint import publish, resave
from reference.families.kit.conversations import for_resaved, with_pictures
from reference.families.kit.counts import placeholder_counter, record_counts
from reference.families.kit.settings import BICUBIC, DECODER, TOWER, without
from reference.families.kit.vocabulary import Vocabulary, sentencepiece_style
from reference.families.kit.weights import Tensors

MEDIA_TOKENS = {
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "image_token": "<|image|>",
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
    "audio_token": "<|audio|>",
}
TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}<|turn>{{ 'model' if turn.role == 'assistant' else turn.role }}\n"
    "{% if turn.content is string %}{{ turn.content | trim }}{% else %}{% for part in turn.content %}"
    "{{ '<|image|>' if part.type == 'image' else part.text | trim }}{% endfor %}{% endif %}<turn|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn>model\n{% endif %}"
)

# The decoder multiplies embeddings by the root of its width, and they would drown what the layers add.
GAINS = {r"embed_tokens": 0.6, r"position_embedding_table": 30.0}

GEMMA_4_E2B: dict[str, Json] = {
    "config.json": {"vision_config": {"patch_size": 16, "position_embedding_size": 10240}},
    "processor_config.json": {"image_processor": {"patch_size": 16, "max_soft_tokens": 280}},
}


def gemma4_vocabulary() -> Vocabulary:
    first = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<|turn>", "<turn|>"]
    last = [*MEDIA_TOKENS.values(), "<|video|>"]
    return sentencepiece_style("never", first=first, last=last, bos="<bos>", newline_tokens=True)


def decoder_settings(vocabulary: Vocabulary) -> Json:
    sliding, full = "sliding_attention", "full_attention"
    return without(DECODER, "rope_theta") | {
        "model_type": "gemma4_text",
        "vocab_size": len(vocabulary),
        "vocab_size_per_layer_input": len(vocabulary),
        "hidden_size_per_layer_input": 6,
        "intermediate_size": 28,
        "num_hidden_layers": 5,
        "layer_types": [sliding, full, sliding, sliding, full],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "global_head_dim": 20,
        "final_logit_softcapping": 7.0,
        "sliding_window": 53,  # It is shorter than a picture, as the real one is at the largest budget.
        "rope_parameters": {
            full: {"rope_type": "proportional", "partial_rotary_factor": 0.4, "rope_theta": 900.0},
            sliding: {"rope_type": "default", "rope_theta": 300.0},
        },
    }


def text_files(vocabulary: Vocabulary) -> dict[str, Json]:
    stops = [vocabulary["<eos>"], vocabulary["<turn|>"]]
    roles = {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "pad", "unk")}
    return {
        "generation_config.json": {"bos_token_id": 2, "eos_token_id": stops, "pad_token_id": 0},
        **vocabulary.files("GemmaTokenizer", chat_template=TEMPLATE, **roles, **MEDIA_TOKENS),
    }


def files() -> dict[str, Json]:
    vocabulary = gemma4_vocabulary()
    return {
        "config.json": {
            "architectures": ["Gemma4ForConditionalGeneration"],
            "model_type": "gemma4",
            "dtype": "bfloat16",
            **{f"{name}_id": vocabulary[token] for name, token in MEDIA_TOKENS.items()},
            "video_token_id": vocabulary["<|video|>"],
            "audio_config": None,
            "text_config": decoder_settings(vocabulary),
            "vision_config": {
                **TOWER,
                "model_type": "gemma4_vision",
                "num_key_value_heads": 2,
                "head_dim": 16,
                "rms_norm_eps": 0.004,
                "position_embedding_size": 210,
                "rope_parameters": {"rope_type": "default", "rope_theta": 70.0},
                "use_clipped_linears": True,
            },
        },
        "processor_config.json": {
            "processor_class": "Gemma4Processor",
            "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
            "video_processor": {"video_processor_type": "Gemma4VideoProcessor"},
            "image_processor": {
                "image_processor_type": "Gemma4ImageProcessor",
                "do_normalize": False,
                "max_soft_tokens": 70,
                "patch_size": 4,
                "pooling_kernel_size": 3,
                "resample": BICUBIC,
            },
        },
        "chat_template.json": {"chat_template": TEMPLATE},
        **text_files(vocabulary),
    }


def uniform(name: str, low: float, high: float, *shape: int) -> Tensors:
    random = np.random.RandomState(zlib.crc32(name.encode()))
    return {name: torch.tensor(random.uniform(low, high, shape))}


def with_layer_scalars(weights: Tensors) -> Tensors:
    """Adds these buffers. It also shortens the queries, since scores that nothing scales would magnify rounding."""
    stored = dict(weights)
    for name in weights:
        if name.endswith(".q_norm.weight"):
            stored[name] = 0.5 * weights[name]
        if name.endswith(".input_layernorm.weight") and "vision_tower" not in name:
            stored |= uniform(name.replace("input_layernorm.weight", "layer_scalar"), 0.6, 1.1, 1)
    return stored


def as_published(weights: Tensors) -> Tensors:
    """Adds the buffers, and the key projections that the layers which share keys ship and never use."""
    stored = with_layer_scalars(weights)
    for name in weights:
        if name.endswith(".linear.weight"):
            scope = name.removesuffix(".linear.weight")
            for side in ["input", "output"]:
                stored |= uniform(f"{scope}.{side}_min", -2.0, -1.0) | uniform(f"{scope}.{side}_max", 1.0, 2.0)
    return stored | uniform("model.language_model.layers.3.self_attn.k_proj.weight", -1, 1, 24, 40)


def build() -> None:
    checkpoint = publish("gemma4", files(), gains=GAINS, seed=1, rearrange=as_published)
    record_cases(checkpoint, with_pictures([(257, 27), (900, 7)]))
    record_counts(checkpoint, GEMMA_4_E2B, placeholder_counter("<|image|>"))
    record_cases(resave(checkpoint, "bfloat16"), for_resaved())
