"""Random weights at a published checkpoint's shape, in tapetum and in `transformers`: agreement, speed and memory.

    python -m bench.published_shape CONFIG --family FIXTURE --folder FOLDER [--layers N] [--peer-dtypes DTYPE ...]

CONFIG is the config.json of a Qwen3.5 or a Gemma 4. The tokenizer, the template and the image processor are the
fixture's, at the real picture settings. Needs Linux, an otherwise idle machine, and room for the weights in the folder
and, for each peer, in memory. Progress goes to stderr, and the table to stdout.
"""

import argparse
import math
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

import torch

from bench.client import peak_resident_bytes, read_stream
from bench.gpu.checkpoint import BYTES_PER_VALUE, Tensors, mean_and_spread
from bench.limits import CARGO_COMMAND, measure_limits
from bench.qwen2_vl import PHOTO, STEPS, WARM_UP, Pass, note, run_transformers, write_weights
from reference.cases import RECORDED_TOP, Json, ask, image, request_messages, step_gaps, tokens_of
from reference.families.kit.checkpoint import new_model
from reference.families.kit.conversations import QUESTION, turn
from reference.families.kit.counts import apply_overrides
from reference.families.kit.files import FIXTURES, read_json, write_files
from reference.server import serve

ROUNDS = 3
DECODE_STEPS = 32
# The fixtures whose counts.json has the real picture settings.
REAL_SETTINGS = {"qwen3_5": "qwen3_5", "qwen3_5_moe": "qwen3_5", "gemma4": "gemma4"}


def write_settings(folder: Path, published: Json, family: str, layers: int | None) -> None:
    shutil.copytree(FIXTURES / family / "checkpoint", folder, ignore=shutil.ignore_patterns("*.safetensors"))
    apply_overrides(folder, read_json(FIXTURES / REAL_SETTINGS[family] / "counts.json")["overrides"])
    fixture = read_json(folder / "config.json")
    token_ids = {key: value for key, value in fixture.items() if key.endswith("_token_id")}
    config: Json = {**published, **token_ids, "audio_config": None}
    if layers is not None:
        text = config["text_config"]
        config["text_config"] = text | {"num_hidden_layers": layers, "layer_types": text["layer_types"][:layers]}
    write_files(folder, {"config.json": config})


def tensor_shapes(folder: Path) -> Tensors:
    with torch.device("meta"):
        model = new_model(folder)
    shapes = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
    if model.config.tie_word_embeddings:
        del shapes["lm_head.weight"]
    return shapes


def statistics(name: str, shape: list[int]) -> tuple[float, float]:
    """A tensor's mean and spread."""
    if not shape:  # This is a bound of a clipped layer.
        return (-6 if name.endswith("_min") else 6), 0
    if re.search(r"\.[qk]_norm\.", name):  # Gemma does not scale its scores, so these keep them moderate.
        return 0.3, 0.1
    return mean_and_spread(name, shape)


def used_values(name: str, shape: list[int], text: Json) -> int:
    """Of a stack of experts, a token uses only those that it chooses."""
    if ".experts." in name:
        return int(math.prod(shape[1:]) * text["num_experts_per_tok"])
    return math.prod(shape)


def decode_bytes(shapes: Tensors, config: Json) -> int:
    """The weights that one decode step reads: the decoder's layers and the head."""
    head = "lm_head.weight" if "lm_head.weight" in shapes else "model.language_model.embed_tokens.weight"
    names = [head, *(name for name in shapes if re.search(r"language_model\.(layers|per_layer)", name))]
    return BYTES_PER_VALUE * sum(used_values(name, shapes[name], config["text_config"]) for name in names)


def first_token_flops(shapes: Tensors, config: Json, prompt: list[int]) -> int:
    """Counts the layers' products and the tower's attention, but no layer that runs only for the last token."""
    text = config["text_config"]
    tower = config["vision_config"]
    merge = tower.get("spatial_merge_size") or tower["pooling_kernel_size"]
    patches = merge**2 * prompt.count(config["image_token_id"])
    tower_layers = tower.get("depth") or tower["num_hidden_layers"]
    multiply_adds = 2 * patches**2 * tower["hidden_size"] * tower_layers
    stateful_layers = text["num_hidden_layers"] - text.get("num_kv_shared_layers", 0)
    for name, shape in shapes.items():
        layer = re.search(r"\.(layers|blocks)\.(\d+)\.", name)
        if layer and "language_model" not in name:
            multiply_adds += patches * math.prod(shape)
        elif layer and int(layer[2]) < stateful_layers:
            multiply_adds += len(prompt) * used_values(name, shape, text)
    return int(2 * multiply_adds)


@dataclass
class Own:
    first_pass: Pass
    step_seconds: float
    peak_bytes: int


def question(seed: int) -> list[Json]:
    return [turn("user", image(seed, *PHOTO), QUESTION)]


def run_tapetum(checkpoint: Path) -> Own:
    """Each round has a new picture, whose file is made before the clock starts."""
    first_tokens = []
    steps = []
    with serve(checkpoint, "--no-speculation") as server:
        ask(server.http, WARM_UP, 1)
        for seed in range(1, ROUNDS + 1):
            body = {"messages": request_messages(question(seed)), "max_tokens": 1 + DECODE_STEPS, "temperature": 0}
            stream = read_stream(server.http, body)
            first_tokens.append(stream.arrivals[0] - stream.start)
            steps.append(1 / stream.tokens_per_second)
            note(f"tapetum: first token in {first_tokens[-1]:.2f} s, and {steps[-1] * 1e3:.1f} ms a step")
        answer = ask(server.http, question(1), STEPS)
        first_pass = Pass(answer.prompt_token_ids, answer.steps, median(first_tokens))
        return Own(first_pass, median(steps), peak_resident_bytes(server.process.pid))


def row(measure: str, figure: str) -> None:
    print(f"| {measure} | {figure} |", flush=True)


def report(folder: Path, limits_command: list[str], peer_dtypes: list[str]) -> None:
    shapes = tensor_shapes(folder)
    config = read_json(folder / "config.json")
    # Anything else on the machine only lowers a limit, so the better of two measurements counts.
    limits = [measure_limits(limits_command)]
    own = run_tapetum(folder)
    limits.append(measure_limits(limits_command))
    peak = max(limit.peak_gflops for limit in limits)
    bandwidth = max(limit.bandwidth_gb_per_s for limit in limits)

    prompt = own.first_pass.prompt_token_ids
    seconds = own.first_pass.first_token_seconds
    gflops = first_token_flops(shapes, config, prompt) / seconds / 1e9
    gb_per_s = decode_bytes(shapes, config) / own.step_seconds / 1e9
    memory = own.peak_bytes / (folder / "model.safetensors").stat().st_size
    row("Measure", "Figure")
    row("---", "---")
    row(f"First token after {len(prompt)}", f"{seconds:.1f} s, {gflops:.0f} of {peak:.0f} GFLOP/s")
    row("Decode", f"{1 / own.step_seconds:.1f} tokens/s, {gb_per_s:.1f} of {bandwidth:.1f} GB/s")
    row("Peak resident memory", f"{memory:.2f}× the weights")

    for dtype in peer_dtypes:
        with serve(folder, "--dtype", dtype) as server:
            steps = ask(server.http, question(1), STEPS).steps
        peer = run_transformers(folder, dtype, question(1), tokens_of(steps), RECORDED_TOP)
        if peer.prompt_token_ids != prompt:
            raise RuntimeError("the two engines read different prompts")
        ratio = peer.first_token_seconds / seconds
        row(f"First token of `transformers` in {dtype}", f"{peer.first_token_seconds:.1f} s, {ratio:.1f}× as long")
        row(f"Log-probability gap, with both in {dtype}", f"{fmean(step_gaps(peer.steps, steps)):.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", type=Path)
    parser.add_argument("--family", choices=REAL_SETTINGS, required=True)
    parser.add_argument("--folder", type=Path, required=True, help="where the checkpoint is written, or found")
    parser.add_argument("--layers", type=int, help="cut the decoder to this many layers")
    parser.add_argument("--peer-dtypes", nargs="*", default=["float32", "bfloat16"], help="for `transformers`")
    parser.add_argument("--limits", nargs="+", default=CARGO_COMMAND, help="the command that measures the CPU")
    arguments = parser.parse_args()

    folder = arguments.folder
    weights = folder / "model.safetensors"
    if not weights.exists():
        shutil.rmtree(folder, ignore_errors=True)
        write_settings(folder, read_json(arguments.config), arguments.family, arguments.layers)
        write_weights(partial := weights.with_suffix(".partial"), tensor_shapes(folder), statistics)
        partial.rename(weights)

    report(folder, arguments.limits, arguments.peer_dtypes)


if __name__ == "__main__":
    main()
