"""Chameleon: a picture becomes VQ codes, which are tokens that the model may read and never write.

It is published without a chat template. A prompt is all parts of all turns in order, with nothing between them and
`<image>` for a picture. The processor puts the BOS before it and the separator after it.
"""

from functools import partial
from typing import Any

import torch
from tokenizers import pre_tokenizers

from reference.cases import Json, picture_of
from reference.families.kit.answers import record_cases
from reference.families.kit.checkpoint import load_model, publish
from reference.families.kit.conversations import with_pictures
from reference.families.kit.counts import placeholder_counter, record_counts
from reference.families.kit.settings import DECODER, LANCZOS, PIXEL_STEPS, without
from reference.families.kit.vocabulary import byte_level
from reference.oracle import Inputs, load_processor

SIDE = 14  # Halved once, to 7 by 7 codes.
CODES = 48
SEPARATOR = "<reserved08706>"
# The nearest code must lead the next by this much in squared distance. Rounding in f32 moves those by about 1e-6.
LEAST_CODE_LEAD = 2e-4


def sizes(side: int) -> Json:
    return {"size": {"shortest_edge": side}, "crop_size": {"height": side, "width": side}}


CHAMELEON_7B: dict[str, Json] = {
    "config.json": {"vq_config": {"resolution": 512, "channel_multiplier": [1, 1, 2, 2, 4]}},
    "preprocessor_config.json": sizes(512),
    "processor_config.json": {"image_seq_length": 1024},
}


def code_token(code: int) -> str:
    """The digits 0 to 9 are spelt A to J."""
    return "IMGIMG" + "".join("ABCDEFGHIJ"[int(digit)] for digit in str(code)) + "Z"


def files() -> dict[str, Json]:
    # They are out of order, so that a code's token has to be found by its name.
    codes = [code_token(index * 7 % CODES) for index in range(CODES)]
    vocabulary = byte_level(
        pre_tokenizers.Sequence(
            [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
        ),
        first=["<s>", "<pad>", "</s>", "<unk>", *codes, "<eoss>", "<racm3:break>", SEPARATOR, "<image>"],
        bos="<s>",
        merge_count=80,
    )
    return {
        "config.json": {
            "architectures": ["ChameleonForConditionalGeneration"],
            "model_type": "chameleon",
            "torch_dtype": "bfloat16",
            **without(DECODER, "head_dim"),
            "intermediate_size": 52,
            "vocab_size": len(vocabulary),
            "swin_norm": False,
            "vocabulary_map": dict(sorted(vocabulary.tokenizer.get_vocab().items())),
            # Its norms have 32 groups. This is the smallest encoder that changes width and has groups of two channels.
            "vq_config": {
                "model_type": "chameleon_vqgan",
                "resolution": SIDE,
                "base_channels": 32,
                "channel_multiplier": [2, 1],
                "num_res_blocks": 1,
                "latent_channels": 12,
                "embed_dim": 10,
                "num_embeddings": CODES,
            },
        },
        "generation_config.json": {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1},
        "preprocessor_config.json": {
            "image_processor_type": "ChameleonImageProcessor",
            "processor_class": "ChameleonProcessor",
            "do_center_crop": True,
            "do_convert_rgb": True,
            "resample": LANCZOS,
            **sizes(SIDE),
            **PIXEL_STEPS,
            "rescale_factor": 0.0078,
            "image_mean": [1.0, 1.0, 1.0],
            "image_std": [1.0, 1.0, 1.0],
        },
        "processor_config.json": {
            "processor_class": "ChameleonProcessor",
            "image_seq_length": (SIDE // 2) ** 2,
            "image_token": "<image>",
        },
        **vocabulary.files(
            "LlamaTokenizerFast",
            bos_token="<s>",
            eos_token="</s>",
            pad_token="<pad>",
            unk_token="<unk>",
            sep_token=SEPARATOR,
        ),
    }


def prepare(processor: Any, messages: list[Json]) -> Inputs:
    parts = [part for message in messages for part in message["content"]]
    text = "".join("<image>" if part["type"] == "image" else part["text"] for part in parts)
    pictures = [picture_of(part) for part in parts if part["type"] == "image"]
    return dict(processor(text=text, images=pictures or None))


def code_lead(model: Any, inputs: Inputs) -> float:
    """The narrowest win of one code over another, among all places in the pictures."""
    vq = model.model.vqmodel
    with torch.inference_mode():
        encoded = vq.quant_conv(vq.encoder(inputs["pixel_values"]))
        latents = encoded.movedim(1, -1).flatten(0, 2)  # [places, width]
        distances = torch.cdist(latents.double(), vq.quantize.embedding.weight.double()).square()
        nearest_two = distances.topk(2, largest=False).values
        return float(nearest_two.diff().min())


def build() -> None:
    checkpoint = publish("chameleon", files())
    model = load_model(checkpoint)
    to_inputs = partial(prepare, load_processor(checkpoint))
    conversations = with_pictures([(257, 27)], system=False)
    for name, messages in conversations.items():
        inputs = to_inputs(messages)
        if "pixel_values" in inputs and code_lead(model, inputs) < LEAST_CODE_LEAD:
            raise ValueError(f"{name!r} has a near-tie between two codes: give the checkpoint another seed")
    record_cases(checkpoint, conversations, to_inputs, model)
    record_counts(checkpoint, CHAMELEON_7B, placeholder_counter("<image>", return_for_text_completion=True))
