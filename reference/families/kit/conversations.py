"""The conversations that every family answers, by name."""

from collections.abc import Sequence

from reference.cases import Json, image, text

Conversations = dict[str, list[Json]]
Size = tuple[int, int]  # Width and height in pixels.

# It is longer than any fixture's sliding window, and has characters that no fixture has a token for.
QUESTION = "Why does a cat see so well at night? It's 12 times better, they say at the café ☕.\n\nExplain it simply."
SYSTEM = "Answer in short sentences."
ODD_SIZES = [(1, 1), (97, 13), (19, 83)]


def turn(role: str, *parts: str | Json) -> Json:
    return {"role": role, "content": [text(part) if isinstance(part, str) else part for part in parts]}


def with_pictures(odd_sizes: Sequence[Size] = (), *, system: bool = True) -> Conversations:
    """`odd_sizes` adds to those that every family gets. `system` is for families that have such a role."""
    conversations = {
        "text alone": [turn("user", QUESTION)],
        "one picture": [turn("user", image(1, 64, 48), "What is in the picture?")],
        "two pictures between text": [
            turn("user", "Compare this ", image(2, 90, 41), "with this:", image(3, 37, 70), " Which is brighter?")
        ],
        "two adjacent pictures": [turn("user", image(4, 50, 50), image(5, 75, 33), "What changed?")],
        "second turn": [
            turn("user", image(6, 45, 60), "Describe the colours."),
            turn("assistant", "A red box on a green hill."),
            turn("user", "And what is this?", image(7, 81, 54)),
        ],
    }
    if system:
        conversations["system message"] = [turn("system", SYSTEM), turn("user", image(8, 40, 56), "What is this?")]
    for seed, (width, height) in enumerate([*ODD_SIZES, *odd_sizes], start=10):
        conversations[f"odd size {width}x{height}"] = [turn("user", image(seed, width, height), "Describe it.")]
    return conversations


def for_resaved() -> Conversations:
    """These are enough to show that the same model was read from other files."""
    return {name: with_pictures()[name] for name in ("text alone", "two pictures between text")}


def text_only() -> Conversations:
    """These have strings as content, which is all that the templates of text models take."""
    question = {"role": "user", "content": QUESTION}
    return {
        "text alone": [question],
        "system message": [{"role": "system", "content": SYSTEM}, question],
        "second turn": [
            question,
            {"role": "assistant", "content": "A layer behind the retina sends the light back."},
            {"role": "user", "content": " And what is that layer called?\n"},
        ],
        "one character": [{"role": "user", "content": "?"}],
    }
