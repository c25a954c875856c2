"""Record counts.json: what a picture costs in the prompt at the real checkpoint's settings.

overrides   for each file of the tiny checkpoint, a JSON merge patch that puts those settings in place
sizes       [width, height, tokens], where tokens is the length of the expanded placeholder, without a BOS
"""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image
from transformers import image_processing_backends

from reference.cases import Json
from reference.families.kit.conversations import Size
from reference.families.kit.files import compact, read_json, write_files
from reference.oracle import load_processor

# Gives a picture's tokens, and raises ValueError or ZeroDivisionError for one that the reference refuses.
Counter = Callable[[Image.Image], int]

SIZE_COUNT = 500
LONGEST_SIDE = 4000
NAMED_SIZES = [(257, 27), (161, 184), (184, 161), (342, 304), (304, 342), (1024, 768), (4000, 3000), (1, 1)]


def placeholder_counter(placeholder: str, **options: Any) -> Callable[[Path], Counter]:
    """Counts by handing a checkpoint's processor `placeholder`, the picture and `options`."""

    def load(checkpoint: Path) -> Counter:
        process = partial(load_processor(checkpoint), text=placeholder, add_special_tokens=False, **options)
        return lambda picture: len(process(images=[picture])["input_ids"][0])

    return load


def apply_overrides(checkpoint: Path, overrides: Mapping[str, Json]) -> None:
    for name, patch in overrides.items():
        original = read_json(checkpoint / name) if (checkpoint / name).exists() else {}
        write_files(checkpoint, {name: _merged(original, patch)})


def record_counts(checkpoint: Path, overrides: Mapping[str, Json], load_counter: Callable[[Path], Counter]) -> None:
    """Writes counts.json beside `checkpoint`. `load_counter` gets a copy that has the overrides."""
    rows: list[Sequence[int]] = []
    refused = []
    with tempfile.TemporaryDirectory() as folder, _blank_pixels():
        patched = Path(shutil.copytree(checkpoint, Path(folder) / "checkpoint"))
        apply_overrides(patched, overrides)
        count = load_counter(patched)
        for size in _sizes():
            try:
                rows.append([*size, count(Image.new("RGB", size))])
            except (ValueError, ZeroDivisionError):
                refused.append(size)
                if len(refused) == SIZE_COUNT:
                    raise
            if len(rows) == SIZE_COUNT:
                break
    content = f'{{"overrides":{compact(overrides)},\n"sizes":{compact(rows)}}}\n'
    (checkpoint.parent / "counts.json").write_text(content, encoding="utf-8")
    print(f"{checkpoint.parent.name}: {len(rows)} counts; {len(refused)} sizes refused {refused[:4]}")


def _sizes() -> Iterator[Size]:
    """The named sizes, then log-uniform ones without end. None comes twice."""
    yield from NAMED_SIZES
    seen = set(NAMED_SIZES)
    random = np.random.RandomState(0)
    while True:
        width, height = (round(LONGEST_SIDE**power) for power in random.random_sample(2))
        if (width, height) not in seen:
            seen.add((width, height))
            yield width, height


def _merged(target: Any, patch: Any) -> Any:
    """Applies a JSON merge patch, in which None removes a key."""
    if not isinstance(patch, dict):
        return patch
    base = target if isinstance(target, dict) else {}
    changed = {key: _merged(base.get(key), value) for key, value in patch.items() if value is not None}
    kept = {key: value for key, value in base.items() if key not in patch}
    return kept | changed


@contextlib.contextmanager
def _blank_pixels() -> Iterator[None]:
    """Skips the arithmetic on pixels, and leaves every decision about sizes to the processor."""

    def resize(image: Any, size: Size, **_: Any) -> Any:
        if min(size) < 1:
            raise ValueError("Pillow does not resize to an empty picture")
        return np.zeros((3, *size), np.uint8)

    def unchanged(image: Any, **_: Any) -> Any:
        return image

    with mock.patch.multiple(image_processing_backends, np_resize=resize, np_rescale=unchanged, np_normalize=unchanged):
        yield
