"""Structured output. Random weights follow no format by themselves, so whatever holds here is the grammar's doing."""

import base64
import enum
import json
import re
import threading
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from reference.server import serve
from tests.support.checkpoints import FAMILIES, TINY, real_vocabulary_pixtral
from tests.support.launch import LIMIT_SECONDS
from tests.support.openai_api import END, PICTURED, chat, client, complete, refusal
from tests.support.schemas import DIGIT, record, sample, valid

WORD = {"type": "string", "maxLength": 6}


# Neither in the order of the alphabet, nor in its reverse.
ANIMAL = record(name=WORD, wild={"type": "boolean"}, legs=DIGIT)


class Colour(enum.Enum):
    RED = "red"
    GREEN = "grün"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    colour: Colour = Field(description="Of the coat")


class Home(BaseModel):
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]] = Field(min_length=1, max_length=2)
    favourite: Cat = Field(description="A reference with a sibling")
    guard: Dog | None
    floor: int | None = Field(None, ge=0, le=9)


class Chain(BaseModel):
    value: bool
    rest: "Chain | None"


@pytest.fixture(scope="module")
def sentencepiece():
    with serve(FAMILIES / "llava/checkpoint") as server:
        yield server


@pytest.fixture(params=["tiny", "sentencepiece"], ids=["byte-level", "sentencepiece"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "animal", "schema": ANIMAL}}},
        {"response_format": {"type": "json_object", "value": ANIMAL}},
        {"structured_outputs": {"json": ANIMAL}},
        {"guided_json": ANIMAL},
        {"guided_json": json.dumps(ANIMAL)},
    ],
    ids=["response_format", "as huggingface_hub sends it", "structured_outputs", "guided_json", "as a string"],
)
def test_keys_keep_their_order_and_none_is_invented(server, fields):
    values = valid(sample(server, PICTURED, **fields), ANIMAL)
    assert {tuple(value) for value in values} == {("name", "wild", "legs")}


def test_schemas_that_differ_only_in_order_are_not_confused(tiny):
    for keys in ["ab", "ba"]:
        answers = sample(tiny, guided_json=record(**dict.fromkeys(keys, DIGIT)))
        assert {"".join(json.loads(answer)) for answer in answers} == {keys}


def test_properties_without_a_type_mean_an_object(tiny):
    """A number would be valid too, but is not what the author of such a schema waits for."""
    schema = {key: value for key, value in ANIMAL.items() if key != "type"}
    assert len(valid(sample(tiny, guided_json=schema), ANIMAL)) == 12


def test_whitespace_cannot_run_on(tiny):
    spaces = tiny.http.post("/tokenize", json={"prompt": "\t.\n. "}).json()["tokens"][::2]
    schema = record(a={"type": "array", "items": DIGIT, "maxItems": 2}, b=record(c=DIGIT))
    answers = sample(tiny, guided_json=schema, logit_bias=dict.fromkeys(map(str, spaces), 100))
    assert len(valid(answers, schema)) == 12


def test_additional_properties_allows_other_keys(tiny):
    schema = record(a=DIGIT) | {"additionalProperties": DIGIT}
    [comma] = tiny.http.post("/tokenize", json={"prompt": ","}).json()["tokens"]
    [choice] = chat(tiny, guided_json=schema, logit_bias={str(comma): 100}).choices
    assert re.match(r'\{"a": ?\d, ?"', choice.message.content)


@pytest.mark.parametrize("model", [Home, Chain])
def test_schemas_as_pydantic_writes_them(server, model):
    schema = model.model_json_schema()
    for answer in sample(server, guided_json=schema):
        valid([answer], schema)
        assert model.model_validate_json(answer).model_dump(mode="json", exclude_unset=True) == json.loads(answer)


def test_the_client_parses_its_own_strict_schema(tiny):
    openai = client(tiny)
    reply = openai.chat.completions.parse(model="tiny", messages=PICTURED, response_format=Home, seed=0)
    assert isinstance(reply.choices[0].message.parsed, Home)
    assert isinstance(openai.responses.parse(model="tiny", input="A home", text_format=Home).output_parsed, Home)


BASE = {"$ref": "#/$defs/base"}


@pytest.mark.parametrize(
    ("schema", "key_orders"),
    [
        ({"allOf": [BASE], "description": "As pydantic 1 wraps a reference"}, {"z"}),
        ({"allOf": [BASE, record(a=DIGIT)]}, {"za"}),
        ({"allOf": [record(m=DIGIT), record(a=DIGIT)]}, {"ma"}),
        ({"anyOf": [BASE, record(a=DIGIT)]}, {"z", "a"}),
        (record(m=DIGIT) | {"anyOf": [BASE, record(a=DIGIT)]}, {"mz", "ma"}),
        ({"type": "object", "properties": {"z": DIGIT, "a": DIGIT}, "required": ["a"]}, {"za", "a"}),
    ],
    ids=["wrapped", "extended", "merged", "either", "common part", "optional"],
)
def test_combined_schemas_get_only_their_keys(tiny, schema, key_orders):
    schema = schema | {"$defs": {"base": record(z=DIGIT)}}
    assert {"".join(value) for value in valid(sample(tiny, guided_json=schema, n=24), schema)} <= key_orders


@pytest.mark.parametrize(
    "fields",
    [{"response_format": {"type": "json_object"}}, {"structured_outputs": {"json_object": True}}],
    ids=["response_format", "structured_outputs"],
)
def test_json_object(server, fields):
    closers = [server.http.post("/tokenize", json={"prompt": f"a{mark}"}).json()["tokens"][-1] for mark in '"}']
    answers = sample(server, logit_bias=dict.fromkeys(map(str, closers), 10), **fields)
    assert len(valid(answers, {"type": "object"})) == 12


CHOICES = ["yes", "yes, please", " no", 'a "b" \\ c', "naïve 猫", "1+1|2", "two\nlines"]
LARK = 'start: item ("," item)~1..2\nitem: "(" NUMBER ")" | "nil"\nNUMBER: /[0-9]{1,2}/'
GBNF = """# A list.
root ::= list-item ("," list-item){1,2}
list-item ::= "(" Digit Digit? ")" |
    "nil"
Digit ::= [0-9]
"""
LIST = r"(\(\d\d?\)|nil)(,(\(\d\d?\)|nil)){1,2}"


@pytest.mark.parametrize("spelling", ["structured_outputs", "guided"])
@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("regex", r"[A-C]{2}-[0-9]{3} (é|猫|🙂)", r"[A-C]{2}-[0-9]{3} (é|猫|🙂)"),
        ("regex", r" the [a-z]{1,4}", r" the [a-z]{1,4}"),
        ("choice", CHOICES, "|".join(map(re.escape, CHOICES))),
        ("grammar", LARK, LIST),
        ("grammar", GBNF, LIST),
    ],
    ids=["regex", "leading space", "choice", "lark", "gbnf"],
)
def test_patterns_choices_and_grammars(server, spelling, kind, value, pattern):
    fields = {f"guided_{kind}": value} if spelling == "guided" else {spelling: {kind: value}}
    answers = sample(server, **fields)
    assert [answer for answer in answers if not re.fullmatch(pattern, answer)] == []
    assert len(set(answers)) > 1


@pytest.mark.parametrize("choice", CHOICES)
def test_each_choice_can_be_reached(server, choice):
    assert sample(server, guided_choice=[choice], n=1) == [choice]


@pytest.mark.parametrize(("bias", "expected"), [(100, "yes"), (-100, "yes, please")])
def test_a_choice_that_begins_another(tiny, bias, expected):
    assert set(sample(tiny, guided_choice=CHOICES[:2], logit_bias={str(END): bias})) == {expected}


def test_the_text_of_a_special_token_is_spelled_out(tiny):
    assert set(sample(tiny, guided_choice=["<image><end_of_utterance>"])) == {"<image><end_of_utterance>"}


def test_min_tokens_yields_to_a_format_that_is_complete(tiny):
    assert set(sample(tiny, guided_choice=["a"], min_tokens=5)) == {"a"}


def test_completions_streams_beams_and_tgi_are_constrained_too(tiny):
    fields = {"guided_json": ANIMAL, "max_tokens": 200}
    answers = [choice.text for choice in complete(tiny, ["One", "Two"], **fields).choices]
    answers.append("".join(chunk.choices[0].delta.content for chunk in chat(tiny, stream=True, **fields)))
    answers += [choice.message.content for choice in chat(tiny, n=3, use_beam_search=True, **fields).choices]
    request = {"inputs": "One", "parameters": {"grammar": {"type": "json", "value": ANIMAL}}}
    answers.append(tiny.http.post("/generate", json=request).json()["generated_text"])
    assert len(valid(answers, ANIMAL)) == 7


def test_an_answer_that_is_cut_off_says_so(tiny):
    [choice] = chat(tiny, guided_json=ANIMAL, max_tokens=3).choices
    assert choice.finish_reason == "length" and choice.message.content.startswith('{"')


def test_the_text_format_constrains_nothing(tiny):
    assert chat(tiny, response_format={"type": "text"}).choices == chat(tiny).choices


@pytest.mark.parametrize(
    ("fields", "piece"),
    [
        ({"guided_json": ANIMAL, "guided_regex": "a"}, "only one"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "only one"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_json": {"$ref": "#/$defs/absent"}}, "absent"),
        ({"guided_json": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"guided_regex": "(a"}, "guided_regex"),
        ({"guided_grammar": "start: absent"}, "absent"),
        ({"guided_choice": []}, "guided_choice"),
        ({"response_format": {"type": "xml"}}, "json_schema"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
    ],
)
def test_a_bad_format_is_explained(tiny, fields, piece):
    assert piece in refusal(tiny, **fields)["message"]


AMBIGUOUS = "root ::= s\ns ::= s s | [a-z ]"


def test_an_ambiguous_grammar_holds_up_no_other_stream(tiny):
    """If every step waited for its mask, it would get a token for each of the other stream's."""
    tokens = []
    is_slow = threading.Event()

    def follow(stream):
        for chunk in stream:
            tokens.extend(chunk.choices[0].token_ids)
            if len(tokens) >= 100:
                is_slow.set()
            if other_has_ended.is_set():
                break

    other_has_ended = threading.Event()
    with chat(tiny, stream=True, guided_grammar=AMBIGUOUS, min_tokens=900, max_tokens=900) as stream:
        reader = threading.Thread(target=follow, args=[stream])
        reader.start()
        assert is_slow.wait(LIMIT_SECONDS)
        before = len(tokens)
        other = chat(tiny, max_tokens=400, ignore_eos=True, temperature=2, seed=0)
        gained = len(tokens) - before
        other_has_ended.set()
        reader.join()
    assert other.usage.completion_tokens == 400 and gained < 200


@pytest.mark.parametrize("fields", [{"n": 3, "temperature": 1, "seed": 0}, {"n": 2, "use_beam_search": True}])
def test_a_grammar_that_is_over_its_budget_is_still_followed_to_its_end(tiny, fields):
    """Only the second branch can end, since the first one's last token is not allowed."""
    grammar = 'start: s "8" | "7"~120 "!"\ns: s s | "7"'
    seven, mark = (tiny.http.post("/tokenize", json={"prompt": text}).json()["tokens"][-1] for text in "7!")
    steering = {"allowed_token_ids": [seven, mark], "logit_bias": {str(mark): 100}, "min_tokens": 130}
    best = chat(tiny, guided_grammar=grammar, max_tokens=130, **steering, **fields).choices[0]
    assert (best.message.content, best.finish_reason) == ("7" * 120 + "!", "stop")


def test_a_grammar_past_the_limit_of_one_mask_fails_with_advice(tiny):
    rules = "\n".join(f'r{number}: "a" "{number}"' for number in range(3000))
    grammar = f'start: "b" ({" | ".join(f"r{number}" for number in range(3000))})\n{rules}'
    message = refusal(tiny, guided_grammar=grammar, max_tokens=20)["message"]
    assert "less ambiguous" in message and "r2999" not in message


def test_grammar_support_can_be_turned_off():
    with serve(TINY, "--disable-grammar-support") as server:
        assert "--disable-grammar-support" in refusal(server, guided_regex="a")["message"]


def test_guided_json_with_a_picture_on_pixtral_s_real_vocabulary(tmp_path):
    tekken = real_vocabulary_pixtral(tmp_path)
    size = tekken["config"]["default_vocab_size"]
    specials = tekken["config"]["default_num_special_tokens"]
    schema = record(caption={"type": "string", "maxLength": 40}, animal=ANIMAL)
    with serve(tmp_path, "--tokenizer_mode", "mistral") as server:
        reply = chat(server, PICTURED, guided_json=schema, n=4, temperature=1, seed=0, max_tokens=300)
    assert size == 131072 and 10 in reply.prompt_token_ids  # [IMG]
    values = valid([choice.message.content for choice in reply.choices], schema)
    assert {tuple(value) for value in values} == {("caption", "animal")}
    for choice in reply.choices:
        pieces = [tekken["vocab"][token - specials]["token_bytes"] for token in choice.token_ids if token >= specials]
        assert b"".join(map(base64.b64decode, pieces)).decode() == choice.message.content
        assert max(choice.token_ids) > 10_000
