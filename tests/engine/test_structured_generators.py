"""Schemas as pydantic, zod 4 and the OpenAI SDK write them. pydantic's own parser judges the answers to its schemas."""

import datetime
import decimal
import ipaddress
import json
import re
import uuid
from typing import Annotated, Literal

import jsonschema
import openai
import pydantic
import pytest
from pydantic import BaseModel, Field

from tests.support.openai_api import TEXT, client
from tests.support.schemas import DIGIT, favouring, record, sample, valid

FLAG = {"type": "boolean"}
Colour = Literal["red", "green", "blue"]


def answers(server, schema, **weights):
    bias = favouring(server, {'"': 6, "}": 4, "]": 4, "@": 5, ".": 3} | weights)
    return sample(server, guided_json=schema, logit_bias=bias, temperature=1, n=8)


class Text(BaseModel):
    type: Literal["text"] = "text"
    bold: bool = False


class Table(BaseModel):
    type: Literal["table"] = "table"
    rows: Annotated[int, Field(ge=1, le=9)]


PYDANTIC = {
    "uuid4": pydantic.UUID4,
    "uuid7": pydantic.UUID7,
    "tags with defaults": Annotated[Text | Table, Field(discriminator="type")],
    "set of choices": set[Colour],
    "set of strings": set[str],
    "keys that are choices": dict[Colour, bool],
    "keys that are uuids": dict[uuid.UUID, bool],
    "keys with a pattern": dict[Annotated[str, Field(pattern="^[ab]", max_length=2)], bool],
    "int64": Annotated[int, Field(ge=-(2**63), le=2**63 - 1)],
    "timedelta": datetime.timedelta,
    "address": pydantic.IPvAnyAddress,
    "base64": pydantic.Base64Bytes,
    "secret": pydantic.SecretStr,
    "regex": re.Pattern,
    "tuple": tuple[bool, ipaddress.IPv4Address],
}


@pytest.mark.parametrize("name", PYDANTIC)
def test_pydantic_parses_the_answer(tiny, name):
    model = pydantic.create_model("Answer", value=PYDANTIC[name])
    schema = model.model_json_schema()
    for answer in answers(tiny, schema):
        valid([answer], schema)
        model.model_validate_json(answer)


def test_a_decimal_with_a_lookahead_is_a_decimal(tiny):
    """pydantic 2.12 writes this pattern for the string form of a `Decimal`."""
    schema = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}
    for value in valid(answers(tiny, schema, **{'"': 100, ".": 50}), schema):
        assert decimal.Decimal(value).is_finite()


def test_a_set_gets_each_choice_once_in_any_order(tiny):
    schema = pydantic.TypeAdapter(set[Colour]).json_schema()
    lists = valid(sample(tiny, guided_json=schema, logit_bias=favouring(tiny, {"]": -100}), n=24), schema)
    assert {len(items) for items in lists} == {3} and len({tuple(items) for items in lists}) > 1


def test_the_openai_client_parses_sets_and_unions(tiny):
    class Page(BaseModel):
        id: pydantic.UUID4
        colours: set[Colour]
        block: Annotated[Text | Table, Field(discriminator="type")]

    completions = client(tiny).chat.completions
    reply = completions.parse(model="tiny", messages=TEXT, response_format=Page, seed=0)
    assert isinstance(reply.choices[0].message.parsed, Page)
    tools = [openai.pydantic_function_tool(Page)]
    fields = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    reply = completions.parse(model="tiny", messages=TEXT, seed=0, **fields)
    assert isinstance(reply.choices[0].message.tool_calls[0].function.parsed_arguments, Page)


def record_of(names):
    return {"type": "object", "propertyNames": {"type": "string"} | names, "additionalProperties": DIGIT}


def string(format_name, pattern):
    return {"type": "string", "format": format_name, "pattern": pattern}


# These have the keywords of `z.toJSONSchema` in zod 4.6, and shorter patterns of the same build.
ZOD = {
    "record": record_of({}),
    "record with every key": record_of({"enum": ["a", "b"]}) | {"required": ["a", "b"]},
    "record with a pattern": record_of({"pattern": "^[a-z]+$", "maxLength": 3}) | {"minProperties": 1},
    "never": {"type": "object", "properties": {"a": {"not": {}}}, "additionalProperties": False},
    "optional, from the SDK's helper": {"anyOf": [{"not": {}}, FLAG | {"nullable": True}]},
    "float32": {"type": "number", "minimum": -3.4028234663852886e38, "maximum": 3.4028234663852886e38},
    "duration": string("duration", r"^P(?:\d+W|(?!.*W)(?=\d|T\d)(\d+D)?(T(?=\d)(\d+H)?(\d+M)?)?)$"),
    "hostname": string("hostname", r"^(?=.{1,253}\.?$)[a-z]{1,63}(?:\.[a-z]{1,63})*\.?$"),
    "base64": string("base64", "^$|^(?:[a-z+/]{4})*(?:[a-z]{2}==)?$"),
    "e164": string("e164", r"^\+[1-9]\d{6,14}$"),
    "includes": {"type": "string", "format": "includes", "allOf": [{"pattern": r"^a\/b.*"}, {"pattern": ".*@$"}]},
}


@pytest.mark.parametrize("name", ZOD)
def test_schemas_as_zod_writes_them(tiny, name):
    schema = record(value=ZOD[name]) | {"$schema": "http://json-schema.org/draft-07/schema#"}
    for answer in answers(tiny, schema):
        jsonschema.validate(json.loads(answer), schema)
