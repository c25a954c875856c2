"""Add a layer for multi-token prediction to a checkpoint, and record what `transformers` drafts with it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers.modeling_layers import MtpLayer

from reference.families.kit.answers import DECIMALS
from reference.families.kit.checkpoint import load_model, save_weights
from reference.families.kit.files import read_json, write_files
from reference.families.kit.weights import GAINS, random_parameters, renamed

TOKENS = 40
RECORDED_TOP = 3


def add_draft_layer(checkpoint: Path, like_layer: int, renames: Mapping[str, str], gains: Mapping[str, float]) -> None:
    """Its block is of the kind of the decoder's `like_layer`. `renames` turns `MtpLayer`'s names into the stored ones.

    Writes drafts.json beside the checkpoint. It has the likeliest drafts after each token of one text but the last.
    """
    model = load_model(checkpoint)
    decoder = model.get_decoder()
    layer = MtpLayer(decoder.config, type(decoder.layers[like_layer]), type(decoder.norm), like_layer)
    weights = random_parameters(layer, 0, [*GAINS.items(), *gains.items()])
    layer.load_state_dict({name: tensor.bfloat16().float() for name, tensor in weights.items()})

    longest = max((case["prompt_token_ids"] for case in read_json(checkpoint.parent / "cases.json")["cases"]), key=len)
    tokens = list(dict.fromkeys(longest))[:TOKENS]
    with torch.no_grad():
        top = _draft_logits(model, layer.eval(), torch.tensor([tokens])).log_softmax(-1).topk(RECORDED_TOP)
    drafts = [
        [[token, round(logprob, DECIMALS)] for token, logprob in zip(ids, logprobs, strict=True)]
        for ids, logprobs in zip(top.indices.tolist(), top.values.tolist(), strict=True)
    ]
    write_files(checkpoint.parent, {"drafts.json": {"tokens": tokens, "drafts": drafts}})

    file = checkpoint / "model.safetensors"
    stored = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_weights(file, stored | renamed(weights, renames), "bfloat16")


def _draft_logits(model: Any, layer: Any, tokens: torch.Tensor) -> Any:
    """As `MtpModel` does, it pairs each final state with the next token, at that token's position."""
    decoder = model.get_decoder()
    states = decoder(input_ids=tokens, use_cache=False).last_hidden_state[:, :-1]
    embeddings = decoder.embed_tokens(tokens[:, 1:])
    rows = embeddings.shape[1]
    positions = torch.arange(1, rows + 1)[None]
    angles = decoder.rotary_emb(embeddings, positions.expand(3, 1, rows))
    causal = torch.full((rows, rows), -torch.inf).triu(1)[None, None]
    return model.lm_head(layer(embeddings, states, angles, causal, positions, None))[0]
