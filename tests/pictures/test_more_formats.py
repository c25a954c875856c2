"""JPEG 2000, PNM and icons, files that lack their end marker, and backgrounds, each against Pillow."""

import io

import numpy as np
import pytest
from PIL import Image

from reference.decode import BILEVEL, CMYK, GREY, GREY_ALPHA, PALETTE, RGB, RGBA, deepen, save, shown
from reference.pictures import data_url
from tests.support.pictures import encode, messages, post, refusal, seen

DEEP_GREY = Image.fromarray(deepen(GREY))
ICON = RGBA.resize((32, 32))
SIZES = [(16, 16), (32, 32), (24, 24)]
PAM = f"P7\nWIDTH {RGBA.width}\nHEIGHT {RGBA.height}\nDEPTH 4\nMAXVAL 255\nTUPLTYPE RGB_ALPHA\nENDHDR\n"
PNG = save(RGB, "PNG")
FILES = {
    **{f"JP2 in {image.mode}": save(image, "JPEG2000") for image in [GREY, GREY_ALPHA, RGB, RGBA, CMYK, DEEP_GREY]},
    **{f"J2K in {image.mode}": save(image, "JPEG2000", no_jp2=True) for image in [GREY, GREY_ALPHA, RGB, RGBA]},
    "JP2 in tiles": save(RGB, "JPEG2000", tile_size=(16, 16), mct=1),
    **{f"PNM in {image.mode}": save(image, "PPM") for image in [BILEVEL, GREY, RGB]},
    "PBM as text": b"P1\n# A comment\n3 2\n1 0 1\n0 1 1\n",
    "PGM as text": b"P2 3 2 15 0 3 7 9 12 15\n",
    "PPM as text": b"P3 2 1 255 250 0 9 1 200 30\n",
    **{f"ICO of {mode} PNG": save(ICON.convert(mode), "ICO", sizes=SIZES) for mode in ["RGBA", "RGB"]},
    **{
        f"ICO of {mode} BMP": save(ICON.convert(mode), "ICO", sizes=SIZES, bitmap_format="bmp")
        for mode in ["RGBA", "RGB", "P", "1"]
    },
    "PNG without its end": PNG[:-12],
    "PNG with half its end": PNG[:-6],
    "PNG without its last checksum": PNG[:-16],
    "PNG without any checksum": PNG[:-20],
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_reads_as_pillow_shows_it(tiny, name):
    assert seen(tiny, encode(FILES[name])) == seen(tiny, data_url(shown(FILES[name])))


# Pillow does not read the first, clips the second, and loses the palette of the third.
LIKE_A_PNG = {
    "PAM with alpha": (PAM.encode() + RGBA.tobytes(), RGBA),
    "PGM of 16 bits": (save(DEEP_GREY, "PPM"), DEEP_GREY),
    "ICO with a palette": (save(ICON.convert("P"), "ICO", sizes=SIZES), ICON.convert("P")),
}


@pytest.mark.parametrize("name", LIKE_A_PNG)
def test_a_file_reads_as_a_png_of_the_same_samples(tiny, name):
    data, image = LIKE_A_PNG[name]
    assert seen(tiny, encode(data)) == seen(tiny, data_url(shown(save(image, "PNG"))))


JPEGS = {
    "progressive": save(RGB, "JPEG", progressive=True),
    "progressive grey": save(GREY, "JPEG", progressive=True),
    "restart markers": save(RGB, "JPEG", restart_marker_blocks=1),
}


@pytest.mark.parametrize("name", JPEGS)
def test_any_jpeg_may_lack_its_end_marker_but_no_scan(tiny, name):
    data = JPEGS[name]
    for ending in [b"", b"\xff", bytes(100)]:
        assert seen(tiny, encode(data[:-2] + ending)) == seen(tiny, data_url(shown(data)))
    for end in [-12, data.rindex(b"\xff\xda") + 20, data.rindex(b"\xff\xda")]:
        assert "cut short" in refusal(post(tiny, messages(encode(data[:end]))))


@pytest.mark.parametrize("name", ["JP2 in RGB", "J2K in RGB", "JP2 in tiles", "PNM in RGB", "ICO of RGBA BMP"])
def test_a_file_cut_short_is_refused(tiny, name):
    data = FILES[name]
    assert "cut short" in refusal(post(tiny, messages(encode(data[: len(data) // 2]))))


def test_a_text_that_starts_as_a_file_does_is_no_picture(tiny):
    for text in [b"P2P networks", b"P1 is urgent", b"It starts with %PDF-1.7."]:
        assert "not in a picture format" in refusal(post(tiny, messages(encode(text))))


def background(colour):
    return {"media_io_kwargs": {"image": {"rgba_background_color": colour}}}


TRANSPARENT = {
    **{kind: save(RGBA, kind, lossless=True) for kind in ["PNG", "WEBP", "TIFF", "JPEG2000"]},
    "GIF": save(PALETTE, "GIF", transparency=int(np.asarray(PALETTE)[0, 0])),
}


@pytest.mark.parametrize("kind", TRANSPARENT)
def test_the_background_shows_through_and_is_not_taken_from_the_cache(tiny, kind):
    image = Image.open(io.BytesIO(TRANSPARENT[kind])).convert("RGBA")
    for colour in [(255, 255, 255), (0, 0, 0), (200, 30, 90)]:
        expected = Image.alpha_composite(Image.new("RGBA", image.size, colour), image).convert("RGB")
        assert seen(tiny, encode(TRANSPARENT[kind]), **background(colour)) == seen(tiny, data_url(expected))
