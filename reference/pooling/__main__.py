"""Record tests/fixtures/pooling.json: `python -m reference.pooling`.

The conversations are those that Qwen's `Qwen3VLEmbedder` and `Qwen3VLReranker` give their processor. A state is what
the LM head would read, so it is after the last norm and is not normalised.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch

from reference import oracle
from reference.cases import Json, image, text
from reference.families.kit.checkpoint import load_model
from reference.families.kit.files import FIXTURES, compact
from reference.pooling import checkpoints

DECIMALS = 6
LONG = "The picture shows a red box on a green hill, and the other picture shows the same box in the rain. " * 4
OWN_INSTRUCTION = "Find the pictures that answer the user."
INPUTS = {
    "a text": [text("A cat sees well at night.")],
    "a long text": [text(LONG)],
    "a text with Markdown": [text("See ![](cat.png) and the list.")],
    "a picture": [image(1, 64, 48)],
    "a picture and a text": [image(1, 64, 48), text("What is in the picture?")],
    "two pictures": [image(2, 40, 72), image(3, 90, 30)],
}
QUERIES = ["a text", "a picture and a text"]
# Between them they have an untied head, windows, shared keys, recurrences, several residual streams,
# experts and a layer for multi-token prediction.
FAMILIES = ["idefics3", "gemma3", "gemma4", "qwen3_5", "qwen4", "qwen3_vl_moe"]


def rounded(values: Any) -> list[float]:
    return [round(value, DECIMALS) for value in values.tolist()]


def run(model: Any, inputs: oracle.Inputs) -> tuple[Any, Any]:
    """Every token's state, and the last token's logits."""
    states = []
    hook = model.get_output_embeddings().register_forward_pre_hook(lambda _, given: states.append(given[0][0]))
    with torch.inference_mode():
        logits = model(**inputs).logits[0, -1]
    hook.remove()
    [all_states] = states
    assert len(all_states) == inputs["input_ids"].shape[1]
    return all_states, logits


def embedding(model: Any, inputs: oracle.Inputs) -> Json:
    states, _ = run(model, inputs)
    return {"tokens": oracle.prompt_token_ids(inputs), "last": rounded(states[-1]), "mean": rounded(states.mean(0))}


def turns(system: str, parts: list[Json]) -> list[Json]:
    return [{"role": "system", "content": [text(system)]}, {"role": "user", "content": parts}]


def record_embedder(folder: Path) -> Json:
    processor = oracle.load_processor(folder)
    model = load_model(folder)

    def templated(parts: list[Json], instruction: str = checkpoints.EMBEDDER_INSTRUCTION) -> Json:
        return embedding(model, oracle.prepare(processor, turns(instruction, parts)))

    def plain(words: str) -> Json:
        return embedding(model, dict(processor(text=[words], return_tensors="pt")))

    words = INPUTS["a text"][0]["text"]
    return {
        "templated": {name: templated(parts) for name, parts in INPUTS.items()},
        "instructed": templated(INPUTS["a text"], OWN_INSTRUCTION),
        "plain": plain(words),
        "plain and instructed": plain(OWN_INSTRUCTION + words),
    }


def record_plain_text() -> Json:
    """A text in a checkpoint that says nothing about pooling."""
    words = INPUTS["a text"][0]["text"]
    inputs = oracle.load_processor(checkpoints.BASE)(text=[words], return_tensors="pt")
    return {"text": words, **embedding(load_model(checkpoints.BASE), dict(inputs))}


def record_reranker(folder: Path) -> list[Json]:
    processor = oracle.load_processor(folder)
    model = load_model(folder)
    no, yes = processor.tokenizer.convert_tokens_to_ids(["no", "yes"])
    rankings = []
    for instruction in [checkpoints.RERANKER_INSTRUCTION, checkpoints.SAVED_RERANKER_INSTRUCTION]:
        for query in QUERIES:
            logits = []
            prompts = []
            for document in INPUTS.values():
                parts = [text(f"<Instruct>: {instruction}"), text("<Query>:"), *INPUTS[query]]
                parts += [text("\n<Document>:"), *document]
                inputs = oracle.prepare(processor, turns(checkpoints.JUDGE, parts))
                _, last = run(model, inputs)
                logits.append(last[yes] - last[no])
                prompts.append(oracle.prompt_token_ids(inputs))
            ranking = {"instruction": instruction, "query": query, "logits": rounded(torch.stack(logits))}
            rankings.append(ranking | {"first_prompt": prompts[0], "prompt_tokens": sum(map(len, prompts))})
    return rankings


def record_family(name: str) -> Json:
    """The states for the longest of the family's recorded conversations."""
    cases = json.loads((FIXTURES / name / "cases.json").read_text())["cases"]
    case = max(cases, key=lambda case: len(case["prompt_token_ids"]))
    folder = FIXTURES / name / "checkpoint"
    recorded = embedding(load_model(folder), oracle.prepare(oracle.load_processor(folder), case["messages"]))
    if recorded.pop("tokens") != case["prompt_token_ids"]:
        raise ValueError(f"the prompt of {name} is not the recorded one")
    return {"case": case["name"], **recorded}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        sections = {
            "inputs": INPUTS,
            "instruction": OWN_INSTRUCTION,
            "embedder": record_embedder(checkpoints.embedder(Path(folder, "embedder"))),
            "plain text": record_plain_text(),
            "reranker": record_reranker(checkpoints.reranker(Path(folder, "reranker"), has_modules=False)),
            "families": {name: record_family(name) for name in FAMILIES},
        }
    lines = ",\n".join(f"{compact(key)}:{compact(value)}" for key, value in sections.items())
    checkpoints.FIXTURE.write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
