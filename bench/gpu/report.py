"""Results in Markdown, which reach the terminal and the output folder as they come."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Row:
    measure: str
    found: str
    target: str = "-"
    met: bool | None = None  # It is None where there is no target.
    binding: bool = True  # Whether a miss fails the run.

    @property
    def passed(self) -> bool:
        return self.met is not False or not self.binding

    @property
    def verdict(self) -> str:
        if self.met is None:
            return "-"
        if self.met:
            return "met"
        return "missed" if self.binding else "missed, not an error"


def table_line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def table_head(*titles: str) -> str:
    return table_line(*titles) + "\n" + table_line(*["---"] * len(titles))


def append(path: Path, text: str) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(text + "\n")


@dataclass(frozen=True)
class Report:
    """It keeps no file open, so any process can write, and one that is killed loses nothing."""

    folder: Path

    @property
    def server_log(self) -> Path:
        return self.folder / "server.log"

    @property
    def profile(self) -> Path:
        return self.folder / "profile.md"

    def write(self, text: str) -> None:
        append(self.folder / "results.md", text)
        print(text, flush=True)

    def begin_rows(self) -> None:
        self.write("\n" + table_head("Measure", "tapetum", "Target", "Result"))

    def add(self, row: Row) -> bool:
        """Write the row, and say whether it passed."""
        self.write(table_line(row.measure, row.found, row.target, row.verdict))
        return row.passed
