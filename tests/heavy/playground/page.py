"""The playground as a user works it, and the files that the tests give it."""

import io
import json
import time

import pytest
from playwright.sync_api import expect

from tests.support.launch import CHAT, ok

# It is shorter than LIMIT_SECONDS, because every test of a broken page waits this long before it fails.
PAGE_LIMIT_SECONDS = 120
KEY = "open'sesame"
MARKUP = '<img src=x onerror=document.title=1><b id="injected">&amp;'

DESKTOP = {"width": 1280, "height": 720}
PHONE = {"width": 390, "height": 664}
PHONE_SIDEWAYS = {"width": 844, "height": 340}

# Other tests run only in Chromium, since Firefox takes several times as long.
in_both_browsers = pytest.mark.parametrize("browser_name", ["chromium", "firefox"])


def png(image, name="picture.png"):
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return {"name": name, "mimeType": "image/png", "buffer": buffer.getvalue()}


TORN = {"name": "torn.png", "mimeType": "image/png", "buffer": b"not a picture"}


def tokens(count):
    return f"{count:,} tokens"


def expect_in_sight(*locators):
    for locator in locators:
        expect(locator).to_be_in_viewport(ratio=0.99)


class Playground:
    def __init__(self, page, proxy):
        self.page = page
        self.proxy = proxy
        self.model = page.locator("#model")
        self.message = page.get_by_label("Message")
        self.schema = page.get_by_label("JSON schema")
        self.slider = page.get_by_label("Picture budget")
        self.budget_text = page.locator("#budget-text")
        self.problem = page.locator("#problem")
        self.context_text = page.locator("#context-text")
        self.attached = page.locator("#tray figure")
        self.costs = self.attached.locator(".cost")
        self.articles = page.locator("article")
        self.answer = page.locator(".assistant").last
        self.words = self.answer.locator(".words")
        self.figures = self.answer.locator(".figures")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def tap(self, locator):
        """Over WebDriver BiDi, Playwright's taps do nothing."""
        if self.page.context.browser.browser_type.name == "firefox":
            locator.click()
        else:
            locator.tap()

    def open(self):
        self.page.goto(self.proxy.url + "/ui")
        expect(self.context_text).to_contain_text("0 of")
        # Random weights would go on to the end of the context.
        self.page.get_by_label("Max tokens").fill("150")
        return self

    def pick(self, *files):
        self.page.locator("#files").set_input_files(files)

    def attach(self, *files):
        before = self.attached.count()
        self.pick(*files)
        expect(self.page.locator("#tray figure:has(svg)")).to_have_count(before + len(files))

    def sent_by(self, action):
        """Gives the body of the chat request that the action causes."""
        before = len(self.proxy.chats)
        action()
        deadline = time.monotonic() + PAGE_LIMIT_SECONDS
        while len(self.proxy.chats) == before:
            assert time.monotonic() < deadline, self.problem.inner_text()
            time.sleep(0.01)
        return self.proxy.chats[-1]

    def send(self, text):
        self.message.fill(text)
        return self.sent_by(lambda: self.message.press("Enter"))

    def wait_for_answer(self):
        expect(self.answer).to_have_attribute("aria-busy", "false")
        expect(self.problem).to_be_empty()

    def ask(self, text):
        body = self.send(text)
        self.wait_for_answer()
        return body

    def get(self, *deltas):
        """Asks a question whose answer is scripted."""
        self.proxy.script = deltas
        return self.ask("Go on")

    def force(self, text):
        """Makes random weights answer with this text, as a JSON string."""
        self.schema.fill(json.dumps({"const": text}))

    def copy(self, language):
        self.button(f"Copy as {language}").click()
        expect(self.page.get_by_role("status")).to_contain_text(f"Copied as {language}")
        return self.clipboard()

    def clipboard(self):
        return self.page.evaluate("navigator.clipboard.readText()")

    def enter_key(self, key):
        self.page.get_by_label("API key").fill(key)
        self.page.keyboard.press("Enter")

    def whole_reply(self, body):
        """What the server answers to a body that the page has sent, without streaming."""
        fields = {name: value for name, value in body.items() if not name.startswith("stream")}
        return ok(self.proxy.upstream.post(CHAT, json=fields))

    def preview(self, body):
        return ok(self.proxy.upstream.post("/ui/preview", json=body))
