"""JSON schemas for tests of structured output, and ways to sample answers and to check them."""

import json
import re

import jsonschema

from tests.support.openai_api import TEXT, chat

DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
STRING = re.compile(r'"(?:[^"\\]|\\.)*"')


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def favouring(server, weights):
    """A `logit_bias` for single characters."""
    tokens = {text: server.http.post("/tokenize", json={"prompt": text}).json()["tokens"][-1] for text in weights}
    return {str(tokens[text]): weight for text, weight in weights.items()}


def sample(server, messages=TEXT, **fields):
    """Samples varied answers, and checks that none of them is cut off."""
    defaults = {"n": 12, "temperature": 2, "seed": 0, "max_tokens": 600}
    choices = chat(server, messages, **(defaults | fields)).choices
    assert {choice.finish_reason for choice in choices} == {"stop"}
    return [choice.message.content for choice in choices]


def valid(answers, schema):
    """Parses the answers. Each must follow the schema, and have no run of whitespace outside its strings."""
    values = [json.loads(answer) for answer in answers]
    for answer, value in zip(answers, values, strict=True):
        jsonschema.Draft202012Validator(schema).validate(value)
        assert not re.search(r"\s\s", STRING.sub('""', answer)), answer
    return values
