"""Copies of the tiny checkpoint whose tokenizers have the markers of other families."""

import shutil

from tests.support.checkpoints import TINY, edit_json, widen_vocabulary

FIRST_ADDED_ID = 409


def with_tokens(folder, ordinary=(), special=()):
    """Writes a copy that has these added tokens, and returns their ids by name."""
    shutil.copytree(TINY, folder, dirs_exist_ok=True)
    ids = {name: FIRST_ADDED_ID + index for index, name in enumerate(dict.fromkeys([*ordinary, *special]))}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [{"id": token, "content": name, "special": name in special} | flags for name, token in ids.items()]
    size = FIRST_ADDED_ID + len(ids)
    edit_json(folder / "tokenizer.json", lambda tokenizer: tokenizer["added_tokens"].extend(added))
    edit_json(folder / "config.json", lambda config: config["text_config"].update(vocab_size=size))
    widen_vocabulary(TINY / "model.safetensors", folder / "model.safetensors", size)
    return ids


def in_order(tokens):
    """The fields that make a model write these tokens, if its format allows them. Falling biases put them in order,
    and the repetition penalty lets each come once. None may be in the prompt."""
    biases = {str(token): 100 - 15 * index for index, token in enumerate(tokens)}
    return {"logit_bias": biases, "repetition_penalty": 1000}
