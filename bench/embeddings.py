"""The time to embed 64 photos, in tapetum and in `transformers`.

    python -m bench.embeddings [--tiny]

The model has random weights at the widths of Qwen3-VL-Embedding-2B, and by default a quarter of its layers. Both
engines start from the same JPEG files, and loading is not timed. Needs `torch`, an otherwise idle machine and a built
target/release/tapetum. Progress goes to stderr, the table to stdout. It exits non-zero if the target is missed.
"""

import argparse
import base64
import io
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import torch
import transformers
from PIL import Image

from bench.published_shape import statistics, tensor_shapes
from bench.qwen2_vl import note, write_weights
from reference.cases import Json
from reference.pictures import picture
from reference.pooling import checkpoints
from reference.server import serve

TARGET = 1.5
ROUNDS = 2
BATCH_SIZES = [4, 16]
# Both engines round to 16 bits somewhere, and a wrong prompt or picture would give far less.
LEAST_COSINE = 0.99

DECODER_LAYERS = 28
DECODER = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 8192,
    "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]},
}
TOWER_LAYERS = 24
TOWER = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_heads": 16,
    "num_position_embeddings": 2304,
    "out_hidden_size": 2048,
    "patch_size": 16,
}
PROCESSOR = {"patch_size": 16, "size": {"shortest_edge": 4 * 32 * 32, "longest_edge": 1280 * 32 * 32}}
# Each is one token in the published vocabulary. The tiny one would spell them out, and so lengthen the prefix that
# tapetum computes only once.
PROMPT_WORDS = ["system", "user", "assistant", "Represent", " the", " user", "'s", " input"]


def write_model(folder: Path, depth: float) -> None:
    """Gives the tests' tiny embedder the published widths, and this share of the layers."""
    config = json.loads((folder / "config.json").read_text())
    tower_layers = round(depth * TOWER_LAYERS)
    taps = [tower_layers * quarter // 4 - 1 for quarter in (1, 2, 3)]
    config["text_config"] |= DECODER | {"num_hidden_layers": round(depth * DECODER_LAYERS)}
    config["text_config"]["vocab_size"] += len(PROMPT_WORDS)
    checkpoints.add_words(folder, PROMPT_WORDS)
    config["vision_config"] |= TOWER | {"depth": tower_layers, "deepstack_visual_indexes": taps}
    checkpoints.write_json(folder / "config.json", config)
    processor = folder / "preprocessor_config.json"
    checkpoints.write_json(processor, json.loads(processor.read_text()) | PROCESSOR)
    write_weights(folder / "model.safetensors", tensor_shapes(folder), statistics)


def jpeg(seed: int, size: list[int]) -> bytes:
    file = io.BytesIO()
    picture(seed, *size).save(file, "JPEG", quality=90)
    return file.getvalue()


def by_tapetum(http: httpx.Client, photos: list[bytes]) -> Any:
    urls = ["data:image/jpeg;base64," + base64.b64encode(photo).decode() for photo in photos]
    body = {"input": [{"image_url": url} for url in urls], "encoding_format": "base64"}
    items = http.post("/v1/embeddings", json=body).raise_for_status().json()["data"]
    return np.stack([np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in items])


class Peer:
    """It embeds as Qwen's own script does: without the LM head, and a batch at a time."""

    def __init__(self, folder: Path, dtype: Any) -> None:
        self.processor = transformers.AutoProcessor.from_pretrained(folder)
        self.model = transformers.AutoModel.from_pretrained(folder, dtype=dtype, attn_implementation="sdpa").eval()
        self.batch_size = BATCH_SIZES[0]
        turns: list[Json] = [
            {"role": "system", "content": checkpoints.EMBEDDER_INSTRUCTION},
            {"role": "user", "content": [{"type": "image"}]},
        ]
        self.prompt = self.processor.apply_chat_template(turns, add_generation_prompt=True)

    def embed(self, photos: list[bytes]) -> Any:
        """The photos have one size, so no batch is padded."""
        states = []
        for start in range(0, len(photos), self.batch_size):
            images = [Image.open(io.BytesIO(photo)) for photo in photos[start : start + self.batch_size]]
            inputs = self.processor(text=[self.prompt] * len(images), images=images, return_tensors="pt")
            with torch.inference_mode():
                states.append(self.model(**inputs, use_cache=False).last_hidden_state[:, -1].float())
        return torch.nn.functional.normalize(torch.cat(states)).numpy()

    def probe(self, photos: list[bytes], batch_size: int) -> float:
        """The seconds for each photo of one batch."""
        self.batch_size = batch_size
        batch = photos[:batch_size]
        start = time.perf_counter()
        self.embed(batch)
        seconds = (time.perf_counter() - start) / len(batch)
        note(f"transformers in {self.model.dtype}, {batch_size} at a time: {seconds:.3f} s a photo")
        return seconds


def fastest_peer(folder: Path, photos: list[bytes]) -> Peer:
    peers = [Peer(folder, dtype) for dtype in (torch.float32, torch.bfloat16)]
    # The first pass reads the weights and sets up kernels.
    for peer in peers:
        peer.embed(photos[:1])
    best = min(peers, key=lambda peer: peer.probe(photos, BATCH_SIZES[0]))
    best.batch_size = min(BATCH_SIZES, key=lambda size: best.probe(photos, size))
    return best


def measure(folder: Path, count: int, size: list[int]) -> float:
    """Prints the table, and returns the speed-up. Each round has new photos, and each engine's better round counts."""
    rounds = [[jpeg(1 + number * count + index, size) for index in range(count)] for number in range(ROUNDS)]
    peer = fastest_peer(folder, rounds[0])
    own_seconds = []
    peer_seconds = []
    with serve(folder) as server:
        by_tapetum(server.http, [jpeg(0, size)])
        for photos in rounds:
            start = time.perf_counter()
            own = by_tapetum(server.http, photos)
            middle = time.perf_counter()
            theirs = peer.embed(photos)
            own_seconds.append(middle - start)
            peer_seconds.append(time.perf_counter() - middle)
            cosine = (own * theirs).sum(axis=1).min()
            note(f"tapetum {own_seconds[-1]:.2f} s, transformers {peer_seconds[-1]:.2f} s, least cosine {cosine:.5f}")
            if cosine < LEAST_COSINE:
                raise RuntimeError("the two engines give different embeddings")

    ratio = min(peer_seconds) / min(own_seconds)
    against = f"`transformers` in {peer.model.dtype}, {peer.batch_size} at a time: {min(peer_seconds):.1f} s"
    result = "met" if ratio >= TARGET else "missed"
    print("| Measure | tapetum | Against | Ratio | Target | Result |")
    print("| --- | --- | --- | --- | --- | --- |")
    name = f"Embedding {count} photos of {size[0]}×{size[1]}"
    print(f"| {name} | {min(own_seconds):.1f} s | {against} | {ratio:.2f}× | {TARGET}× | {result} |")
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", type=int, default=64)
    parser.add_argument("--size", type=int, nargs=2, default=[320, 256], metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--depth", type=float, default=0.25, help="the share of the layers, from 0.25 to 1")
    parser.add_argument("--tiny", action="store_true", help="use the tests' model, to try the benchmark itself")
    arguments = parser.parse_args()
    if arguments.photos < 1 or not 0.25 <= arguments.depth <= 1:
        parser.error("--photos must be at least 1, and --depth from 0.25 to 1")

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        folder = checkpoints.embedder(Path(scratch, "model"))
        if not arguments.tiny:
            write_model(folder, arguments.depth)
        ratio = measure(folder, arguments.photos, arguments.size)
    sys.exit(0 if ratio >= TARGET or arguments.tiny else 1)


if __name__ == "__main__":
    main()
