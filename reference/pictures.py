"""Test pictures made from a seed. They use only integer arithmetic, so they are the same on every machine."""

import base64
import io

import numpy as np
from PIL import Image


def picture(seed: int, width: int, height: int) -> Image.Image:
    """It has coloured ramps, hard-edged boxes and grain, so a wrong filter, crop or tile order shows."""
    random = np.random.RandomState(seed)
    y, x = np.mgrid[:height, :width]
    corners = random.randint(0, 128, (2, 3))
    pixels = x[..., None] * corners[0] // width + y[..., None] * corners[1] // height
    for _ in range(12):
        left = random.randint(width)
        top = random.randint(height)
        right = left + 1 + random.randint(width // 3 + 1)
        bottom = top + 1 + random.randint(height // 3 + 1)
        pixels[top:bottom, left:right] = random.randint(0, 256, 3)
    pixels += random.randint(-12, 13, pixels.shape)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def data_url(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
