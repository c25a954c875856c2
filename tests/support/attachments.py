"""Scans and clips for the tests of each way in, and the parts that carry them."""

import io

import av
from PIL import Image

from reference.cases import picture_of
from reference.pictures import picture
from tests.support.launch import recorded
from tests.support.pictures import encode

# `transformers` has answered these two pictures and this question. As the pages of one file, they must get that answer.
TWO_PAGES = recorded("two adjacent pictures")
*_PAGE_PARTS, _TEXT_PART = TWO_PAGES["messages"][0]["content"]
PAGES = [picture_of(part) for part in _PAGE_PARTS]
ABOUT_PAGES = _TEXT_PART["text"]

FRAMES = [picture(seed, 48, 32) for seed in range(4)]


def scan(*pages: Image.Image) -> bytes:
    """A TIFF file, whose pages keep their pixels exactly."""
    file = io.BytesIO()
    # Pillow leaves the settings of an earlier save on an image, and would use them.
    first, *rest = (page.copy() for page in pages)
    first.save(file, "TIFF", save_all=True, append_images=rest)
    return file.getvalue()


def film(seconds=3, container="mp4", codec="libx264") -> bytes:
    """It has 10 frames a second, of 48×32 pixels."""
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        stream = output.add_stream(codec, rate=10, width=48, height=32, pix_fmt="yuv420p")
        for seed in range(10 * seconds):
            output.mux(stream.encode(av.VideoFrame.from_image(picture(seed, 48, 32))))
        output.mux(stream.encode())
    return file.getvalue()


def file_part(data: bytes) -> dict:
    return {"type": "file", "file": {"filename": "scan.pdf", "file_data": encode(data, "application/pdf")}}


def video_part(data: bytes) -> dict:
    return {"type": "video_url", "video_url": {"url": encode(data, "video/mp4")}}


def asking(*parts, question=ABOUT_PAGES) -> list[dict]:
    return [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]
