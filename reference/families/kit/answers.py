"""Record cases.json, and refuse cases that would prove little."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from transformers import GenerationConfig

from reference import oracle
from reference.cases import Json, step_gaps
from reference.families.kit.checkpoint import load_model
from reference.families.kit.conversations import Conversations
from reference.families.kit.files import compact

Prepare = Callable[[list[Json]], oracle.Inputs]

STEPS = 6
DECIMALS = 7  # A tiny model's log-probabilities are near -2, where f32 is finer than at a real model's -10.
LEAST_LEAD = 1e-3  # Of the greedy token's log-probability over the next, so that rounding cannot change the answer.
LEAST_PICTURE_EFFECT = 0.01  # On the first step's log-probabilities: 100 times the gap that the tests allow.


def record_cases(
    checkpoint: Path, conversations: Conversations, prepare: Prepare | None = None, model: Any = None
) -> None:
    """Writes cases.json beside `checkpoint`. `prepare` and `model` default to those of the checkpoint."""
    prepare = prepare or partial(oracle.prepare, oracle.load_processor(checkpoint))
    model = model or load_model(checkpoint)
    model.generation_config = GenerationConfig()  # No stop tokens, penalties or sampling.
    with mock.patch.object(oracle, "DECIMALS", DECIMALS):
        cases = [_case(model, prepare, name, messages) for name, messages in conversations.items()]
    lines = ",\n".join(compact(case) for case in cases)
    (checkpoint.parent / "cases.json").write_text(f'{{"cases":[\n{lines}\n]}}\n', encoding="utf-8")
    print(f"{checkpoint.parent.name}: prompts of {[len(case['prompt_token_ids']) for case in cases]} tokens")


def _case(model: Any, prepare: Prepare, name: str, messages: list[Json]) -> Json:
    inputs = prepare(messages)
    steps = oracle.greedy(model, inputs, STEPS)
    for step in steps:
        best, second, *_ = step["top"].values()
        if best - second < LEAST_LEAD:
            raise ValueError(f"{name!r} has a near-tie: give the checkpoint another seed")
    if (others := _with_other_pictures(messages)) != messages:
        [effect] = step_gaps(steps[:1], oracle.greedy(model, prepare(others), 1))
        if effect < LEAST_PICTURE_EFFECT:
            raise ValueError(f"other pictures move the answer to {name!r} by only {effect:.4f}")
    return {"name": name, "messages": messages, "prompt_token_ids": oracle.prompt_token_ids(inputs), "steps": steps}


def _with_other_pictures(messages: list[Json]) -> list[Json]:
    def other(part: Json) -> Json:
        return part | {"seed": part["seed"] + 100} if part["type"] == "image" else part

    return [m if isinstance(m["content"], str) else m | {"content": [other(p) for p in m["content"]]} for m in messages]
