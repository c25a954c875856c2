"""A random checkpoint of Qwen2-VL-2B's shape in tapetum and in `transformers`: agreement, speed and memory.

    python -m bench.qwen2_vl --folder FOLDER [--only comparison|growth] [--tiny]

Needs Linux, an otherwise idle machine, 16 GB of memory and 5 GB in the folder. Progress goes to stderr, the table to
stdout. It exits non-zero if a target is missed.
"""

import argparse
import base64
import gc
import io
import json
import math
import shutil
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

from bench.client import peak_resident_bytes
from reference import oracle
from reference.cases import ASKED_TOP, RECORDED_TOP, Json, ask, image, step_gaps, text
from reference.families.kit.checkpoint import new_model
from reference.families.kit.conversations import QUESTION, Size, turn
from reference.families.kit.files import read_json, write_files
from reference.families.kit.qwen2_vision import PUBLISHED_NAMES, qwen2_vl_overrides
from reference.families.kit.weights import renamed
from reference.pictures import picture
from reference.server import BINARY, ROOT, serve

FIXTURE = ROOT / "tests/fixtures/families/qwen2_vl/checkpoint"
PATCH, MERGE = 14, 2
DECODER_2B: Json = {
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
}
TOWER_2B: Json = {"depth": 32, "embed_dim": 1280, "num_heads": 16, "hidden_size": 1536}

PHOTO, TINY_PHOTO = (1024, 768), (256, 192)
# 3, 6 and 12 megapixels.
LARGE, TINY_LARGE = [(2000, 1500), (2828, 2121), (4000, 3000)], [(400, 300), (566, 424), (800, 600)]
WARM_UP = [turn("user", image(0, 56, 56), "Hi")]
STEPS = 6
BYTES_PER_VALUE = 2
MEMORY_FACTOR = 1.25
# On the memory for each patch, from one size to the next. Growth with the square would double it.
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
    shutil.copytree(FIXTURE, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    config: Json = read_json(FIXTURE / "config.json") | ({} if tiny else DECODER_2B)
    config["max_position_embeddings"] = 32768
    real = qwen2_vl_overrides()
    config["vision_config"] |= real["config.json"]["vision_config"] | ({} if tiny else TOWER_2B)
    if layers is not None:
        config["num_hidden_layers"] = config["vision_config"]["depth"] = layers
    pictures = read_json(FIXTURE / "preprocessor_config.json") | real["preprocessor_config.json"]
    write_files(folder, {"config.json": config, "preprocessor_config.json": pictures})
    with torch.device("meta"):
        shapes = {name: list(parameter.shape) for name, parameter in new_model(folder).named_parameters()}
    partial = weights.with_suffix(".partial")
    write_weights(partial, renamed(shapes, PUBLISHED_NAMES))
    partial.rename(weights)
    return folder


def mean_and_spread(name: str, shape: list[int]) -> tuple[float, float]:
    """Layers keep the size of their input. Attention scores and logits spread by about 2."""
    if len(shape) == 1:
        return (0 if name.endswith("bias") else 1), 0.1
    gain = 2 if "embed_tokens" in name else 1.4 if any(part in name for part in ("q_proj", "k_proj", "qkv")) else 1
    return 0, gain / math.sqrt(math.prod(shape[1:]))


def write_weights(path: Path, shapes: dict[str, list[int]]) -> None:
    """A bf16 safetensors file, a piece at a time. Each value is one of 256 levels, picked by a random byte."""
    header: Json = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + BYTES_PER_VALUE * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    random, piece = np.random.default_rng(0), 1 << 18
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for name, shape in shapes.items():
            (mean, spread), count = mean_and_spread(name, shape), math.prod(shape)
            levels = (mean + spread * math.sqrt(3) * torch.linspace(-1, 1, 256)).bfloat16().view(torch.int16).numpy()
            for done in range(0, count, piece):
                file.write(levels.take(np.frombuffer(random.bytes(min(piece, count - done)), np.uint8)).tobytes())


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
    gc.collect()  # The model of the last pass.
    processor, model = oracle.load_processor(checkpoint), oracle.load_model(checkpoint, dtype)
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
    width = config["hidden_size"] // config["num_attention_heads"] * config["num_key_value_heads"]
    return int(2 * config["num_hidden_layers"] * width * tokens * BYTES_PER_VALUE)


def comparison(checkpoint: Path, size: Size) -> Iterator[Row]:
    """Three passes over the picture. `transformers` follows tapetum's tokens, so that every step is compared."""
    messages = [turn("user", image(1, *size), QUESTION)]
    own, peak = run_tapetum(checkpoint, messages)
    tokens = [step["token"] for step in own.steps]
    exact = run_transformers(checkpoint, "float32", messages, tokens, RECORDED_TOP)
    rounded = run_transformers(checkpoint, "bfloat16", messages, tokens, ASKED_TOP)

    length, same = len(own.prompt_token_ids), own.prompt_token_ids == exact.prompt_token_ids
    yield Row(f"Prompt tokens, {size[0]}×{size[1]}", str(length), f"the same {len(exact.prompt_token_ids)}", same)
    gap, limit = (fmean(step_gaps(exact.steps, other.steps)) for other in (own, rounded))
    yield Row(
        f"Log-probability gap from f32, {STEPS} steps", f"{gap:.1e}", f"`transformers` bf16, {limit:.1e}", gap <= limit
    )
    seconds, dtype = min((exact.first_token_seconds, "f32"), (rounded.first_token_seconds, "bf16"))
    against = f"`transformers` {dtype}, {seconds:.1f} s"
    yield Row("First token", f"{own.first_token_seconds:.1f} s", against, own.first_token_seconds < seconds)
    weights, cache = (checkpoint / "model.safetensors").stat().st_size, cache_bytes(checkpoint, length + STEPS)
    most = MEMORY_FACTOR * weights + cache
    against = (
        f"{MEMORY_FACTOR} × {weights / 1e6:.0f} MB of weights + {cache / 1e6:.0f} MB of KV cache, {most / 1e6:.0f} MB"
    )
    yield Row("Peak resident memory", f"{peak / 1e6:.0f} MB", against, peak < most)


def picture_memory(checkpoint: Path, size: Size) -> tuple[int, int]:
    """A picture's patches, and by how much it raises the peak memory of a fresh server."""
    jpeg = io.BytesIO()
    picture(2, *PHOTO).resize(size).save(jpeg, "JPEG")
    url = "data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode()
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, text("Hi")]}]
    with serve(checkpoint) as server:
        ask(server.http, WARM_UP, 1)
        # Forget the peak of loading, which would hide the first part of the rise.
        Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")
        before, start = peak_resident_bytes(server.process.pid), time.perf_counter()
        prompt = ask(server.http, messages, 1).prompt_token_ids
        peak = peak_resident_bytes(server.process.pid)
    patches = MERGE**2 * prompt.count(read_json(checkpoint / "config.json")["image_token_id"])
    note(f"{size}: {patches} patches in {time.perf_counter() - start:.1f} s, {before / 1e6:.0f} to {peak / 1e6:.0f} MB")
    if not math.isclose(patches, math.prod(size) / PATCH**2, rel_tol=0.1):
        raise RuntimeError(f"a picture of {size} was not read at its own size")
    return patches, peak - before


def growth(checkpoint: Path, sizes: list[Size]) -> Iterator[Row]:
    measured = [(math.prod(size) / 1e6, *picture_memory(checkpoint, size)) for size in sizes]
    for (smaller, few, little), (larger, many, much) in pairwise(measured):
        yield Row(
            f"Memory for a picture, {smaller:.2g} to {larger:.2g} megapixels",
            f"{little / 1e6:.0f} to {much / 1e6:.0f} MB, {much / little:.2f}×",
            f"{few} to {many} patches, {many / few:.2f}× (+{GROWTH_ALLOWANCE - 1:.0%})",
            much / little <= GROWTH_ALLOWANCE * many / few,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, required=True, help="where the checkpoints are written, or found")
    parser.add_argument("--only", choices=["comparison", "growth"], help="run one of the two parts")
    parser.add_argument("--tiny", action="store_true", help="only try the script: small sizes, and no miss is an error")
    arguments = parser.parse_args()
    if not Path(BINARY).is_file():
        parser.error(f"{BINARY} does not exist: run `cargo build --release`")
    tiny, stem = arguments.tiny, "tiny" if arguments.tiny else "2b"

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
    sys.exit(not (passed or tiny))


if __name__ == "__main__":
    main()
