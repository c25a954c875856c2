"""Write a small picture in each format and variant, beside what a viewer shows according to Pillow.

    python -m reference.decode

Each `NAME.EXT` gets a `NAME.shown.png` in plain 8-bit RGB. Pillow cannot write AVIF deeper than 8 bits, so this needs
libavif's `avifenc` on the PATH.
"""

import io
import struct
import subprocess
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from reference import tiff
from reference.pictures import picture

FOLDER = Path(__file__).resolve().parent.parent / "crates/tapetum-media/tests/data/formats"
WIDTH = 37
HEIGHT = 23
Files = Iterator[tuple[str, bytes]]

RGB = picture(1, WIDTH, HEIGHT)
LATER_FRAME = picture(2, WIDTH, HEIGHT)
GREY = RGB.convert("L")
BILEVEL = RGB.convert("1")
PALETTE = RGB.quantize(60)
# It runs from fully clear at the left to opaque at the right.
ALPHA = Image.fromarray(np.tile((np.arange(WIDTH) * 9 - 30).clip(0, 255).astype(np.uint8), (HEIGHT, 1)))
RGBA = Image.merge("RGBA", [*RGB.split(), ALPHA])
GREY_ALPHA = Image.merge("LA", [GREY, ALPHA])
BLACK_INK = LATER_FRAME.convert("L").point(lambda value: value // 2)
CMYK = Image.merge("CMYK", [*ImageOps.invert(RGB).split(), BLACK_INK])
ANIMATED: dict[str, Any] = {"save_all": True, "append_images": [LATER_FRAME], "duration": 100}


def shown(data: bytes) -> Image.Image:
    """The first frame, upright, with transparency on white. Deep grey keeps the top 8 of the bits that it uses."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    if image.mode.startswith("I;16"):
        samples = np.asarray(image)
        bits = next(bits for bits in [8, 10, 12, 16] if int(samples.max()) < 1 << bits)
        image = Image.fromarray((samples >> (bits - 8)).astype(np.uint8))
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return Image.frombytes("RGB", image.size, on_white.convert("RGB").tobytes())


def save(image: Image.Image, kind: str, **options: Any) -> bytes:
    buffer = io.BytesIO()
    image.copy().save(buffer, kind, **options)
    return buffer.getvalue()


def exif(orientation: int) -> Image.Exif:
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    return tags


def deepen(image: Image.Image) -> NDArray[np.uint16]:
    """Widens to 16 bits with random low bytes, so that rounding and taking the high byte differ."""
    high = np.asarray(image).astype(np.uint16)
    low = np.random.RandomState(0).randint(0, 256, high.shape)
    return (high << 8 | low).astype(np.uint16)


def ycck_jpeg() -> bytes:
    """Pillow stores four inverted planes unchanged, so they are transformed here and Adobe's marker is set to match."""
    *inks, black = CMYK.split()
    planes = [ImageOps.invert(plane) for plane in Image.merge("RGB", inks).convert("YCbCr").split()]
    data = bytearray(save(Image.merge("CMYK", [*planes, black]), "JPEG", quality=90))
    data[data.index(b"Adobe") + 11] = 2
    return bytes(data)


def premultiplied(image: Image.Image) -> NDArray[np.uint8]:
    samples = np.array(image)
    samples[..., :-1] = (samples[..., :-1].astype(int) * samples[..., -1:] + 127) // 255
    return samples


def png_chunk(name: bytes, body: bytes) -> bytes:
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def png_by_rows(rows: list[bytes], depth: int, colour_type: int, interlaced: bool = False) -> bytes:
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", WIDTH, HEIGHT, depth, colour_type, 0, 0, interlaced))
    unfiltered = b"".join(b"\0" + row for row in rows)
    pixels = png_chunk(b"IDAT", zlib.compress(unfiltered))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + png_chunk(b"IEND", b"")


def deep_png(image: Image.Image, colour_type: int) -> bytes:
    return png_by_rows([row.tobytes() for row in deepen(image).astype(">u2")], 16, colour_type)


def interlaced_png() -> bytes:
    # Each of Adam7's passes has a first row, a step down, a first column and a step across.
    adam7 = [(0, 8, 0, 8), (0, 8, 4, 8), (4, 8, 0, 4), (0, 4, 2, 4), (2, 4, 0, 2), (0, 2, 1, 2), (1, 2, 0, 1)]
    pixels = np.asarray(RGB)
    rows = []
    for top, down, left, across in adam7:
        rows += [row.tobytes() for row in pixels[top::down, left::across]]
    return png_by_rows(rows, 8, 2, interlaced=True)


def deep_avif(depth: int, sampling: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "in.png")
        target = Path(folder, "out.avif")
        source.write_bytes(deep_png(RGB, 2))
        command = ["avifenc", "--depth", str(depth), "--yuv", sampling, "--jobs", "1", str(source), str(target)]
        subprocess.run(command, check=True, capture_output=True)
        return target.read_bytes()


def jpegs() -> Files:
    for sampling in ["4:2:0", "4:2:2", "4:4:4"]:
        yield sampling.replace(":", ""), save(RGB, "JPEG", quality=90, subsampling=sampling)
    yield "progressive", save(RGB, "JPEG", quality=90, progressive=True)
    yield "grey", save(GREY, "JPEG", quality=90)
    yield "rgb", save(RGB, "JPEG", quality=90, keep_rgb=True)
    yield "cmyk", save(CMYK, "JPEG", quality=90)
    yield "ycck", ycck_jpeg()
    yield "restart_markers", save(RGB, "JPEG", quality=90, restart_marker_blocks=2)
    yield "trailing_bytes", save(RGB, "JPEG", quality=90) + b"\0\xff\xd8 what a phone appends" * 4
    for orientation in range(1, 9):
        yield f"orientation_{orientation}", save(RGB, "JPEG", quality=90, subsampling="4:4:4", exif=exif(orientation))


def pngs() -> Files:
    keyed = PALETTE.convert("RGB")
    yield "palette", save(PALETTE, "PNG")
    yield "palette_trns", save(PALETTE, "PNG", transparency=bytes(range(0, 250, 5)))
    yield "1_bit", save(BILEVEL, "PNG")
    yield "16_bit_grey", deep_png(GREY, 0)
    yield "16_bit_rgb", deep_png(RGB, 2)
    yield "rgba", save(RGBA, "PNG")
    yield "la", save(GREY_ALPHA, "PNG")
    yield "colour_key", save(keyed, "PNG", transparency=keyed.getpixel((18, 11)))
    yield "interlaced", interlaced_png()
    yield "orientation_6", save(RGB, "PNG", exif=exif(6))
    yield "animated", save(RGB, "PNG", **ANIMATED)


def webps() -> Files:
    yield "lossy", save(RGB, "WEBP", quality=90)
    yield "lossless", save(RGB, "WEBP", lossless=True)
    yield "lossy_alpha", save(RGBA, "WEBP", quality=90)
    yield "lossless_alpha", save(RGBA, "WEBP", lossless=True)
    yield "animated", save(RGB, "WEBP", lossless=True, **ANIMATED)
    yield "orientation_6", save(RGB, "WEBP", lossless=True, exif=exif(6))


def avifs() -> Files:
    for sampling in ["4:2:0", "4:2:2", "4:4:4"]:
        for span in ["full", "limited"]:
            yield f"{sampling.replace(':', '')}_{span}", save(RGB, "AVIF", quality=90, subsampling=sampling, range=span)
    yield "grey", save(GREY, "AVIF", quality=90, subsampling="4:0:0")
    yield "alpha", save(RGBA, "AVIF", quality=90, subsampling="4:4:4")
    # Pillow writes these as the container's rotation and mirror properties.
    for orientation in range(2, 9):
        yield f"orientation_{orientation}", save(RGB, "AVIF", quality=90, subsampling="4:4:4", exif=exif(orientation))
    yield "animated", save(RGB, "AVIF", quality=90, subsampling="4:4:4", **ANIMATED)
    yield "10_bit", deep_avif(10, "420")
    yield "12_bit", deep_avif(12, "444")


def gifs() -> Files:
    yield "animated", save(RGB, "GIF", **ANIMATED)
    yield "transparent", save(PALETTE, "GIF", transparency=PALETTE.getpixel((18, 11)))


def bmps() -> Files:
    for bits, image in [(1, BILEVEL), (8, PALETTE), (24, RGB), (32, RGBA)]:
        yield f"{bits}_bit", save(image, "BMP")


def tiffs() -> Files:
    for name, compression in [("raw", "raw"), ("lzw", "tiff_lzw"), ("deflate", "tiff_adobe_deflate")]:
        yield name, save(RGB, "TIFF", compression=compression)
    yield "packbits", save(RGB, "TIFF", compression="packbits")
    yield "jpeg", save(RGB, "TIFF", compression="jpeg", quality=90)
    yield "jpeg_ycbcr", save(RGB.convert("YCbCr"), "TIFF", compression="jpeg", quality=90)
    yield "1_bit", save(BILEVEL, "TIFF")
    yield "fax_group_3", save(BILEVEL, "TIFF", compression="group3")
    yield "fax_group_4", save(BILEVEL, "TIFF", compression="group4")
    # As fax machines write them: zero is white, and each byte's bits are reversed.
    as_faxed = {ExifTags.Base.PhotometricInterpretation: 0, ExifTags.Base.FillOrder: 2}
    two_dimensional = as_faxed | {ExifTags.Base.T4Options: 5}
    yield "fax_group_3_2d_reversed", save(BILEVEL, "TIFF", compression="group3", tiffinfo=two_dimensional)
    yield "fax_group_4_reversed", save(BILEVEL, "TIFF", compression="group4", tiffinfo=as_faxed)
    yield "palette", save(PALETTE, "TIFF")
    yield "16_bit", save(Image.fromarray(deepen(GREY)), "TIFF")
    yield "rgba", save(RGBA, "TIFF")
    yield "cmyk", save(CMYK, "TIFF")
    yield "orientation_6", save(RGB, "TIFF", exif=exif(6))
    yield "premultiplied", tiff.write(tiff.page(premultiplied(RGBA), tiff.RGB, {ExifTags.Base.ExtraSamples: [1]}))
    yield "12_bits_in_16", tiff.write(tiff.page(deepen(GREY) >> 4, tiff.BLACK_IS_ZERO))
    yield "planar_tiles", tiff.write(tiff.page(np.asarray(RGB), tiff.RGB, compression="tiff_lzw", tile=16, planar=True))
    yield "reversed", tiff.write(tiff.page(np.asarray(GREY), tiff.BLACK_IS_ZERO, reversed_bits=True))
    yield "big_palette", save(PALETTE, "TIFF", big_tiff=True)


def main() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    formats = {"jpeg": jpegs, "png": pngs, "webp": webps, "avif": avifs, "gif": gifs, "bmp": bmps, "tiff": tiffs}
    for extension, files in formats.items():
        for variant, data in files():
            (FOLDER / f"{extension}_{variant}.{extension}").write_bytes(data)
            shown(data).save(FOLDER / f"{extension}_{variant}.shown.png", optimize=True)


if __name__ == "__main__":
    main()
