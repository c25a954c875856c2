"""IDEFICS 1: a picture costs three tokens, and reaches the decoder through gated cross-attention.

It is published without a chat template. Prompts follow the model card:

    User: <text and pictures><end_of_utterance>\\nAssistant: <text><end_of_utterance>\\nUser: ...\\nAssistant:

The processor adds the BOS, and strips the spaces from both ends of each stretch of text between pictures.
"""

from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from reference.cases import Json, picture_of
from reference.families.kit.answers import record_cases
from reference.families.kit.checkpoint import publish
from reference.families.kit.conversations import with_pictures
from reference.families.kit.counts import Counter, record_counts
from reference.families.kit.settings import CLIP_COLOURS, DECODER, TOWER, without
from reference.families.kit.vocabulary import sentencepiece_style
from reference.oracle import Inputs, load_processor

SIDE = 20  # 5 by 5 patches.

# The gates are the tanh of these, and should be well open.
GAINS = {r"alpha_(cross_attn|dense)": 3.0}

IDEFICS_9B: dict[str, Json] = {
    "config.json": {
        "vision_config": {"image_size": 224, "patch_size": 14},
        "perceiver_config": {"resampler_n_latents": 64},
    },
    "preprocessor_config.json": {"image_size": 224},
}


def files() -> dict[str, Json]:
    added = ["<fake_token_around_image>", "<image>", "<end_of_utterance>"]
    vocabulary = sentencepiece_style("first", last=added)
    return {
        "config.json": {
            "architectures": ["IdeficsForVisionText2Text"],
            "model_type": "idefics",
            "torch_dtype": "bfloat16",
            **without(DECODER, "num_key_value_heads", "head_dim", "rope_theta", "max_position_embeddings"),
            "max_sequence_length": 2048,
            "num_hidden_layers": 4,
            "intermediate_size": 36,
            "cross_layer_interval": 2,
            "vocab_size": len(vocabulary) - len(added),
            "additional_vocab_size": len(added),
            "alpha_initializer": "zeros",
            "alpha_type": "float",
            "qk_layer_norms": True,
            "use_resampler": True,
            "perceiver_config": {
                "qk_layer_norms_perceiver": True,
                "resampler_depth": 2,
                "resampler_head_dim": 6,
                "resampler_n_heads": 3,
                "resampler_n_latents": 7,
            },
            "vision_config": without(TOWER, "hidden_size") | {"embed_dim": 24, "image_size": SIDE},
        },
        "generation_config.json": {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0},
        "preprocessor_config.json": {
            "image_processor_type": "IdeficsImageProcessor",
            "processor_class": "IdeficsProcessor",
            "image_num_channels": 3,
            "image_size": SIDE,
            **CLIP_COLOURS,
        },
        **vocabulary.llama_files(legacy=False, pad_token="<unk>", additional_special_tokens=added),
    }


def prepare(processor: Any, messages: list[Json]) -> Inputs:
    items: list[Any] = [""]  # It has text and pictures in turn, with text at both ends.
    for message in messages:
        items[-1] += f"{message['role'].capitalize()}: "
        for part in message["content"]:
            if part["type"] == "image":
                items += [picture_of(part), ""]
            else:
                items[-1] += part["text"]
        items[-1] += "<end_of_utterance>\n"
    items[-1] += "Assistant:"
    # Even an empty text would keep two adjacent pictures from sharing the wrapper between them.
    items = [item for item in items if item != ""]
    return dict(processor(text=[items], add_end_of_utterance_token=False))


def load_counter(checkpoint: Path) -> Counter:
    processor = load_processor(checkpoint)

    def count(image: Image.Image) -> int:
        _bos, *tokens = processor(text=[[image]])["input_ids"][0]
        return len(tokens)

    return count


def build() -> None:
    checkpoint = publish("idefics", files(), gains=GAINS)
    conversations = with_pictures([(257, 27)], system=False)
    record_cases(checkpoint, conversations, partial(prepare, load_processor(checkpoint)))
    record_counts(checkpoint, IDEFICS_9B, load_counter)
