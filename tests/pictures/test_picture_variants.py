"""Files that are easy to misread. Each reaches the model as a viewer shows it, or is refused by name."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps
from PIL.ExifTags import Base as Tag

from reference import decode, tiff
from reference.decode import BILEVEL, CMYK, GREY, GREY_ALPHA, RGB, RGBA, deepen, exif, png_chunk, save, shown
from reference.pictures import data_url
from tests.support.pictures import encode, messages, post, refusal, seen

TURNED = RGB.transpose(Image.Transpose.ROTATE_270)
PNG = save(RGB, "PNG")
JPEG = save(RGB, "JPEG")
PREFIX = b"Exif\0\0"


def assert_shows(server, data, expected):
    """`expected` may be in any of Pillow's modes."""
    expected = shown(save(expected, "TIFF"))
    reply = server.http.post("/ui/preview", json={"messages": messages(encode(data))})
    assert reply.status_code == 200, reply.text
    [picture] = reply.json()["pictures"]
    assert (picture["width"], picture["height"]) == expected.size
    assert seen(server, encode(data)) == seen(server, data_url(expected))


def exif_block(orientation):
    return exif(orientation).tobytes().removeprefix(PREFIX)


def xmp(orientation):
    return f'<x:xmpmeta><rdf:Description tiff:Orientation="{orientation}"/></x:xmpmeta>'.encode()


def jpeg_with(*segments):
    return JPEG[:2] + b"".join(b"\xff\xe1" + struct.pack(">H", len(body) + 2) + body for body in segments) + JPEG[2:]


def png_ending_with(name, body):
    return PNG[:-12] + png_chunk(name, body) + PNG[-12:]


def webp_with(flags, *chunks):
    """In the extended format, whose flags announce the chunks."""
    size = b"".join((side - 1).to_bytes(3, "little") for side in RGB.size)
    body = b"WEBPVP8X" + struct.pack("<II", 10, flags) + size + save(RGB, "WEBP")[12:]
    body += b"".join(name + struct.pack("<I", len(data)) + data + bytes(len(data) % 2) for name, data in chunks)
    return b"RIFF" + struct.pack("<I", len(body)) + body


RAW_PROFILE = f"\nexif\n{len(PREFIX + exif_block(6)):8}\n{(PREFIX + exif_block(6)).hex()}\n".encode()
QUARTER_TURNS = {
    "WebP with JPEG's prefix": webp_with(0x08, (b"EXIF", PREFIX + exif_block(6))),
    "WebP without it": webp_with(0x08, (b"EXIF", exif_block(6))),
    "WebP with XMP": save(RGB, "WEBP", xmp=xmp(6)),
    "JPEG with a second, empty block": jpeg_with(PREFIX + exif_block(6), Image.Exif().tobytes()),
    "JPEG with a second, upright block": jpeg_with(PREFIX + exif_block(6), PREFIX + exif_block(1)),
    "JPEG with a doubled prefix": jpeg_with(PREFIX * 2 + exif_block(6)),
    "JPEG with a 32-bit value": jpeg_with(PREFIX + b"MM\0*" + struct.pack(">IHHHIII", 8, 1, 274, 4, 1, 6, 0)),
    "JPEG with XMP": save(RGB, "JPEG", xmp=xmp(6)),
    "JPEG with an XMP element": save(RGB, "JPEG", xmp=b"<tiff:Orientation>6</tiff:Orientation>"),
    "JPEG whose EXIF overrules XMP": save(RGB, "JPEG", exif=exif(6), xmp=xmp(3)),
    "PNG with EXIF after its pixels": png_ending_with(b"eXIf", exif_block(6)),
    "PNG with JPEG's prefix": png_ending_with(b"eXIf", PREFIX + exif_block(6)),
    "PNG with a raw profile": png_ending_with(b"tEXt", b"Raw profile type exif\0" + RAW_PROFILE),
    "PNG with a compressed one": png_ending_with(b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(RAW_PROFILE)),
    "PNG with XMP": png_ending_with(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + xmp(6)),
    "PNG with compressed XMP": png_ending_with(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(xmp(6))),
    "TIFF with XMP": save(RGB, "TIFF", compression="tiff_lzw", tiffinfo={Tag.XMLPacket: xmp(6)}),
    # Black comes out of AVIF exactly.
    "AVIF with XMP": save(Image.new("RGB", RGB.size), "AVIF", xmp=xmp(6)),
}


@pytest.mark.parametrize("name", QUARTER_TURNS)
def test_orientation_applies_wherever_pillow_finds_it(tiny, name):
    expected = shown(QUARTER_TURNS[name])
    assert expected.size == TURNED.size
    assert_shows(tiny, QUARTER_TURNS[name], expected)


UPRIGHT = {
    "only the second block turns": jpeg_with(PREFIX + exif_block(1), PREFIX + exif_block(6)),
    "only XMP turns": save(RGB, "JPEG", exif=exif(1), xmp=xmp(6)),
    "WebP that announces chunks which were stripped": webp_with(0x1C),
    "JPEG whose resolutions are junk": save(RGB, "JPEG", dpi=(72, 144)),
    "TIFF whose resolutions are junk": save(RGB, "TIFF", dpi=(1, 300)),
}


@pytest.mark.parametrize("name", UPRIGHT)
def test_metadata_that_does_not_count_changes_nothing(tiny, name):
    expected = shown(UPRIGHT[name])
    assert expected.size == RGB.size
    assert_shows(tiny, UPRIGHT[name], expected)


@pytest.mark.parametrize(("dpi", "size"), [((204, 98), (37, 48)), ((204, 196), (37, 24)), ((204, 391), (71, 23))])
@pytest.mark.parametrize(
    ("kind", "compression"), [("TIFF", "group3"), ("TIFF", "group4"), ("TIFF", "raw"), ("PNG", None), ("JPEG", None)]
)
def test_a_fax_gets_square_pixels(tiny, kind, compression, dpi, size):
    data = save(BILEVEL, kind, compression=compression, dpi=dpi)
    assert_shows(tiny, data, shown(data).resize(size, Image.Resampling.BICUBIC))


def test_a_fax_is_stretched_before_it_is_turned(tiny):
    data = save(BILEVEL, "TIFF", compression="group4", dpi=(204, 98), exif=exif(6))
    stretched = BILEVEL.convert("RGB").resize((37, 48), Image.Resampling.BICUBIC)
    assert_shows(tiny, data, stretched.transpose(Image.Transpose.ROTATE_270))


@pytest.mark.parametrize("bits", [8, 10, 12, 16])
@pytest.mark.parametrize("kind", ["PNG", "TIFF", "TIFF with white at zero"])
def test_grey_is_scaled_by_the_bits_that_it_uses(tiny, kind, bits):
    samples = deepen(GREY) >> (16 - bits)
    if kind == "TIFF with white at zero":
        assert_shows(tiny, tiff.write(tiff.page(samples, tiff.WHITE_IS_ZERO)), ImageOps.invert(GREY))
    else:
        assert_shows(tiny, save(Image.fromarray(samples), kind), GREY)


@pytest.mark.parametrize(
    ("largest", "level"), [(255, 255), (256, 64), (1023, 255), (1024, 64), (4095, 255), (4096, 16)]
)
def test_one_more_than_some_bits_hold_takes_the_next_depth(tiny, largest, level):
    assert_shows(tiny, save(Image.new("I;16", (8, 8), largest), "PNG"), Image.new("L", (8, 8), level))


def test_colour_is_scaled_only_by_the_bits_that_it_declares(tiny):
    samples = deepen(RGB) >> 4
    assert_shows(tiny, tiff.write(tiff.page(samples, tiff.RGB, {Tag.MaxSampleValue: [4095] * 3})), RGB)
    assert_shows(tiny, tiff.write(tiff.page(samples, tiff.RGB)), RGB.point(lambda level: level >> 4))


def unmultiplied(mode, image):
    return Image.frombytes(mode, image.size, decode.premultiplied(image).tobytes()).convert(image.mode)


# The samples, their photometric interpretation, their ExtraSamples, and what they show.
MEANINGS = {
    "grey": (np.asarray(GREY), tiff.BLACK_IS_ZERO, None, GREY),
    "grey with alpha": (np.asarray(GREY_ALPHA), tiff.BLACK_IS_ZERO, 2, GREY_ALPHA),
    "premultiplied grey": (decode.premultiplied(GREY_ALPHA), tiff.BLACK_IS_ZERO, 1, unmultiplied("La", GREY_ALPHA)),
    "RGB with a mask": (np.asarray(RGBA), tiff.RGB, 0, RGB),
    "RGB with alpha": (np.asarray(RGBA), tiff.RGB, 2, RGBA),
    "premultiplied RGB": (decode.premultiplied(RGBA), tiff.RGB, 1, unmultiplied("RGBa", RGBA)),
    "CMYK": (np.asarray(CMYK), tiff.CMYK, None, CMYK),
}
LAYOUTS = {
    "strips": {},
    "predictor": {"compression": "tiff_adobe_deflate", "predictor": True},
    "planes": {"compression": "packbits", "planar": True},
    "tiles": {"compression": "tiff_lzw", "tile": 16},
    "tiled planes": {"compression": "tiff_lzw", "tile": 16, "planar": True},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("meaning", MEANINGS)
def test_tiff_samples_mean_the_same_in_every_layout(tiny, meaning, layout):
    samples, photometric, extra, expected = MEANINGS[meaning]
    tags = {} if extra is None else {Tag.ExtraSamples: [extra]}
    for stored in [samples, samples.astype(np.uint16) * 257]:
        assert_shows(tiny, tiff.write(tiff.page(stored, photometric, tags, **LAYOUTS[layout])), expected)


@pytest.mark.parametrize("tile", [None, 16])
@pytest.mark.parametrize("compression", ["raw", "tiff_lzw", "tiff_adobe_deflate", "packbits", *tiff.FAX_CODINGS])
def test_reversed_bits_under_each_compression(tiny, compression, tile):
    for image, bits in [(BILEVEL, 1)] if compression in tiff.FAX_CODINGS else [(BILEVEL, 1), (GREY, 8)]:
        options = {"compression": compression, "bits": bits, "tile": tile, "reversed_bits": True}
        page = tiff.page(np.asarray(image).astype(np.uint8), tiff.BLACK_IS_ZERO, **options)
        assert_shows(tiny, tiff.write(page), image)


@pytest.mark.parametrize("bits", [2, 4])
def test_shallow_grey(tiny, bits):
    data = tiff.write(tiff.page(np.asarray(GREY) >> (8 - bits), tiff.BLACK_IS_ZERO, bits=bits))
    assert_shows(tiny, data, shown(data))


def test_a_palette_of_8_bit_levels_is_not_black(tiny):
    """libtiff's own viewer takes such a palette the same way."""
    page = tiff.page(np.asarray(GREY), tiff.PALETTE, {Tag.ColorMap: list(range(256)) * 3})
    assert_shows(tiny, tiff.write(page), GREY)


def test_floats_run_from_0_to_1(tiny):
    assert_shows(tiny, tiff.write(tiff.page(np.asarray(RGB, np.float32) / 255, tiff.RGB)), RGB)


def test_a_bmp_whose_alpha_was_left_zero_is_not_blank(tiny):
    """A version 4 header, with a mask for each of red, green, blue and alpha."""
    pixels = RGB.convert("RGBA")
    pixels.putalpha(0)
    masks = [0xFF0000, 0xFF00, 0xFF, 0xFF000000]
    header = struct.pack("<IiiHHI20x4I52x", 108, RGB.width, -RGB.height, 1, 32, 3, *masks)
    body = header + pixels.tobytes("raw", "BGRA")
    assert_shows(tiny, b"BM" + struct.pack("<I4xI", 14 + len(body), 14 + len(header)) + body, RGB)


def grey_page(tags=None, dtype=np.uint8):
    return tiff.page(np.asarray(GREY, dtype), tiff.BLACK_IS_ZERO, tags)


def small_page(tags):
    return tiff.page(np.zeros((2, 3), np.uint8), tiff.BLACK_IS_ZERO, tags)


PAGE = grey_page()
THUMBNAIL = small_page({Tag.NewSubfileType: [1]})
ONE_PAGE = {
    "a thumbnail after it": tiff.write(PAGE, THUMBNAIL),
    "a thumbnail before it": tiff.write(THUMBNAIL, PAGE),
    "a thumbnail marked the old way": tiff.write(PAGE, small_page({Tag.SubfileType: [2]})),
    "a mask": tiff.write(PAGE, small_page({Tag.NewSubfileType: [4]})),
    "page 1 of 1": tiff.write(grey_page({Tag.NewSubfileType: [2]})),
    "a chain that loops": tiff.write(PAGE, THUMBNAIL)[:-4] + tiff.write(PAGE)[4:8],
}


@pytest.mark.parametrize("name", ONE_PAGE)
def test_only_pages_count_as_pages(tiny, name):
    assert_shows(tiny, ONE_PAGE[name], GREY)


def jpeg_with_frame(marker=0xC0, precision=8, sampling=0x22):
    data = bytearray(JPEG)
    frame = data.index(b"\xff\xc0")
    data[frame + 1] = marker
    data[frame + 4] = precision
    data[frame + 11] = sampling
    return bytes(data)


def avif_with_matrix(matrix):
    data = bytearray(save(RGB, "AVIF", subsampling="4:4:4"))
    struct.pack_into(">H", data, data.index(b"nclx") + 8, matrix)
    return bytes(data)


IMAGEJ_STACK = save(GREY, "TIFF", description="ImageJ=1.54\nimages=2\n") + GREY.tobytes()
REFUSED = [
    ("stack", IMAGEJ_STACK),
    ("raw file", tiff.write(small_page({Tag.NewSubfileType: [1], Tag.SubIFDs: [8]}))),
    ("Zstandard", tiff.write(grey_page({Tag.Compression: [50000]}))),
    ("old-style JPEG", tiff.write(grey_page({Tag.Compression: [6]}))),
    ("JPEG strips", save(Image.new("L", (16_400, 8)), "TIFF", compression="jpeg")),
    ("Lab", save(RGB.convert("LAB"), "TIFF")),
    ("signed", tiff.write(grey_page(dtype=np.int16))),
    ("32-bit", tiff.write(grey_page(dtype=np.uint32))),
    ("from 0 to 1", tiff.write(tiff.page(np.asarray(RGB, np.float32), tiff.RGB))),
    ("3 bands", tiff.write(tiff.page(np.asarray(RGB), tiff.BLACK_IS_ZERO, {Tag.ExtraSamples: [0, 0]}))),
    ("12-bit JPEG", jpeg_with_frame(marker=0xC1, precision=12)),
    ("arithmetic", jpeg_with_frame(marker=0xC9)),
    ("subsampled by 3", jpeg_with_frame(sampling=0x31)),
    ("CgBI", PNG[:8] + png_chunk(b"CgBI", b"\x50\0\x20\x06") + PNG[8:]),
    ("YCgCo", avif_with_matrix(8)),
]


@pytest.mark.parametrize(("name", "data"), REFUSED, ids=[name for name, _ in REFUSED])
def test_a_variant_that_is_not_read_is_named_and_not_called_damaged(tiny, name, data):
    message = refusal(post(tiny, messages(encode(data))))
    assert name in message and "damaged" not in message


def test_a_tiff_that_has_lost_its_second_page_is_cut_short(tiny):
    data = tiff.write(PAGE, PAGE)[: len(tiff.write(PAGE))]
    assert "cut short" in refusal(post(tiny, messages(encode(data))))


def test_a_jpeg_may_lack_its_end_marker_and_nothing_more(tiny):
    assert_shows(tiny, JPEG[:-2], Image.open(io.BytesIO(JPEG)))
    for missing in [4, 10, 100]:
        assert "cut short" in refusal(post(tiny, messages(encode(JPEG[:-missing]))))
