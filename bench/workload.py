"""The request that every engine answers, and what is timed."""

import base64
import io
from dataclasses import dataclass

from reference.pictures import picture

QUESTION = "Describe it."
TEMPERATURE = 0.7
TOP_P = 0.9
PHOTO_SIZE = (1024, 768)
PHOTO_TILES = 13  # 4 by 3, and the overview.


@dataclass
class Request:
    jpeg_base64: str
    answer_tokens: int  # Exactly this many: the end-of-answer token is ignored.
    seed: int


@dataclass
class Timing:
    prompt_tokens: int
    first_token_seconds: float  # From the encoded JPEG to the first token.
    tokens_per_second: float  # Over the tokens after the first.


def photo_request(seed: int) -> Request:
    """Each seed gives other pixels in every tile, so no cache can help."""
    return Request(_jpeg_base64(seed, *PHOTO_SIZE), answer_tokens=128, seed=seed)


def warm_up_request() -> Request:
    """A strip, which costs the fewest tiles."""
    return Request(_jpeg_base64(0, 256, 32), answer_tokens=8, seed=0)


def _jpeg_base64(seed: int, width: int, height: int) -> str:
    buffer = io.BytesIO()
    picture(seed, width, height).save(buffer, "JPEG", quality=90)
    return base64.b64encode(buffer.getvalue()).decode()
