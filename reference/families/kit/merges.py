"""Byte-pair merges learnt from a short text. Ties go by spelling, so every run gives the same ones."""

from collections import Counter
from collections.abc import Iterable
from itertools import pairwise

Merge = tuple[str, str]

# Runs of spaces and newlines become tokens, so text that is joined or split at the wrong place gets other ids.
CORPUS = """\
The picture shows a red box on a green hill, and the other picture shows the same box in the rain.
What is in the first picture? There are three boxes in it, and one of them is blue.

Describe the colours, then compare the two pictures. Which of them is the brighter one?
The user asks and the assistant answers. It's the assistant that looks at the image, isn't it?


A cat sees well at night because a layer behind the retina sends the light through it again.
Here is the list:  1 lamp,  2 mirrors,  12 lenses and 120 sheets of paper.

User: And what is this?
Assistant: This is another picture of the thing that the system showed before.


Answer in short sentences, and say what changed between the first and the second.

"""


def learn_merges(words: Iterable[str], count: int) -> list[Merge]:
    """The first `count` merges, most frequent first. No merge crosses from one word to the next."""
    spellings = [list(word) for word in words]
    merges: list[Merge] = []
    for _ in range(count):
        pairs = Counter(pair for spelling in spellings for pair in pairwise(spelling))
        commonest = max(sorted(pairs), key=pairs.__getitem__)
        merges.append(commonest)
        spellings = [_merged(spelling, commonest) for spelling in spellings]
    return merges


def _merged(spelling: list[str], merge: Merge) -> list[str]:
    pieces: list[str] = []
    for piece in spelling:
        if pieces and (pieces[-1], piece) == merge:
            pieces[-1] += piece
        else:
            pieces.append(piece)
    return pieces
