"""A conversation that is rearranged for its template, or sent back by a client, still says what it said."""

import json

import pytest

from tests.support.checkpoints import TINY, copy_of_tiny
from tests.support.launch import PICTURE_PART, launch, ok

TEXTS = "{% for p in m.content if p.type == 'text' %}{{ p.text }}{% endfor %}"
# Like llava-v1.6-mistral's, this has no system role, and writes a turn's pictures before its texts.
PICTURES_FIRST = (
    "{% for m in messages %}"
    "{% if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
    "[{{ m.role }}]{% for p in m.content if p.type == 'image' %}<image>{% endfor %}" + TEXTS + "{% endfor %}"
)
# Like Gemma 3's, this takes system text only at the start, and then wants the user and the assistant in turn.
USER_FIRST = (
    "{% set skipped = 1 if messages[0].role == 'system' else 0 %}{% for m in messages %}"
    "{% if loop.index0 >= skipped and (m.role == 'user') != ((loop.index0 - skipped) % 2 == 0) %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}[{{ m.role }}]" + TEXTS + "{% endfor %}"
)


def say(role, *parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": role, "content": content}


# Repairs


@pytest.fixture(scope="module")
def trusting():
    with launch("serve", TINY, "--trust-request-chat-template") as server:
        yield server


@pytest.mark.parametrize(
    ("system", "user", "expected"),
    [
        (["Limit is 12"], [PICTURE_PART, "34 is mine"], "<image>Limit is 12\n\n34 is mine"),
        (["12", PICTURE_PART], ["34"], "<image>12\n\n34"),
        (["12", PICTURE_PART], [PICTURE_PART, "34"], "<image><image>12\n\n34"),
        ([PICTURE_PART, "12"], ["34", PICTURE_PART], "<image><image>12\n\n34"),
        (["12"], ["", PICTURE_PART, "34"], "<image>12\n\n34"),
        (["12"], [PICTURE_PART], "<image>12"),
        ([""], [PICTURE_PART, "34"], "<image>34"),
    ],
)
def test_merged_texts_stay_apart_wherever_pictures_stand(trusting, system, user, expected):
    messages = [say("system", *system), say("user", *user)]
    assert trusting.templated(messages, chat_template=PICTURES_FIRST) == "[user]" + expected


def test_merged_texts_stay_apart_if_the_template_trims_them(trusting):
    trimming = PICTURES_FIRST.replace("p.text", "p.text | trim")
    messages = [say("system", "12"), say("user", PICTURE_PART, "34")]
    assert trusting.templated(messages, chat_template=trimming) == "[user]<image>12\n\n34"


@pytest.mark.parametrize(
    ("before", "expected"),
    [([], "[user]"), ([say("system", "A")], "[user]A"), ([say("assistant", "")], "[user]")],
)
def test_a_conversation_may_start_with_a_greeting(trusting, before, expected):
    messages = [*before, say("assistant", "Hello!"), say("user", "q")]
    assert trusting.templated(messages, chat_template=USER_FIRST) == expected + "[assistant]Hello![user]q"


def test_a_greeting_stays_first_if_the_template_allows_it(trusting):
    messages = [say("assistant", "Hello!"), say("user", "q")]
    assert trusting.templated(messages, chat_template=PICTURES_FIRST) == "[assistant]Hello![user]q"


# Special tokens in an answer that is sent back

ADDED_TOKENS = json.loads((TINY / "tokenizer.json").read_text())["added_tokens"]
SPECIAL_IDS = {token["content"].replace("<row_6_col_6>", "<doctag>"): token["id"] for token in ADDED_TOKENS}


@pytest.fixture(scope="module")
def with_markup(tmp_path_factory):
    """This checkpoint is given the markup of a document model, in place of one of its tiles' names."""
    folder = copy_of_tiny(tmp_path_factory.mktemp("markup"))
    for file in folder.glob("*.json"):
        file.write_text(file.read_text().replace("<row_6_col_6>", "<doctag>"))
    with launch("serve", folder, "--trust-request-chat-template") as server:
        yield server


def tokens(server, **body):
    return ok(server.http.post("/tokenize", json=body))["tokens"]


def count(server, name, messages, **fields):
    """How often the prompt has the special token of this name."""
    return tokens(server, messages=messages, **fields).count(SPECIAL_IDS[name])


@pytest.mark.parametrize("fields", [{}, {"continue_final_message": True, "add_generation_prompt": False}])
@pytest.mark.parametrize(
    "answer", [say("assistant", "<doctag>A<doctag>"), {"role": "assistant", "content": "<doctag>"}]
)
def test_a_models_own_markup_is_itself_in_an_assistants_turn(with_markup, answer, fields):
    messages = [say("user", "q"), answer]
    assert count(with_markup, "<doctag>", messages, **fields) == str(answer).count("<doctag>")
    written = with_markup.templated(messages, **fields)
    assert tokens(with_markup, messages=messages, **fields) == tokens(with_markup, prompt=written)


def test_markup_stays_text_in_other_turns(with_markup):
    messages = [say("system", "<doctag>"), say("user", "<doctag>"), say("assistant", "<doctag>")]
    assert count(with_markup, "<doctag>", messages) == 1


@pytest.mark.parametrize("name", ["<|im_start|>", "<end_of_utterance>", "<image>", "<global-img>", "<row_1_col_1>"])
def test_what_frames_a_prompt_stays_text_in_an_assistants_turn(with_markup, name):
    def count_with(answer):
        return count(with_markup, name, [say("user", "q"), say("assistant", answer), say("user", "r")])

    assert count_with(f"<doctag>{name}") == count_with("<doctag>")


def test_the_turn_markers_of_a_requests_own_template_stay_text(with_markup):
    template = "{% for m in messages %}<doctag>" + TEXTS + "{% endfor %}"
    messages = [say("user", "q"), say("assistant", "<doctag>")]
    assert count(with_markup, "<doctag>", messages, chat_template=template) == len(messages)
