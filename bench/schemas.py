"""Count the refusals and invalid answers for real JSON schemas: `python -m bench.schemas FOLDER`.

FOLDER holds schemas as .json files at any depth, such as `data/` of github.com/guidance-ai/jsonschemabench. The model
is a tiny random one, which follows no format by itself. Needs a built target/release/tapetum, and `jsonschema[format]`.
The exit status is 1 if an answer is invalid, or if more than one schema in 20 is refused.
"""

import argparse
import json
import random
import re
import sys
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import httpx
import jsonschema  # type: ignore[import-untyped]
import referencing.exceptions

from reference.cases import Json
from reference.server import ROOT, serve

TINY = ROOT / "tests/fixtures/families/idefics3/checkpoint"
MOST_REFUSED = 0.05
FORMATS = jsonschema.Draft202012Validator.FORMAT_CHECKER
# jsonschema silently skips a format whose package is missing.
NEEDED_FORMATS = {"date-time", "duration", "hostname", "json-pointer", "uri", "uri-template"}
# A random model seldom closes a string. The first bias leaves out optional parts, and the second asks for more.
BIASES = [{'"': 9, "}": 12, "]": 12, ",": 8, "@": 4}, {'"': 12, "}": 7, "]": 8, ",": 7, "@": 4}]


def multiple_of(validator: Any, step: float, value: object, schema: Json) -> Iterator[Exception]:
    """The specification divides decimals. jsonschema divides doubles, for which 0.07 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield jsonschema.ValidationError(f"{value} is not a multiple of {step}")


def verdict(choice: Json, schema: Json) -> tuple[str, str]:
    """The kind of outcome, and what there is to say about it."""
    if choice["finish_reason"] == "length":
        return "cut off", ""
    answer = choice["message"]["content"]
    draft = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    validator = jsonschema.validators.extend(draft, {"multipleOf": multiple_of})
    try:
        validator(schema, format_checker=FORMATS).validate(json.loads(answer))
    except (json.JSONDecodeError, jsonschema.ValidationError) as error:
        return "invalid", f"{str(error).splitlines()[0]} in {answer!r}"
    except (re.error, referencing.exceptions.Unresolvable) as error:
        return "not judged", f"jsonschema fails on the schema: {error}"
    return "valid", ""


def outcomes(http: httpx.Client, schema: Json, biases: list[Json], seed: int) -> Iterator[tuple[str, str]]:
    for bias in biases:
        body = {
            "messages": [{"role": "user", "content": "Answer in JSON."}],
            "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
            "logit_bias": bias,
            "n": 2,
            "temperature": 1,
            "seed": seed,
            "max_tokens": 900,
        }
        reply = http.post("/v1/chat/completions", json=body)
        if reply.is_error:
            yield "refused", reply.text
            return
        for choice in reply.json()["choices"]:
            yield verdict(choice, schema)


def token_of(http: httpx.Client, character: str) -> str:
    return str(http.post("/tokenize", json={"prompt": character}).json()["tokens"][-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=200, help="schemas to draw (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="of the draw and the answers (default: %(default)s)")
    arguments = parser.parse_args()
    files = sorted(arguments.folder.rglob("*.json"))
    if not 0 < arguments.count <= len(files):
        parser.error(f"--count must be from 1 to the number of .json files in {arguments.folder}, {len(files)}")
    if missing := NEEDED_FORMATS - set(FORMATS.checkers):
        parser.error(f"install jsonschema[format], or these formats are not checked: {', '.join(sorted(missing))}")

    total: Counter[str] = Counter()
    answered = 0
    with serve(TINY, "--no-speculation") as server:
        biases = [{token_of(server.http, text): weight for text, weight in bias.items()} for bias in BIASES]
        for file in random.Random(arguments.seed).sample(files, arguments.count):
            found = list(outcomes(server.http, json.loads(file.read_bytes()), biases, arguments.seed))
            for kind, detail in found:
                total[kind] += 1
                if detail:
                    print(f"{file.relative_to(arguments.folder)}: {kind}: {detail}", file=sys.stderr)
            answered += any(kind == "valid" for kind, _ in found)
    print(f"Of {arguments.count} schemas, {total['refused']} are refused, and {answered} have a valid answer.")
    print("Answers:", ", ".join(f"{total[kind]} {kind}" for kind in ("valid", "invalid", "cut off", "not judged")))
    sys.exit(1 if total["invalid"] or total["refused"] > MOST_REFUSED * arguments.count else 0)


if __name__ == "__main__":
    main()
