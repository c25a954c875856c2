"""Record PEFT's embeddings and scores with the tiny Qwen3-VL's adapters: `python -m reference.pooling.adapters`."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel

from reference import oracle
from reference.adapters import ADAPTERS
from reference.cases import Json, text
from reference.families.kit.checkpoint import load_model
from reference.families.kit.files import compact
from reference.pooling import checkpoints
from reference.pooling.__main__ import INPUTS, embedding, rounded, run, turns

# The second also changes the head, and so a reranker's two answers.
KINDS = ["everything", "decoder"]
NAMES = ["a long text", "a picture and a text"]


def adapted(folder: Path, kind: str) -> Any:
    return PeftModel.from_pretrained(load_model(folder), ADAPTERS / "qwen3_vl" / kind).eval().get_base_model()


def record_states(folder: Path, kind: str) -> Json:
    processor = oracle.load_processor(folder)
    model = adapted(folder, kind)
    prompts = {name: oracle.prepare(processor, turns(checkpoints.EMBEDDER_INSTRUCTION, INPUTS[name])) for name in NAMES}
    return {name: embedding(model, inputs)["last"] for name, inputs in prompts.items()}


def record_logits(folder: Path, kind: str) -> Json:
    """The query is "a text"."""
    processor = oracle.load_processor(folder)
    model = adapted(folder, kind)
    no, yes = processor.tokenizer.convert_tokens_to_ids(["no", "yes"])
    query = [text(f"<Instruct>: {checkpoints.RERANKER_INSTRUCTION}"), text("<Query>:"), *INPUTS["a text"]]
    logits = []
    for name in NAMES:
        parts = [*query, text("\n<Document>:"), *INPUTS[name]]
        _, last = run(model, oracle.prepare(processor, turns(checkpoints.JUDGE, parts)))
        logits.append(last[yes] - last[no])
    return dict(zip(NAMES, rounded(torch.stack(logits)), strict=True))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        embedder = checkpoints.embedder(Path(folder, "embedder"))
        reranker = checkpoints.reranker(Path(folder, "reranker"), has_modules=False)
        recorded = {
            kind: {"states": record_states(embedder, kind), "logits": record_logits(reranker, kind)} for kind in KINDS
        }
    (ADAPTERS / "pooling.json").write_text(compact(recorded) + "\n")


if __name__ == "__main__":
    main()
