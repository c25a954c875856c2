"""4-bit weights against bf16, on a random checkpoint of Qwen2-VL-2B's shape: decoding speed and memory.

    python -m bench.quantized --folder FOLDER [--tiny]

Needs Linux, an otherwise idle machine, 10 GB of memory and 5 GB in the folder, which `bench.qwen2_vl` can share.
Progress goes to stderr, the table to stdout. It exits non-zero if a target is missed.
"""

import argparse
import re
import sys
import time
from pathlib import Path
from statistics import median

import httpx

from bench.qwen2_vl import Row, build, note
from reference.server import BINARY, Server, serve

ROUNDS = 5
TOKENS = 32
LEAST_SPEED_UP = 2.0
MOST_MEMORY_SHARE = 0.3


def decode_rate(http: httpx.Client, tokens: int = TOKENS) -> float:
    """Tokens a second. The prompt is one token, so the first step is like all the others."""
    request = {"prompt": "A", "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    start = time.perf_counter()
    usage = http.post("/v1/completions", json=request).raise_for_status().json()["usage"]
    seconds = time.perf_counter() - start
    if usage["prompt_tokens"] != 1 or usage["completion_tokens"] != tokens:
        raise RuntimeError(f"asked for {tokens} tokens after 1, got {usage}")
    return tokens / seconds


def speed(plain: Server, quantized: Server) -> Row:
    """The servers take turns, so that a change in the machine's speed reaches both."""
    for server in (plain, quantized):
        decode_rate(server.http, 2)  # This warms it up.
    slow = []
    fast = []
    for _ in range(ROUNDS):
        slow.append(decode_rate(plain.http))
        fast.append(decode_rate(quantized.http))
        note(f"bf16 {slow[-1]:.1f}, int4 {fast[-1]:.1f} tokens/s")
    ratios = [own / against for own, against in zip(fast, slow, strict=True)]
    return Row(
        f"Decoding, median of {ROUNDS} rounds",
        f"{median(fast):.1f} tokens/s, {median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})",
        f"{median(slow):.1f} tokens/s",
        median(ratios) >= LEAST_SPEED_UP,
    )


def memory(quantized: Server) -> Row:
    log = Path(f"/proc/{quantized.process.pid}/fd/2").read_text()
    [counts] = re.findall(r"quantized layers take (\d+) bytes, against (\d+) in 16 bits", log)
    own, against = map(int, counts)
    return Row(
        "Memory of the quantized layers",
        f"{own / 1e6:.0f} MB, {own / against:.1%}",
        f"{against / 1e6:.0f} MB",
        own / against <= MOST_MEMORY_SHARE,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, required=True, help="where the checkpoint is written, or found")
    parser.add_argument("--tiny", action="store_true", help="only try the script: small sizes, and no miss is an error")
    arguments = parser.parse_args()
    if not Path(BINARY).is_file():
        parser.error(f"{BINARY} does not exist: run `cargo build --release`")
    checkpoint = build(arguments.folder / ("tiny" if arguments.tiny else "2b"), arguments.tiny)
    flags = ["--no-speculation", "--max-batch-total-tokens", "1024", "--max-model-len", "1024"]
    with (
        serve(checkpoint, *flags, "--dtype", "bfloat16") as plain,
        serve(checkpoint, *flags, "--quantization", "int4") as quantized,
    ):
        rows = [memory(quantized), speed(plain, quantized)]
    print("| Measure | `--quantization int4` | bf16 | Result |\n| --- | --- | --- | --- |")
    for row in rows:
        print(f"| {row.measure} | {row.own} | {row.against} | {'met' if row.met else 'missed'} |")
    passed = all(row.met for row in rows)
    sys.exit(0 if passed or arguments.tiny else 1)


if __name__ == "__main__":
    main()
