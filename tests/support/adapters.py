"""The adapters that reference/adapters.py has written with PEFT, and PEFT's answers with them."""

import json
import shutil
from statistics import mean

from reference.cases import ask, step_gaps, tokens_of
from reference.server import ROOT
from tests.support.checkpoints import edit_json
from tests.support.families import MAX_GAP, cases_of

ADAPTERS = ROOT / "tests/fixtures/adapters"
# Every base has the first. Those whose adapters share batches in the tests have all three.
KINDS = ["everything", "decoder", "pictures"]
WEIGHTS = "adapter_model.safetensors"


def modules(base):
    """The flag that serves each of a base's adapters under the name of its kind."""
    return ["--lora-modules", *(f"{folder.name}={folder}" for folder in sorted((ADAPTERS / base).iterdir()))]


def adapted_cases(base, kind="everything"):
    """The base's conversations, with PEFT's steps."""
    conversations = {case["name"]: case for case in cases_of(base.partition("-")[0])}
    recorded = json.loads((ADAPTERS / base / kind / "cases.json").read_text())["cases"]
    return [conversations[case["name"]] | case for case in recorded]


def answer_with(server, model, case):
    return ask(server.http, case["messages"], len(case["steps"]), model=model).steps


def check_steps(case, steps):
    assert tokens_of(steps) == tokens_of(case["steps"]), case["name"]
    assert mean(step_gaps(case["steps"], steps)) < MAX_GAP, case["name"]


def check_against_peft(server, base, kind="everything", model=None):
    for case in adapted_cases(base, kind):
        check_steps(case, answer_with(server, model or kind, case))


def copy_of_adapter(folder, base="idefics3", kind="everything", **settings):
    shutil.copytree(ADAPTERS / base / kind, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("cases.json"))
    edit_json(folder / "adapter_config.json", lambda config: config.update(settings))
    return folder
