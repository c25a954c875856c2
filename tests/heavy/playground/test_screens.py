"""The page with a keyboard, in both colour schemes, and on a phone."""

import re

import pytest
from playwright.sync_api import expect

from reference.pictures import picture
from tests.heavy.playground.page import PHONE, PHONE_SIDEWAYS, TORN, expect_in_sight, in_both_browsers, png
from tests.support.launch import PICTURE


def test_the_keyboard_is_enough(ui):
    page = ui.page
    keyboard = ui.page.keyboard

    def tab_to(control, key="Tab"):
        for _ in range(12):
            keyboard.press(key)
            if control.evaluate("control => control === document.activeElement"):
                return expect(control).to_have_css("outline-style", "solid")
        pytest.fail(f"{key} does not reach {control}")

    page.reload()
    expect(ui.context_text).to_have_text("0 of 2,048 tokens")
    expect(ui.message).to_be_focused()
    with page.expect_file_chooser() as chooser:
        tab_to(page.get_by_role("button", name="Add picture"))
        keyboard.press("Space")
    chooser.value.set_files([png(PICTURE), png(PICTURE, "spare.png")])
    expect(ui.attached.locator(".size")).to_have_text(["64×48"] * 2)
    tab_to(ui.slider, "Shift+Tab")
    keyboard.press("ArrowLeft")
    tab_to(page.get_by_role("button", name="Remove spare.png"), "Shift+Tab")
    keyboard.press("Enter")
    keyboard.type("a")
    keyboard.press("Shift+Enter")
    keyboard.type("b")
    body = ui.sent_by(lambda: keyboard.press("Enter"))
    assert body["messages"][0]["content"][1:] == [{"type": "text", "text": "a\nb"}]
    assert body["max_image_tokens"] == ui.preview(body)["budgets"][-2]
    tab_to(page.get_by_role("button", name="Copy as curl"))
    keyboard.press("Enter")
    expect(page.get_by_role("status")).to_have_text("Copied as curl.")


def luminance(css_colour):
    """As WCAG 2 defines it."""
    channels = [int(value) / 255 for value in re.findall(r"\d+", css_colour)[:3]]
    linear = [value / 12.92 if value <= 0.04045 else ((value + 0.055) / 1.055) ** 2.4 for value in channels]
    return sum(weight * value for weight, value in zip([0.2126, 0.7152, 0.0722], linear, strict=True))


def test_both_colour_schemes_are_legible(ui):
    def shade(selector, part):
        return luminance(ui.page.locator(selector).first.evaluate(f"node => getComputedStyle(node).{part}"))

    ui.page.get_by_label("Shade tokens").check()
    pairs = [("body", "body"), (".hint", "aside"), ("#send", "#send"), ("body", "[data-doubt='3']")]
    for scheme in ["dark", "light"]:
        ui.page.emulate_media(color_scheme=scheme)
        assert (shade("body", "backgroundColor") < 0.1) == (scheme == "dark")
        for text, ground in pairs:
            darker, lighter = sorted([shade(text, "color"), shade(ground, "backgroundColor")])
            assert (lighter + 0.05) / (darker + 0.05) >= 4.5, (scheme, text, ground)


def test_a_narrow_screen_holds_everything(ui):
    page = ui.page
    page.set_viewport_size({"width": 320, "height": 640})
    ui.attach(png(picture(5, 300, 20), "long" * 30 + ".png"))
    ui.proxy.script = ["w" * 100, "\n\n", "|wide" * 20, "\n", "|-" * 20, "\n\n    ", "c" * 100]
    ui.ask("m" * 100)
    ui.attach(png(PICTURE), png(PICTURE))
    for part in ["html", "header", "main", "#scroller"]:
        assert page.locator(part).evaluate("node => node.scrollWidth") <= 320, part
    expect_in_sight(ui.figures, ui.slider, ui.message, ui.button("Send"))


@in_both_browsers
def test_send_is_in_sight_on_a_phone_held_sideways(ui):
    ui.page.set_viewport_size(PHONE_SIDEWAYS)
    ui.attach(png(PICTURE))
    ui.message.fill("A line\n" * 10)
    expect_in_sight(ui.attached, ui.slider, ui.button("Send"))
    ui.pick(*[png(PICTURE)] * 10, TORN)
    expect(ui.problem).to_contain_text("torn.png")
    expect_in_sight(ui.problem, ui.button("Remove torn.png"), ui.button("Send"))


@in_both_browsers
def test_the_settings_of_a_phone_have_a_way_back(ui):
    for size in [PHONE, PHONE_SIDEWAYS]:
        ui.page.set_viewport_size(size)
        expect(ui.schema).to_be_hidden()
        ui.tap(ui.button("Settings"))
        ui.button("Copy as curl").scroll_into_view_if_needed()
        expect_in_sight(ui.button("Copy as curl"), ui.button("Back to chat"))
        ui.tap(ui.button("Back to chat"))
        expect_in_sight(ui.message, ui.button("Send"))
