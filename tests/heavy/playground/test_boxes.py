"""The boxes of an answer, drawn on its picture.

The units are the publishers': thousandths of each side for Qwen-VL, Qwen2-VL and Qwen3-VL, pixels of the resized
picture for Qwen2.5-VL, and five-hundredths for DocTags.
"""

import json

import pytest
from playwright.sync_api import expect

from reference.pictures import picture
from tests.heavy.playground.page import in_both_browsers, png
from tests.support.documents import INVOICE, pdf

PHOTO = png(picture(1, 300, 200), "photo.png")
# The left, top, right and bottom of each box, as shares of the picture on the screen.
EDGES = """overlay => {
  const picture = overlay.querySelector("img").getBoundingClientRect();
  return [...overlay.querySelectorAll(".box")].map(node => node.getBoundingClientRect()).map(box => [
    (box.left - picture.left) / picture.width, (box.top - picture.top) / picture.height,
    (box.right - picture.left) / picture.width, (box.bottom - picture.top) / picture.height,
  ]);
}"""
SIGN = [0.1, 0.2, 0.5, 0.75]
DOOR = [0.6, 0.5, 1.0, 1.0]


def drawn(ui):
    return ui.answer.locator(".overlay").evaluate(EDGES)


def near(*boxes):
    return [pytest.approx(box, abs=0.005) for box in boxes]


def fenced(*objects):
    return f"```json\n{json.dumps(objects, indent=2)}\n```"


@in_both_browsers
def test_qwens_boxes_are_thousandths_in_each_of_its_formats(ui):
    ui.model.select_option("qwen3")
    ui.attach(PHOTO)
    for text in [
        fenced(
            {"bbox_2d": [100, 200, 500, 750], "label": "sign"}, {"label": "door", "bbox_2d": [1020, 1000, 600, 500]}
        ),
        "<|object_ref_start|>sign<|object_ref_end|><|box_start|>(100,200),(500,750)<|box_end|> and "
        "<|object_ref_start|>door<|object_ref_end|><|box_start|>(600,500),(1000,1000)<|box_end|>",
        "<ref>sign</ref><box>(100,200),(500,750)</box><ref>door</ref><box>(600,500),(1000,1000)</box>",
    ]:
        ui.get(text)
        assert drawn(ui) == near(SIGN, DOOR)
        expect(ui.answer.locator(".box")).to_have_text(["sign", "door"])


def test_a_cut_off_answer_shows_its_whole_boxes_and_points(ui):
    ui.attach(PHOTO)
    ui.get('[{"point_2d": [250, 500]}, {"bbox_2d": [100, 200, 500, 750]}, {"bbox_2d": ["a"]}, {"bbox_2d": [600, 5')
    [left, top, right, bottom], box = drawn(ui)
    assert [[(left + right) / 2, (top + bottom) / 2], box] == near([0.25, 0.5], SIGN)
    ui.get("There is no box.")
    expect(ui.answer.locator(".overlay")).to_be_hidden()


def test_qwen2_5s_boxes_are_pixels_of_the_picture_as_it_was_resized_for_that_answer(ui):
    ui.model.select_option("qwen2.5")
    ui.attach(PHOTO)
    sizes = []
    for key in ["End", "ArrowLeft"]:
        ui.slider.press(key)
        [view] = ui.preview(ui.get("Ready"))["pictures"][0]["views"]
        sides = [view["width"], view["height"]] * 2
        pixels = [share * side for share, side in zip(SIGN, sides, strict=True)]
        ui.get(fenced({"bbox_2d": pixels}), '<p data-bbox="{} {} {} {}">BAKERY</p>'.format(*pixels))
        assert drawn(ui) == near(SIGN, SIGN)
        sizes.append(sides)
    assert sizes[0] != sizes[1]


def test_doctags_boxes_go_to_their_own_pages(ui):
    ui.attach({"name": "report.pdf", "mimeType": "application/pdf", "buffer": pdf(INVOICE, INVOICE)})
    body = ui.get(
        "<doctag><section_header_level_1><loc_50><loc_100><loc_250><loc_375>Invoice</section_header_level_1>",
        "<page_break><otsl><loc_300><loc_250><loc_500><loc_500><fcel>Saw<nl></otsl></doctag>",
    )
    assert drawn(ui) == near(SIGN)
    expect(ui.answer.locator(".legend li")).to_have_text(["section header"])
    # The model's view of the page is square.
    page = ui.preview(body)["pictures"][0]
    shown = ui.answer.locator("img").bounding_box()
    assert shown["width"] / shown["height"] == pytest.approx(page["width"] / page["height"], abs=0.01)

    ui.answer.get_by_label("Picture of the boxes").select_option("report.pdf, page 2")
    assert drawn(ui) == near(DOOR)
    expect(ui.answer.locator(".legend li")).to_have_text(["table"])
