"""Where fixtures go, and how their JSON is written."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reference.cases import Json

FIXTURES = Path(__file__).resolve().parents[3] / "tests/fixtures/families"
VOCABULARY_FILES = ("tokenizer.json", "tekken.json")


def new_checkpoint(variant: str) -> Path:
    """The variant's empty checkpoint folder. Its earlier fixtures are removed."""
    shutil.rmtree(FIXTURES / variant, ignore_errors=True)
    checkpoint = FIXTURES / variant / "checkpoint"
    checkpoint.mkdir(parents=True)
    return checkpoint


def compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def read_json(path: Path) -> Json:
    return dict(json.loads(path.read_text(encoding="utf-8")))


def write_files(folder: Path, files: Mapping[str, Json]) -> None:
    for name, content in files.items():
        text = compact(content) if name in VOCABULARY_FILES else json.dumps(content, ensure_ascii=False, indent=2)
        (folder / name).write_text(text + "\n", encoding="utf-8")
