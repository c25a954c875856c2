"""Turns a picture in any of Python's forms into one that the engine reads: a URL, a file's bytes, or RGB pixels."""

import io
import os
import re
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias, cast

from PIL import ExifTags, Image, ImageOps


class Array(Protocol):
    def __array__(self) -> Any: ...


class Pixels(NamedTuple):
    width: int
    height: int
    values: bytes
    """Rows of interleaved 8-bit red, green and blue."""


class Frames(NamedTuple):
    frames: "list[Attachment]"
    metadata: dict[str, Any]
    """It describes the video from which they were taken, under vLLM's keys."""


Picture: TypeAlias = Image.Image | Array | bytes | bytearray | memoryview | str | os.PathLike[str]
Attachment: TypeAlias = str | bytes | Pixels | Frames

_URL = re.compile(r"(https?|file)://|data:", re.IGNORECASE)
_CHANNEL_COUNTS = (1, 3, 4)
# A PNG or TIFF file keeps these modes as they are.
_FILE_MODES = {"1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B"}


def _from_array(array: Any) -> bytes | Pixels:
    if array.ndim == 3 and array.shape[2] not in _CHANNEL_COUNTS and array.shape[0] in _CHANNEL_COUNTS:
        array = array.transpose(1, 2, 0)
    has_channels = array.ndim == 3 and array.shape[2] in _CHANNEL_COUNTS
    if array.dtype != "uint8" or not (array.ndim == 2 or has_channels):
        raise ValueError(
            f"a picture is an array of {array.dtype} with the shape {array.shape}, but must be of uint8, "
            "with a height, a width and optionally 1, 3 or 4 channels"
        )
    height, width = array.shape[:2]
    _check_size(width, height)
    channels = array.shape[2] if has_channels else 1
    if channels == 3:
        return Pixels(width, height, array.tobytes())
    if channels == 1:
        array = array.reshape(height, width)
    return _from_image(Image.fromarray(array))


def _check_size(width: int, height: int) -> None:
    if width == 0 or height == 0:
        raise ValueError(f"a picture is {width}×{height}, and has no pixels")


def _from_32_bits(image: Image.Image) -> Image.Image:
    """Converts the modes `I` and `F`, which Pillow's own conversion would clip at 255."""
    darkest, brightest = cast(tuple[float, float], image.getextrema())
    limit = 255 if image.mode == "F" else 65535
    if not 0 <= darkest <= brightest <= limit:
        raise ValueError(
            f"a picture of mode {image.mode} has values from {darkest:g} to {brightest:g}, not 0 to {limit}"
        )
    if image.mode == "I":
        return image.convert("I;16")
    if brightest <= 1:
        # Floats from 0 to 1 are shares of white, as in a TIFF file.
        image = image.point(lambda share: share * 255 + 0.5)
    return image.convert("L")


def _in_file_mode(image: Image.Image) -> Image.Image:
    if image.mode in _FILE_MODES:
        return image
    if image.mode in ("I", "F"):
        return _from_32_bits(image)
    if image.mode in ("I;16L", "I;16N"):
        return Image.frombytes("I;16", image.size, image.tobytes())
    return image.convert("RGBA" if image.has_transparency_data else "RGB")


def _uneven_resolution(image: Image.Image) -> tuple[float, float] | None:
    """Gives the dots per inch across and down the upright picture, if it is a TIFF whose pixels are not square."""
    across, down = image.info.get("dpi", (1, 1))
    if image.format != "TIFF" or across == down:
        return None
    is_on_its_side = image.getexif().get(ExifTags.Base.Orientation, 1) > 4
    return (down, across) if is_on_its_side else (across, down)


def _as_file(image: Image.Image, kind: str, **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def _from_image(image: Image.Image) -> bytes | Pixels:
    _check_size(image.width, image.height)
    resolution = _uneven_resolution(image)
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    image = _in_file_mode(image)
    # The engine's decoders stretch a fax, show transparency on white and scale 16-bit samples. Such pictures go to it
    # as uncompressed files, so that they are treated as their own files would be.
    if resolution:
        return _as_file(image, "TIFF", compression="raw", dpi=resolution)
    if image.has_transparency_data or image.mode in ("I;16", "I;16B"):
        return _as_file(image, "PNG", compress_level=0)
    if image.mode != "RGB":
        image = image.convert("RGB")
    return Pixels(image.width, image.height, image.tobytes())


def byte_count(attachment: Attachment) -> int:
    if isinstance(attachment, Frames):
        return sum(map(byte_count, attachment.frames))
    return len(attachment.values if isinstance(attachment, Pixels) else attachment)


def to_attachment(picture: Picture) -> Attachment:
    if isinstance(picture, str) and _URL.match(picture):
        return picture
    if isinstance(picture, str | os.PathLike):
        return Path(picture).read_bytes()
    if isinstance(picture, bytes | bytearray | memoryview):
        return bytes(picture)
    if isinstance(picture, Image.Image):
        return _from_image(picture)
    if hasattr(picture, "__array__"):
        return _from_array(picture.__array__())
    forms = "a PIL image, an array, a file's bytes, a path or a URL"
    raise TypeError(f"a picture is a {type(picture).__name__}, but must be {forms}")
