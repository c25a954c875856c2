"""A document goes wherever a picture does, and `media_io_kwargs` says how files are read."""

import base64
import functools
import http.server
import json

import pytest
from PIL import Image

from reference.pictures import data_url
from tests.support.attachments import ABOUT_PAGES, PAGES, TWO_PAGES, asking, file_part, scan
from tests.support.checkpoints import TINY
from tests.support.documents import pdf
from tests.support.launch import CHAT, PICTURE, PICTURE_URL, QUESTION, answer_ids, launch, ok, recorded
from tests.support.loopback import serving
from tests.support.openai_api import refusal
from tests.support.pictures import encode, seen

SCAN = scan(*PAGES)
URL = encode(SCAN, "image/tiff")
BASE64 = base64.b64encode(SCAN).decode()
BOOK = pdf(*["0 0 9 9 re f"] * 5)
SENTENCE = "The quick brown fox jumps over the lazy dog and runs far away"
TYPESET = pdf(f"BT /F 6 Tf 10 150 Td ({SENTENCE}) Tj ET")


def answer(server, messages, **fields):
    body = {"messages": messages, "temperature": 0, "max_tokens": 4, "return_token_ids": True} | fields
    reply = ok(server.http.post(CHAT, json=body))
    return reply["prompt_token_ids"], reply["choices"][0]["token_ids"]


def as_recorded(case):
    return case["prompt_token_ids"], answer_ids(case)[:4]


def previews(server, *parts, **fields):
    return ok(server.http.post("/ui/preview", json={"messages": asking(*parts)} | fields))["pictures"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    (folder / "my scan.tif").write_bytes(SCAN)
    PICTURE.save(folder / "photo #1.png")
    PICTURE.save(folder / "photo", "PNG")
    return folder


@pytest.fixture(scope="module")
def configured(folder):
    """It may read one folder and loopback, has defaults for PDF files, and does not speculate."""
    flags = ["--allowed-local-media-path", folder, "--allowed-media-domains", "127.0.0.1", "--no-speculation"]
    flags += ["--media-io-kwargs", json.dumps({"pdf": {"pages": "1-3", "dpi": 36}}), "--limit-mm-per-prompt", "image=4"]
    with launch("serve", TINY, "--dtype", "float32", *flags) as server:
        yield server


@pytest.mark.parametrize(
    "part",
    [
        file_part(SCAN),
        {"type": "file", "file": {"file_data": BASE64, "file_id": None}},
        {"type": "input_file", "filename": "a.tif", "file_data": URL},
        {"type": "file", "base64": BASE64, "mime_type": "image/tiff"},
        {"type": "image_url", "image_url": {"url": URL}},
        {"type": "image", "image": URL},
    ],
)
def test_pages_are_answered_as_transformers_answers_their_pictures(tiny, part):
    assert answer(tiny, asking(part)) == as_recorded(TWO_PAGES)


def test_every_route_takes_a_document(tiny):
    expected = TWO_PAGES["prompt_token_ids"]

    def post(route, **body):
        return ok(tiny.http.post(route, json=body))

    content = [{"type": "input_file", "file_data": URL}, {"type": "input_text", "text": ABOUT_PAGES}]
    response = post("/v1/responses", input=[{"role": "user", "content": content}], max_output_tokens=1)
    assert response["usage"]["input_tokens"] == len(expected)
    localai = [{"role": "user", "content": ABOUT_PAGES, "string_images": [BASE64]}]
    assert post("/tokenize", messages=localai)["tokens"] == expected
    parameters = {"max_new_tokens": 1, "decoder_input_details": True}
    details = post("/generate", inputs=f"![]({URL}){ABOUT_PAGES}", parameters=parameters)["details"]
    assert [token["id"] for token in details["prefill"]] == expected


def test_one_placeholder_stands_for_all_pages(tiny):
    def tokens(prompt, *urls):
        body = {"prompt": prompt, "multi_modal_data": {"image": urls}, "max_tokens": 1, "return_token_ids": True}
        return ok(tiny.http.post("/v1/completions", json=body))["choices"][0]["prompt_token_ids"]

    apart = tokens("A<image><image>B<image>", *map(data_url, PAGES), PICTURE_URL)
    assert tokens("A<image>B<image>", URL, PICTURE_URL) == apart


def test_a_document_is_fetched_or_read_from_a_file(configured, folder):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with serving(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)) as host:
        for url in [f"http://127.0.0.1:{host.server_port}/my%20scan.tif", (folder / "my scan.tif").as_uri()]:
            assert answer(configured, asking({"type": "input_file", "file_url": url})) == as_recorded(TWO_PAGES)


def test_parts_as_transformers_writes_them(tiny, configured, folder):
    expected = as_recorded(recorded("one picture"))
    inline = [{"image": PICTURE_URL}, {"url": PICTURE_URL}, {"base64": PICTURE_URL.split(",")[1]}]
    local = [{"path": str(folder / "photo")}, {"image": str(folder / "photo #1.png")}]
    for source in inline + local:
        assert answer(configured, asking({"type": "image"} | source, question=QUESTION)) == expected
    assert answer(tiny, asking({"image": PICTURE_URL}, {"text": ""}, question=QUESTION)) == expected
    for source in local:
        assert "--allowed-local-media-path" in refusal(tiny, messages=asking({"type": "image"} | source))["message"]
    outside = {"type": "image", "path": str(folder / ".." / "other.png")}
    assert "--allowed-local-media-path" in refusal(configured, messages=asking(outside))["message"]


@pytest.mark.parametrize(
    ("part", "field"),
    [
        ({"type": "file", "file": {"file_id": "file-1"}}, "file.file_id"),
        ({"type": "input_file", "file_id": "file-1"}, "file_id"),
        ({"type": "input_image", "file_id": "file-1"}, "file_id"),
        ({"type": "file", "file": {"filename": "a.pdf"}}, "file.file_data"),
        ({"type": "input_file"}, "file_data"),
        ({"type": "input_file", "file_data": URL, "file_url": URL}, "file_url"),
        ({"type": "image", "image": URL, "path": "a.png"}, "path"),
        ({"type": "image"}, "image"),
        ({"type": "text", "text": "Hi", "file": {"file_data": URL}}, "file"),
    ],
)
def test_a_part_that_would_lose_something_is_refused(tiny, part, field):
    assert refusal(tiny, messages=asking(part))["param"] == f"messages[0].content[0].{field}"


def test_an_error_counts_files_apart_from_pictures(tiny):
    parts = [{"type": "image", "image": PICTURE_URL}, file_part(SCAN), file_part(b"%PDF-1.7 and no more")]
    assert refusal(tiny, messages=asking(*parts))["message"].startswith("file 2 ")


@pytest.mark.parametrize(("pages", "numbers"), [("2-3,5", [2, 3, 5]), ("4-", [4, 5]), (2, [2]), ([1, 4], [1, 4])])
def test_pages_are_chosen(tiny, pages, numbers):
    shown = previews(tiny, file_part(BOOK), media_io_kwargs={"pdf": {"pages": pages, "dpi": 18}})
    assert [(page["page"], page["width"], page["height"]) for page in shown] == [(n, 60, 50) for n in numbers]


def test_a_requests_settings_lie_over_the_servers(configured):
    def pages(**settings):
        shown = previews(configured, file_part(BOOK), media_io_kwargs={"pdf": settings})
        return [(page["page"], page["width"]) for page in shown]

    assert pages() == [(1, 120), (2, 120), (3, 120)]
    assert pages(pages="5") == [(5, 120)]
    assert pages(dpi=18) == [(1, 60), (2, 60), (3, 60)]
    message = refusal(configured, messages=asking(file_part(BOOK)), media_io_kwargs={"pdf": {"pages": "1-"}})["message"]
    assert "--limit-mm-per-prompt" in message and "pdf.pages" in message


def test_tgis_parameters_choose_pages(tiny):
    def tokens(url, **parameters):
        return ok(tiny.http.post("/tokenize", json={"inputs": f"![]({url})", "parameters": parameters}))

    assert tokens(URL, media_io_kwargs={"pdf": {"pages": "2"}}) == tokens(data_url(PAGES[1]))


def test_a_preview_counts_every_page_and_draws_the_first(tiny):
    small = {"media_io_kwargs": {"pdf": {"dpi": 6}}}
    shown = previews(tiny, file_part(pdf(*[""] * 32)), file_part(pdf("")), **small)
    assert [(page["document"], bool(page["views"])) for page in shown] == [(1, True)] * 32 + [(2, False)]


@pytest.mark.parametrize(
    ("settings", "field"),
    [
        ({"pdf": {"pages": "0"}}, "pdf.pages"),
        ({"pdf": {"pages": "3-1"}}, "pdf.pages"),
        ({"pdf": {"pages": []}}, "pdf.pages"),
        ({"pdf": {"dpi": 0}}, "pdf.dpi"),
        ({"pdf": {"page": "1"}}, "pdf.page"),
        ({"pdfs": {"pages": "1"}}, "pdfs"),
        ({"image": {"rgba_background_color": [0, 0, 256]}}, "image.rgba_background_color"),
        ({"image": {"rgba_background_color": [0, 0, 0, 0]}}, "image.rgba_background_color"),
        ({"image": {"image_mode": "L"}}, "image.image_mode"),
    ],
)
def test_a_bad_setting_is_named(tiny, settings, field):
    assert refusal(tiny, media_io_kwargs=settings)["param"] == f"media_io_kwargs.{field}"


def test_a_transparent_picture_is_shown_on_the_colour_that_is_asked_for(tiny):
    logo = PICTURE.copy()
    logo.putalpha(Image.linear_gradient("L").resize(logo.size).point(lambda level: 255 * (level > 127)))
    shown = Image.new("RGB", logo.size, (0, 40, 200))
    shown.paste(logo, mask=logo)
    on_white = seen(tiny, data_url(logo))
    on_blue = seen(tiny, data_url(logo), media_io_kwargs={"image": {"rgba_background_color": [0, 40, 200]}})
    assert on_white != on_blue == seen(tiny, data_url(shown))


def test_a_text_layer_saves_steps_and_stays_out_of_the_prompt(tiny, configured):
    def ask(server, data):
        fields = {"guided_choice": [SENTENCE], "temperature": 0, "return_token_ids": True}
        body = {"messages": asking(file_part(data)), "media_io_kwargs": {"pdf": {"dpi": 36}}} | fields
        reply = ok(server.http.post(CHAT, json=body))
        assert reply["choices"][0]["message"]["content"] == SENTENCE
        return reply["prompt_token_ids"], reply["usage"]["completion_tokens_details"]["accepted_prediction_tokens"]

    prompt, accepted = ask(tiny, TYPESET)
    assert accepted > 10
    assert ask(tiny, pdf("")) == ask(configured, TYPESET) == (prompt, 0)
