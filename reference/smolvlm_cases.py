"""The published checkpoints of the SmolVLM family, and the conversations that they are tested on."""

from reference.cases import Json, clip, image, text
from reference.server import ROOT

GENERAL_MODELS = ["HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolVLM-500M-Instruct"]
DOCLING = "ibm-granite/granite-docling-258M"
VIDEO_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
# {"transformers": version, "models": {hub name: [case]}}. Each case also has "bf16_gaps", one for each step.
FIXTURE = ROOT / "tests/fixtures/smolvlm.json"


def user(*parts: Json) -> Json:
    return {"role": "user", "content": list(parts)}


def assistant(answer: str) -> Json:
    return {"role": "assistant", "content": [text(answer)]}


# Strips cost 5 tiles each, the least at the published settings, which keeps CI short.
SHORT_LENGTH = 16
SHORT = {
    "text alone": [user(text("Explain in a few sentences why the sky is blue."))],
    "one picture": [user(image(1, 1301, 277), text("Describe this picture in detail."))],
    "two turns": [
        user(image(2, 149, 733), text("What is this?")),
        assistant("Coloured boxes on a ramp."),
        user(text("Here is another."), image(3, 2311, 401), text("Describe in detail how the two differ.")),
    ],
}

SHORT_BY_MODEL = dict.fromkeys(GENERAL_MODELS, SHORT) | {
    DOCLING: {"one page": [user(image(4, 1301, 277), text("Convert this page to docling."))]},
    # The checkpoint takes one frame a second, so this costs 3 tiles.
    VIDEO_MODEL: {"one clip": [user(clip(5, 96, 64, 70), text("Describe this video in detail."))]},
}
MODELS = list(SHORT_BY_MODEL)
# Frames that are sent one by one are otherwise taken as sampled already.
OPTIONS = {VIDEO_MODEL: {"do_sample_frames": True, "fps": 1}}

FULL_LENGTH = 32
FULL = {
    "photo": [user(image(11, 1023, 767), text("Describe this picture in detail."))],  # 13 tiles
    "large scan": [user(text("List every shape and its colour."), image(12, 2479, 3001))],  # 17 tiles
    "three pictures": [  # 9, 5 and 9 tiles
        user(image(13, 641, 257), image(14, 19, 97), text("and"), image(15, 997, 2111), text("Describe each in turn."))
    ],
    "two turns": [  # 5 and 13 tiles
        user(image(16, 3001, 35), text("What is this?")),
        assistant("A thin strip of colours."),
        user(image(17, 333, 517), text("Describe this one in detail.")),
    ],
}
