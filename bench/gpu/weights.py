"""Write the checkpoint's random bf16 weights, which are generated on the device."""

import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from bench.gpu.checkpoint import (
    BYTES_PER_VALUE,
    INDEX,
    Tensors,
    configuration,
    header,
    mean_and_spread,
    tensors,
    write_settings,
)
from bench.gpu.shapes import Shape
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


def bounds(name: str, shape: list[int]) -> tuple[float, float]:
    """The range of uniform values that have the tensor's mean and spread."""
    mean, spread = mean_and_spread(name, shape)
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
    write_tensors(folder, tensors(configuration(shape)), device)


def write_tensors(folder: Path, shapes: Tensors, device: str) -> None:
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
