"""Record cases.json, and refuse cases that would prove little."""

import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from transformers import GenerationConfig

from reference import oracle
from reference.cases import Json, map_pictures, step_gaps
from reference.families.kit.checkpoint import load_model
from reference.families.kit.conversations import Conversations
from reference.families.kit.files import compact, read_json, write_files

Prepare = Callable[[list[Json]], oracle.Inputs]

STEPS = 6
DECIMALS = 7  # A tiny model's log-probabilities are near -2, where f32 is finer than at a real model's -10.
# The greedy token's log-probability must lead the next by this much, so that rounding cannot change the answer.
LEAST_LEAD = 1e-3
# Other pictures must move the first step's log-probabilities by this much, 100 times the gap that the tests allow.
LEAST_PICTURE_EFFECT = 0.01


def record_cases(
    checkpoint: Path, conversations: Conversations, prepare: Prepare | None = None, model: Any = None
) -> None:
    """Writes cases.json beside `checkpoint`. `prepare` and `model` default to those of the checkpoint."""
    prepare = prepare or partial(oracle.prepare, oracle.load_processor(checkpoint))
    model = model or load_model(checkpoint)
    model.generation_config = GenerationConfig()  # It has no stop tokens, penalties or sampling.
    with mock.patch.object(oracle, "DECIMALS", DECIMALS):
        cases = [_case(model, prepare, name, messages) for name, messages in conversations.items()]
    lines = ",\n".join(compact(case) for case in cases)
    (checkpoint.parent / "cases.json").write_text(f'{{"cases":[\n{lines}\n]}}\n', encoding="utf-8")
    print(f"{checkpoint.parent.name}: prompts of {[len(case['prompt_token_ids']) for case in cases]} tokens")


def record_with_every_expert(checkpoint: Path, conversations: Conversations) -> None:
    """Writes every_expert.json beside `checkpoint`: its cases if each token took all the experts.

    Quantizing may change which experts a token takes, and the answer then jumps whatever the precision. With all of
    them, the answer moves only as far as the weights do.
    """
    config = read_json(checkpoint / "config.json")
    config["text_config"]["num_experts_per_tok"] = config["text_config"]["num_experts"]
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(checkpoint, Path(scratch, "checkpoint"))
        write_files(copy, {"config.json": config})
        record_cases(copy, conversations)
        shutil.copyfile(Path(scratch, "cases.json"), checkpoint.parent / "every_expert.json")


def _case(model: Any, prepare: Prepare, name: str, messages: list[Json]) -> Json:
    inputs = prepare(messages)
    steps = oracle.greedy(model, inputs, STEPS)
    for step in steps:
        best, second, *_ = step["top"].values()
        if best - second < LEAST_LEAD:
            raise ValueError(f"{name!r} has a near-tie: give the checkpoint another seed")
    others = map_pictures(messages, lambda part: part | {"seed": part["seed"] + 100})
    if others != messages:
        [effect] = step_gaps(steps[:1], oracle.greedy(model, prepare(others), 1))
        if effect < LEAST_PICTURE_EFFECT:
            raise ValueError(f"other pictures move the answer to {name!r} by only {effect:.4f}")
    return {"name": name, "messages": messages, "prompt_token_ids": oracle.prompt_token_ids(inputs), "steps": steps}
