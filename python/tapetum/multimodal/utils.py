"""Reading a picture into a PIL image. `LLM` also takes the URL itself, which is faster."""

from PIL import Image

from tapetum import _native

__all__ = ["fetch_image"]


def fetch_image(image_url: str) -> Image.Image:
    """The picture at an http, data or file URL, as a model sees it: upright, in RGB, with transparency on white.

    Raises `ValueError` if it cannot be fetched or decoded.
    """
    width, height, values = _native.fetch_pixels(image_url)
    return Image.frombytes("RGB", (width, height), values)
