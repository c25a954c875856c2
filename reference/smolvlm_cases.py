"""The published SmolVLM checkpoints, and the conversations that they are tested on."""

from reference.cases import Json, image, text
from reference.server import ROOT

MODELS = ["HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolVLM-500M-Instruct"]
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
