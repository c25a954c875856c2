"""Prompt tokens with real vocabularies, against those that `reference.tokens` records."""

import json
from statistics import mean

import pytest

from reference.cases import ask, image, request_messages, step_gaps, text
from reference.server import serve
from reference.token_cases import FIXTURE, SMOLLM2, SMOLVLM, TEKKEN_REQUESTS, TEXTS, says
from tests.support.checkpoints import FAMILIES, real_vocabulary_pixtral
from tests.support.launch import ok

RECORD = json.loads(FIXTURE.read_text(encoding="utf-8"))


def post(server, route, **body):
    return ok(server.http.post(route, json=body))


@pytest.fixture(scope="module")
def pixtral(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pixtral")
    real_vocabulary_pixtral(folder)
    with serve(folder) as server:
        yield server


@pytest.fixture(scope="module")
def smollm2():
    with serve(SMOLLM2, "--dtype", "float32") as server:
        yield server


@pytest.mark.parametrize("name", TEKKEN_REQUESTS)
def test_pixtral_s_prompt_is_that_of_mistral_common(pixtral, name):
    request = TEKKEN_REQUESTS[name] | {"messages": request_messages(TEKKEN_REQUESTS[name]["messages"])}
    assert post(pixtral, "/tokenize", **request)["tokens"] == RECORD["tekken"][name]


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize(("fixture", "model"), [("smol", SMOLVLM), ("smollm2", SMOLLM2)], ids=["SmolVLM", "SmolLM2"])
def test_awkward_text_has_the_tokens_of_transformers(request, fixture, model, name):
    tokens = post(request.getfixturevalue(fixture), "/tokenize", prompt=TEXTS[name])["tokens"]
    assert tokens == RECORD["texts"][model][name]


def test_smollm2_has_the_log_probabilities_of_transformers(smollm2):
    case = RECORD["answer"]
    actual = ask(smollm2.http, case["messages"], len(case["steps"]))
    assert actual.prompt_token_ids == case["prompt_token_ids"]
    assert [step["token"] for step in actual.steps] == [step["token"] for step in case["steps"]]
    assert mean(step_gaps(case["steps"], actual.steps)) < 1e-4


# The first fails on a list, and the second prints it as Python would.
@pytest.fixture(scope="module", params=["'(' + m.content + ')'", "'(' }}{{ m.content }}{{ ')'"], ids=["adds", "prints"])
def strings_only(request, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "strings.jinja"
    template.write_text("{% for m in messages %}{{ " + request.param + " }}{% endfor %}")
    with serve(FAMILIES / "llava/checkpoint", "--chat-template", template) as server:
        yield server


def picture_slots(server, messages):
    return post(server, "/tokenize", messages=messages)["tokens"].count(LLAVA["image_token_index"])


LLAVA = json.loads((FAMILIES / "llava/checkpoint/config.json").read_text())
TINY_LLAVA_SLOTS = (LLAVA["vision_config"]["image_size"] // LLAVA["vision_config"]["patch_size"]) ** 2
A = image(1, 20, 20)
B = image(2, 30, 9)


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        ([[text("One"), text("Two")]], "(One\nTwo)"),
        ([[A]], "(<image>)"),
        ([[text("What is it?"), A]], "(<image>\nWhat is it?)"),
        ([[text("This"), A, text("or"), B]], "(<image>\n<image>\nThis\nor)"),
        ([[text("One"), A], [text("Yes")], [text("Two"), B]], "(<image>\nOne)(Yes)(<image>\nTwo)"),
        ([[A, text("Is <image> a cat?")]], "(Is <image> a cat?)"),
        ([[A, B, text("Is <image> like <image>?")]], "(Is <image> like <image>?)"),
        ([[text("A <image>"), A], [text("Yes")], [text("<image> B"), B]], "(A <image>)(Yes)(<image> B)"),
    ],
)
def test_a_strings_only_template_gets_a_placeholder_for_each_picture(strings_only, turns, expected):
    messages = request_messages([says(["user", "assistant"][index % 2], parts) for index, parts in enumerate(turns)])
    assert post(strings_only, "/chat_tokenize", messages=messages)["templated_text"] == expected
    assert picture_slots(strings_only, messages) == TINY_LLAVA_SLOTS * expected.count("<image>")


def test_placeholders_typed_for_only_some_pictures_stay_text(strings_only):
    messages = request_messages([says("user", [text("Is <image> a cat?"), A, B])])
    templated = post(strings_only, "/chat_tokenize", messages=messages)["templated_text"]
    assert templated == "(<image>\n<image>\nIs <image> a cat?)"
    assert picture_slots(strings_only, messages) == 2 * TINY_LLAVA_SLOTS
