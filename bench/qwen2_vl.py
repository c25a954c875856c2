"""A random checkpoint of Qwen2-VL-2B's shape in tapetum and in `transformers`: agreement, speed and memory.

    python -m bench.qwen2_vl --folder FOLDER [--only comparison|growth] [--tiny]

Needs Linux, an otherwise idle machine, 16 GB of memory and 5 GB in the folder. Progress goes to stderr, the table to
stdout. It exits non-zero if a target is missed.
"""

import argparse
import base64
import gc
import io
import math
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

from bench.client import peak_resident_bytes
from bench.gpu.checkpoint import BYTES_PER_VALUE, Tensors, header, key_width, mean_and_spread, write_settings
from bench.gpu.shapes import MERGE, PATCH, SHAPES, Shape
from reference import oracle
from reference.cases import ASKED_TOP, RECORDED_TOP, Json, ask, image, step_gaps, text, tokens_of
from reference.families.kit.checkpoint import new_model
from reference.families.kit.conversations import QUESTION, Size, turn
from reference.families.kit.files import read_json
from reference.families.kit.qwen2_vision import PUBLISHED_NAMES
from reference.families.kit.weights import renamed
from reference.pictures import picture
from reference.server import BINARY, serve

PHOTO = (1024, 768)
TINY_PHOTO = (256, 192)
# These have 3, 6 and 12 megapixels.
LARGE = [(2000, 1500), (2828, 2121), (4000, 3000)]
TINY_LARGE = [(400, 300), (566, 424), (800, 600)]
WARM_UP = [turn("user", image(0, 56, 56), "Hi")]
STEPS = 6
PIECE_VALUES = 1 << 18
MEMORY_FACTOR = 1.25
# The memory for each patch may grow by this factor from one size to the next. Quadratic growth would double it.
GROWTH_ALLOWANCE = 1.1


@dataclass
class Row:
    measure: str
    own: str
    against: str
    met: bool


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def build(folder: Path, tiny: bool, layers: int | None = None) -> Path:
    """The fixture's tokenizer and template, with the real picture settings. `layers` cuts the tower and the decoder."""
    weights = folder / "model.safetensors"
    if weights.exists():
        return folder
    note(f"writing {folder}")
    shape = Shape(decoder={}, tower={}) if tiny else SHAPES["2b"]
    if layers is not None:
        shape = Shape(shape.decoder | {"num_hidden_layers": layers}, shape.tower | {"depth": layers})
    write_settings(folder, shape)
    with torch.device("meta"):
        shapes = {name: list(parameter.shape) for name, parameter in new_model(folder).named_parameters()}
    partial = weights.with_suffix(".partial")
    write_weights(partial, renamed(shapes, PUBLISHED_NAMES))
    partial.rename(weights)
    return folder


def write_weights(
    path: Path, shapes: Tensors, statistics: Callable[[str, list[int]], tuple[float, float]] = mean_and_spread
) -> None:
    """A bf16 safetensors file, a piece at a time. Each value is one of 256 levels, picked by a random byte."""
    random = np.random.default_rng(0)
    with path.open("wb") as file:
        file.write(header(shapes))
        for name, shape in shapes.items():
            mean, spread = statistics(name, shape)
            levels = mean + spread * math.sqrt(3) * torch.linspace(-1, 1, 256)
            level_bits = levels.bfloat16().view(torch.int16).numpy()
            total = math.prod(shape)
            for done in range(0, total, PIECE_VALUES):
                count = min(PIECE_VALUES, total - done)
                picks = np.frombuffer(random.bytes(count), np.uint8)
                file.write(level_bits.take(picks).tobytes())


@dataclass
class Pass:
    prompt_token_ids: list[int]
    steps: list[Json]
    first_token_seconds: float


def run_tapetum(checkpoint: Path, messages: list[Json]) -> tuple[Pass, int]:
    """Also gives the peak memory. The second request finds the picture in the prefix cache."""
    with serve(checkpoint) as server:
        ask(server.http, WARM_UP, 1)
        start = time.perf_counter()
        ask(server.http, messages, 1)
        seconds = time.perf_counter() - start
        answer = ask(server.http, messages, STEPS)
        note(f"tapetum: first token in {seconds:.1f} s, all steps after {time.perf_counter() - start:.1f} s")
        return Pass(answer.prompt_token_ids, answer.steps, seconds), peak_resident_bytes(server.process.pid)


def run_transformers(checkpoint: Path, dtype: str, messages: list[Json], tokens: list[int], top: int) -> Pass:
    """One pass both scores `tokens` and is timed, up to the end of its first call of the model."""
    gc.collect()  # This frees the model of the last pass.
    processor = oracle.load_processor(checkpoint)
    model = oracle.load_model(checkpoint, dtype)
    oracle.greedy(model, oracle.prepare(processor, WARM_UP), 1)
    ends: list[float] = []
    model.register_forward_hook(lambda *_: ends.append(time.perf_counter()))
    start = time.perf_counter()
    inputs = oracle.prepare(processor, messages)
    steps = oracle.score(model, inputs, tokens, top)
    note(f"transformers, {dtype}: first token in {ends[0] - start:.1f} s, all steps after {ends[-1] - start:.1f} s")
    return Pass(oracle.prompt_token_ids(inputs), steps, ends[0] - start)


def cache_bytes(checkpoint: Path, tokens: int) -> int:
    config = read_json(checkpoint / "config.json")
    return int(2 * config["num_hidden_layers"] * key_width(config) * tokens * BYTES_PER_VALUE)


def prompt_row(size: Size, own: Pass, exact: Pass) -> Row:
    width, height = size
    return Row(
        measure=f"Prompt tokens, {width}×{height}",
        own=str(len(own.prompt_token_ids)),
        against=f"the same {len(exact.prompt_token_ids)}",
        met=own.prompt_token_ids == exact.prompt_token_ids,
    )


def gap_row(own: Pass, exact: Pass, rounded: Pass) -> Row:
    gap = fmean(step_gaps(exact.steps, own.steps))
    limit = fmean(step_gaps(exact.steps, rounded.steps))
    return Row(
        measure=f"Log-probability gap from f32, {STEPS} steps",
        own=f"{gap:.1e}",
        against=f"`transformers` bf16, {limit:.1e}",
        met=gap <= limit,
    )


def first_token_row(own: Pass, exact: Pass, rounded: Pass) -> Row:
    """`transformers` is judged by its faster dtype."""
    seconds, dtype = min((exact.first_token_seconds, "f32"), (rounded.first_token_seconds, "bf16"))
    return Row(
        measure="First token",
        own=f"{own.first_token_seconds:.1f} s",
        against=f"`transformers` {dtype}, {seconds:.1f} s",
        met=own.first_token_seconds < seconds,
    )


def memory_row(checkpoint: Path, own: Pass, peak: int) -> Row:
    weights = (checkpoint / "model.safetensors").stat().st_size
    cache = cache_bytes(checkpoint, len(own.prompt_token_ids) + STEPS)
    most = MEMORY_FACTOR * weights + cache
    parts = f"{MEMORY_FACTOR} × {weights / 1e6:.0f} MB of weights + {cache / 1e6:.0f} MB of KV cache"
    return Row(
        measure="Peak resident memory",
        own=f"{peak / 1e6:.0f} MB",
        against=f"{parts}, {most / 1e6:.0f} MB",
        met=peak < most,
    )


def comparison(checkpoint: Path, size: Size) -> Iterator[Row]:
    """Three passes over the picture. `transformers` follows tapetum's tokens, so that every step is compared."""
    messages = [turn("user", image(1, *size), QUESTION)]
    own, peak = run_tapetum(checkpoint, messages)
    tokens = tokens_of(own.steps)
    exact = run_transformers(checkpoint, "float32", messages, tokens, RECORDED_TOP)
    rounded = run_transformers(checkpoint, "bfloat16", messages, tokens, ASKED_TOP)
    yield prompt_row(size, own, exact)
    yield gap_row(own, exact, rounded)
    yield first_token_row(own, exact, rounded)
    yield memory_row(checkpoint, own, peak)


@dataclass
class PictureMemory:
    megapixels: float
    patches: int
    added_bytes: int  # The picture raises the peak memory of a fresh server by this much.


def picture_memory(checkpoint: Path, size: Size) -> PictureMemory:
    jpeg = io.BytesIO()
    picture(2, *PHOTO).resize(size).save(jpeg, "JPEG")
    url = "data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode()
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, text("Hi")]}]
    with serve(checkpoint) as server:
        ask(server.http, WARM_UP, 1)
        # Forget the peak of loading, which would hide the first part of the rise.
        Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")
        before = peak_resident_bytes(server.process.pid)
        start = time.perf_counter()
        prompt = ask(server.http, messages, 1).prompt_token_ids
        peak = peak_resident_bytes(server.process.pid)
    patches = MERGE**2 * prompt.count(read_json(checkpoint / "config.json")["image_token_id"])
    note(f"{size}: {patches} patches in {time.perf_counter() - start:.1f} s, {before / 1e6:.0f} to {peak / 1e6:.0f} MB")
    if not math.isclose(patches, math.prod(size) / PATCH**2, rel_tol=0.1):
        raise RuntimeError(f"a picture of {size} was not read at its own size")
    return PictureMemory(math.prod(size) / 1e6, patches, peak - before)


def growth(checkpoint: Path, sizes: list[Size]) -> Iterator[Row]:
    measured = [picture_memory(checkpoint, size) for size in sizes]
    for small, large in pairwise(measured):
        memory_ratio = large.added_bytes / small.added_bytes
        patch_ratio = large.patches / small.patches
        yield Row(
            measure=f"Memory for a picture, {small.megapixels:.2g} to {large.megapixels:.2g} megapixels",
            own=f"{small.added_bytes / 1e6:.0f} to {large.added_bytes / 1e6:.0f} MB, {memory_ratio:.2f}×",
            against=f"{small.patches} to {large.patches} patches, {patch_ratio:.2f}× (+{GROWTH_ALLOWANCE - 1:.0%})",
            met=memory_ratio <= GROWTH_ALLOWANCE * patch_ratio,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, required=True, help="where the checkpoints are written, or found")
    parser.add_argument("--only", choices=["comparison", "growth"], help="run one of the two parts")
    parser.add_argument("--tiny", action="store_true", help="only try the script: small sizes, and no miss is an error")
    arguments = parser.parse_args()
    if not Path(BINARY).is_file():
        parser.error(f"{BINARY} does not exist: run `cargo build --release`")
    tiny = arguments.tiny
    stem = "tiny" if arguments.tiny else "2b"

    def rows() -> Iterator[Row]:
        if arguments.only != "growth":
            yield from comparison(build(arguments.folder / stem, tiny), TINY_PHOTO if tiny else PHOTO)
        if arguments.only != "comparison":
            shallow = build(arguments.folder / f"{stem}-one-layer", tiny, layers=1)
            yield from growth(shallow, TINY_LARGE if tiny else LARGE)

    print("| Measure | tapetum | Against | Result |\n| --- | --- | --- | --- |", flush=True)
    passed = True
    for row in rows():
        print(f"| {row.measure} | {row.own} | {row.against} | {'met' if row.met else 'missed'} |", flush=True)
        passed &= row.met
    sys.exit(0 if passed or tiny else 1)


if __name__ == "__main__":
    main()
