"""However a picture is saved or sent, it reaches the model as a viewer shows it, within the budget that was set."""

import base64
import gzip
import io
import json
import re
import shutil
from urllib.parse import quote

import pytest
from PIL import Image

from reference.cases import ask, text
from reference.decode import FOLDER, exif, save, shown
from reference.pictures import data_url, picture
from reference.server import serve
from tests.support.checkpoints import FAMILIES, TINY, edit_json
from tests.support.families import family_servers
from tests.support.launch import ok
from tests.support.pictures import PNG, blank, encode, messages, post, refusal, seen

SEEING = sorted(counts.parent.name for counts in FAMILIES.glob("*/counts.json"))
VARYING = ["idefics2", "idefics3", "llava_next", "pixtral", "pixtral_mistral", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"]
PHOTO = data_url(picture(4, 150, 110))


def count(server, conversation, **fields):
    return ok(server.http.post("/tokenize", json={"messages": conversation} | fields))["count"]


@pytest.fixture(scope="module")
def family():
    with family_servers("--threads", "1") as start:
        yield start


def test_one_step_in_one_pixel_shows_in_the_answer(tiny):
    """The comparisons below rest on this."""
    image = picture(3, 31, 17)
    red, green, blue = image.getpixel((15, 8))
    image.putpixel((15, 8), (red ^ 1, green, blue))
    assert seen(tiny, data_url(image)) != seen(tiny, encode(PNG))


# Bytes after a PNG's end are ignored. These give its base64 a plus, a slash and padding.
DIGITS = base64.b64encode(PNG + bytes(-len(PNG) % 3) + b"\xfb\xff\xff\0").decode()
PREFIX = "data:image/png;base64,"
SPELLINGS = {
    "wrapped": PREFIX + re.sub("(.{76})", "\\1\n", DIGITS),
    "wrapped with CRLF": PREFIX + re.sub("(.{64})", "\\1\r\n", DIGITS) + "\r\n",
    "unpadded": PREFIX + DIGITS.rstrip("="),
    "URL-safe": PREFIX + DIGITS.replace("+", "-").replace("/", "_"),
    "percent-encoded": PREFIX + DIGITS.replace("+", "%2B").replace("/", "%2F").replace("=", "%3D"),
    "bare": DIGITS,
    "space after the comma": f" {PREFIX} {DIGITS}",
    "upper case": PREFIX.upper() + DIGITS,
    "with a parameter": "data:image/png;charset=utf-8;base64," + DIGITS,
    "not called base64": "data:image/png," + DIGITS,
    "percent-encoded bytes": "data:image/png," + quote(PNG),
    "no label": "data:;base64," + DIGITS,
    "labelled JPEG": "data:image/jpeg;base64," + DIGITS,
    "labelled HEIC": "data:image/heic;base64," + DIGITS,
    "labelled bytes": "data:application/octet-stream;base64," + DIGITS,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_of_a_data_url_gives_the_same_picture(tiny, spelling):
    assert seen(tiny, SPELLINGS[spelling]) == seen(tiny, encode(PNG))


@pytest.mark.parametrize("name", ["webp_lossless.webp", "gif_animated.gif", "bmp_24_bit.bmp", "tiff_lzw.tiff"])
def test_the_bytes_tell_the_format(tiny, name):
    data = (FOLDER / name).read_bytes()
    assert seen(tiny, encode(data, "image/jpeg")) == seen(tiny, data_url(shown(data)))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"])
def test_orientation_decides_the_counted_size(tiny, kind):
    def tokens(url):
        return ask(tiny.http, messages(url), 1).prompt_token_ids

    turned = save(picture(5, 72, 24), kind, exif=exif(6))
    assert tokens(encode(turned)) == tokens(blank(24, 72)) != tokens(blank(72, 24))


def box(brand):
    return b"\0\0\0\x18ftyp" + brand + b"\0\0\0\0" + brand + b"isom" + bytes(64)


UNREAD = [
    ("compressed archive", gzip.compress(PNG)),
    ("raw file", box(b"crx ")),
    ("SVG", b'<?xml version="1.0"?>\n<svg width="5" height="5"></svg>'),
    ("web page", b"<!DOCTYPE html><html><body>Sign in</body></html>"),
]


@pytest.mark.parametrize(("name", "data"), UNREAD, ids=[name for name, _ in UNREAD])
def test_a_format_that_is_not_read_is_named_with_what_to_do(tiny, name, data):
    message = refusal(post(tiny, messages(encode(data))))
    assert "picture 1" in message and name in message and "JPEG" in message


@pytest.mark.parametrize("url", ["data:image/svg+xml,%3Csvg%20width='5'/%3E", 'data:image/svg+xml;utf8,<svg x="1,2"/>'])
def test_an_svg_that_is_not_in_base64_is_named_too(tiny, url):
    assert "picture 1 is SVG" in refusal(post(tiny, messages(url)))


SECRET = "Confidential0123"
BAD = {
    "empty": PREFIX,
    "not base64": PREFIX + f"{SECRET}!?" * 50,
    "no picture": encode(SECRET.encode() * 50),
    "bad header": encode(PNG[:8] + SECRET.encode() * 50),
    "bad pixels": encode(PNG[:60] + SECRET.encode() * 50),
    "file name": f"{SECRET}.png",
    "other scheme": f"ftp:{SECRET}",
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fault", BAD)
def test_an_error_gives_the_place_of_the_picture_and_none_of_its_data(tiny, fault, stream):
    conversation = [*messages(PHOTO), {"role": "assistant", "content": [text("A box.")]}, *messages(BAD[fault], PHOTO)]
    message = refusal(post(tiny, conversation, stream=stream))
    assert "picture 2" in message and len(message) < 400 and SECRET not in message
    assert not re.search("[A-Za-z0-9+/]{24}", message)


@pytest.mark.parametrize(
    "name",
    [
        "jpeg_420.jpeg",
        "jpeg_progressive.jpeg",
        "png_rgba.png",
        "webp_lossy.webp",
        "webp_lossless.webp",
        "avif_444_full.avif",
        "gif_transparent.gif",
        "bmp_24_bit.bmp",
        "tiff_raw.tiff",
    ],
)
def test_a_picture_cut_short_is_refused_as_pillow_refuses_it(tiny, name):
    whole = (FOLDER / name).read_bytes()
    cut = whole[: len(whole) * 4 // 5]
    with pytest.raises((OSError, SyntaxError)):
        Image.open(io.BytesIO(cut)).load()
    assert re.search("picture 1 .*cut short", refusal(post(tiny, messages(encode(cut)))))


@pytest.mark.parametrize("name", SEEING)
def test_any_shape_works(family, name):
    shapes = [(1, 1), (1, 2), (2, 1), (3, 3), (5, 7), (1, 201), (201, 1), (2, 5000), (5000, 3), (65535, 1), (1, 65535)]
    server = family(name)
    failures = {}
    for shape in shapes:
        conversation = messages(blank(*shape))
        response = post(server, conversation, logprobs=True)
        if response.status_code != 200:
            failures[shape] = response.text
            continue
        assert response.json()["usage"]["prompt_tokens"] == count(server, conversation), shape
        assert -100 < response.json()["choices"][0]["logprobs"]["content"][0]["logprob"] <= 0, shape
    assert not failures


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("idefics3", {"size": {"longest_edge": 1024}}),
        ("qwen2_vl", {"max_pixels": 1 << 22}),
        ("qwen3_vl", {"max_pixels": 1 << 22}),
    ],
)
def test_low_detail_shows_about_512_pixels_a_side(family, name, kwargs):
    def cost(url, **details):
        return count(family(name), messages(url, **details), mm_processor_kwargs=kwargs)

    large = blank(1024, 1024)
    assert cost(large, detail="high") == cost(large, detail="auto") == cost(large)
    assert cost(large) / 10 < cost(large, detail="low") < cost(large) / 3


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("idefics2", {"do_image_splitting": False}),
        ("idefics3", {"do_image_splitting": False}),
        ("idefics3", {"size": {"longest_edge": 48}}),
        ("pixtral", {"size": {"longest_edge": 20}}),
        ("qwen2_vl", {"max_pixels": 1024}),
        ("qwen2_5_vl", {"min_pixels": 64, "max_pixels": 640}),
        ("qwen3_vl", {"size": {"shortest_edge": 256, "longest_edge": 1024}}),
    ],
)
def test_size_settings_act_as_they_do_in_the_checkpoint(family, tmp_path, name, kwargs):
    for file in (FAMILIES / name / "checkpoint").iterdir():
        if file.name == "preprocessor_config.json":
            (tmp_path / file.name).write_text(json.dumps(json.loads(file.read_text()) | kwargs))
        else:
            (tmp_path / file.name).symlink_to(file)
    with serve(tmp_path, "--dtype", "float32", "--threads", "1") as edited:
        expected = seen(edited, PHOTO)
    assert seen(family(name), PHOTO, mm_processor_kwargs=kwargs) == expected != seen(family(name), PHOTO)


def test_an_unknown_size_setting_is_named(tiny):
    assert "sharpen" in refusal(post(tiny, messages(PHOTO), mm_processor_kwargs={"sharpen": 2}))


def picture_tokens(server, **fields):
    """What one more picture adds to a prompt, less what the template puts between two."""
    return count(server, messages(PHOTO, PHOTO), **fields) - count(server, messages(PHOTO), **fields)


@pytest.mark.parametrize("name", VARYING)
def test_a_budget_gets_the_largest_layout_within_it(family, name):
    server = family(name)
    message = refusal(post(server, messages(PHOTO), max_image_tokens=1))
    least = int(re.search(r"picture 1 costs at least (\d+)", message)[1])
    smallest = count(server, messages(PHOTO), max_image_tokens=least)
    rest_of_prompt = smallest - least
    full = count(server, messages(PHOTO)) - rest_of_prompt
    assert least < full <= picture_tokens(server) + 1
    budgets = range(least, full + 2)
    costs = [count(server, messages(PHOTO), max_image_tokens=budget) - rest_of_prompt for budget in budgets]
    assert costs == [max(cost for cost in costs if cost <= budget) for budget in budgets]
    assert seen(server, PHOTO, max_image_tokens=full) == seen(server, PHOTO)
    assert len(seen(server, PHOTO, max_image_tokens=least).prompt_token_ids) == smallest


@pytest.mark.parametrize(
    ("flag", "field", "value", "other"),
    [
        ("--max-image-tokens", "max_image_tokens", 30, 1000),
        ("--mm-processor-kwargs", "mm_processor_kwargs", {"do_image_splitting": False}, {"do_image_splitting": True}),
    ],
)
def test_a_flag_is_the_default_that_a_request_overrides(tiny, flag, field, value, other):
    with serve(TINY, "--dtype", "float32", flag, json.dumps(value)) as server:
        assert seen(server, PHOTO) == seen(tiny, PHOTO, **{field: value})
        assert seen(server, PHOTO, **{field: other}) == seen(tiny, PHOTO) != seen(server, PHOTO)


@pytest.mark.parametrize("name", VARYING)
def test_too_many_pictures_are_shrunk_only_on_request_and_never_silently(family, name):
    context = count(family(name), messages(PHOTO, PHOTO, PHOTO))
    strict, fitting = (family(name, "--max-model-len", str(context), *flags) for flags in [[], ["--fit-images"]])
    crowded = messages(*[PHOTO] * 4)

    message = refusal(post(strict, crowded))
    assert "--fit-images" in message and "picture 4 (150x110)" in message
    budget = int(re.search(r"max_image_tokens to (\d+)", message)[1])
    advised = post(strict, crowded, max_image_tokens=budget)
    assert advised.status_code == 200, advised.text
    assert "images_shrunk_to_tokens" not in advised.json()

    shrunk = post(fitting, crowded)
    assert shrunk.json()["images_shrunk_to_tokens"] == int(shrunk.headers["x-images-shrunk-to-tokens"]) == budget
    assert ask(fitting.http, crowded, 1) == ask(strict.http, crowded, 1, max_image_tokens=budget)
    assert "images_shrunk_to_tokens" in post(fitting, crowded, stream=True).text
    assert "images_shrunk_to_tokens" not in post(fitting, messages(PHOTO)).json()


def test_pictures_that_fill_the_context_many_times_over_are_shrunk_too(family):
    """At full size, each costs 16,384 tokens."""
    flags = ["--max-model-len", "1024", "--mm-processor-kwargs", json.dumps({"max_pixels": 1 << 20})]
    strict = family("qwen2_vl", *flags)
    fitting = family("qwen2_vl", *flags, "--fit-images")
    photos = messages(*[blank(1024, 1024)] * 5)

    message = refusal(post(strict, photos))
    assert "--fit-images" in message
    budget = int(re.search(r"max_image_tokens to (\d+)", message)[1])
    # The smallest picture is one token between two markers, and a quarter of the context is left for the answer.
    text_tokens = count(strict, photos, max_image_tokens=3) - 5 * 3
    assert budget == (768 - text_tokens) // 5
    assert post(fitting, photos).json()["images_shrunk_to_tokens"] == budget
    assert ask(fitting.http, photos, 1) == ask(strict.http, photos, 1, max_image_tokens=budget)

    for server in [strict, fitting]:
        message = refusal(post(server, messages(*[blank(1024, 1024)] * 400)))
        assert "Send fewer pictures" in message and "max_image_tokens" not in message


def test_the_limit_on_pixels_is_on_the_header_though_the_model_scales_up(tiny, family):
    """This model scales every picture to 72 pixels a side."""
    server = family("idefics3", "--max-image-pixels", "4096")
    assert seen(server, blank(64, 64)) == seen(tiny, blank(64, 64))
    assert re.search("64x65.*4096.*--max-image-pixels", refusal(post(server, messages(blank(64, 65)))))
    assert "65535 pixels a side" in refusal(post(tiny, messages(blank(65536, 1))))


def test_a_strip_is_not_padded_past_the_planned_memory(tmp_path):
    checkpoint = shutil.copytree(FAMILIES / "llava/checkpoint", tmp_path / "checkpoint")
    padding = {"image_processor_type": "LlavaImageProcessor", "do_pad": True}
    edit_json(checkpoint / "preprocessor_config.json", lambda config: config.update(padding))
    with serve(checkpoint) as server:
        assert re.search("20000x1.*400000000.*--max-image-pixels", refusal(post(server, messages(blank(20_000, 1)))))


def test_no_budget_is_promised_when_the_text_alone_is_too_long(tiny):
    conversation = messages(PHOTO)
    conversation[0]["content"].append(text("word " * 3000))
    message = refusal(post(tiny, conversation))
    assert "the text costs" in message and "max_image_tokens" not in message
