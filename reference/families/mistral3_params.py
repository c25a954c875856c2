"""Ministral 3 in Mistral's own layout, recorded as `pixtral_mistral` is."""

import tempfile
from functools import partial
from pathlib import Path

from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from reference.cases import Json
from reference.families.kit.answers import record_cases
from reference.families.kit.checkpoint import load_model, new_model, save_weights
from reference.families.kit.counts import record_counts
from reference.families.kit.files import new_checkpoint, write_files
from reference.families.kit.tekken import later_tekken_file
from reference.families.kit.weights import random_weights, renamed
from reference.families.mistral3 import SIDE, YARN, conversations, ministral_decoder, model_config
from reference.families.mistral3_tekken import IMAGE, REAL_TEKKEN
from reference.families.pixtral_mistral import (
    DECODER_KEYS,
    MISTRAL_NAMES,
    VISION_ENCODER,
    VOCAB_SIZE,
    converted,
    load_counter,
    prepare,
)

MERGER_NAMES = {
    r"^model\.multi_modal_projector\.norm": "pre_mm_projector_norm",
    r"^model\.multi_modal_projector\.patch_merger": "patch_merger",
}
# The merger's norm has this epsilon in Mistral's code, and the decoder's in `transformers`.
DECODER = ministral_decoder(VOCAB_SIZE) | {"rms_norm_eps": 1e-5}

MINISTRAL_3: dict[str, Json] = {
    "params.json": {"vision_encoder": {"image_size": 1540, "max_image_size": 1540, "patch_size": 14}},
    "tekken.json": REAL_TEKKEN,
}


def params() -> Json:
    trained_length = {"original_max_position_embeddings": YARN["original_max_position_embeddings"]}
    ramp = {"beta": YARN["beta_fast"], "alpha": YARN["beta_slow"]}
    return {key: (DECODER | YARN)[name] for key, name in DECODER_KEYS.items()} | {
        "tied_embeddings": True,
        "yarn": trained_length | ramp | {"factor": YARN["factor"], "apply_scale": False},
        "llama_4_scaling": trained_length | {"beta": YARN["llama_4_scaling_beta"]},
        "kv_lora_rank": None,
        "vision_encoder": {
            **VISION_ENCODER,
            "image_size": SIDE,
            "max_image_size": SIDE,
            "mm_projector_id": "patch_merge",
            "spatial_merge_size": 2,
            "add_pre_mm_projector_layer_norm": True,
            "adapter_bias": False,
        },
    }


def build() -> None:
    checkpoint = new_checkpoint("mistral3_params")
    write_files(checkpoint, {"params.json": params(), "tekken.json": later_tekken_file("v13", VOCAB_SIZE, IMAGE)})
    with tempfile.TemporaryDirectory() as folder:
        equivalent = Path(folder)
        write_files(equivalent, {"config.json": model_config(DECODER)})
        blank = new_model(equivalent)
        weights = renamed(random_weights(blank, seed=0, gains={}), MISTRAL_NAMES)
        save_weights(checkpoint / "consolidated.safetensors", renamed(weights, MERGER_NAMES), "bfloat16")
        save_weights(equivalent / "model.safetensors", converted(weights, blank), "bfloat16")
        tokenizer = MistralTokenizer.from_file(checkpoint / "tekken.json")
        record_cases(checkpoint, conversations(), partial(prepare, tokenizer), load_model(equivalent))
    record_counts(checkpoint, MINISTRAL_3, load_counter)
