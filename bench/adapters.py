"""Measure what LoRA adapters cost in a mixed batch: `python -m bench.adapters`.

16 streams are spread over four random adapters of rank 16, each on every linear layer of the decoder. They are compared
with the same streams on a server that has no adapter. Needs an otherwise idle machine and a built
target/release/tapetum. Progress goes to stderr, the results to stdout. The exit status is 1 if the target is missed.
"""

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path
from statistics import median

import httpx
import numpy as np
from huggingface_hub import snapshot_download

from bench import workload
from bench.client import read_streams, story_chat
from reference.server import serve

ADAPTERS = 4
RANK = 16
TARGET = 0.8
DECODER_LINEAR = re.compile(r"(?!.*vis).*\.layers\.\d+\..*_proj(?=\.weight$)")
LENGTH_BYTES = 8  # A safetensors file starts with its header's length.


def decoder_linears(model: str) -> dict[str, list[int]]:
    """The outputs and the inputs of each, by its module's name."""
    folder = model if Path(model).is_dir() else snapshot_download(model, allow_patterns=["*.safetensors"])
    shapes: dict[str, list[int]] = {}
    for path in Path(folder).glob("*.safetensors"):
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(LENGTH_BYTES), "little")))
        shapes |= {found[0]: entry["shape"] for name, entry in header.items() if (found := DECODER_LINEAR.match(name))}
    return shapes


def write_adapter(folder: Path, shapes: dict[str, list[int]], seed: int) -> None:
    """Its tensors are in f32, as PEFT saves them."""
    random = np.random.default_rng(seed)
    header = {}
    data = bytearray()
    for module, (outputs, inputs) in shapes.items():
        for matrix, shape in {"lora_A": [RANK, inputs], "lora_B": [outputs, RANK]}.items():
            start = len(data)
            data += random.normal(0, 0.01, shape).astype("<f4").tobytes()
            entry = {"dtype": "F32", "shape": shape, "data_offsets": [start, len(data)]}
            header[f"base_model.model.{module}.{matrix}.weight"] = entry
    text = json.dumps(header).encode()
    folder.mkdir()
    (folder / "adapter_model.safetensors").write_bytes(len(text).to_bytes(LENGTH_BYTES, "little") + text + data)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK}))


def tokens_per_second(http: httpx.Client, models: list[str], tokens: int, seed: int) -> float:
    """The rate of all streams together, from the moment at which the last of them has begun."""
    bodies = [
        story_chat(topic, seed) | {"model": models[index % len(models)], "max_tokens": tokens}
        for index, topic in enumerate(workload.TOPICS)
    ]
    streams = read_streams(http, bodies)
    all_started = max(stream.arrivals[0] for stream in streams)
    later = [arrival for stream in streams for arrival in stream.arrivals if arrival > all_started]
    return len(later) / (max(later) - all_started)


def compare(model: str, tokens: int, repeats: int, scratch: Path) -> float:
    """The two servers take turns, so that a slow spell of the machine falls on both. The first turn warms up."""
    shapes = decoder_linears(model)
    names = [f"adapter-{index}" for index in range(ADAPTERS)]
    for seed, name in enumerate(names):
        write_adapter(scratch / name, shapes, seed)
    modules = [f"{name}={scratch / name}" for name in names]
    base_rates = []
    adapted_rates = []
    # An adapter changes what is written, and with it how much speculation gains.
    with (
        serve(model, "--no-speculation") as base,
        serve(model, "--no-speculation", "--lora-modules", *modules) as adapted,
    ):
        for repeat in range(repeats + 1):
            base_rates.append(tokens_per_second(base.http, [model], tokens, repeat))
            adapted_rates.append(tokens_per_second(adapted.http, names, tokens, repeat))
            print(f"{repeat}/{repeats}: {base_rates[-1]:.1f} and {adapted_rates[-1]:.1f} tokens/s", file=sys.stderr)
    base_rate = median(base_rates[1:])
    adapted_rate = median(adapted_rates[1:])
    print(f"{model}, {len(workload.TOPICS)} streams without speculation, median of {repeats}.")
    print(f"The base model: {base_rate:.1f} tokens/s.")
    print(f"{ADAPTERS} adapters of rank {RANK} on {len(shapes)} layers: {adapted_rate:.1f} tokens/s.")
    return adapted_rate / base_rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="a hub name or a folder")
    parser.add_argument("--tokens", type=int, default=128, help="in each answer (default: %(default)s)")
    parser.add_argument("--repeats", type=int, default=5, help="timed runs of each kind (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.repeats < 1 or arguments.tokens < 2:
        parser.error("--repeats must be at least 1, and --tokens at least 2")
    with tempfile.TemporaryDirectory() as scratch:
        share = compare(arguments.model, arguments.tokens, arguments.repeats, Path(scratch))
    print(f"That is {share:.1%}; the target of {TARGET:.0%} is {'met' if share >= TARGET else 'missed'}.")
    sys.exit(0 if share >= TARGET else 1)


if __name__ == "__main__":
    main()
