"""Record what the real tokenizers make of `reference.token_cases`: `python -m reference.tokens`. Needs `torch`."""

import importlib.metadata
import json
import tempfile
from pathlib import Path

from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from reference import oracle
from reference.cases import Json, request_messages
from reference.families.kit.files import compact
from reference.token_cases import FIXTURE, QUESTION, SMOLLM2, SMOLVLM, TEKKEN_REQUESTS, TEXTS, tekken_for_tiny_pixtral

STEPS = 8


def tekken_tokens() -> Json:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "tekken.json")
        file.write_text(json.dumps(tekken_for_tiny_pixtral()))
        tokenizer = MistralTokenizer.from_file(file)

    def encode(request: Json) -> list[int]:
        chat = ChatCompletionRequest(**request | {"messages": request_messages(request["messages"])})
        return list(tokenizer.encode_chat_completion(chat).tokens)

    return {name: encode(request) for name, request in TEKKEN_REQUESTS.items()}


def text_tokens() -> Json:
    tokenizers = {SMOLVLM: oracle.load_processor(SMOLVLM).tokenizer, SMOLLM2: AutoTokenizer.from_pretrained(SMOLLM2)}
    return {
        model: {name: tokenizer.encode(content) for name, content in TEXTS.items()}
        for model, tokenizer in tokenizers.items()
    }


def answer() -> Json:
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype="float32").eval()
    model.generation_config = GenerationConfig()
    return oracle.record(AutoTokenizer.from_pretrained(SMOLLM2), model, SMOLLM2, QUESTION, STEPS)


def main() -> None:
    versions = {package: importlib.metadata.version(package) for package in ("transformers", "mistral-common")}
    parts = {"versions": versions, "tekken": tekken_tokens(), "texts": text_tokens(), "answer": answer()}

    def lines(entries: Json) -> str:
        """One entry a line, so that a change shows which it touched."""
        return ",\n".join(f"{compact(key)}:{compact(value)}" for key, value in entries.items())

    content = ",\n".join(f'"{name}":{{\n{lines(entries)}\n}}' for name, entries in parts.items())
    FIXTURE.write_text(f"{{{content}}}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
