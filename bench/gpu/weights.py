"""Write the checkpoint's random bf16 weights, which are generated on the device."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from bench.gpu.checkpoint import BYTES_PER_VALUE, INDEX, Tensors, configuration, tensors, write_settings
from bench.gpu.shapes import Shape
from reference.cases import Json
from reference.families.kit.files import write_files

SHARDS = 16  # Each has a thread. Threads that shared one file would take turns at its lock.
PIECE_VALUES = 1 << 22


def value_count(shapes: Tensors) -> int:
    return sum(math.prod(shape) for shape in shapes.values())


def split(shapes: Tensors) -> list[Tensors]:
    """Shards of about one size: each tensor, from the largest down, goes to the smallest."""
    shards: list[Tensors] = [{} for _ in range(SHARDS)]
    for name in sorted(shapes, key=lambda name: math.prod(shapes[name]), reverse=True):
        min(shards, key=value_count)[name] = shapes[name]
    return shards


def header(shapes: Tensors) -> bytes:
    entries: Json = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, shape in shapes.items():
        end = start + BYTES_PER_VALUE * math.prod(shape)
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
        start = end
    encoded = json.dumps(entries).encode()
    encoded += b" " * (-len(encoded) % 8)
    return len(encoded).to_bytes(8, "little") + encoded


def bounds(name: str, shape: list[int]) -> tuple[float, float]:
    """Of uniform values under which layers keep the size of their input, and attention scores spread by about 2."""
    if len(shape) == 1:
        mean = 0 if name.endswith("bias") else 1
        spread = 0.1
    else:
        gains = {"embed_tokens": 2, "q_proj": 1.4, "k_proj": 1.4, "qkv": 1.4}
        gain = math.prod(gain for part, gain in gains.items() if part in name)
        mean = 0
        spread = gain / math.sqrt(math.prod(shape[1:]))
    return mean - math.sqrt(3) * spread, mean + math.sqrt(3) * spread


def write_shard(path: Path, shapes: Tensors, seed: int, device: str) -> None:
    """Each piece passes through one pinned buffer, so the host copies it only into the file."""
    random = torch.Generator(device).manual_seed(seed)
    staging = torch.empty(PIECE_VALUES, dtype=torch.bfloat16, pin_memory=device != "cpu")
    staged = staging.view(torch.int16).numpy()
    with path.open("wb") as file:
        file.write(header(shapes))
        for name, shape in shapes.items():
            total = math.prod(shape)
            for done in range(0, total, PIECE_VALUES):
                count = min(PIECE_VALUES, total - done)
                values = torch.empty(count, device=device).uniform_(*bounds(name, shape), generator=random)
                staging[:count].copy_(values.bfloat16())
                file.write(staged[:count].data)


def write_checkpoint(folder: Path, shape: Shape, device: str) -> None:
    write_settings(folder, shape)
    shapes = tensors(configuration(shape))
    shards = {f"model-{place:05}-of-{SHARDS:05}.safetensors": shard for place, shard in enumerate(split(shapes), 1)}
    torch.zeros(1, device=device)  # This starts the device before the threads race to.
    with ThreadPoolExecutor(SHARDS) as pool:
        writes = [
            pool.submit(write_shard, folder / file, shards[file], seed, device) for seed, file in enumerate(shards)
        ]
        for write in writes:
            write.result()
    index = {
        "metadata": {"total_size": BYTES_PER_VALUE * value_count(shapes)},
        "weight_map": {name: file for file, shard in shards.items() for name in shard},
    }
    write_files(folder, {INDEX: index})
