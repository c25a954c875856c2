"""Writes the kinds of TIFF that Pillow does not, by the TIFF 6.0 specification. Pillow compresses the chunks."""

import io
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, TiffImagePlugin, TiffTags
from PIL.ExifTags import Base as Tag

WHITE_IS_ZERO, BLACK_IS_ZERO, RGB, PALETTE = range(4)
CMYK = 5
FAX_CODINGS = ["tiff_ccitt", "group3", "group4"]
REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
Tags = dict[int, list[int]]


@dataclass
class Page:
    tags: Tags
    chunks: list[bytes]


def pack(chunk: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """Rows of little-endian bytes. Each row starts on a byte."""
    rows = np.ascontiguousarray(chunk).reshape(len(chunk), -1)
    if bits >= 8:
        return rows.astype(rows.dtype.newbyteorder("<")).view(np.uint8)
    each_bit = np.unpackbits(rows.astype(np.uint8)[..., None], axis=-1)[..., -bits:]
    return np.packbits(each_bit.reshape(len(rows), -1), axis=-1)


def compress(rows: NDArray[np.uint8], width: int, compression: str) -> bytes:
    """Has Pillow write the rows as a TIFF of one strip, and takes that strip."""
    if compression in FAX_CODINGS:
        image = Image.frombytes("1", (width, len(rows)), rows.tobytes())
    else:
        image = Image.fromarray(rows)
    file = io.BytesIO()
    image.save(file, "TIFF", compression=compression, strip_size=1 << 30)
    tags = TiffImagePlugin.TiffImageFile(io.BytesIO(file.getvalue())).tag_v2
    [offset] = tags[Tag.StripOffsets]
    [length] = tags[Tag.StripByteCounts]
    return file.getvalue()[offset : offset + length]


def page(
    samples: NDArray[Any],
    photometric: int,
    tags: Tags | None = None,
    *,
    compression: str = "raw",
    bits: int | None = None,
    tile: int | None = None,
    planar: bool = False,
    predictor: bool = False,
    reversed_bits: bool = False,
) -> Page:
    """`samples` has a height, a width and optionally channels. Without `tile`, it is cut into strips of 8 rows."""
    samples = np.atleast_3d(samples)
    height, width, channels = samples.shape
    bits = bits or 8 * samples.itemsize
    chunk_width = tile or width
    chunk_height = tile or 8
    if tile:
        samples = np.pad(samples, [(0, -height % tile), (0, -width % tile), (0, 0)])
    planes = np.split(samples, channels, axis=2) if planar else [samples]
    chunks = []
    for plane in planes:
        for top in range(0, height, chunk_height):
            for left in range(0, width, chunk_width):
                chunk = plane[top : top + chunk_height, left : left + chunk_width]
                if predictor:
                    chunk = np.diff(chunk, axis=1, prepend=np.zeros_like(chunk[:, :1]))
                data = compress(pack(chunk, bits), chunk_width, compression)
                if reversed_bits:
                    data = data.translate(REVERSED_BITS)
                chunks.append(data)
    described: Tags = {
        Tag.ImageWidth: [width],
        Tag.ImageLength: [height],
        Tag.BitsPerSample: [bits] * channels,
        Tag.Compression: [TiffImagePlugin.COMPRESSION_INFO_REV[compression]],
        Tag.PhotometricInterpretation: [photometric],
        Tag.FillOrder: [2 if reversed_bits else 1],
        Tag.SamplesPerPixel: [channels],
        Tag.PlanarConfiguration: [2 if planar else 1],
        Tag.Predictor: [2 if predictor else 1],
        Tag.SampleFormat: [{"i": 2, "f": 3}.get(samples.dtype.kind, 1)] * channels,
    }
    if tile:
        described |= {Tag.TileWidth: [tile], Tag.TileLength: [tile]}
    else:
        described[Tag.RowsPerStrip] = [chunk_height]
    return Page(described | (tags or {}), chunks)


def write(*pages: Page) -> bytes:
    """The file has each page's chunks, then its lists of values, then its directory."""
    file = bytearray(b"II*\0\0\0\0\0")
    for one in pages:
        # The file so far ends with the offset of this directory.
        link = len(file) - 4
        offsets = []
        for chunk in one.chunks:
            offsets.append(len(file))
            file += chunk + bytes(len(chunk) % 2)
        is_tiled = Tag.TileWidth in one.tags
        places: Tags = {
            Tag.TileOffsets if is_tiled else Tag.StripOffsets: offsets,
            Tag.TileByteCounts if is_tiled else Tag.StripByteCounts: [len(chunk) for chunk in one.chunks],
        }
        tags = places | one.tags
        directory = struct.pack("<H", len(tags))
        for tag, values in sorted(tags.items()):
            kind, code = (TiffTags.SHORT, "H") if max(values) < 1 << 16 else (TiffTags.LONG, "I")
            field = struct.pack(f"<{len(values)}{code}", *values)
            if len(field) > 4:
                start = len(file)
                file += field
                field = struct.pack("<I", start)
            directory += struct.pack("<HHI4s", tag, kind, len(values), field)
        struct.pack_into("<I", file, link, len(file))
        file += directory + bytes(4)
    return bytes(file)
