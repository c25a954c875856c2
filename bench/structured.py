"""Measure what a JSON schema costs, and check that answers follow it: `python -m bench.structured`.

Needs an otherwise idle machine and a built target/release/tapetum. Progress goes to stderr, the results to stdout.
The exit status is 1 if an answer breaks its schema.
"""

import argparse
import json
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

import httpx
from jsonschema import Draft202012Validator  # type: ignore[import-untyped]

from reference.cases import Json
from reference.server import serve

STREAMS = 16
TIMED_TOKENS = 96
TARGET = 0.9
CHECKED_TOKENS = 160


def record(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties)}


def array(items: Json, fewest: int, most: int) -> Json:
    return {"type": "array", "items": items, "minItems": fewest, "maxItems": most}


def integer(least: int, most: int) -> Json:
    return {"type": "integer", "minimum": least, "maximum": most}


WORD: Json = {"type": "string", "maxLength": 16}
FLAG: Json = {"type": "boolean"}
NOTHING: Json = {"type": "null"}
POINT = record(x=integer(0, 999), y=integer(0, 999))
# It asks for so much that no timed answer reaches its end.
TIMED_SCHEMA = array(record(name={"type": "string"}, count=integer(0, 99), is_alive=FLAG), 50, 100)
SCHEMAS: dict[str, Json] = {
    "person": record(name=WORD, age=integer(0, 120), employed=FLAG),
    "free text": record(caption={"type": "string"}),
    "enum": {"enum": ["cat", "naïve 猫", 'a "b"', 3, None, [1, 2]]},
    "constant": record(version={"const": {"major": 1}}, ok=FLAG),
    "signed integer": integer(-250, -3),
    "open range": record(score={"type": "number", "exclusiveMinimum": 0, "maximum": 2.5}),
    "multiple": record(price=integer(10, 500) | {"multipleOf": 5}),
    "lengths": {"type": "string", "minLength": 5, "maxLength": 9},
    "pattern": record(plate={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    "formats": record(**{name: {"type": "string", "format": name} for name in ("uuid", "ipv4")}),
    "list": array(WORD, 2, 4),
    "matrix": array(array(integer(0, 9), 2, 2), 1, 3),
    "tuple": {"type": "array", "prefixItems": [WORD, integer(0, 9), FLAG], "items": False, "minItems": 3},
    "optional keys": record(id=integer(1, 99), note=WORD, done=FLAG) | {"required": ["note"]},
    "nullable": record(owner={"type": ["string", "null"], "maxLength": 8}, spot={"anyOf": [POINT, NOTHING]}),
    "map": {"type": "object", "additionalProperties": integer(0, 9)},
    "tagged union": {"oneOf": [record(kind={"const": "dot"}, at=POINT), record(kind={"const": "text"}, text=WORD)]},
    "merged": {"allOf": [POINT, record(label=WORD)]},
    "references": {"$defs": {"point": POINT}} | record(corners=array({"$ref": "#/$defs/point"}, 2, 2)),
    "recursive": record(leaf=FLAG, rest={"anyOf": [{"$ref": "#"}, NOTHING]}),
}


def request(question: str, seed: int, schema: Json | None) -> Json:
    body = {"messages": [{"role": "user", "content": question}], "temperature": 1, "seed": seed}
    if schema:
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    return body


def arrivals(http: httpx.Client, schema: Json | None, seed: int) -> list[float]:
    """When each token of one answer came."""
    body = request(f"List {seed} things in a garden.", seed, schema)
    body |= {"max_tokens": TIMED_TOKENS, "ignore_eos": True, "stream": True, "return_token_ids": True}
    times: list[float] = []
    with http.stream("POST", "/v1/chat/completions", json=body) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                now = time.perf_counter()
                chunk = json.loads(line.removeprefix("data: "))
                times += [now] * len(chunk["choices"][0]["token_ids"])
    if len(times) != TIMED_TOKENS:
        raise RuntimeError(f"asked for {TIMED_TOKENS} tokens, got {len(times)}")
    return times


def tokens_per_second(http: httpx.Client, schema: Json | None, repeat: int) -> float:
    """The rate of all streams together, from the moment at which the last of them has begun."""
    seeds = range(repeat * STREAMS, (repeat + 1) * STREAMS)
    with ThreadPoolExecutor(STREAMS) as pool:
        streams = list(pool.map(partial(arrivals, http, schema), seeds))
    start = max(times[0] for times in streams)
    end = max(times[-1] for times in streams)
    tokens = sum(moment > start for times in streams for moment in times)
    return tokens / (end - start)


def compare_speeds(http: httpx.Client, repeats: int) -> None:
    """The two take turns, so that a slow spell of the machine falls on both. The first turn warms up."""
    free_rates = []
    constrained_rates = []
    for repeat in range(repeats + 1):
        free = tokens_per_second(http, None, repeat)
        constrained = tokens_per_second(http, TIMED_SCHEMA, repeat)
        print(f"{repeat}/{repeats}: free {free:.1f}, JSON {constrained:.1f} tokens/s", file=sys.stderr)
        free_rates.append(free)
        constrained_rates.append(constrained)
    free = median(free_rates[1:])
    constrained = median(constrained_rates[1:])
    share = constrained / free
    print(f"{STREAMS} streams, median of {repeats}: free {free:.1f} tokens/s, JSON {constrained:.1f} tokens/s.")
    print(f"That is {share:.1%}; the target of {TARGET:.0%} is {'met' if share >= TARGET else 'missed'}.")


def verdict(choice: Json, schema: Json) -> str:
    if choice["finish_reason"] == "length":
        return "cut off"
    answer = choice["message"]["content"]
    validator = Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
    try:
        if validator.is_valid(json.loads(answer)):
            return "valid"
    except json.JSONDecodeError:
        pass
    print(f"invalid: {answer!r}", file=sys.stderr)
    return "invalid"


def check_answers(http: httpx.Client, each: int) -> bool:
    total: Counter[str] = Counter()
    for seed, (name, schema) in enumerate(SCHEMAS.items()):
        body = request(f"Give an example in JSON: {name}.", seed, schema) | {"n": each, "max_tokens": CHECKED_TOKENS}
        choices = http.post("/v1/chat/completions", json=body).raise_for_status().json()["choices"]
        verdicts = Counter(verdict(choice, schema) for choice in choices)
        print(f"{name}: {dict(verdicts)}", file=sys.stderr)
        total += verdicts
    counts = ", ".join(f"{total[kind]} {kind}" for kind in ("valid", "cut off", "invalid"))
    print(f"{total.total()} answers over {len(SCHEMAS)} schemas, of at most {CHECKED_TOKENS} tokens: {counts}.")
    return not total["invalid"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="a hub name or a folder")
    parser.add_argument("--repeats", type=int, default=3, help="timed runs of each kind (default: %(default)s)")
    parser.add_argument("--answers", type=int, default=50, help="for each schema (default: %(default)s)")
    arguments = parser.parse_args()
    if min(arguments.repeats, arguments.answers) < 1:
        parser.error("--repeats and --answers must be at least 1")
    # JSON repeats itself more than free text does, so speculation would hide some of the grammar's cost.
    with serve(arguments.model, "--no-speculation", "--max-best-of", str(arguments.answers)) as server:
        print(f"{arguments.model}, without speculation.")
        compare_speeds(server.http, arguments.repeats)
        sys.exit(0 if check_answers(server.http, arguments.answers) else 1)


if __name__ == "__main__":
    main()
