"""Write a tiny checkpoint in the published layout or in today's, and load it back."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from reference.cases import Json
from reference.families.kit.files import new_checkpoint, read_json, write_files
from reference.families.kit.weights import Tensors, random_weights, renamed


def publish(
    variant: str,
    files: Mapping[str, Json],
    *,
    renames: Mapping[str, str] | None = None,
    gains: Mapping[str, float] | None = None,
    seed: int = 0,
    rearrange: Callable[[Tensors], Tensors] | None = None,
) -> Path:
    """Writes `files` as they are, and random weights for their config.json in its `torch_dtype`, or bf16.

    `renames` turns the names that `transformers` uses in memory into the published ones. `gains` adds to
    `weights.GAINS`. `rearrange` gives the published tensors, where they differ by more than their names.
    """
    checkpoint = new_checkpoint(variant)
    write_files(checkpoint, files)
    weights = random_weights(new_model(checkpoint), seed, gains or {})
    if rearrange:
        weights = rearrange(weights)
    dtype = files["config.json"].get("torch_dtype", "bfloat16")
    save_weights(checkpoint / "model.safetensors", renamed(weights, renames or {}), dtype)
    return checkpoint


def resave(source: Path, dtype: str, **options: Any) -> Path:
    """The variant `<source>_resaved`, as `save_pretrained(**options)` writes it."""
    checkpoint = new_checkpoint(f"{source.parent.name}_resaved")
    load_model(source, dtype).save_pretrained(checkpoint, **options)
    transformers.AutoProcessor.from_pretrained(source).save_pretrained(checkpoint)
    # This puts the vocabulary on one line.
    write_files(checkpoint, {"tokenizer.json": read_json(checkpoint / "tokenizer.json")})
    return checkpoint


def save_weights(path: Path, weights: Tensors, dtype: str) -> None:
    stored = {name: tensor.to(getattr(torch, dtype)).contiguous() for name, tensor in weights.items()}
    save_file(stored, path, metadata={"format": "pt"})


def new_model(checkpoint: Path) -> Any:
    """The model of the checkpoint's config.json, without its weights."""
    config = transformers.AutoConfig.from_pretrained(checkpoint)
    return _model_class(checkpoint)(config).float()


def load_model(checkpoint: Path, dtype: str = "float32") -> Any:
    """Refuses a checkpoint whose tensors are not exactly the model's."""
    model, report = _model_class(checkpoint).from_pretrained(
        checkpoint, dtype=getattr(torch, dtype), output_loading_info=True
    )
    if any(report.values()):
        raise ValueError(f"{checkpoint} does not fit its model: {report}")
    return model.eval()


def _model_class(checkpoint: Path) -> Any:
    [architecture] = read_json(checkpoint / "config.json")["architectures"]
    return getattr(transformers, architecture)
