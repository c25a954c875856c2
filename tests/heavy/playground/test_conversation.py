"""Asking, stopping, and coming back to a conversation."""

import re
import threading

import httpx
from playwright.sync_api import expect

from tests.heavy.playground.page import KEY, in_both_browsers, png
from tests.support.launch import PICTURE, QUESTION, wait_for

COUNT_STORED_FILES = """() => new Promise((resolve) => {
  indexedDB.open("tapetum").onsuccess = ({target}) => {
    target.result.transaction("files").objectStore("files").count().onsuccess = ({target}) => resolve(target.result);
  };
})"""


def test_a_browser_is_sent_to_the_page_which_loads_nothing_from_elsewhere(page_for, server):
    ui = page_for(server)
    ui.page.goto(server.url)
    expect(ui.context_text).to_have_text("0 of 2,048 tokens")
    urls = ui.page.evaluate("performance.getEntriesByType('resource').map(entry => entry.name)")
    assert ui.page.url == server.url + "/ui"
    assert {httpx.URL(url).netloc for url in urls} == {httpx.URL(server.url).netloc}


def test_a_conversation_has_the_servers_answers_and_their_timings(ui):
    ui.page.get_by_label("System prompt").fill("Be brief.")
    ui.page.get_by_label("Max tokens").fill("3")
    ui.attach(png(PICTURE))
    first = ui.ask(QUESTION)
    said = ui.whole_reply(first)["choices"][0]["message"]["content"]
    ui.button("Source").click()
    assert ui.words.text_content() == said.removeprefix(" ") != ""
    expect(ui.figures).to_have_text(re.compile(r"^First token in [\d.]+ m?s( · [\d.]+ tokens/s)? · 3 tokens · cut off"))

    second = ui.ask("Why?")
    assert second["messages"] == [
        {"role": "system", "content": "Be brief."},
        first["messages"][1],
        {"role": "assistant", "content": said},
        {"role": "user", "content": "Why?"},
    ]
    ui.button("New chat").click()
    expect(ui.articles).to_have_count(0)
    expect(ui.slider).to_be_hidden()
    assert ui.ask("Hello")["messages"][1:] == [{"role": "user", "content": "Hello"}]


def test_an_answer_shows_as_it_streams_and_can_be_stopped_or_lost(ui):
    stop = ui.button("Stop")
    ui.force("0123456789" * 3)
    ui.proxy.held_after = 6  # The first event has no token.

    ui.send("Count")
    expect(ui.figures).to_contain_text("5 tokens")
    expect(ui.answer).to_have_attribute("aria-busy", "true")
    with ui.page.expect_event("requestfailed"):
        stop.click()
    expect(ui.figures).to_contain_text("5 tokens · stopped")
    expect(ui.words).to_have_text('"0123')
    expect(ui.problem).to_be_empty()

    assert ui.send("Again")["messages"][1] == {"role": "assistant", "content": '"0123'}
    expect(ui.figures).to_contain_text("5 tokens")
    ui.proxy.broken.set()
    expect(ui.problem).to_have_text("The connection was lost before the answer ended.")
    expect(ui.words).to_have_text('"0123')

    ui.proxy.held_after = 1
    ui.proxy.broken = threading.Event()
    ui.send("Never mind")
    ui.page.keyboard.press("Escape")
    expect(ui.message).to_have_value("Never mind")
    expect(ui.articles).to_have_count(4)
    expect(stop).to_be_hidden()


@in_both_browsers
def test_a_double_click_on_send_asks_once_and_does_not_stop(ui):
    ui.proxy.script = ["Still here", "."]
    ui.proxy.held_after = 1
    ui.message.fill("Hello")
    ui.button("Send").dblclick(delay=50)
    expect(ui.words).to_have_text("Still here")
    expect(ui.answer).to_have_attribute("aria-busy", "true")
    expect(ui.button("Stop")).to_be_visible()
    assert len(ui.proxy.chats) == 1


@in_both_browsers
def test_a_reload_and_back_keep_the_conversation_the_draft_and_the_settings(ui):
    ui.model.select_option("qwen3")
    ui.page.get_by_label("System prompt").fill("Be brief.")
    ui.attach(png(PICTURE, "asked.png"))
    ui.slider.press("Home")
    first = ui.get({"reasoning": "Look."}, '**Here:** {"bbox_2d": [0, 0, 500, 500]}')
    ui.attach(png(PICTURE, "drafted.png"))
    ui.message.fill("And this")
    transcript = ui.page.get_by_role("log").inner_html()
    wait_for(lambda: ui.page.evaluate(COUNT_STORED_FILES) > 0)

    def leave_and_come_back():
        ui.page.goto(ui.proxy.url + "/version")
        # The timer lets the script return before its page is gone.
        ui.page.evaluate("void setTimeout(() => history.back(), 50)")

    for come_back in [ui.page.reload, leave_and_come_back]:
        come_back()
        ui.wait_for_answer()
        assert ui.page.get_by_role("log").inner_html() == transcript
        expect(ui.message).to_have_value("And this")
        expect(ui.attached.locator(".size")).to_have_text(["64×48"])

    second = ui.ask("And this")
    assert second["messages"][:2] == first["messages"]
    assert second["messages"][2]["reasoning"] == "Look."
    assert second["messages"][3]["content"][0] == first["messages"][1]["content"][0]
    assert second | {"messages": []} == first | {"messages": []}


def test_a_reload_keeps_half_an_answer_and_gives_back_a_question_that_has_none(ui):
    ui.proxy.script = ["Half", " of it"]
    ui.proxy.held_after = 1
    ui.send("First")
    expect(ui.words).to_have_text("Half")
    ui.page.reload()
    expect(ui.words).to_have_text("Half")
    expect(ui.figures).to_contain_text(re.compile("stopped|failed"))

    ui.proxy.held_after = 0
    ui.send("Second")
    ui.page.reload()
    expect(ui.message).to_have_value("Second")
    expect(ui.articles).to_have_count(2)


def test_a_new_chat_removes_the_files_from_the_browser(ui):
    ui.attach(png(PICTURE))
    ui.get("Yes")
    assert ui.page.evaluate(COUNT_STORED_FILES) > 0
    ui.button("New chat").click()
    assert ui.page.evaluate(COUNT_STORED_FILES) == 0
    ui.page.reload()
    expect(ui.context_text).to_have_text("0 of 2,048 tokens")
    expect(ui.articles).to_have_count(0)


def test_a_new_chat_in_a_duplicate_of_the_tab_leaves_its_files(ui):
    ui.attach(png(PICTURE))
    first = ui.get("Yes")
    wait_for(lambda: ui.page.evaluate(COUNT_STORED_FILES) > 0)
    # A window that a page opens gets a copy of its `sessionStorage`, as a duplicate does.
    with ui.page.expect_popup() as opened:
        ui.page.evaluate("void window.open(location.href)")
    expect(opened.value.get_by_role("log")).to_contain_text("Yes")
    opened.value.get_by_role("button", name="New chat").click()
    opened.value.close()
    ui.page.reload()
    ui.wait_for_answer()
    assert ui.ask("And now?")["messages"][0] == first["messages"][0]


def test_a_file_that_the_browser_has_dropped_is_named_and_not_left_out(ui):
    ui.attach(png(PICTURE))
    ui.get("Yes")
    ui.page.goto(ui.proxy.url + "/version")
    ui.page.evaluate("new Promise((resolve) => (indexedDB.deleteDatabase('tapetum').onsuccess = resolve))")
    ui.page.goto(ui.proxy.url + "/ui")
    expect(ui.words).to_have_text("Yes")
    ui.message.fill("Why?")
    ui.message.press("Enter")
    expect(ui.problem).to_have_text("The browser no longer has picture.png. Start a new chat.")
    expect(ui.message).to_have_value("Why?")
    assert len(ui.proxy.chats) == 1


def test_the_key_is_asked_for_once_and_tgis_errors_are_read(page_for, guarded_tgi):
    ui = page_for(guarded_tgi)
    refusal = ui.page.get_by_text("The server refused that key.")
    ui.page.goto(ui.proxy.url + "/ui")
    expect(ui.page.get_by_label("API key")).to_be_focused()
    expect(refusal).to_be_hidden()
    ui.enter_key("wrong")
    expect(refusal).to_be_visible()
    ui.enter_key(KEY)
    expect(ui.context_text).to_have_text("0 of 2,048 tokens")

    ui.open()
    ui.page.get_by_label("Temperature").fill("7")
    ui.send("Hello")
    expect(ui.problem).to_contain_text("Input validation error: `temperature` is 7")
    ui.page.get_by_label("Temperature").fill("0")
    ui.force("yes")
    ui.ask("Hello")
    expect(ui.words).to_have_text('"yes"')
    expect(ui.figures).to_contain_text("First token in")
