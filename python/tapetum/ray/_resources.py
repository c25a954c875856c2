"""Fits an engine to the resources of its Ray actor."""

from typing import Any


def engine_keywords(model: object, num_gpus: float, num_cpus: int, flags: dict[str, Any]) -> dict[str, Any]:
    """Ray hides the GPUs of other actors but not their cores, which a model on the CPU would all take."""
    return {"model": model, "threads": None if num_gpus else num_cpus, **flags}
