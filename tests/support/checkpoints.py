"""The tiny checkpoints in tests/fixtures, and ways to make altered copies of them."""

import json
import shutil

import numpy as np

from reference.server import ROOT
from reference.token_cases import TINY_PIXTRAL, tekken_for_tiny_pixtral

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
FAMILIES = ROOT / "tests/fixtures/families"
TINY = FAMILIES / "idefics3/checkpoint"
QWEN = FAMILIES / "qwen2_vl/checkpoint"


def copy_of_tiny(folder, without=()):
    return shutil.copytree(TINY, folder / "checkpoint", ignore=shutil.ignore_patterns(*without))


def edit_json(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def merge_patch(original, patch):
    if not isinstance(patch, dict) or not isinstance(original, dict):
        return patch
    merged = original | {key: merge_patch(original.get(key), value) for key, value in patch.items()}
    return {key: value for key, value in merged.items() if patch.get(key, key) is not None}


def patched(variant, folder, overrides):
    shutil.copytree(FAMILIES / variant / "checkpoint", folder)
    for name, patch in overrides.items():
        (folder / name).write_text(json.dumps(merge_patch(json.loads((folder / name).read_text()), patch)))
    return folder


def widen_vocabulary(source, target, size):
    """Copies a bf16 safetensors file, with random rows added to its embedding and its head."""
    content = source.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    header, data = json.loads(content[8:start]), b""
    header.pop("__metadata__", None)
    for name, tensor in header.items():
        first, last = tensor["data_offsets"]
        values = content[start + first : start + last]
        if name.endswith(("tok_embeddings.weight", "embed_tokens.weight", "lm_head.weight")) or name == "output.weight":
            rows, width = tensor["shape"]
            values += np.random.RandomState(0).choice(np.frombuffer(values, "<u2"), (size - rows) * width).tobytes()
            tensor["shape"] = [size, width]
        tensor["data_offsets"] = [len(data), len(data) + len(values)]
        data += values
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    target.write_bytes(len(text).to_bytes(8, "little") + text + data)


def real_vocabulary_pixtral(folder):
    """Writes the tiny Pixtral with the real one's vocabulary, and gives its tekken.json."""
    tekken, weights = tekken_for_tiny_pixtral(), "consolidated.safetensors"
    size = tekken["config"]["default_vocab_size"]
    (folder / "tekken.json").write_text(json.dumps(tekken))
    shutil.copy(TINY_PIXTRAL / "params.json", folder)
    edit_json(folder / "params.json", lambda params: params.update(vocab_size=size))
    widen_vocabulary(TINY_PIXTRAL / weights, folder / weights, size)
    return tekken
