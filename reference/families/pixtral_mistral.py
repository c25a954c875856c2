"""Pixtral in Mistral's own layout. Needs OpenCV, with which `mistral-common` resizes.

Prompt tokens and pixels come from `mistral-common`. Logits come from `transformers`, once the written weights have
been converted to its names and its order of rotary pairs.
"""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from mistral_common.protocol.instruct.chunk import ImageChunk
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from PIL import Image
from safetensors.torch import load_file

from reference.cases import Json, image, request_messages
from reference.families.kit.answers import record_cases
from reference.families.kit.checkpoint import load_model, new_model, save_weights
from reference.families.kit.conversations import SYSTEM, Conversations, turn, with_pictures
from reference.families.kit.counts import Counter, record_counts
from reference.families.kit.files import new_checkpoint, read_json, write_files
from reference.families.kit.settings import DECODER, TOWER
from reference.families.kit.tekken import tekken_file
from reference.families.kit.weights import Tensors, random_weights, renamed
from reference.families.pixtral import SIDE, model_config
from reference.oracle import Inputs

VOCAB_SIZE = 380

# Each key of params.json, with its name in config.json.
DECODER_KEYS = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "head_dim": "head_dim",
    "hidden_dim": "intermediate_size",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "rope_theta": "rope_theta",
    "norm_eps": "rms_norm_eps",
    "vocab_size": "vocab_size",
    "max_position_embeddings": "max_position_embeddings",
}
VISION_ENCODER = TOWER | {
    "num_channels": 3,
    "image_size": SIDE,
    "rope_theta": 50.0,
    "image_token_id": 10,
    "image_break_token_id": 12,
    "image_end_token_id": 13,
}

MISTRAL_NAMES = {
    r"^model\.language_model\.embed_tokens": "tok_embeddings",
    r"^model\.language_model\.": "",
    r"^lm_head": "output",
    r"^model\.vision_tower": "vision_encoder",
    r"^model\.multi_modal_projector\.linear_1": "vision_language_adapter.w_in",
    r"^model\.multi_modal_projector\.linear_2": "vision_language_adapter.w_out",
    r"(?:self_attn|attention)\.([qkvo])_proj": r"attention.w\1",
    r"(mlp|feed_forward)\.gate_proj": "feed_forward.w1",
    r"(mlp|feed_forward)\.down_proj": "feed_forward.w2",
    r"(mlp|feed_forward)\.up_proj": "feed_forward.w3",
    r"input_layernorm": "attention_norm",
    r"post_attention_layernorm": "ffn_norm",
}

PIXTRAL_12B: dict[str, Json] = {
    "params.json": {"vision_encoder": {"image_size": 1024, "patch_size": 16}},
    "tekken.json": {"multimodal": {"image_patch_size": 16, "max_image_size": 1024}},
}


def equivalent_config(params: Json) -> Json:
    decoder = {name: params[key] for key, name in DECODER_KEYS.items()}
    tower = {key: value for key, value in params["vision_encoder"].items() if "token" not in key}
    return model_config(decoder, tower)


def converted(stored: Tensors, model: Any) -> Tensors:
    """Mistral's rotary pairs are rows 2i and 2i + 1 of a head. Those of `transformers` are rows half a head apart."""
    names = renamed({name: name for name, _ in model.named_parameters()}, MISTRAL_NAMES)
    weights = {names[name]: tensor for name, tensor in stored.items()}
    for name, tensor in weights.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            config = model.config.vision_config if "vision_tower" in name else model.config.text_config
            by_pair = tensor.unflatten(0, (-1, config.head_dim // 2, 2))  # [heads, pairs, 2, inputs]
            weights[name] = by_pair.transpose(1, 2).flatten(0, 2)
    return weights


def prepare(tokenizer: Any, messages: list[Json]) -> Inputs:
    encoded = tokenizer.encode_chat_completion(ChatCompletionRequest(messages=request_messages(messages)))
    ids = torch.tensor([encoded.tokens])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if not encoded.images:
        return inputs
    # The model takes the pictures padded to one size, and crops each again.
    sizes = torch.tensor([pixels.shape[1:] for pixels in encoded.images])
    padded = torch.zeros(len(sizes), 3, *sizes.amax(0).tolist())
    for target, pixels in zip(padded, encoded.images, strict=True):
        target[:, : pixels.shape[1], : pixels.shape[2]] = torch.from_numpy(pixels)
    return inputs | {"pixel_values": padded, "image_sizes": sizes}


def load_counter(checkpoint: Path) -> Counter:
    encode = MistralTokenizer.from_file(checkpoint / "tekken.json").instruct_tokenizer.image_encoder

    def count(picture: Image.Image) -> int:
        try:
            return len(encode(ImageChunk(image=picture)).tokens)
        except AssertionError as error:
            raise ValueError("a side shrinks to nothing") from error

    return count


def conversations() -> Conversations:
    # 100x47 shrinks to a height of 16.9, which is 4 rows when rounded down and 5 when rounded to nearest.
    return with_pictures([(257, 27), (100, 47), (21, 10), (24, 16)]) | {
        "system message and a second turn": [
            turn("system", SYSTEM),
            turn("user", "What is in the picture?", image(30, 60, 45)),
            turn("assistant", "A red box. "),
            turn("user", "Why?"),
        ],
        "neighbouring texts and turns": [
            turn("user", "Here is the list", "of the boxes."),
            turn("user", image(31, 30, 52), "Which is blue?"),
        ],
    }


def build() -> None:
    checkpoint = new_checkpoint("pixtral_mistral")
    decoder = DECODER | {"vocab_size": VOCAB_SIZE}
    params = {key: decoder[name] for key, name in DECODER_KEYS.items()} | {"vision_encoder": VISION_ENCODER}
    write_files(checkpoint, {"params.json": params, "tekken.json": tekken_file(VOCAB_SIZE, TOWER["patch_size"], SIDE)})
    with tempfile.TemporaryDirectory() as folder:
        equivalent = Path(folder)
        write_files(equivalent, {"config.json": equivalent_config(read_json(checkpoint / "params.json"))})
        blank = new_model(equivalent)
        consolidated = checkpoint / "consolidated.safetensors"
        weights = random_weights(blank, seed=3, gains={})
        save_weights(consolidated, renamed(weights, MISTRAL_NAMES), "bfloat16")
        stored = load_file(consolidated)
        save_weights(equivalent / "model.safetensors", converted(stored, blank), "bfloat16")
        tokenizer = MistralTokenizer.from_file(checkpoint / "tekken.json")
        record_cases(checkpoint, conversations(), partial(prepare, tokenizer), load_model(equivalent))
    record_counts(checkpoint, PIXTRAL_12B, load_counter)
