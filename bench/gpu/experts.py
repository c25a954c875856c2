"""Time a decoder that has experts and recurrent layers: the text model of Qwen3.5-35B-A3B, cut to four layers."""

import shutil
from dataclasses import replace
from pathlib import Path

from bench.gpu.checkpoint import INDEX
from bench.gpu.report import Row
from bench.gpu.resources import start_server
from bench.gpu.settings import Settings
from bench.gpu.timing import measure_window
from bench.gpu.traffic import SAMPLED, text_requests
from reference.families.kit.files import FIXTURES, read_json, write_files

FIXTURE = FIXTURES / "qwen3_5_text/checkpoint"
MODEL = {"architectures": ["Qwen3_5MoeForCausalLM"], "model_type": "qwen3_5_moe_text", "full_attention_interval": 4}


def write_checkpoint(folder: Path, settings: Settings) -> None:
    # Only this stage's worker pays for these imports.
    import torch

    from bench.gpu.weights import write_tensors
    from reference.families.kit.checkpoint import new_model

    shutil.copytree(FIXTURE, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    config = read_json(FIXTURE / "config.json") | MODEL | {"num_hidden_layers": 4, "max_position_embeddings": 8192}
    write_files(folder, {"config.json": config | settings.shape.expert_decoder})
    with torch.device("meta"):
        shapes = {name: list(tensor.shape) for name, tensor in new_model(folder).named_parameters()}
    write_tensors(folder, shapes, settings.device)


def report_experts(settings: Settings) -> bool:
    """It has no targets. The server ends with the worker that calls this."""
    settings = replace(settings, folder=settings.folder / "experts")
    if not (settings.checkpoint / INDEX).exists():
        write_checkpoint(settings.checkpoint, settings)
    url = start_server(settings, {})
    for count in [1, settings.shape.requests]:
        with_count = replace(settings, shape=replace(settings.shape, requests=count))
        window = measure_window(with_count, url, text_requests, SAMPLED)
        rate = window.tokens / window.seconds
        measure = f"Experts and recurrent layers, decode, {count} at once"
        settings.report.add(Row(measure, f"{rate:.0f} tokens/s, {count / rate * 1e3:.2f} ms a step"))
    return True
