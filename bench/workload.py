"""The requests that the engines answer, and the measurements that any engine can give."""

import base64
import io
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

from reference.pictures import picture

TEMPERATURE = 0.7
TOP_P = 0.9
PHOTO_SIZE = (1024, 768)
QUESTION = "Describe it."
ANSWER_TOKENS = 128
PREFILL_TOKENS = 1024
COPIED_TOKENS = 200
AT_ONCE = 16
# A photo costs the key's tiles (a grid and an overview) when SmolVLM scales it to the value's tiles across.
TILES_ACROSS = {1: 1, 5: 2, 13: 4}
FULL_TILES = max(TILES_ACROSS)

Sample = dict[str, float]  # The figures of one run, by name.


@dataclass(frozen=True)
class Request:
    jpeg_base64: str
    longest_edge: int  # The image processor's `size`, in pixels.
    question: str
    answer_tokens: int  # Exactly this many: the end-of-answer token is ignored.
    seed: int


@dataclass
class Timing:
    """The times of requests that were sent together. The clock starts once their JPEGs are encoded."""

    prompt_tokens: int  # This is the sum over all of them.
    first_token_seconds: float
    last_token_seconds: float


@dataclass
class Engine:
    description: str
    time: Callable[[list[Request]], Timing]
    keeps_prompts: bool = True  # Whether a request can reuse any work of an earlier one.


@cache
def photo_request(seed: int, longest_edge: int) -> Request:
    """Each seed gives other pixels in every tile, so no cache can help."""
    buffer = io.BytesIO()
    picture(seed, *PHOTO_SIZE).save(buffer, "JPEG", quality=90)
    return Request(base64.b64encode(buffer.getvalue()).decode(), longest_edge, QUESTION, ANSWER_TOKENS, seed)


def measure_answer(engine: Engine, request: Request) -> Sample:
    timing = engine.time([request])
    decode_seconds = timing.last_token_seconds - timing.first_token_seconds
    return {
        "prompt_tokens": timing.prompt_tokens,
        "first_token_seconds": timing.first_token_seconds,
        "tokens_per_second": (request.answer_tokens - 1) / decode_seconds,
    }


def measure_two_questions(engine: Engine, request: Request) -> Sample:
    """An engine that keeps nothing would repeat the first question's work, so it is spared the second."""
    sample = measure_answer(engine, request)
    if engine.keeps_prompts:
        second = replace(request, question="Which colours does it have?", answer_tokens=1)
        sample["second_question_seconds"] = engine.time([second]).first_token_seconds
    return sample


def measure_batch(engine: Engine, requests: list[Request]) -> Sample:
    timing = engine.time(requests)
    return {"prompt_tokens": timing.prompt_tokens, "seconds": timing.last_token_seconds}


# One for each of the streams that run at once.
TOPICS = [
    "a fox",
    "the sea",
    "a train",
    "winter",
    "a baker",
    "the moon",
    "a bridge",
    "a storm",
    "a garden",
    "a clock",
    "an island",
    "a violin",
    "a market",
    "a desert",
    "a letter",
    "a forest",
]
# It is longer than COPIED_TOKENS and has no phrase twice, so speculation helps only an answer that copies it.
PASSAGE = (
    "The harbour office opens at seven, when the night ferry has tied up and its passengers have gone ashore. A clerk "
    "counts the crates on the quay, checks each label against the manifest, and notes any damage in a green ledger. "
    "Fish goes first, because ice is dear in summer; timber, rope and flour can wait until noon. Drivers who arrive "
    "early must park behind the customs shed and leave their keys with the gatekeeper. On Tuesdays an inspector comes "
    "from the city to weigh a few loads at random, and she seldom finds a mistake. Fees are paid by the tonne, with a "
    "discount for boats registered on the island. During storms the outer gate stays shut, a red lamp burns above the "
    "pilot's house, and nobody may sail without written leave. Lost property is kept for ninety days, then sold at "
    "auction to benefit the lifeboat crew. Visitors are welcome to walk along the eastern wall, provided that children "
    "hold an adult's hand and dogs remain on a lead. Questions about moorings should be sent by post, together with a "
    "drawing of the vessel, its length in metres and the owner's full address."
)
