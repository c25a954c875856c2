"""InternVL 3.5 in its publisher's layout, on Qwen3 and on Qwen3 with experts.

The publisher's code is not run. `transformers` answers with the same weights in its own layout, to the prompt that the
publisher's `chat()` writes with the template `internvl2_5`, which InternVL 2.5 and 3 also have.
"""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch

from reference import oracle
from reference.cases import Json, picture_of
from reference.families import internvl
from reference.families.kit.answers import record_cases
from reference.families.kit.checkpoint import load_model, new_model, save_weights
from reference.families.kit.conversations import with_pictures
from reference.families.kit.counts import placeholder_counter, record_counts
from reference.families.kit.experts import EXPERT_GAINS, separate_experts
from reference.families.kit.files import new_checkpoint, read_json, write_files
from reference.families.kit.settings import TOWER, without
from reference.families.kit.weights import Tensors, random_weights, renamed

SYSTEM = "你是书生·万象，英文名是InternVL，是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"  # noqa: RUF001

PUBLISHER_NAMES = internvl.PUBLISHED_NAMES | {
    r"^vision_tower": "vision_model",
    r"cls_token": "class_embedding",
    r"position_embeddings": "position_embedding",
    r"patch_embeddings\.projection": "patch_embedding",
    r"encoder\.layer\.": "encoder.layers.",
    r"\.attention\.projection_layer": ".attn.proj",
    r"\.attention\.": ".attn.",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"lambda_": "ls",
    r"^multi_modal_projector\.layer_norm": "mlp1.0",
    r"^multi_modal_projector\.linear_1": "mlp1.1",
    r"^multi_modal_projector\.linear_2": "mlp1.3",
}

INTERNVL_3_5: Json = {
    "force_image_size": 448,
    "max_dynamic_patch": 12,
    "vision_config": {"image_size": 448, "patch_size": 14},
}


def publisher_config(equivalent: dict[str, Json], architecture: str) -> Json:
    tower = equivalent["config.json"]["vision_config"]
    return {
        "architectures": ["InternVLChatModel"],
        "model_type": "internvl_chat",
        "template": "internvl2_5",
        "downsample_ratio": 0.5,
        "ps_version": "v2",
        "select_layer": -1,
        "force_image_size": internvl.SIDE,
        "dynamic_image_size": True,
        "use_thumbnail": True,
        "min_dynamic_patch": 1,
        "max_dynamic_patch": equivalent["preprocessor_config.json"]["max_patches"],
        "llm_config": equivalent["config.json"]["text_config"] | {"architectures": [architecture]},
        "vision_config": {
            **TOWER,
            "model_type": "intern_vit_6b",
            "image_size": internvl.SIDE,
            "norm_type": tower["norm_type"],
            "layer_norm_eps": tower["layer_norm_eps"],
            "qkv_bias": tower["attention_bias"],
            "qk_normalization": tower["use_qk_norm"],
        },
    }


def publisher_weights(weights: Tensors) -> Tensors:
    """The tower's queries, keys and values are one layer there."""
    stored = renamed(separate_experts(weights), PUBLISHER_NAMES)
    for name in [name for name in stored if ".attn.q_proj" in name]:
        parts = [stored.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        stored[name.replace("q_proj", "qkv")] = torch.cat(parts)
    return stored


def prepare(processor: Any, messages: list[Json]) -> oracle.Inputs:
    """`chat()` takes strings, so a message becomes its placeholders and then its texts, one a line."""
    prompt = "" if messages[0]["role"] == "system" else f"<|im_start|>system\n{SYSTEM}<|im_end|>\n"
    pictures = []
    for message in messages:
        attached = [picture_of(part) for part in message["content"] if part["type"] == "image"]
        texts = [part["text"] for part in message["content"] if part["type"] == "text"]
        content = "\n".join([internvl.SLOT] * len(attached) + texts)
        prompt += f"<|im_start|>{message['role']}\n{content}<|im_end|>\n"
        pictures += attached
    return dict(processor(text=f"{prompt}<|im_start|>assistant\n", images=pictures or None, return_tensors="pt"))


def record(variant: str, files: dict[str, Json], architecture: str, seed: int) -> Path:
    checkpoint = new_checkpoint(variant)
    text_files = without(files, "preprocessor_config.json", "processor_config.json", "chat_template.json")
    write_files(checkpoint, text_files | {"config.json": publisher_config(files, architecture)})
    with tempfile.TemporaryDirectory() as folder:
        equivalent = Path(folder)
        write_files(equivalent, files)
        weights = random_weights(new_model(equivalent), seed, internvl.GAINS | EXPERT_GAINS)
        save_weights(equivalent / "model.safetensors", weights, "bfloat16")
        save_weights(checkpoint / "model.safetensors", publisher_weights(weights), "bfloat16")
        processor = oracle.load_processor(equivalent)
        record_cases(checkpoint, with_pictures(), partial(prepare, processor), load_model(equivalent))
    return checkpoint


def record_real_counts(checkpoint: Path, files: dict[str, Json]) -> None:
    """The processor of `transformers` counts, with the sizes that the publisher's config.json gives."""

    def load_counter(patched: Path) -> Any:
        config = read_json(patched / "config.json")
        side = config["force_image_size"]
        tokens = (side // config["vision_config"]["patch_size"] // 2) ** 2
        sizes = {"size": {"height": side, "width": side}, "max_patches": config["max_dynamic_patch"]}
        write_files(patched, files)
        write_files(patched, {"preprocessor_config.json": files["preprocessor_config.json"] | sizes})
        write_files(patched, {"processor_config.json": files["processor_config.json"] | {"image_seq_length": tokens}})
        return placeholder_counter(internvl.SLOT)(patched)

    record_counts(checkpoint, {"config.json": INTERNVL_3_5}, load_counter)


def build() -> None:
    dense = internvl.files(internvl.QWEN3, internvl.LARGE_TOWER)
    record_real_counts(record("internvl3_5", dense, "Qwen3ForCausalLM", seed=0), dense)
    with_experts = internvl.files(internvl.QWEN3_MOE, internvl.SMALL_TOWER)
    record("internvl3_5_moe", with_experts, "Qwen3MoeForCausalLM", seed=0)
