"""Adding pictures, documents and clips, and what the tray shows of them."""

import base64
import io
import re

import pytest
from PIL import Image
from playwright.sync_api import expect

from reference.pictures import picture
from tests.heavy.playground.page import DESKTOP, MARKUP, PHONE, TORN, expect_in_sight, in_both_browsers, png, tokens
from tests.support.attachments import film
from tests.support.documents import INVOICE, pdf
from tests.support.launch import PICTURE, QUESTION, recorded

REPORT = {"name": "report.pdf", "mimeType": "application/pdf", "buffer": pdf(INVOICE, "", INVOICE)}
CLIP = {"name": "clip.mp4", "mimeType": "video/mp4", "buffer": film(seconds=3)}

MAKE_FILE = "([name, bytes]) => new File([new Uint8Array(bytes)], name, {type: 'image/png'})"
# The page can put several types on the clipboard at once, as Word does.
COPY = """([texts, bytes]) => {
  const items = Object.entries(texts).map(([type, text]) => [type, new Blob([text], {type})]);
  const picture = new Blob([new Uint8Array(bytes)], {type: "image/png"});
  return navigator.clipboard.write([new ClipboardItem({...Object.fromEntries(items), "image/png": picture})]);
}"""
# Gives whether the page has left the paste to the browser.
PASTE_EVENT = """(field, [texts, bytes]) => {
  const clipboardData = new DataTransfer();
  for (const [type, text] of Object.entries(texts)) clipboardData.setData(type, text);
  clipboardData.items.add(new File([new Uint8Array(bytes)], "image.png", {type: "image/png"}));
  return field.dispatchEvent(Object.assign(new Event("paste", {bubbles: true, cancelable: true}), {clipboardData}));
}"""
CELLS = {"text/plain": "Saw\t45.00", "text/html": "<table><tr><td>Saw<td>45.00</table>"}
# No file has been read until the test calls `finishReading`.
SLOW_READS = """() => {
  const { readAsDataURL } = FileReader.prototype;
  const released = new Promise((resolve) => (window.finishReading = resolve));
  FileReader.prototype.readAsDataURL = function (file) { released.then(() => readAsDataURL.call(this, file)); };
}"""


def paste(ui, texts, file):
    ui.message.click()
    ui.page.evaluate(COPY, [texts, list(file["buffer"])])
    ui.page.keyboard.press("ControlOrMeta+v")


def part_types(body):
    return [part["type"] for part in body["messages"][-1]["content"]]


def test_pictures_are_picked_dropped_pasted_and_removed(ui):
    page = ui.page
    file = png(picture(2, 90, 41), "dropped.png")
    with page.expect_file_chooser() as chooser:
        ui.button("Add picture or file").click()
    chooser.value.set_files([png(PICTURE, "first.png"), png(picture(3, 37, 70), "second.png")])
    expect(ui.attached).to_have_count(2)

    dropped = page.evaluate_handle(MAKE_FILE, [file["name"], list(file["buffer"])])
    transfer = dropped.evaluate_handle("file => { const data = new DataTransfer(); data.items.add(file); return data }")
    page.dispatch_event("aside", "dragover", {"dataTransfer": transfer})
    expect(page.locator("body")).to_have_class("dropping")
    page.dispatch_event("aside", "drop", {"dataTransfer": transfer})
    expect(page.locator("body")).to_have_class("")
    expect(ui.attached).to_have_count(3)

    paste(ui, {}, file)
    expect(ui.attached.locator(".size")).to_have_text(["64×48", "37×70", "90×41", "90×41"])

    ui.button("Remove second.png").click()
    expect(ui.attached.locator(".name")).to_have_text(["first.png", "dropped.png", "image.png"])
    parts = ui.ask("")["messages"][0]["content"]
    assert [part["type"] for part in parts] == ["image_url"] * 3
    assert base64.b64decode(parts[1]["image_url"]["url"].split(",")[1]) == file["buffer"]


def test_cells_from_a_spreadsheet_are_pasted_as_text(ui):
    paste(ui, CELLS, png(PICTURE))
    expect(ui.message).to_have_value("Saw\t45.00")
    expect(ui.attached).to_have_count(0)


@in_both_browsers
def test_a_pasted_picture_is_attached_unless_it_only_shows_the_pasted_text(ui):
    """The clipboard of a headless Firefox holds no picture, so these events are made by hand."""

    def is_pasted_as_text(texts):
        return ui.message.evaluate(PASTE_EVENT, [texts, list(png(PICTURE)["buffer"])])

    assert is_pasted_as_text(CELLS)
    expect(ui.attached).to_have_count(0)
    from_a_web_page = {"text/plain": ui.proxy.url + "/shop.png", "text/html": '<img alt="A shop">'}
    from_a_file_manager = {"text/plain": "/photos/image.png"}
    assert not is_pasted_as_text(from_a_web_page)
    assert not is_pasted_as_text(from_a_file_manager)
    expect(ui.attached.locator(".size")).to_have_text(["64×48"] * 2)


def test_the_preview_has_the_tiles_and_tokens_of_transformers(ui):
    count = len(recorded("one picture")["prompt_token_ids"])
    ui.attach(png(PICTURE))
    ui.message.fill(QUESTION)
    expect(ui.context_text).to_have_text(f"{count} of 2,048 tokens")
    expect(ui.page.get_by_role("meter")).to_have_attribute("aria-valuenow", str(count))
    expect(ui.attached.locator(".view")).to_have_text(["72×72 · 9 tiles", "24×24 · 1 tile"])
    grid = ui.attached.locator(".line").first.get_attribute("d")
    corners = [(x, y) for x in ["0", "24", "48"] for y in ["0", "24", "48"]]
    assert sorted(re.findall(r"M(\d+) (\d+)h24v24", grid)) == corners
    drawn = ui.attached.locator("image").first.get_attribute("href")
    assert Image.open(io.BytesIO(base64.b64decode(drawn.split(",")[1]))).size == (72, 72)


@in_both_browsers
def test_five_pictures_are_all_in_sight(ui):
    ui.attach(*(png(picture(seed, 200, 60), f"a long name of picture {seed}.png") for seed in range(5)))
    for size in [DESKTOP, PHONE]:
        ui.page.set_viewport_size(size)
        expect_in_sight(*ui.attached.all(), ui.button("Send"))


@in_both_browsers
def test_an_unreadable_file_is_named_and_left_out_and_the_others_are_drawn_and_sent(ui):
    ui.page.set_viewport_size(PHONE)
    ui.pick(png(PICTURE), png(picture(2, 90, 41)), TORN)
    expect(ui.problem).to_contain_text(re.compile("^torn.png is "))
    expect(ui.attached.locator(".size")).to_have_text(["64×48", "90×41", ""])
    expect(ui.costs.last).to_have_text("Left out")
    expect_in_sight(ui.problem, ui.button("Remove torn.png"))

    assert part_types(ui.ask(QUESTION)) == ["image_url", "image_url", "text"]
    expect(ui.page.locator(".user")).to_contain_text("Left out: torn.png")


def test_a_question_does_not_leave_without_its_only_file(ui):
    ui.pick({"name": "all.zip", "mimeType": "application/zip", "buffer": b"PK"}, TORN | {"buffer": b""})
    expect(ui.problem).to_contain_text("all.zip is not a picture, a PDF or a video.")
    expect(ui.costs).to_have_text(["Left out"])
    ui.message.fill(QUESTION)
    ui.message.press("Enter")
    expect(ui.problem).to_contain_text("Remove what was left out")
    ui.button("Remove torn.png").click()
    expect(ui.problem).to_be_empty()
    assert ui.proxy.chats == []


@in_both_browsers
def test_enter_waits_for_files_that_are_still_being_read(ui):
    ui.page.evaluate(SLOW_READS)
    ui.message.fill(QUESTION)
    ui.pick(png(PICTURE), png(picture(2, 90, 41)))
    ui.message.press("Enter")
    expect(ui.button("Stop")).to_be_visible()
    body = ui.sent_by(lambda: ui.page.evaluate("finishReading()"))
    assert part_types(body) == ["image_url", "image_url", "text"]
    expect(ui.page.locator(".user .size")).to_have_text(["64×48", "90×41"])


def test_a_file_that_is_refused_after_enter_holds_the_question_back(ui):
    ui.page.evaluate(SLOW_READS)
    ui.message.fill(QUESTION)
    ui.pick(png(PICTURE), TORN)
    ui.message.press("Enter")
    ui.page.evaluate("finishReading()")
    expect(ui.problem).to_contain_text("Send again")
    assert ui.proxy.chats == []
    assert part_types(ui.ask(QUESTION)) == ["image_url", "text"]


@in_both_browsers
@pytest.mark.parametrize("others", [[], [REPORT, CLIP]], ids=["picture", "with pages and frames"])
def test_typing_is_counted_exactly_and_uploads_no_file(ui, others):
    photo = png(picture(4, 400, 300))
    ui.attach(*others, photo)
    expect(ui.context_text).not_to_contain_text(re.compile("^0 of"))
    uploaded = ui.proxy.uploaded_bytes
    for word in ["What ", "is ", "this?"]:
        before = ui.context_text.inner_text()
        ui.message.press_sequentially(word)
        expect(ui.context_text).not_to_have_text(before)
    assert ui.proxy.uploaded_bytes - uploaded < 20_000 < len(photo["buffer"])

    ui.proxy.script = []
    ui.proxy.held_after = 0
    count = ui.preview(ui.sent_by(lambda: ui.message.press("Enter")))["count"]
    expect(ui.context_text).to_have_text(f"{count:,} of 2,048 tokens")


def test_a_pdf_and_a_clip_show_their_pages_and_frames_with_their_cost(ui):
    page = ui.page
    ui.attach(REPORT, CLIP, png(PICTURE))
    expect(ui.attached.locator(".size")).to_have_text(["3 pages", "48×32 · 6 frames", "64×48"])
    ui.button("Enlarge clip.mp4").click()
    frames = page.locator("#viewer .view")
    expect(frames).to_have_text([re.compile(r"^\d\.\d s · 72×48 · 6 tiles$")] * 6)
    expect_in_sight(frames.last)
    ui.button("Close").click()

    page.get_by_label("Pages").fill("2-")
    page.get_by_label("Frames a second").fill("1")
    page.get_by_label("Max tokens").fill("2")
    expect(ui.attached.locator(".size")).to_have_text(["2 pages", "48×32 · 3 frames", "64×48"])
    expect(ui.attached.first.locator(".view")).to_contain_text(["Page 2", "Page 3"])
    assert '"pages": "2-"' in ui.copy("Python").partition("extra_body")[2]

    costs = ui.costs.all_inner_texts()
    body = ui.ask(QUESTION)
    assert part_types(body) == ["file", "video_url", "image_url", "text"]
    second, third, clip, photo = (item["tokens"] for item in ui.preview(body)["pictures"])
    assert costs == [tokens(second + third), tokens(clip), tokens(photo)]


def test_each_model_previews_in_its_own_way_and_one_takes_only_text(ui):
    ui.attach(png(PICTURE))
    ui.slider.press("Home")
    ui.model.select_option(MARKUP)
    expect(ui.problem).to_contain_text("reads only text")
    expect(ui.attached.locator("svg")).to_have_count(0)

    ui.model.select_option("fixed")
    expect(ui.budget_text).to_have_text("Fixed cost")
    expect(ui.slider).to_be_disabled()
    expect(ui.problem).to_be_empty()
    assert ui.ask(QUESTION)["model"] == "fixed"
