"""How evenly the kernels would share a model's work among 64 threads, as their `shares` example counts it."""

import json
import subprocess

from reference.server import ROOT

CARGO_COMMAND = ["cargo", "run", "--release", "-q", "-p", "tapetum-kernels", "--example", "shares"]


def count_shares(command: list[str]) -> dict[str, float]:
    """The longest thread's share of the work, by stage."""
    stages = json.loads(subprocess.check_output(command, cwd=ROOT))["stages"]
    return {name: stage["longest_share"] for name, stage in stages.items()}
