"""The page at /ui, in the Chromium that is on PATH."""

import base64
import contextlib
import io
import json
import math
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from reference.pictures import picture
from tests.support.attachments import film
from tests.support.checkpoints import FAMILIES, TINY
from tests.support.documents import INVOICE, pdf
from tests.support.launch import LIMIT_SECONDS, PICTURE, QUESTION, launch, ok, recorded
from tests.support.loopback import serving

OFFLINE_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
CASE = recorded("one picture")
# It is shorter than LIMIT_SECONDS, because every test of a broken page waits this long before it fails.
PAGE_LIMIT_MILLISECONDS = 120_000
KEY = "open'sesame"
MARKUP = '<img src=x onerror=document.title=1><b id="injected">&amp;'
AWKWARD_TEXT = "It's \"$HOME\" `id` $(id) \\n \\ ''' \"\"\" {x} %s é ☕\nEOF\n'"


def png(image, name="picture.png"):
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return {"name": name, "mimeType": "image/png", "buffer": buffer.getvalue()}


class Playground:
    def __init__(self, page):
        self.page = page
        self.message = page.get_by_label("Message")
        self.slider = page.get_by_label("Picture budget")
        self.problem = page.locator("#problem")
        self.context_text = page.locator("#context-text")
        self.attached = page.locator("#tray figure")
        self.answer = page.locator(".assistant").last
        self.words = self.answer.locator(".words")
        self.figures = self.answer.locator(".figures")

    def open(self, url):
        self.page.goto(url)
        expect(self.context_text).to_have_text("0 of 2,048 tokens")
        return self

    def pick(self, *files):
        self.page.locator("#files").set_input_files(files)

    def attach(self, *files):
        self.pick(*files)
        expect(self.page.locator("#tray figure:has(svg)")).to_have_count(len(files))

    def send(self, text):
        """Gives the body that was sent."""
        self.message.fill(text)
        with self.page.expect_request("**/v1/chat/completions") as sent:
            self.message.press("Enter")
        return sent.value.post_data_json

    def ask(self, text):
        body = self.send(text)
        expect(self.answer).to_have_attribute("aria-busy", "false")
        expect(self.problem).to_be_empty()
        return body

    def force(self, text):
        """Makes random weights answer with this text, as a JSON string."""
        self.page.get_by_label("JSON schema").fill(json.dumps({"const": text}))

    def copy(self, language):
        self.page.get_by_role("button", name=f"Copy as {language}").click()
        expect(self.page.get_by_role("status")).to_contain_text(f"Copied as {language}")
        return self.page.evaluate("navigator.clipboard.readText()")

    def enter_key(self, key):
        self.page.get_by_label("API key").fill(key)
        self.page.keyboard.press("Enter")


class Proxy(BaseHTTPRequestHandler):
    """Serves `upstream` under /prefix, and notes chat bodies. A stream waits after `held_after` lines, then breaks."""

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not self.path.startswith("/prefix/"):
            return self.send_error(404)
        path = self.path.removeprefix("/prefix")
        is_chat = self.path.endswith("/chat/completions")
        if is_chat:
            self.server.bodies.append(json.loads(body))
        headers = {name: self.headers[name] for name in ["Authorization", "Content-Type"] if name in self.headers}
        reply = self.server.upstream.request(self.command, path, content=body, headers=headers)
        self.send_response(reply.status_code)
        self.send_header("Content-Type", reply.headers.get("Content-Type", "text/plain"))
        self.end_headers()
        if is_chat and self.server.held_after is not None:
            self.wfile.writelines(reply.content.splitlines(keepends=True)[: self.server.held_after])
            self.server.broken.wait(LIMIT_SECONDS)
        else:
            self.wfile.write(reply.content)

    do_POST = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def proxy_to(server):
    with serving(ThreadingHTTPServer(("127.0.0.1", 0), Proxy)) as proxy:
        proxy.upstream = server.http
        proxy.bodies = []
        proxy.held_after = None
        proxy.broken = threading.Event()
        proxy.page_url = f"http://127.0.0.1:{proxy.server_port}/prefix/ui"
        try:
            yield proxy
        finally:
            proxy.broken.set()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Three models: one that tiles, one whose pictures have a fixed cost, and one that takes none."""
    folder = tmp_path_factory.mktemp("models")
    families = {"tiling": "idefics3", "fixed": "llava", MARKUP: "llama"}
    for family in families.values():
        shutil.copytree(FAMILIES / family / "checkpoint", folder / family)
    models = [{"name": name, "parameters": {"model": family}} for name, family in families.items()]
    (folder / "models.yaml").write_text(json.dumps(models))
    with launch("serve", "--models-path", folder, "--dtype", "float32") as server:
        yield server


@pytest.fixture(scope="module")
def guarded_tgi():
    with launch("serve", TINY, "--dialect", "tgi", "--host", "127.0.0.1", "--api-key", KEY) as server:
        yield server


@pytest.fixture(scope="module")
def tab():
    """One for all the tests, since a new one costs more than most of them."""
    chromium = shutil.which("chromium-headless-shell") or shutil.which("chromium")  # The first is lighter.
    assert chromium, "these tests need `chromium-headless-shell` or `chromium` on PATH"
    expect.set_options(timeout=PAGE_LIMIT_MILLISECONDS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE_FLAGS)
        page = browser.new_page(permissions=["clipboard-read", "clipboard-write"], reduced_motion="reduce")
        page.set_default_timeout(PAGE_LIMIT_MILLISECONDS)
        yield page


@pytest.fixture
def blank(tab):
    """The test fails if the page throws, or does what its Content-Security-Policy forbids."""
    tab.set_viewport_size({"width": 900, "height": 700})
    tab.emulate_media(color_scheme="light")
    yield Playground(tab)
    tab.evaluate("sessionStorage.clear()")
    assert tab.page_errors() == []
    assert [line.text for line in tab.console_messages() if "Content Security Policy" in line.text] == []


@pytest.fixture
def ui(blank, server):
    return blank.open(server.url + "/ui")


def whole_reply(server, body):
    fields = {name: value for name, value in body.items() if not name.startswith("stream")}
    return ok(server.http.post("/v1/chat/completions", json=fields))


def test_a_browser_is_sent_to_the_page_which_loads_nothing_from_elsewhere(blank, server):
    blank.open(server.url)
    urls = blank.page.evaluate("performance.getEntriesByType('resource').map(entry => entry.name)")
    assert blank.page.url == server.url + "/ui"
    assert {httpx.URL(url).netloc for url in urls} == {httpx.URL(server.url).netloc}


def test_pictures_are_picked_dropped_pasted_and_removed(ui):
    page = ui.page
    file = png(picture(2, 90, 41), "dropped.png")
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Add picture").click()
    chooser.value.set_files([png(PICTURE, "first.png"), png(picture(3, 37, 70), "second.png")])
    expect(ui.attached).to_have_count(2)

    make_file = "([name, bytes]) => new File([new Uint8Array(bytes)], name, {type: 'image/png'})"
    dropped = page.evaluate_handle(make_file, [file["name"], list(file["buffer"])])
    transfer = dropped.evaluate_handle("file => { const data = new DataTransfer(); data.items.add(file); return data }")
    page.dispatch_event("aside", "dragover", {"dataTransfer": transfer})
    expect(page.locator("body")).to_have_class("dropping")
    page.dispatch_event("aside", "drop", {"dataTransfer": transfer})
    expect(page.locator("body")).to_have_class("")
    expect(ui.attached).to_have_count(3)

    dropped.evaluate("file => navigator.clipboard.write([new ClipboardItem({'image/png': file})])")
    page.keyboard.press("ControlOrMeta+V")
    expect(ui.attached.locator(".size")).to_have_text(["64×48", "37×70", "90×41", "90×41"])

    page.get_by_role("button", name="Remove second.png").click()
    expect(ui.attached.locator(".name")).to_have_text(["first.png", "dropped.png", "image.png"])
    parts = ui.ask("")["messages"][0]["content"]
    assert [part["type"] for part in parts] == ["image_url"] * 3
    assert base64.b64decode(parts[1]["image_url"]["url"].split(",")[1]) == file["buffer"]


def test_the_preview_has_the_tiles_and_tokens_of_transformers_and_follows_the_slider(ui, server):
    ui.attach(png(PICTURE))
    ui.message.fill(QUESTION)
    expect(ui.context_text).to_have_text(f"{len(CASE['prompt_token_ids'])} of 2,048 tokens")
    expect(ui.page.get_by_role("meter")).to_have_attribute("aria-valuenow", str(len(CASE["prompt_token_ids"])))
    expect(ui.attached.locator(".view")).to_have_text(["72×72 · 9 tiles", "24×24 · 1 tile"])
    grid = ui.attached.locator(".line").first.get_attribute("d")
    assert sorted(re.findall(r"M(\d+) (\d+)h24v24", grid)) == [
        (x, y) for x in ["0", "24", "48"] for y in ["0", "24", "48"]
    ]
    drawn = ui.attached.locator("image").first.get_attribute("href")
    assert Image.open(io.BytesIO(base64.b64decode(drawn.split(",")[1]))).size == (72, 72)
    least, most = (int(ui.slider.get_attribute(end)) for end in ["min", "max"])
    expect(ui.attached.locator(".cost")).to_have_text(f"{most} tokens")

    ui.slider.press("Home")
    expect(ui.attached.locator(".view")).to_have_text(["24×24 · 1 tile"])
    expect(ui.attached.locator(".cost")).to_have_text(f"{least} tokens")
    count = int(ui.context_text.inner_text().split()[0])
    body = ui.ask(QUESTION)
    assert body["max_image_tokens"] == least
    assert whole_reply(server, body)["usage"]["prompt_tokens"] == count < len(CASE["prompt_token_ids"])

    ui.slider.press("End")
    expect(ui.page.locator(".user .cost")).to_have_text(f"{most} tokens")
    assert "max_image_tokens" not in ui.ask("And now?")


def test_a_prompt_that_is_too_long_is_flagged_and_comes_back_when_refused(ui):
    text = "☕ " * 1000
    ui.attach(png(PICTURE))
    ui.message.fill(text)
    expect(ui.context_text).to_contain_text("of 2,048 tokens: too long")
    ui.send(text)
    expect(ui.problem).to_contain_text(re.compile("2,?04[78]"))
    expect(ui.message).to_have_value(text)
    expect(ui.attached).to_have_count(1)
    expect(ui.page.locator("article")).to_have_count(0)


def test_a_conversation_has_the_servers_answers_and_their_timings(ui, server):
    ui.page.get_by_label("System prompt").fill("Be brief.")
    ui.page.get_by_label("Max tokens").fill("3")
    ui.attach(png(PICTURE))
    first = ui.ask(QUESTION)
    said = whole_reply(server, first)["choices"][0]["message"]["content"]
    assert ui.words.text_content() == said.removeprefix(" ") != ""
    expect(ui.figures).to_have_text(re.compile(r"^First token in [\d.]+ m?s( · [\d.]+ tokens/s)? · 3 tokens · cut off"))

    second = ui.ask("Why?")
    assert second["messages"] == [
        {"role": "system", "content": "Be brief."},
        first["messages"][1],
        {"role": "assistant", "content": said},
        {"role": "user", "content": "Why?"},
    ]
    ui.page.get_by_role("button", name="New chat").click()
    expect(ui.page.locator("article")).to_have_count(0)
    expect(ui.slider).to_be_hidden()
    assert ui.ask("Hello")["messages"][1:] == [{"role": "user", "content": "Hello"}]


def test_an_answer_shows_as_it_streams_and_can_be_stopped_or_lost(blank, server):
    with proxy_to(server) as proxy:
        ui = blank.open(proxy.page_url)
        stop = blank.page.get_by_role("button", name="Stop")
        ui.force("0123456789" * 3)
        proxy.held_after = 2 * 6  # An event is two lines, and the first event has no token.

        ui.send("Count")
        expect(ui.figures).to_contain_text("5 tokens")
        expect(ui.answer).to_have_attribute("aria-busy", "true")
        with ui.page.expect_event("requestfailed"):
            stop.click()
        expect(ui.figures).to_contain_text("5 tokens · stopped")
        expect(ui.words).to_have_text('"0123')
        expect(ui.problem).to_be_empty()

        assert ui.send("Again")["messages"][1] == {"role": "assistant", "content": '"0123'}
        expect(ui.figures).to_have_text(re.compile("5 tokens$"))
        proxy.broken.set()
        expect(ui.problem).to_have_text("The connection was lost before the answer ended.")
        expect(ui.words).to_have_text('"0123')

        proxy.held_after = 2
        proxy.broken = threading.Event()
        ui.send("Never mind")
        ui.page.keyboard.press("Escape")
        expect(ui.message).to_have_value("Never mind")
        expect(ui.page.locator("article")).to_have_count(4)
        expect(stop).to_be_hidden()


def test_a_schema_is_followed_and_a_bad_one_is_explained(ui):
    schema = ui.page.get_by_label("JSON schema")
    schema.fill('{"type": ')
    ui.message.fill("Hello")
    ui.message.press("Enter")
    expect(ui.problem).to_contain_text("The schema is not JSON")
    schema.fill(r'{"type": "string", "pattern": "(a)\\1"}')
    ui.send("Hello")
    expect(ui.problem).to_contain_text("#/pattern")
    schema.fill(json.dumps({"type": "object", "properties": {"open": {"type": "boolean"}}, "required": ["open"]}))
    ui.ask("Hello")
    assert json.loads(ui.words.text_content()) in [{"open": True}, {"open": False}]


def test_tokens_are_shaded_by_their_probability_on_request(ui, server):
    ui.force("ab☕")
    assert "logprobs" not in ui.ask("Hello")
    expect(ui.words.locator("span")).to_have_count(0)

    ui.page.get_by_label("Shade tokens").check()
    scores = whole_reply(server, ui.ask("Hello"))["choices"][0]["logprobs"]["content"]
    spans = ui.words.locator("span")
    assert "".join(spans.all_text_contents()) == '"ab☕"'
    assert spans.count() < len(scores) - 1, "the cup takes several tokens, and one span"
    expect(spans.first).to_have_attribute("title", re.compile(rf"^{100 * math.exp(scores[0]['logprob']):.1f}% likely"))
    darkest = ui.page.locator("#legend span").last.evaluate("span => getComputedStyle(span).backgroundColor")
    expect(spans.first).to_have_css("background-color", darkest)
    ui.page.get_by_label("Shade tokens").uncheck()
    expect(spans.first).to_have_css("background-color", "rgba(0, 0, 0, 0)")


def test_copied_curl_and_python_send_the_same_request_without_holding_the_key(blank, guarded_tgi):
    # More than Linux allows in one argument.
    large = png(picture(4, 400, 300))
    assert len(large["buffer"]) > 128 * 1024
    schema = {"type": "object", "properties": {"a": {"const": None}}, "required": ["a"], "additionalProperties": False}
    with proxy_to(guarded_tgi) as proxy:
        ui = blank
        ui.page.goto(proxy.page_url)
        ui.enter_key(KEY)
        ui.attach(large)
        ui.slider.press("Home")
        ui.page.get_by_label("JSON schema").fill(json.dumps(schema))
        ui.page.get_by_label("Shade tokens").check()
        ui.message.fill(AWKWARD_TEXT)
        curl = ui.copy("curl")  # Of the draft.
        sent = ui.ask(AWKWARD_TEXT)
        python = ui.copy("Python")  # Of the last request.

        def run(program, script):
            assert KEY not in script
            variables = {"PATH": os.environ["PATH"], "TAPETUM_API_KEY": KEY}
            return subprocess.check_output(
                [program], input=script, env=variables, encoding="utf-8", timeout=LIMIT_SECONDS
            )

        assert json.loads(json.loads(run("sh", curl))["choices"][0]["message"]["content"]) == {"a": None}
        assert json.loads(run(sys.executable, python)) == {"a": None}
    assert sent["messages"][0]["content"][1]["text"] == AWKWARD_TEXT
    del sent["stream"], sent["stream_options"]
    assert proxy.bodies[1:] == [sent, sent]


def test_markup_stays_text(ui):
    ui.force(MARKUP)
    ui.attach(png(PICTURE, MARKUP))
    ui.ask(MARKUP)
    assert json.loads(ui.words.text_content()) == MARKUP
    ui.page.get_by_label("Shade tokens").check()
    ui.ask("Again")
    assert json.loads(ui.words.text_content()) == MARKUP
    expect(ui.page.locator(".user p").first).to_have_text(MARKUP)
    expect(ui.page.locator(".user .name")).to_have_text(MARKUP)
    expect(ui.page.locator("option").last).to_have_text(MARKUP)

    ui.pick({"name": MARKUP, "mimeType": "image/png", "buffer": b"not a picture"})
    expect(ui.problem).to_contain_text(f"{MARKUP}: picture 2")
    expect(ui.page.locator("img, #injected")).to_have_count(0)
    expect(ui.page).to_have_title("tapetum playground")


def test_a_file_that_is_not_a_picture_leaves_the_others(ui):
    ui.pick({"name": "all.zip", "mimeType": "application/zip", "buffer": b"PK"}, png(PICTURE))
    expect(ui.attached.locator(".size")).to_have_text(["64×48"])
    expect(ui.problem).to_have_text("all.zip is not a picture, a PDF or a video.")
    ui.pick({"name": "empty.png", "mimeType": "image/png", "buffer": b""})
    expect(ui.problem).to_contain_text("empty.png: picture 2")
    expect(ui.attached.first.locator("svg")).to_have_count(2)
    ui.page.get_by_role("button", name="Remove empty.png").click()
    expect(ui.problem).to_be_empty()
    expect(ui.attached.locator(".size")).to_have_text(["64×48"])


def test_a_pdf_and_a_clip_show_their_pages_and_frames_with_their_cost(ui, server):
    page = ui.page
    report = {"name": "report.pdf", "mimeType": "application/pdf", "buffer": pdf(INVOICE, "", INVOICE)}
    ui.attach(report, {"name": "clip.mp4", "mimeType": "video/mp4", "buffer": film(seconds=3)}, png(PICTURE))
    expect(ui.attached.locator(".size")).to_have_text(["3 pages", "48×32 · 6 frames", "64×48"])
    expect(ui.attached.nth(1).locator("svg")).to_have_count(6)

    page.get_by_label("Pages").fill("2-")
    page.get_by_label("Frames a second").fill("1")
    page.get_by_label("Max tokens").fill("2")
    expect(ui.attached.locator(".size")).to_have_text(["2 pages", "48×32 · 3 frames", "64×48"])
    expect(ui.attached.first.locator(".view")).to_contain_text(["Page 2", "Page 3"])
    assert '"pages": "2-"' in ui.copy("Python").partition("extra_body")[2]

    ui.pick(report | {"name": "torn.pdf", "buffer": b"%PDF-1.7"})
    expect(ui.problem).to_contain_text("torn.pdf: file 2")
    page.get_by_role("button", name="Remove torn.pdf").click()
    costs = ui.attached.locator(".cost").all_inner_texts()
    body = ui.ask(QUESTION)
    assert [part["type"] for part in body["messages"][0]["content"]] == ["file", "video_url", "image_url", "text"]
    second, third, clip, photo = (item["tokens"] for item in ok(server.http.post("/ui/preview", json=body))["pictures"])
    assert costs == [f"{tokens:,} tokens" for tokens in [second + third, clip, photo]]


def test_each_model_previews_in_its_own_way_and_one_takes_only_text(ui):
    model = ui.page.get_by_label("Model", exact=True)
    ui.attach(png(PICTURE))
    ui.slider.press("Home")
    model.select_option("fixed")
    expect(ui.slider).to_be_disabled()
    expect(ui.page.get_by_text("Fixed cost")).to_be_visible()

    model.select_option(MARKUP)
    expect(ui.problem).to_contain_text("picture")
    expect(ui.attached.locator("svg")).to_have_count(0)
    ui.page.get_by_role("button", name="Remove picture.png").click()
    expect(ui.problem).to_be_empty()
    ui.force("yes")
    assert ui.ask("Hello")["model"] == MARKUP
    expect(ui.words).to_have_text('"yes"')


def test_the_keyboard_is_enough(ui):
    page = ui.page
    keyboard = ui.page.keyboard

    def tab_to(control, key="Tab"):
        for _ in range(12):
            keyboard.press(key)
            if control.evaluate("control => control === document.activeElement"):
                return expect(control).to_have_css("outline-style", "solid")
        pytest.fail(f"{key} does not reach {control}")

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
    with page.expect_request("**/v1/chat/completions") as sent:
        keyboard.press("Enter")
    body = sent.value.post_data_json
    assert body["messages"][0]["content"][1:] == [{"type": "text", "text": "a\nb"}]
    assert body["max_image_tokens"] == int(ui.slider.get_attribute("max")) - 1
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
    for scheme in ["light", "dark"]:
        ui.page.emulate_media(color_scheme=scheme)
        assert (shade("body", "backgroundColor") < 0.1) == (scheme == "dark")
        for text, ground in pairs:
            darker, lighter = sorted([shade(text, "color"), shade(ground, "backgroundColor")])
            assert (lighter + 0.05) / (darker + 0.05) >= 4.5, (scheme, text, ground)


def test_a_narrow_screen_holds_everything(ui):
    page = ui.page
    ui.force("w" * 100)
    page.set_viewport_size({"width": 320, "height": 640})
    ui.attach(png(picture(5, 300, 20), "long" * 30 + ".png"))
    ui.ask("m" * 100)
    ui.attach(png(PICTURE), png(PICTURE))
    for part in ["html", "header", "main", "#scroller"]:
        assert page.locator(part).evaluate("node => node.scrollWidth") <= 320, part
    for control in [ui.figures, ui.slider, ui.message, page.get_by_role("button", name="Send")]:
        expect(control).to_be_in_viewport(ratio=0.99)
    expect(page.get_by_label("JSON schema")).to_be_hidden()
    page.get_by_role("button", name="Settings").click()
    expect(page.get_by_label("JSON schema")).to_be_in_viewport(ratio=0.99)


def test_the_key_is_asked_for_once_and_tgis_errors_are_read(blank, guarded_tgi):
    ui = blank
    refusal = blank.page.get_by_text("The server refused that key.")
    ui.page.goto(guarded_tgi.url + "/ui")
    expect(ui.page.get_by_label("API key")).to_be_focused()
    expect(refusal).to_be_hidden()
    ui.enter_key("wrong")
    expect(refusal).to_be_visible()
    ui.enter_key(KEY)
    expect(ui.context_text).to_have_text("0 of 2,048 tokens")

    ui.open(guarded_tgi.url + "/ui")
    ui.page.get_by_label("Temperature").fill("7")
    ui.send("Hello")
    expect(ui.problem).to_contain_text("Input validation error: `temperature` is 7")
    ui.page.get_by_label("Temperature").fill("0")
    ui.force("yes")
    ui.ask("Hello")
    expect(ui.words).to_have_text('"yes"')
