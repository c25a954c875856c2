"""Check and time tapetum on one GPU, in stages that each have a time limit.

    python -m bench.gpu [--stages STAGE ...] [--out FOLDER] [--folder FOLDER]
    python -m bench.gpu --device cpu --shape tiny     # only tries the script

The stages run in this order, so that those from first-token to accuracy share one server:

    operations    `tapetum doctor`
    families      every family's tiny checkpoint against its recorded answers
    first-token   one picture, on a random Qwen2-VL of a real shape like the stages below
    decode        one stream, as a share of the measured bandwidth
    streams       64 streams, while all of them decode
    batch         64 requests at once, a picture and 128 tokens each
    accuracy      the gap from `transformers`, and the same request alone and in a batch
    peer          the batch in `transformers`; it also runs `batch`, to give the ratio
    experts       decode with experts and recurrent layers, on four layers of Qwen3.5-35B-A3B's shape
    profile       the card's time by kernel, traced with CUPTI

Needs Linux, the binary, `torch`, `transformers` and Pillow, an otherwise idle card, and no network. The profile also
needs a C++ compiler and CUDA's headers. The 7b shape needs 48 GB on the card, 40 GB of memory and 17 GB in the folder.
It exits non-zero if a stage fails, or if the 7b shape misses a target for speed. Those targets are set for an H100.
"""

import argparse
import os
import shlex
import signal
import sys
import tempfile
from pathlib import Path

from bench.gpu.families import FAMILY_NAMES
from bench.gpu.report import Report
from bench.gpu.settings import Settings
from bench.gpu.shapes import SHAPES
from bench.gpu.stages import STAGES, run_stages
from bench.gpu.worker import adopt_orphans
from reference.server import BINARY, ROOT

DTYPES = ["float32", "bfloat16", "float16"]


def stage_limits(word: str) -> list[tuple[str, float]]:
    """The stages that one `--limit` applies to, each with its seconds. A later flag overrides an earlier one."""
    stage, _, seconds = word.rpartition("=")
    if stage and stage not in STAGES:
        raise argparse.ArgumentTypeError(f"{stage!r} is not a stage")
    names = [stage] if stage else list(STAGES)
    return [(name, float(seconds)) for name in names]


def parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--stages", nargs="+", choices=STAGES, default=list(STAGES), metavar="STAGE", help="all by default")
    add("--device", default="cuda", help="cuda, cuda:N or cpu")
    add("--shape", choices=SHAPES, default="7b", help="of the checkpoint that is timed")
    add("--dtype", choices=DTYPES[1:], default="bfloat16", help="in which it is timed; a T4 needs float16")
    add("--families", nargs="+", choices=FAMILY_NAMES, default=FAMILY_NAMES, metavar="NAME", help="all by default")
    add("--dtypes", nargs="+", choices=DTYPES, default=DTYPES, help="in which the families are checked")
    add(
        "--limit",
        type=stage_limits,
        action="extend",
        default=[],
        metavar="[STAGE=]SECONDS",
        help="for one stage or all",
    )
    add("--setup-limit", type=float, default=120, metavar="SECONDS", help="for the checkpoint, or a server's start")
    add("--out", type=Path, default=ROOT / "target/bench-gpu", help="for results.md, server.log and profile.md")
    add("--folder", type=Path, help="keeps the checkpoint, the photos and the measured bandwidth for later runs")
    add("--kernels", type=Path, metavar="FOLDER", help="tapetum reads its kernels' sources from here")
    add("--server-flags", type=shlex.split, default=[], metavar="FLAGS", help="more flags for the timed server")

    # `argparse` would take a value such as "--speculation" for an option of its own.
    if "--server-flags" in words[:-1]:
        place = words.index("--server-flags")
        words = [*words[:place], f"--server-flags={words[place + 1]}", *words[place + 2 :]]
    arguments = parser.parse_args(words)
    if not Path(BINARY).is_file():
        parser.error(f"{BINARY} does not exist: run `cargo build --release`, or name the binary in TAPETUM")
    if arguments.kernels and not arguments.kernels.is_dir():
        parser.error(f"--kernels: {arguments.kernels} is not a folder")
    return arguments


def main() -> None:
    arguments = parse(sys.argv[1:])
    if arguments.kernels:
        os.environ["TAPETUM_KERNELS"] = str(arguments.kernels.resolve())
    arguments.out.mkdir(parents=True, exist_ok=True)
    adopt_orphans()
    # Unwinding stops the workers and removes the temporary files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory() as scratch:
        settings = Settings(
            device=arguments.device,
            shape=SHAPES[arguments.shape],
            dtype=arguments.dtype,
            families=arguments.families,
            family_dtypes=arguments.dtypes,
            server_flags=arguments.server_flags,
            stage_limits=dict(arguments.limit),
            setup_limit=arguments.setup_limit,
            folder=(arguments.folder or Path(scratch)) / arguments.shape,
            scratch=Path(scratch),
            report=Report(arguments.out),
        )
        passed = run_stages(settings, arguments.stages)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
