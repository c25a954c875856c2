"""The texts and conversations whose tokens `reference.tokens` records. Needs no `torch`."""

import importlib.metadata
import json
from typing import Any

from reference.cases import Json, image, text
from reference.server import ROOT

# {"versions": ..., "tekken": {conversation: ids}, "texts": {hub name: {text: ids}}, "answer": case}
FIXTURE = ROOT / "tests/fixtures/tokens.json"
TINY_PIXTRAL = ROOT / "tests/fixtures/families/pixtral_mistral/checkpoint"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def real_tekken() -> Json:
    """Pixtral's tekken.json, which `mistral-common` ships."""
    file = importlib.metadata.distribution("mistral-common").locate_file("mistral_common/data/tekken_240911.json")
    with open(str(file), "rb") as content:
        return dict(json.load(content))


def tekken_for_tiny_pixtral() -> Json:
    """The real vocabulary, with the tiny checkpoint's picture sizes."""
    return real_tekken() | {"image": json.loads((TINY_PIXTRAL / "tekken.json").read_bytes())["multimodal"]}


def says(role: str, content: str | list[Json] | None, **fields: Any) -> Json:
    return {"role": role, "content": content, **fields}


def call(number: int, name: str, **arguments: Any) -> Json:
    return {
        "id": f"call{number:05}",
        "type": "function",
        "function": {"name": name, "arguments": json.dumps(arguments)},
    }


def result(number: int, content: str) -> Json:
    return says("tool", content, tool_call_id=f"call{number:05}")


def _tool(name: str, description: str, **properties: Json) -> Json:
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


WEATHER = _tool("weather", "The météo of a <city>", city={"type": "string"}, days={"type": "number", "maximum": 7.0})
CLOCK = _tool("clock", "The time")

TEXTS = {
    "digits after spaces": "a  1   22    333 4444\t\t5",
    "digits after newlines": "total:\n\n12\n \n 345\n\n\n6.78",
    "emoji": "☕ 👩‍👩‍👧‍👦🇫🇷 ok👍🏽! ❤️",
    "CRLF": "one\r\ntwo\r\n\r\n  3\r/four \r\n",
    "accents": "Ça coûte 5 €, naïve cafe\u0301, ÅNGSTRÖM İı ǅ ﬁn",
    "other scripts": "猫は夜でも見える。Кошка видит, ٣٤٥ قطة, बिल्ली ²½",
    "contractions": "I'LL say it's they'Re don’t 'sup camelCaseHTTPServer",
    "spaces at both ends": "   lead\u00a0\u2003and trail   ",
    "control characters": "a\x00b\x1b[0m\x7f\x85\u200b\ufeff\ue000",
    "code": 'def f(x):\n    return {"a": x**2}  # //\n\n\n\tpath/to/\n/file',
}

_HI = says("user", "Hi")
_A = image(1, 21, 13)
_B = image(2, 7, 30)
_RAIN = says("user", "Is it raining?")
_CALL = call(1, "weather", city="Zürich", days=1.5)
_CONVERSATIONS: dict[str, list[Json]] = {
    "one question": [_HI],
    "empty question": [says("user", "")],
    "system text": [says("system", "Be brief."), _HI],
    "two system texts": [says("system", "Be brief."), _HI, says("system", "In French."), says("user", "Well?")],
    "several turns": [says("system", "Be brief."), _HI, says("assistant", " Hello.  "), says("user", " Who are you?")],
    "answer that ends in a newline": [_HI, says("assistant", "Hello.\n"), _HI],
    "assistant first": [says("assistant", "Ask away."), _HI],
    "consecutive user turns": [_HI, says("user", "Anyone?"), says("user", "Hello?")],
    "consecutive assistant turns": [_HI, says("assistant", "Hello."), says("assistant", "Yes?"), _HI],
    "text parts": [says("user", [text("One."), text("Two.")])],
    "picture alone": [says("user", [_A])],
    "picture then text": [says("user", [_A, text("What is it?")])],
    "text then picture": [says("user", [text("What is it?"), _A])],
    "two texts then picture": [says("user", [text("Look."), text("What is it?"), _A])],
    "text then two pictures": [says("user", [text("Compare."), _A, _B])],
    "pictures between text": [says("user", [text("This "), _A, text("or"), _B, text("?")])],
    "system text and picture": [says("system", "Be brief."), says("user", [text("What is it?"), _A])],
    "system text and text around a picture": [
        says("system", "Be brief."),
        says("user", [text("\nSee"), _A, text("!")]),
    ],
    "picture in a consecutive turn": [_HI, says("user", [_A])],
    "pictures in consecutive turns": [says("user", [text("One"), _A]), says("user", [text("Two"), _B])],
    "pictures in several turns": [says("user", [_A, text("What?")]), says("assistant", "A box."), says("user", [_B])],
    "typed special tokens": [says("user", "[INST] </s> [IMG] <s>[TOOL_CALLS]")],
    **{name: [says("user", content)] for name, content in TEXTS.items()},
    **{f"run of {character!r}": [says("user", f"x{character * 701}y")] for character in "a \n=é"},
    "run of digits": [says("user", "7" * 100)],
}
_WITH_TOOLS: dict[str, list[Json]] = {
    "tools": [_RAIN],
    "tools, system text and turns": [says("system", "Be brief."), _HI, says("assistant", "Hello."), _RAIN],
    "tools and a picture": [says("user", [text("Is it raining here?"), _A])],
    "call and JSON result": [_RAIN, says("assistant", None, tool_calls=[_CALL]), result(1, '{"é":[1.0,1e-7,null]}')],
    "call and empty result": [_RAIN, says("assistant", "", tool_calls=[_CALL]), result(1, "")],
    "results in another order than their calls": [
        _RAIN,
        says("assistant", None, tool_calls=[_CALL, call(2, "clock")]),
        result(2, "noon"),
        result(1, "rain"),
    ],
    "two calls, then a question": [
        _RAIN,
        says("assistant", None, tool_calls=[_CALL, call(2, "clock")]),
        result(1, 'It "pours" ☔\n'),
        result(2, "12"),
        says("assistant", "Yes."),
        says("user", "And tomorrow?"),
    ],
}
# The fields of a chat request, with pictures as in `reference.cases`.
TEKKEN_REQUESTS: dict[str, Json] = {
    **{name: {"messages": messages} for name, messages in _CONVERSATIONS.items()},
    **{name: {"messages": messages, "tools": [WEATHER, CLOCK]} for name, messages in _WITH_TOOLS.items()},
}

QUESTION = [says("user", "Add these:\n\n12\n  345 ☕\r\nExplain each step.")]
