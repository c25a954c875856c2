"""Rebuild the named quantized fixtures, or all: `python -m reference.quantized [name ...]`."""

import argparse

from reference.quantized.fixtures import build
from reference.quantized.variants import VARIANTS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(VARIANTS))
    names = parser.parse_args().names or list(VARIANTS)
    unknown = [name for name in names if name not in VARIANTS]
    if unknown:
        parser.error(f"no variant is called {', '.join(unknown)}; there are {', '.join(VARIANTS)}")
    for name in names:
        build(name, VARIANTS[name])


if __name__ == "__main__":
    main()
