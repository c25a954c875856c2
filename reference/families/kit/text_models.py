"""Record the cases of a model that has a tokenizer and no processor."""

from pathlib import Path

from transformers import AutoTokenizer

from reference.cases import Json
from reference.families.kit.answers import record_cases
from reference.families.kit.conversations import text_only
from reference.oracle import Inputs


def record_text_cases(checkpoint: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)

    def prepare(messages: list[Json]) -> Inputs:
        return dict(
            tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")
        )

    record_cases(checkpoint, text_only(), prepare)
