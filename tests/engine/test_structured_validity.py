"""An answer is valid under the schema, or the refusal names a place in it. `jsonschema` is the judge."""

import calendar
import datetime
import ipaddress
import json
import random
import re
import uuid

import jsonschema
import pytest

from tests.support.openai_api import END, TEXT, chat, refusal
from tests.support.schemas import DIGIT, favouring, record, sample, valid

FLAG = {"type": "boolean"}
TEXT_TYPE = {"type": "string"}
ARRAY_TYPE = {"type": "array"}
DRAFT_4 = "http://json-schema.org/draft-04/schema#"
DRAFT_7 = "http://json-schema.org/draft-07/schema#"


def strings(server, format_name, pattern, **fields):
    """The pattern only steers the model to an edge, where the format must stop it."""
    schema = {"type": "string", "format": format_name, "pattern": pattern}
    return {json.loads(answer) for answer in sample(server, guided_json=schema, **fields)}


@pytest.mark.parametrize(("format_name", "start"), [("time", ""), ("date-time", "2024-05-01T")])
def test_no_minute_has_a_second_60(tiny, format_name, start):
    answers = strings(tiny, format_name, f"^{start}10:15:(59|60)Z$", logit_bias=favouring(tiny, {"6": 100}))
    assert answers == {f"{start}10:15:59Z"}


@pytest.mark.parametrize(("format_name", "end"), [("date", ""), ("date-time", "T00:00:00Z")])
@pytest.mark.parametrize("year", [1, 4, 400, 1900, 1996, 2000, 2023, 2024, 2100, 9999])
def test_each_month_ends_on_its_last_day(tiny, format_name, end, year):
    highest_digit = favouring(tiny, {str(digit): 20 * digit - 90 for digit in range(10)})
    for month in range(1, 13) if year == 2023 else [2]:
        start = f"{year:04}-{month:02}-"
        answers = strings(tiny, format_name, f"^{start}..{end}$", logit_bias=highest_digit, n=1, temperature=0)
        assert answers == {f"{start}{calendar.monthrange(year, month)[1]}{end}"}


def test_there_is_no_year_0(tiny):
    assert strings(tiny, "date", "^000[01]-01-01$", logit_bias=favouring(tiny, {"0": 100})) == {"0001-01-01"}


PARSERS = {
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
    "date-time": datetime.datetime.fromisoformat,
    "ipv4": ipaddress.IPv4Address,
    "ipv6": ipaddress.IPv6Address,
    "uuid": uuid.UUID,
}


@pytest.mark.parametrize("format_name", PARSERS)
def test_python_parses_each_format(tiny, format_name):
    for answer in sample(tiny, guided_json={"type": "string", "format": format_name}, n=32):
        PARSERS[format_name](json.loads(answer))


def test_a_hostname_has_at_most_253_characters(tiny):
    """RFC 1034, section 3.1."""
    never_ending = favouring(tiny, {'"': -100, "a": 100})
    [answer] = sample(tiny, guided_json={"type": "string", "format": "hostname"}, logit_bias=never_ending, n=1)
    assert len(json.loads(answer)) <= 253


@pytest.mark.parametrize("keyword", ["anyOf", "oneOf"])
def test_properties_beside_a_choice_get_the_keys_of_one_branch(tiny, keyword):
    schema = record(m=DIGIT) | {keyword: [record(z=DIGIT), record(a=FLAG)]}
    answers = sample(tiny, guided_json=schema, n=24, logit_bias=favouring(tiny, {",": 100}))
    assert {"".join(value) for value in valid(answers, schema)} == {"mz", "ma"}


def test_an_additional_key_cannot_spell_a_listed_one(tiny):
    """With \\u0061 it could be a second `a`, and a parser keeps the last value of a key."""
    schema = record(a=DIGIT) | {"additionalProperties": FLAG, "minProperties": 2}
    bias = favouring(tiny, {"\\": 100, "u": 100})
    choices = chat(tiny, guided_json=schema, logit_bias=bias, temperature=2, seed=0, n=12, max_tokens=40).choices
    escapes = {escape for choice in choices for escape in re.findall(r"\\(.)", choice.message.content)}
    assert escapes and "u" not in escapes


@pytest.mark.parametrize(
    "bounds",
    [
        {"exclusiveMinimum": 0, "maximum": 0.5},
        {"exclusiveMinimum": 7, "allOf": [{"maximum": 7.25}]},
        {"minimum": -0.5, "exclusiveMaximum": 0},
        {"minimum": -1.5, "exclusiveMaximum": -1},
        {"$schema": DRAFT_4, "minimum": 0, "exclusiveMinimum": True, "maximum": 0.5},
    ],
    ids=json.dumps,
)
def test_an_exclusive_bound_is_not_an_answer(tiny, bounds):
    schema = {"type": "number"} | bounds
    for answer in sample(tiny, guided_json=schema, logit_bias={str(END): 100}):
        jsonschema.validate(json.loads(answer), schema)


def tagged(tag, **properties):
    return record(kind={"const": tag}, **properties)


NODE = {"$ref": "#/$defs/node"}
ENFORCED = {
    "required keys tell branches apart": {"oneOf": [record(a=DIGIT), record(b=DIGIT)]},
    "constants with titles": {"oneOf": [{"const": f"c{number}", "title": "C"} for number in range(300)]},
    "a large union": {"oneOf": [record(a=FLAG, kind={"const": number}) for number in range(300)]},
    "a tag that the parent requires": {
        "type": "object",
        "required": ["kind"],
        "oneOf": [{"properties": {"kind": {"const": tag}}} for tag in "ab"],
    },
    "a recursive union": NODE | {"$defs": {"node": {"oneOf": [tagged("leaf"), tagged("pair", rest=NODE)]}}},
    "a reference with a bound": {"$ref": "#/$defs/digit", "minimum": 8, "$defs": {"digit": DIGIT}},
    "a reference into allOf": {
        "$ref": "#/$defs/base",
        "allOf": [record(a=FLAG), record(b={"$ref": "#/allOf/0/properties/a"})],
        "$defs": {"base": record(a={})},
    },
    "a reference outside $defs": {"$ref": "#/components/a%20b~1c", "components": {"a b/c": record(a=DIGIT)}},
    "control characters in a class": {"type": "string", "pattern": r"^a[\x01-\x03]?[^\x00][\x01-\x0a]b$"},
    "a metaschema without a draft": record(a=DIGIT) | {"$schema": "http://json-schema.org/schema#"},
    "an anchor": {"$ref": "#digit", "$defs": {"a": DIGIT | {"$anchor": "digit"}}},
    "a nested $id": record(a={"$id": "urn:test:a", "$ref": "#/$defs/x", "$defs": {"x": FLAG}})
    | {"$defs": {"x": DIGIT}},
    "additionalItems beside prefixItems": {
        "type": "array",
        "prefixItems": [FLAG],
        "additionalItems": False,
        "minItems": 1,
        "maxItems": 1,
    },
    "an old tuple": {"$schema": DRAFT_7, "type": "array", "items": [FLAG, DIGIT], "additionalItems": False},
    "the bounds of 64 bits": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
    "a whole number beyond a double": {"enum": [2**53 + 1, -(2**63)]},
    "a bound beyond a double": {"type": "integer", "minimum": 2**53 + 1, "maximum": 2**53 + 2},
    "the bounds of a double": {"type": "number", "minimum": -1.7976931348623157e308, "maximum": 5e-324},
    "huge sizes": {"type": "array", "maxItems": 2**64, "items": {"const": "a", "maxLength": 1e30}},
    "a control character in a constant": {"enum": ["\x1b[0m", "\x7f"]},
    "a branch with a backreference": {"anyOf": [{"type": "string", "pattern": r"(a)\1"}, FLAG]},
    "an optional key in another document": {"properties": {"a": {"$ref": "other.json#/a"}, "b": FLAG}},
    "a format that is an annotation": {"type": "string", "format": "postcode", "maxLength": 2},
    "branches that overlap": {"oneOf": [record(a=DIGIT), {"type": "object", "properties": {"b": DIGIT}}]},
    "a number that is no integer": {"oneOf": [{"type": "integer"}, {"type": "number"}], "minimum": 0, "maximum": 3},
    "a branch that a string also meets": {"oneOf": [{"properties": {"a": DIGIT}}, {"const": "x"}]},
    "one key or the other": {"properties": {"a": FLAG, "b": FLAG}, "oneOf": [{"required": [key]} for key in "ab"]},
    "not": record(a=DIGIT | {"not": {"enum": [1, 2, 3]}}, b={"pattern": "^[xy]$", "not": {"pattern": "x"}} | TEXT_TYPE),
    "if": record(a=FLAG, b=DIGIT) | {"if": record(a={"const": True}), "then": record(b={"maximum": 1})},
    "dependentRequired": {"properties": {"a": FLAG, "b": FLAG}, "dependentRequired": {"a": ["b"]}},
    "contains": {"type": "array", "items": DIGIT, "contains": {"const": 7}, "maxContains": 1, "maxItems": 3},
    "unevaluatedProperties": {"allOf": [record(a=DIGIT)], "properties": {"b": FLAG}, "unevaluatedProperties": False},
    "counts of optional keys": {"properties": dict.fromkeys("abcde", FLAG), "minProperties": 2, "maxProperties": 3},
    "unique items among many": {"items": {"enum": list(range(99))}, "uniqueItems": True, "minItems": 3} | ARRAY_TYPE,
    "a lookahead": {"type": "string", "pattern": "^(?!.*aa)(?=.*b)[ab]{3}$"},
    "keys that are keywords": record(**{"not": FLAG, "$ref": FLAG, "format": {"const": {"format": "date"}}}),
}


@pytest.mark.parametrize("name", ENFORCED)
def test_a_schema_is_enforced(tiny, name):
    schema = ENFORCED[name]
    validator = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)(schema)
    for answer in sample(tiny, guided_json=schema, logit_bias=favouring(tiny, {"]": 3, ".": -9}) | {str(END): 3}):
        validator.validate(json.loads(answer))


def test_a_keyword_of_a_later_draft_is_enforced(tiny):
    assert set(sample(tiny, guided_json={"$schema": DRAFT_4, "const": 7})) == {"7"}


def test_an_exclusive_bound_is_not_reached_by_rounding(tiny):
    schema = {"type": "number", "minimum": 0, "exclusiveMaximum": 1}
    nines = favouring(tiny, {"9": 100, ".": 100, "0": 50})
    [choice] = chat(tiny, guided_json=schema, logit_bias=nines, max_tokens=40).choices
    assert 0.999 < json.loads(choice.message.content) < 1


@pytest.mark.parametrize(
    ("place", "schema"),
    [
        ("/oneOf", {"oneOf": [record(a={"const": 1}), record(a={"const": 1.0})]}),
        # A validator need not check formats.
        ("/oneOf", {"oneOf": [TEXT_TYPE | {"format": "date"}, TEXT_TYPE | {"format": "time"}]}),
        ("/not", DIGIT | {"not": {"type": "number"}}),
        ("/minProperties", {"type": "object", "minProperties": 2}),
        ("/uniqueItems", {"type": "array", "items": TEXT_TYPE, "uniqueItems": True, "minItems": 2}),
        ("/uniqueItems", {"type": "array", "items": FLAG, "uniqueItems": True, "minItems": 3}),
        ("/items/pattern", {"type": "array", "minItems": 1, "items": TEXT_TYPE | {"pattern": r"(?<=a)b"}}),
        ("/pattern", TEXT_TYPE | {"pattern": r"^a\x01$"}),
        ("/pattern", TEXT_TYPE | {"pattern": "(a"}),
        ("/maxLength", TEXT_TYPE | {"format": "date", "maxLength": 9}),
        ("/propertyNames", record(long=FLAG) | {"propertyNames": {"maxLength": 2}}),
        ("/$ref", {"$ref": "other.json"}),
        ("/$dynamicRef", {"$dynamicRef": "#node"}),
        ("/minimum", {"type": "integer", "minimum": "1"}),
        ("/type", {"type": "text"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_place(tiny, place, schema):
    whole = record(ok=FLAG, part={"$ref": "#/$defs/a~1b"}) | {"$defs": {"a/b": schema}}
    message = refusal(tiny, guided_json=whole)["message"]
    assert f"at #/$defs/a~1b{place}, " in message
    assert not re.search("guidance|lenient|coerce|fuel|[Ll]ark", message)


@pytest.mark.parametrize(
    "schema",
    [
        record(next={"$ref": "#"}),
        {"$ref": "#"},
        {"$ref": "#/$defs/0", "$defs": {n: record(a={"$ref": f"#/$defs/{n + 1}"}) for n in range(5000)} | {5000: FLAG}},
    ],
    ids=["endless value", "circle", "long chain"],
)
def test_references_that_do_not_end_are_refused(tiny, schema):
    assert "at #" in refusal(tiny, guided_json=schema)["message"]


class Schemas:
    """Random schemas over few keys and values, so that their parts often meet."""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def some(self, items):
        return self.random.sample(items, self.random.randint(1, 2))

    def maybe(self, **keywords):
        return {keyword: value for keyword, value in keywords.items() if self.random.random() < 0.4}

    def scalar(self):
        low = self.random.choice([-12, -1.5, -0.25, 0, 0.5, 1, 7, 99])
        high = low + self.random.choice([0.25, 1, 2.5, 30])
        bounds = {
            self.random.choice(["minimum", "exclusiveMinimum"]): low,
            self.random.choice(["maximum", "exclusiveMaximum"]): high,
        }
        return self.random.choice(
            [
                {"type": self.some(["boolean", "null"])},
                {"enum": self.some([1, 2.0, "x", "y", None, True, [], {"a": 1}])},
                {"const": self.random.choice([1, "x", "y"])},
                {"type": self.random.choice(["integer", "number"])} | bounds | self.maybe(multipleOf=2),
                {"type": "string", "maxLength": 2} | self.maybe(minLength=1, pattern="[xy]"),
                {"type": "string", "format": "date"},
                {"type": "string", "pattern": self.random.choice(["^(?!x)[xy]{1,2}$", r"^\w$|^$", "^(?=.*y).{2}$"])},
            ]
        )

    def object(self, depth):
        properties = {key: self.any(depth - 1) for key in self.some("abc")}
        more = self.random.choice([{}, {}, {}, {"additionalProperties": False}, {"additionalProperties": FLAG}])
        keys = self.random.sample("abc", 2)
        rare = [
            {"minProperties": self.random.randint(1, 2)},
            {"maxProperties": self.random.randint(1, 2)},
            {"patternProperties": {pattern: self.scalar() for pattern in self.some(["^[bd]$", "^[a-d]$"])}},
            {"propertyNames": self.random.choice([{"enum": keys + ["d"]}, {"pattern": "^[a-e]$"}, {"maxLength": 1}])},
            {"dependentRequired": {keys[0]: keys[1:]}},
            {"dependentSchemas": {keys[0]: {"properties": {keys[1]: self.scalar()}}}},
        ]
        rare = self.random.choice([{}, self.random.choice(rare)])
        return {"properties": properties} | self.maybe(type="object", required=self.some("abc")) | more | rare

    def array(self, depth):
        tuple_part = self.maybe(prefixItems=[self.any(depth - 1)], minItems=1, uniqueItems=True)
        rare = self.random.choice(
            [{}, {}, {"contains": self.scalar()} | self.maybe(minContains=self.random.choice([0, 2]), maxContains=1)]
        )
        return {"type": "array", "maxItems": 3, "items": self.any(depth - 1)} | tuple_part | rare

    def branch(self, depth):
        return self.random.choice([self.object, self.object, self.any])(depth - 1)

    def combined(self, depth):
        keyword = self.random.choice(["allOf", "anyOf", "oneOf", "oneOf", "not", "if"])
        if keyword == "not":
            own = {"not": self.branch(depth)}
        elif keyword == "if":
            own = {name: self.branch(depth) for name in ["if", *self.some(["then", "else"])]}
        else:
            own = {keyword: [self.branch(depth) for _ in range(self.random.randint(2, 3))]}
        siblings = self.random.choice([{}, self.branch(depth), {"$ref": "#/$defs/shared"}])
        closing = self.random.choice([{}, {}, {}, {"unevaluatedProperties": False}, {"unevaluatedItems": FLAG}])
        # Keywords are merged in their order.
        keywords = list((siblings | own | closing).items())
        self.random.shuffle(keywords)
        return dict(keywords)

    def reference(self, depth):
        return {"$ref": "#/$defs/shared"}

    def any(self, depth):
        if depth <= 0:
            return self.scalar()
        return self.random.choice([self.object, self.array, self.combined, self.combined, self.reference])(depth)

    def root(self):
        return self.any(self.random.randint(0, 2)) | {"$defs": {"shared": self.object(0)}}


@pytest.mark.parametrize("first_seed", range(0, 400, 100))
def test_answers_to_random_schemas_are_valid(tiny, first_seed):
    closing = favouring(tiny, {'"': 6, "}": 3, "]": 3, ",": 3})
    checked = 0
    for seed in range(first_seed, first_seed + 100):
        schema = Schemas(seed).root()
        body = {"guided_json": schema, "n": 6, "seed": seed, "temperature": 2, "max_tokens": 60, "logit_bias": closing}
        response = tiny.http.post("/v1/chat/completions", json={"messages": TEXT} | body)
        if response.status_code == 400:
            assert "at #" in response.text and "too large" not in response.text, (schema, response.text)
            continue
        validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
        for choice in response.json()["choices"]:
            if choice["finish_reason"] == "stop":
                answer = choice["message"]["content"]
                assert validator.is_valid(json.loads(answer)), (seed, schema, answer)
                checked += 1
    # Refusing every schema would be valid too.
    assert checked > 300
