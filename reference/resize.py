"""Record hashes of Pillow's resized pixels for tapetum-media's tests: `python -m reference.resize`.

A case is {"filter": Pillow's number, "from": [w, h], "to": [w, h], "seed", "fnv"}. Its source is `noise(seed)` as
row-major RGB, and "fnv" is the 64-bit FNV-1a hash of the output's bytes.
"""

import json
import random
from collections.abc import Iterator

from PIL import Image
from PIL.Image import Resampling

from reference.cases import Json
from reference.server import ROOT

OUTPUT = ROOT / "crates/tapetum-media/tests/data/resize.json"

Size = tuple[int, int]

FILTERS = [Resampling(number) for number in range(6)]
FOR_EVERY_FILTER: list[tuple[Size, Size]] = [
    ((1, 1), (7, 5)),
    ((23, 17), (1, 1)),
    ((31, 19), (31, 19)),
    # One side unchanged.
    ((37, 29), (37, 64)),
    ((37, 29), (16, 29)),
    # Extreme scales.
    ((3, 2), (301, 257)),
    ((613, 487), (3, 2)),
    # Very tall and very wide.
    ((5, 1201), (3, 97)),
    ((3, 401), (11, 512)),
    ((1201, 5), (97, 13)),
    # Pillow runs the vertical pass first when the height loses more than twice the pixels that the width loses. These
    # are on either side of that line; in the third the width grows, so any loss of height is enough.
    ((60, 70), (50, 50)),
    ((60, 71), (50, 50)),
    ((40, 51), (67, 50)),
    # Ratios that put sample points exactly between pixels, where the last bit of the arithmetic decides.
    ((64, 48), (32, 12)),
    ((30, 14), (45, 49)),
    ((98, 110), (21, 33)),
]
FOR_ONE_FILTER: list[tuple[Resampling, Size, Size]] = [
    (Resampling.LANCZOS, (1, 1), (1, 1)),
    (Resampling.LANCZOS, (1, 300), (9, 41)),
    (Resampling.BICUBIC, (300, 1), (41, 9)),
    (Resampling.LANCZOS, (2, 20011), (2, 3)),
    (Resampling.BILINEAR, (20011, 2), (3, 2)),
    (Resampling.NEAREST, (3001, 2), (7001, 3)),
    # Sizes that models use.
    (Resampling.LANCZOS, (1024, 768), (2048, 1536)),
    (Resampling.LANCZOS, (2048, 1536), (512, 512)),
    (Resampling.LANCZOS, (1536, 2048), (512, 512)),
    (Resampling.LANCZOS, (2048, 436), (2048, 512)),
    (Resampling.BICUBIC, (1080, 1920), (336, 597)),
    (Resampling.BILINEAR, (1279, 853), (896, 896)),
]
RANDOM_CASES_PER_FILTER = 7


def noise(seed: int, length: int) -> bytes:
    """The top bytes of a 32-bit linear congruential generator, which a test can repeat in three lines."""
    state = seed
    values = bytearray(length)
    for index in range(length):
        state = (state * 1664525 + 1013904223) & 0xFFFF_FFFF
        values[index] = state >> 24
    return bytes(values)


def fnv1a(data: bytes) -> str:
    state = 0xCBF2_9CE4_8422_2325
    for byte in data:
        state = ((state ^ byte) * 0x100_0000_01B3) & 0xFFFF_FFFF_FFFF_FFFF
    return f"{state:016x}"


def resizes() -> Iterator[tuple[Resampling, Size, Size]]:
    generator = random.Random(0)

    def any_size() -> Size:
        return generator.randint(1, 200), generator.randint(1, 200)

    for resampling in FILTERS:
        for source, target in FOR_EVERY_FILTER:
            yield resampling, source, target
        for _ in range(RANDOM_CASES_PER_FILTER):
            yield resampling, any_size(), any_size()
    yield from FOR_ONE_FILTER


def case(seed: int, resampling: Resampling, source: Size, target: Size) -> Json:
    width, height = source
    pixels = noise(seed, width * height * 3)
    resized = Image.frombytes("RGB", source, pixels).resize(target, resampling)
    return {"filter": int(resampling), "from": source, "to": target, "seed": seed, "fnv": fnv1a(resized.tobytes())}


def main() -> None:
    lines = [json.dumps(case(seed, *resize)) for seed, resize in enumerate(resizes(), start=1)]
    OUTPUT.parent.mkdir(parents=True, exist_ok=True)
    OUTPUT.write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    main()
