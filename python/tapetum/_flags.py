"""Turns keywords into the flags of `tapetum serve`."""

import dataclasses
import json
from collections.abc import Mapping


def _word(name: str, value: object) -> str:
    if name == "dtype":
        return str(value).removeprefix("torch.")
    if name == "worker_use_ray":
        # It is a switch, but scripts give it a number of workers.
        return json.dumps(bool(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.asdict(value)
    return json.dumps(value) if isinstance(value, bool | dict) else str(value)


def to_flags(keywords: Mapping[str, object]) -> list[str]:
    """Each value is attached to its flag, so that none can be taken for a flag. `None` leaves a flag out."""
    flags = []
    for name, value in keywords.items():
        if value is None:
            continue
        flag = "--" + name.replace("_", "-")
        items = value if isinstance(value, list | tuple) else [value]
        flags += [f"{flag}={_word(name, item)}" for item in items]
    return flags
