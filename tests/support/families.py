"""The answers that `transformers` gave for each family, and how far a server's are from them."""

import json
import subprocess
from statistics import mean

from reference.cases import ask, step_gaps
from reference.server import BINARY
from tests.support.checkpoints import FAMILIES

VARIANTS = sorted(folder.name for folder in FAMILIES.iterdir())
MAX_GAP = 1e-4


def cases_of(variant):
    return json.loads((FAMILIES / variant / "cases.json").read_text())["cases"]


def answer(server, case):
    return ask(server.http, case["messages"], len(case["steps"]))


def gap(server, case):
    return mean(step_gaps(case["steps"], answer(server, case).steps))


def cpu_paths():
    """The error for an unknown name lists those that this CPU has."""
    command = [BINARY, "run", FAMILIES / "llama/checkpoint", "Hi"]
    refused = subprocess.run(command, env={"TAPETUM_CPU": "list"}, capture_output=True, text=True)
    return refused.stderr.strip().split("this CPU has: ")[1].split(", ")
