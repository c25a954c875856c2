"""The badges, the slider and the context bar, under the user's budget and the server's limits."""

import re

import pytest
from playwright.sync_api import expect

from reference.pictures import picture
from tests.heavy.playground.page import in_both_browsers, png, tokens
from tests.support.checkpoints import TINY
from tests.support.launch import PICTURE, PICTURE_PART, QUESTION, launch

ALONE = {"messages": [{"role": "user", "content": [PICTURE_PART]}]}


def cost(ui, **fields):
    return ui.preview(ALONE | fields)["pictures"][0]["tokens"]


@in_both_browsers
def test_every_step_of_the_slider_changes_the_cost(ui):
    [preview] = ui.preview(ALONE)["pictures"]
    ui.attach(png(PICTURE))
    expect(ui.budget_text).to_have_text("Full size")
    expect(ui.costs).to_have_text([tokens(preview["max_tokens"])])
    steps = int(ui.slider.get_attribute("max"))
    assert steps >= 2
    for _ in range(steps):
        before = ui.costs.inner_text()
        ui.slider.press("ArrowLeft")
        expect(ui.costs).not_to_have_text([before])
        expect(ui.budget_text).to_have_text(f"Up to {ui.costs.inner_text()} each")
    expect(ui.attached.locator(".view")).to_have_text(["24×24 · 1 tile"])
    assert ui.ask(QUESTION)["max_image_tokens"] == preview["min_tokens"]


@in_both_browsers
def test_an_answered_question_keeps_its_cost_while_the_bar_counts_the_next(ui):
    ui.attach(png(PICTURE))
    ui.slider.press("Home")
    least = ui.get("Yes")["max_image_tokens"]
    answered = ui.page.locator(".user")
    for change in [lambda: ui.slider.press("End"), lambda: ui.model.select_option("fixed")]:
        before = ui.page.get_by_role("meter").get_attribute("title").partition(",")[0]
        change()
        expect(ui.page.get_by_role("meter")).not_to_have_attribute("title", re.compile(f"^{before},"))
        expect(answered.locator(".cost")).to_have_text(tokens(least))
        expect(answered.locator(".view")).to_have_text(["24×24 · 1 tile"])
    assert "max_image_tokens" not in ui.get("Yes")


@in_both_browsers
def test_the_budget_outlasts_its_pictures(ui):
    ui.attach(png(PICTURE))
    ui.slider.press("ArrowLeft")
    chosen = ui.budget_text.inner_text()
    ui.attach(png(picture(2, 300, 10), "strip.png"))
    ui.button("Remove picture.png").click()
    expect(ui.budget_text).to_have_text("Full size")
    ui.button("Remove strip.png").click()
    expect(ui.slider).to_be_hidden()
    assert "max_image_tokens" not in ui.get("Yes")

    ui.attach(png(PICTURE))
    expect(ui.budget_text).to_have_text(chosen)
    assert chosen == f"Up to {ui.costs.inner_text()} each"


def test_a_prompt_that_is_too_long_is_flagged_and_comes_back_when_refused(ui):
    text = "☕ " * 1000
    ui.attach(png(PICTURE))
    ui.message.fill(text)
    expect(ui.context_text).to_contain_text("of 2,048 tokens: too long")
    ui.send(text)
    expect(ui.problem).to_contain_text(re.compile("2,?04[78]"))
    expect(ui.message).to_have_value(text)
    expect(ui.attached).to_have_count(1)
    expect(ui.articles).to_have_count(0)


@pytest.fixture(scope="module")
def limited():
    with launch("serve", TINY, "--max-image-tokens", 40, "--max-input-tokens", 100) as server:
        yield server


@pytest.fixture(scope="module")
def fitting():
    with launch("serve", TINY, "--fit-images", "--max-input-tokens", 100) as server:
        yield server


@in_both_browsers
def test_the_servers_limits_are_on_the_slider_and_the_bar(page_for, limited):
    ui = page_for(limited).open()
    expect(ui.context_text).to_have_text("0 of 100 tokens")
    ui.attach(png(PICTURE))
    expect(ui.budget_text).to_have_text("Server's limit: 40 tokens each")
    assert cost(ui) <= 40 < cost(ui, max_image_tokens=1000)
    expect(ui.costs).to_have_text([tokens(cost(ui))])
    ui.message.fill("☕" * 40)
    expect(ui.context_text).to_contain_text("of 100 tokens: too long")


@in_both_browsers
def test_a_picture_shrinks_as_text_takes_its_room_and_grows_back(page_for, fitting):
    ui = page_for(fitting).open()
    ui.attach(png(PICTURE))
    expect(ui.budget_text).to_have_text("Full size")

    text = "☕" * 15
    content = [PICTURE_PART, {"type": "text", "text": text}]
    shrunk = ui.preview({"messages": [{"role": "user", "content": content}]})
    ui.message.fill(text)
    expect(ui.budget_text).to_have_text(f"Shrunk to fit: up to {tokens(shrunk['images_shrunk_to_tokens'])} each")
    expect(ui.costs).to_have_text([tokens(shrunk["pictures"][0]["tokens"])])
    expect(ui.context_text).to_have_text(f"{shrunk['count']} of 100 tokens")
    assert shrunk["pictures"][0]["tokens"] < cost(ui)

    ui.message.fill("")
    expect(ui.costs).to_have_text([tokens(cost(ui))])
    expect(ui.budget_text).to_have_text("Full size")

    # Enter comes before the pause after which the text would be counted.
    body = ui.ask(text)
    assert ui.whole_reply(body)["usage"]["prompt_tokens"] == shrunk["count"]
    expect(ui.page.locator(".user .cost")).to_have_text(tokens(shrunk["pictures"][0]["tokens"]))
