"""The layout of the random Qwen2-VL checkpoint. It is spelled out here, because `transformers` is slow to import."""

import json
import math
import shutil
from pathlib import Path

from bench.gpu.shapes import MERGE, PATCH, Shape
from reference.cases import Json
from reference.families.kit.files import FIXTURES, read_json, write_files

FIXTURE = FIXTURES / "qwen2_vl/checkpoint"
INDEX = "model.safetensors.index.json"  # It is written last, so it marks a whole checkpoint.
BYTES_PER_VALUE = 2
# A tensor that has one of these in its name gets a wider spread, by that factor.
GAINS = {"embed_tokens": 2, "q_proj": 1.4, "k_proj": 1.4, "qkv": 1.4}

Tensors = dict[str, list[int]]  # Each tensor's shape, by its published name.


def configuration(shape: Shape) -> Json:
    config: Json = read_json(FIXTURE / "config.json") | shape.decoder | {"max_position_embeddings": 32768}
    config["vision_config"] |= shape.tower
    config["vision_config"] |= {"patch_size": PATCH, "spatial_patch_size": PATCH, "hidden_size": config["hidden_size"]}
    return config


def write_settings(folder: Path, shape: Shape) -> None:
    """Everything but the weights: the fixture's tokenizer and template, with the real picture settings."""
    shutil.copytree(FIXTURE, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    pictures = read_json(FIXTURE / "preprocessor_config.json")
    pictures |= {"patch_size": PATCH, "min_pixels": 3136, "max_pixels": 12845056}
    write_files(folder, {"config.json": configuration(shape), "preprocessor_config.json": pictures})


def with_bias(name: str, *shape: int) -> Tensors:
    return {f"{name}.weight": list(shape), f"{name}.bias": [shape[0]]}


def key_width(config: Json) -> int:
    return int(config["hidden_size"] // config["num_attention_heads"] * config["num_key_value_heads"])


def decoder_layer(config: Json) -> Tensors:
    width = config["hidden_size"]
    inner = config["intermediate_size"]
    return {
        "input_layernorm.weight": [width],
        **with_bias("self_attn.q_proj", width, width),
        **with_bias("self_attn.k_proj", key_width(config), width),
        **with_bias("self_attn.v_proj", key_width(config), width),
        "self_attn.o_proj.weight": [width, width],
        "post_attention_layernorm.weight": [width],
        "mlp.gate_proj.weight": [inner, width],
        "mlp.up_proj.weight": [inner, width],
        "mlp.down_proj.weight": [width, inner],
    }


def tower_block(width: int) -> Tensors:
    return {
        **with_bias("norm1", width),
        **with_bias("attn.qkv", 3 * width, width),
        **with_bias("attn.proj", width, width),
        **with_bias("norm2", width),
        **with_bias("mlp.fc1", 4 * width, width),
        **with_bias("mlp.fc2", width, 4 * width),
    }


def repeated(prefix: str, count: int, layer: Tensors) -> Tensors:
    return {f"{prefix}.{number}.{name}": shape for number in range(count) for name, shape in layer.items()}


def tensors(config: Json) -> Tensors:
    tower = config["vision_config"]
    tower_width = tower["embed_dim"]
    merged_width = MERGE**2 * tower_width
    table = [config["vocab_size"], config["hidden_size"]]
    shapes = {
        "visual.patch_embed.proj.weight": [tower_width, tower["in_chans"], tower["temporal_patch_size"], PATCH, PATCH],
        **repeated("visual.blocks", tower["depth"], tower_block(tower_width)),
        **with_bias("visual.merger.ln_q", tower_width),
        **with_bias("visual.merger.mlp.0", merged_width, merged_width),
        **with_bias("visual.merger.mlp.2", config["hidden_size"], merged_width),
        "model.embed_tokens.weight": table,
        **repeated("model.layers", config["num_hidden_layers"], decoder_layer(config)),
        "model.norm.weight": [config["hidden_size"]],
    }
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = table
    return shapes


def header(shapes: Tensors) -> bytes:
    """All that comes before the data in a safetensors file of these tensors in bf16."""
    entries: Json = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, shape in shapes.items():
        end = start + BYTES_PER_VALUE * math.prod(shape)
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
        start = end
    encoded = json.dumps(entries).encode()
    encoded += b" " * (-len(encoded) % 8)
    return len(encoded).to_bytes(8, "little") + encoded


def mean_and_spread(name: str, shape: list[int]) -> tuple[float, float]:
    """With these, layers keep the size of their input, and attention scores and logits spread by about 2."""
    if len(shape) == 1:
        mean = 0 if name.endswith("bias") else 1
        return mean, 0.1
    gain = math.prod(factor for part, factor in GAINS.items() if part in name)
    inputs = shape[-1] if ".experts." in name else math.prod(shape[1:])
    return 0, gain / math.sqrt(inputs)


def step_bytes(config: Json, context: int) -> int:
    """What one decode step reads: the decoder's layers, its head, and the KV cache of `context` tokens."""
    layer = sum(math.prod(shape) for shape in decoder_layer(config).values())
    layer_cache = 2 * key_width(config) * context
    head = config["vocab_size"] * config["hidden_size"]
    return int(BYTES_PER_VALUE * (config["num_hidden_layers"] * (layer + layer_cache) + head))
