"""Pictures for tests, and ways to send them to a server."""

import base64
import struct

from PIL import Image

from reference.cases import ask, text
from reference.decode import png_chunk, save
from reference.pictures import data_url, picture
from tests.support.launch import CHAT

PNG = save(picture(3, 31, 17), "PNG")


def encode(data, label="image/png"):
    return f"data:{label};base64,{base64.b64encode(data).decode()}"


def blank(width, height):
    return data_url(Image.new("L", (width, height), 90))


def messages(*urls, **details):
    pictures = [{"type": "image_url", "image_url": {"url": url, **details}} for url in urls]
    return [{"role": "user", "content": [*pictures, text("What is it?")]}]


def post(server, conversation, **fields):
    return server.http.post(CHAT, json={"messages": conversation, "max_tokens": 1} | fields)


def seen(server, *urls, **fields):
    """Tokens and log-probabilities, which are equal exactly when the model saw equal pixels."""
    return ask(server.http, messages(*urls), 2, **fields)


def refusal(response, status=400):
    """The error message of a reply that must have this status."""
    assert response.status_code == status, response.text[:300]
    return response.json()["error"]["message"]


def png_header(width, height):
    """Enough of a PNG file for its size to be read."""
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)  # The pixels are 8-bit RGB.
    return b"\x89PNG\r\n\x1a\n" + png_chunk(b"IHDR", header) + png_chunk(b"IDAT", b"")
