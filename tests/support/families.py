"""The answers that `transformers` gave for each family, and how far a server's are from them."""

import contextlib
import functools
import json
import subprocess
from statistics import mean

from reference.cases import ask, step_gaps
from reference.server import BINARY, serve
from tests.support.checkpoints import FAMILIES

VARIANTS = sorted(folder.name for folder in FAMILIES.iterdir())
MAX_GAP = 1e-4


def cases_of(variant):
    return json.loads((FAMILIES / variant / "cases.json").read_text())["cases"]


def answer(server, case):
    return ask(server.http, case["messages"], len(case["steps"]))


def gap(server, case):
    return mean(step_gaps(case["steps"], answer(server, case).steps))


@contextlib.contextmanager
def family_servers(*common_flags):
    """Yields a function that gives a family's server in f32, and starts it when those flags are first asked for."""
    with contextlib.ExitStack() as servers:

        @functools.cache
        def start(family, *flags):
            checkpoint = FAMILIES / family / "checkpoint"
            return servers.enter_context(serve(checkpoint, "--dtype", "float32", *common_flags, *flags))

        yield start


def cpu_paths():
    """The instruction sets that this CPU has, which the error for an unknown one lists."""
    command = [BINARY, "run", FAMILIES / "llama/checkpoint", "Hi"]
    refused = subprocess.run(command, env={"TAPETUM_CPU": "list"}, capture_output=True, text=True)
    return refused.stderr.strip().split("this CPU has: ")[1].split(", ")
