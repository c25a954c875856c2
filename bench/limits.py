"""What this CPU is, and what it can do at best, as measured by tapetum-kernels' `limits` example."""

import json
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from reference.server import ROOT

CARGO_COMMAND = ["cargo", "run", "--release", "-q", "-p", "tapetum-kernels", "--example", "limits"]


@dataclass
class Limits:
    cpu: str
    has_vnni: bool
    instruction_set: str
    threads: int
    peak_gflops: float
    bandwidth_gb_per_s: float


def measure_limits(command: list[str]) -> Limits:
    measured = json.loads(subprocess.check_output(command, cwd=ROOT))
    cpuinfo = Path("/proc/cpuinfo").read_text()
    return Limits(
        cpu=re.findall(r"model name\s*: (.*)", cpuinfo)[0],
        has_vnni=measured["has_vnni"],
        instruction_set=measured["instruction_set"],
        threads=measured["threads"],
        peak_gflops=measured["peak_gflops"],
        bandwidth_gb_per_s=measured["bandwidth_gb_per_s"],
    )
