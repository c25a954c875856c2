"""Schemas, and the request as curl and Python."""

import json
import os
import subprocess
import sys

from playwright.sync_api import expect

from reference.pictures import picture
from tests.heavy.playground.page import KEY, in_both_browsers, png
from tests.support.launch import LIMIT_SECONDS

AWKWARD_TEXT = "It's \"$HOME\" `id` $(id) \\n \\ ''' \"\"\" {x} %s é ☕\nEOF\n'"
# `JSON.parse` would put 2 before 10 and both before "b", and would end the number in 2.
AWKWARD_ANSWER = {"b": None, "10": 2**53 + 1, "2": 'a "}", [b]: \\'}
AWKWARD_SCHEMA = {
    "type": "object",
    "properties": {key: {"const": value} for key, value in AWKWARD_ANSWER.items()},
    "required": list(AWKWARD_ANSWER),
    "additionalProperties": False,
}


def in_order(value):
    return json.dumps(value)


def test_a_bad_schema_is_explained(ui):
    ui.message.fill("Hello")
    for text, words in [
        ('{"type": ', "The schema is not JSON"),
        ('{"title": "Invoice", "total": 12}', 'Give it a "type"'),
        (r'{"type": "string", "pattern": "(a)\\1"}', "#/pattern"),
    ]:
        ui.schema.fill(text)
        ui.message.press("Enter")
        expect(ui.problem).to_contain_text(words)
        expect(ui.message).to_have_value("Hello")


@in_both_browsers
def test_a_schema_is_followed_to_the_digit_in_any_of_openais_wrappers(ui):
    named = {"name": "row", "strict": True, "schema": AWKWARD_SCHEMA}
    for pasted in [AWKWARD_SCHEMA, named, {"type": "json_schema", "json_schema": named}]:
        ui.schema.fill(json.dumps(pasted))
        sent = ui.ask("Hello")["response_format"]["json_schema"]["schema"]
        assert in_order(sent) == in_order(AWKWARD_SCHEMA)
        assert in_order(json.loads(ui.words.text_content())) == in_order(AWKWARD_ANSWER)


def test_copied_curl_and_python_send_the_same_request_without_holding_the_key(page_for, guarded_tgi):
    # More than Linux allows in one argument.
    large = png(picture(4, 400, 300))
    assert len(large["buffer"]) > 128 * 1024
    ui = page_for(guarded_tgi)
    ui.page.goto(ui.proxy.url + "/ui")
    ui.enter_key(KEY)
    ui.attach(large)
    ui.slider.press("Home")
    ui.schema.fill(json.dumps(AWKWARD_SCHEMA))
    ui.page.get_by_label("Reasoning").select_option("off")
    ui.page.get_by_label("Shade tokens").check()
    ui.message.fill(AWKWARD_TEXT)
    curl = ui.copy("curl")  # Of the draft.
    sent = ui.ask(AWKWARD_TEXT)
    python = ui.copy("Python")  # Of the last request.

    def run(program, script):
        assert KEY not in script
        variables = {"PATH": os.environ["PATH"], "TAPETUM_API_KEY": KEY}
        return subprocess.check_output([program], input=script, env=variables, encoding="utf-8", timeout=LIMIT_SECONDS)

    answers = [json.loads(run("sh", curl))["choices"][0]["message"]["content"], run(sys.executable, python)]
    assert [in_order(json.loads(answer)) for answer in answers] == [in_order(AWKWARD_ANSWER)] * 2
    assert sent["messages"][0]["content"][1]["text"] == AWKWARD_TEXT
    assert sent["chat_template_kwargs"] == {"enable_thinking": False}
    del sent["stream"], sent["stream_options"]
    assert ui.proxy.chats[1:] == [sent, sent]
