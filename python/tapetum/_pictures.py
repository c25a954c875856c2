"""From a picture in any of Python's forms to a URL or a file's bytes, which is what the engine reads."""

import io
import os
import re
from pathlib import Path
from typing import Any, Protocol, TypeAlias, cast

from PIL import ExifTags, Image, ImageOps


class Array(Protocol):
    def __array__(self) -> Any: ...


Picture: TypeAlias = Image.Image | Array | bytes | bytearray | memoryview | str | os.PathLike[str]

_URL = re.compile(r"(https?|file)://|data:", re.IGNORECASE)
# PNG keeps these as they are, so transparency and 16-bit samples are treated as they would be in a file.
_PNG_MODES = {"1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B"}


def _from_array(array: Any) -> Image.Image:
    channels = (1, 3, 4)
    if array.ndim == 3 and array.shape[2] not in channels and array.shape[0] in channels:
        array = array.transpose(1, 2, 0)
    if array.dtype != "uint8" or not (array.ndim == 2 or array.ndim == 3 and array.shape[2] in channels):
        raise ValueError(
            f"a picture is an array of {array.dtype} with the shape {array.shape}, but must be of uint8, "
            "with a height, a width and optionally 1, 3 or 4 channels"
        )
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _narrow(image: Image.Image) -> Image.Image:
    """For 32-bit integers and floats, which Pillow's own conversion would clip at 255."""
    darkest, brightest = cast(tuple[float, float], image.getextrema())
    limit = 255 if image.mode == "F" else 65535
    if not 0 <= darkest <= brightest <= limit:
        raise ValueError(
            f"a picture of mode {image.mode} has values from {darkest:g} to {brightest:g}, not 0 to {limit}"
        )
    if image.mode == "I":
        return image.convert("I;16")
    # Floats from 0 to 1 are shares of white, as in a TIFF file.
    return (image.point(lambda share: share * 255 + 0.5) if brightest <= 1 else image).convert("L")


def _uneven_resolution(image: Image.Image) -> tuple[float, float] | None:
    """Across and down the upright picture, if it comes straight from a TIFF whose pixels are not square."""
    across, down = image.info.get("dpi", (1, 1))
    if image.format != "TIFF" or across == down:
        return None
    is_on_its_side = image.getexif().get(ExifTags.Base.Orientation, 1) > 4
    return (down, across) if is_on_its_side else (across, down)


def _encode(image: Image.Image) -> bytes:
    """Lossless and uncompressed: the bytes never leave the process."""
    if 0 in image.size:
        raise ValueError(f"a picture is {image.width}×{image.height}, and has no pixels")
    resolution = _uneven_resolution(image)
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode in ("I", "F"):
        image = _narrow(image)
    elif image.mode in ("I;16L", "I;16N"):
        image = Image.frombytes("I;16", image.size, image.tobytes())
    elif image.mode not in _PNG_MODES:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    file = io.BytesIO()
    if resolution:
        image.save(file, "TIFF", compression="raw", dpi=resolution)
    elif image.mode == "RGB" and not image.has_transparency_data:
        image.save(file, "BMP")
    else:
        image.save(file, "PNG", compress_level=0)
    return file.getvalue()


def attach(picture: Picture, attachments: list[bytes]) -> str:
    """Gives the URL that stands for the picture in a body. Unless it is a URL, its bytes join `attachments`."""
    if isinstance(picture, str) and _URL.match(picture):
        return picture
    if isinstance(picture, str | os.PathLike):
        content = Path(picture).read_bytes()
    elif isinstance(picture, bytes | bytearray | memoryview):
        content = bytes(picture)
    elif isinstance(picture, Image.Image):
        content = _encode(picture)
    elif hasattr(picture, "__array__"):
        content = _encode(_from_array(picture.__array__()))
    else:
        forms = "a PIL image, an array, a file's bytes, a path or a URL"
        raise TypeError(f"a picture is a {type(picture).__name__}, but must be {forms}")
    attachments.append(content)
    return f"attachment:{len(attachments) - 1}"
