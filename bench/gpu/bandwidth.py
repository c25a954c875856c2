"""Time work in `torch`, and with that the device's memory bandwidth."""

import time
from collections.abc import Callable

import torch

REPEATS = 5


def time_work(device: str, work: Callable[[], object]) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start


def measure_bandwidth(device: str) -> float:
    """Bytes a second: the better of reading, and of copying with both ways counted."""
    # It is far larger than a cache, and on a card long enough to hide a launch.
    size = 1 << 28 if device == "cpu" else 1 << 32
    source = torch.ones(size // torch.float32.itemsize, device=device)
    target = torch.empty_like(source)
    reading = min(time_work(device, source.sum) for _ in range(REPEATS))
    copying = min(time_work(device, lambda: target.copy_(source)) for _ in range(REPEATS))
    return float(source.nbytes / min(reading, copying / 2))
