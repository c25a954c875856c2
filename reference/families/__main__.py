"""Rebuild the fixtures of the named families, or of all: `python -m reference.families [name ...]`."""

import argparse
import importlib
import pkgutil

from reference import families


def main() -> None:
    modules = pkgutil.iter_modules(families.__path__)
    known = [module.name for module in modules if not module.ispkg and not module.name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(known))
    names = parser.parse_args().names or known
    unknown = [name for name in names if name not in known]
    if unknown:
        parser.error(f"no family is called {', '.join(unknown)}; there are {', '.join(known)}")
    for name in names:
        importlib.import_module(f"{families.__name__}.{name}").build()


if __name__ == "__main__":
    main()
