"""Record the prompts of each later version of tekken.json: `python -m reference.tekken_versions`."""

import json
import tempfile
from pathlib import Path

from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from reference.cases import Json, request_messages
from reference.server import ROOT
from reference.token_cases import CLOCK, TEKKEN_REQUESTS, TEXTS, call, result, says

# {version: {request: ids}}
FIXTURE = ROOT / "tests/fixtures/tekken_versions.json"
TINY_TEKKEN = ROOT / "tests/fixtures/families/mistral3_tekken/checkpoint/tekken.json"
VERSIONS = ["v7", "v11", "v13"]

# Awkward texts are left out, since every version splits them alike.
REQUESTS: dict[str, Json] = {
    **{name: request for name, request in TEKKEN_REQUESTS.items() if name not in TEXTS and "run of" not in name},
    "consecutive system texts": {
        "messages": [says("system", "Be brief."), says("system", "Rhyme."), says("user", "Hi")]
    },
    "text before a call": {
        "tools": [CLOCK],
        "messages": [
            says("user", "Is it late?"),
            says("assistant", "One moment. ", tool_calls=[call(1, "clock")]),
            result(1, "noon"),
        ],
    },
}


def tokens(version: str) -> Json:
    tekken = json.loads(TINY_TEKKEN.read_bytes())
    tekken["config"]["version"] = version
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "tekken.json")
        file.write_text(json.dumps(tekken))
        tokenizer = MistralTokenizer.from_file(file)

    def encode(request: Json) -> list[int]:
        chat = ChatCompletionRequest(**request | {"messages": request_messages(request["messages"])})
        return list(tokenizer.encode_chat_completion(chat).tokens)

    return {name: encode(request) for name, request in REQUESTS.items()}


def main() -> None:
    recorded = {version: tokens(version) for version in VERSIONS}
    # One prompt a line, so that a change shows which it touched.
    FIXTURE.write_text(json.dumps(recorded, separators=(",", ":")).replace("],", "],\n") + "\n")


if __name__ == "__main__":
    main()
