"""A HEIC file has the pixels that pillow-heif gives. The media crate's example `pixels` writes ours."""

import io
import subprocess
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps

from reference.decode import exif, save
from reference.server import BINARY
from tests.support.pictures import encode, messages, post, refusal, seen
from tests.video.files import drawing

PROGRAM = Path(BINARY).parent / "examples/pixels"


def heic(size=(96, 64), mode="RGB", deep=False, **options):
    pixels = Image.fromarray(drawing(3, *size)).convert(mode)
    if mode == "RGBA":
        pixels.putalpha(Image.linear_gradient("L").resize(size))
    values = np.array(pixels).astype(np.uint16) * 257 if deep else np.array(pixels)
    buffer = io.BytesIO()
    pillow_heif.from_bytes(mode + ";16" * deep, size, values.tobytes()).save(buffer, quality=80, **options)
    return buffer.getvalue()


def shown(data):
    """By default libheif drops the lowest bits of a deep picture's YUV, which costs up to 4 levels in RGB."""
    values = np.array(pillow_heif.open_heif(data, convert_hdr_to_8bit=False))
    if values.dtype == np.uint16:
        values = np.rint(values / 0xFFC0 * 255).astype(np.uint8)
    image = Image.fromarray(values).convert("RGBA")
    return np.array(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB"), int)


@pytest.fixture
def pixels(tmp_path):
    def pixels(data):
        (tmp_path / "photo").write_bytes(data)
        done = subprocess.run([PROGRAM, tmp_path / "photo"], capture_output=True, timeout=60)
        assert done.returncode == 0, done.stderr.decode()
        return Image.open(io.BytesIO(done.stdout))

    return pixels


def assert_close(image, expected):
    assert np.array(image).shape == expected.shape
    assert np.abs(np.array(image) - expected).max() <= 1


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"chroma": 444},
        {"mode": "L"},
        {"mode": "RGBA"},
        {"size": (91, 37)},
        {"size": (91, 37), "mode": "RGBA"},
        {"size": (200, 150), "tile_size": 64},
        {"size": (200, 150), "tile_size": 64, "mode": "RGBA"},
        {"thumbnails": [32]},
    ],
    ids=str,
)
def test_layouts(pixels, options):
    data = heic(**options)
    assert_close(pixels(data), shown(data))


@pytest.mark.parametrize("options", [{}, {"mode": "RGBA"}, {"size": (200, 150), "tile_size": 64}], ids=str)
def test_ten_bits(pixels, options):
    data = heic(deep=True, **options)
    assert pillow_heif.open_heif(data).info["bit_depth"] == 10
    assert_close(pixels(data), shown(data))


@pytest.mark.parametrize("in_bitstream_only", [False, True])
@pytest.mark.parametrize(("matrix", "is_full"), [(6, 1), (6, 0), (1, 1), (1, 0), (9, 0)])
def test_colours(pixels, matrix, is_full, in_bitstream_only):
    """An iPhone's photo is a grid with no `nclx` box, so its colours are only in the bitstream."""
    data = heic((128, 128), tile_size=64, matrix_coefficients=matrix, full_range_flag=is_full)
    assert b"colrnclx" in data
    expected = shown(data)
    assert_close(pixels(data.replace(b"colrnclx", b"colrprof") if in_bitstream_only else data), expected)


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("size", [(96, 64), (91, 37)], ids=str)
def test_turns_and_mirrors_apply_once(pixels, orientation, size):
    """The file has both its own boxes and EXIF's tag, as an iPhone's has."""
    data = heic(size, exif=exif(orientation).tobytes())
    assert b"irot" in data or b"imir" in data
    # libheif smooths chroma only where it turns an odd size, so Pillow turns the upright file.
    upright = save(Image.fromarray(shown(heic(size)).astype(np.uint8)), "PNG", exif=exif(orientation))
    expected = np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(upright))), int)
    assert expected.shape == shown(data).shape
    assert_close(pixels(data), expected)


def test_a_heic_reaches_the_model(tiny, pixels):
    data = heic(exif=exif(6).tobytes())
    assert seen(tiny, encode(data, "image/heic")) == seen(tiny, encode(save(pixels(data), "PNG")))


def test_a_cameras_chroma_format_is_refused_by_name(tiny):
    assert "4:2:2" in refusal(post(tiny, messages(encode(heic(chroma=422)))))


def test_a_heic_that_is_cut_short_is_refused(tiny):
    data = heic()
    for length in [40, 300, len(data) - 20]:
        assert "damaged or cut short" in refusal(post(tiny, messages(encode(data[:length]))))
