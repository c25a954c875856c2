"""The tiny checkpoints in tests/fixtures, and ways to make altered copies of them."""

import json
import shutil

import numpy as np

from reference.server import ROOT
from reference.token_cases import TINY_PIXTRAL, tekken_for_tiny_pixtral
from tests.support.weights import tensors_of

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
FAMILIES = ROOT / "tests/fixtures/families"
TINY = FAMILIES / "idefics3/checkpoint"
QWEN = FAMILIES / "qwen2_vl/checkpoint"
VOCABULARY_TENSORS = ("tok_embeddings.weight", "embed_tokens.weight", "lm_head.weight")


def copy_of_tiny(folder, without=()):
    return shutil.copytree(TINY, folder / "checkpoint", ignore=shutil.ignore_patterns(*without))


def edit_json(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def merge_patch(original, patch):
    """Applies a JSON merge patch, in which None removes a key."""
    if not isinstance(patch, dict) or not isinstance(original, dict):
        return patch
    merged = dict(original)
    for key, value in patch.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = merge_patch(original.get(key), value)
    return merged


def patched(variant, folder, overrides):
    """Copies a family's checkpoint to `folder`. `overrides` has a merge patch for each JSON file that is to change."""
    shutil.copytree(FAMILIES / variant / "checkpoint", folder)
    for name, patch in overrides.items():
        file = folder / name
        original = json.loads(file.read_text()) if file.exists() else {}
        file.write_text(json.dumps(merge_patch(original, patch)))
    return folder


def widen_vocabulary(source, target, size):
    """Copies a bf16 safetensors file, with random rows added to its embedding and its head."""
    shutil.copyfile(source, target)
    with tensors_of(target.parent, target.name) as tensors:
        for name, (dtype, shape, values) in tensors.items():
            if name.endswith(VOCABULARY_TENSORS) or name == "output.weight":
                rows, width = shape
                known = np.frombuffer(values, "<u2")
                added = np.random.RandomState(0).choice(known, (size - rows) * width)
                tensors[name] = (dtype, [size, width], values + added.tobytes())


def real_vocabulary_pixtral(folder):
    """Writes the tiny Pixtral with the real one's vocabulary, and gives its tekken.json."""
    tekken = tekken_for_tiny_pixtral()
    weights = "consolidated.safetensors"
    size = tekken["config"]["default_vocab_size"]
    (folder / "tekken.json").write_text(json.dumps(tekken))
    shutil.copy(TINY_PIXTRAL / "params.json", folder)
    edit_json(folder / "params.json", lambda params: params.update(vocab_size=size))
    widen_vocabulary(TINY_PIXTRAL / weights, folder / weights, size)
    return tekken
