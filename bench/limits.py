"""What this CPU can do at best, as measured by tapetum-kernels' `limits` example."""

import json
import subprocess
from dataclasses import dataclass, fields

from reference.server import ROOT

COMMAND = ["cargo", "run", "--release", "-q", "-p", "tapetum-kernels", "--example", "limits"]


@dataclass
class Limits:
    instruction_set: str
    threads: int
    peak_gflops: float
    bandwidth_gb_per_s: float
    tower_products_gflops: float


def measure_limits() -> Limits:
    measured = json.loads(subprocess.run(COMMAND, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)
    return Limits(**{field.name: measured[field.name] for field in fields(Limits)})
