"""The CPU benchmark's raw figures, and the file in which they are kept."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median

from bench.costs import Costs
from bench.limits import Limits
from bench.peers import PEERS
from bench.workload import Sample

OWN = "tapetum"
NO_DRAFTS = "no-drafts"
INT8 = "int8"
INT8_NO_DRAFTS = "int8-no-drafts"
BEFORE = "before"
LABELS = {
    OWN: "tapetum",
    NO_DRAFTS: "tapetum without drafts",
    INT8: "tapetum int8",
    INT8_NO_DRAFTS: "tapetum int8 without drafts",
    BEFORE: "the earlier build",
    **PEERS,
}


class Unmeasured(Exception):
    """A figure was asked for that no run has given."""


@dataclass
class Figures:
    """All that was measured on one model."""

    model: str
    costs: Costs
    photo_tiles: int
    batch_tiles: int
    limits: list[Limits] = field(default_factory=list)  # There is at least one.
    engines: dict[str, str] = field(default_factory=dict)  # Descriptions, by name.
    samples: dict[str, dict[str, list[Sample]]] = field(default_factory=dict)  # By measurement, then by engine.
    failures: list[str] = field(default_factory=list)
    shares: dict[str, float] = field(default_factory=dict)  # Of the longest of 64 threads, by stage.

    def add(self, measurement: str, engine: str, sample: Sample) -> None:
        by_engine = self.samples.setdefault(measurement, {})
        by_engine.setdefault(engine, []).append(sample)

    def runs(self, measurement: str, engine: str) -> list[Sample]:
        return self.samples.get(measurement, {}).get(engine, [])

    def median(self, measurement: str, engine: str, figure: str) -> float:
        runs = self.runs(measurement, engine)
        if not runs:
            raise Unmeasured
        if figure == "second_question_seconds" and figure not in runs[0]:  # The engine keeps no prompt.
            figure = "first_token_seconds"
        return median(run[figure] for run in runs)

    def medians(self, measurement: str, figure: str, engines: list[str]) -> dict[str, float]:
        return {name: self.median(measurement, name, figure) for name in engines if self.runs(measurement, name)}

    # A limit is the most that the machine has been seen to do.
    @property
    def peak_gflops(self) -> float:
        return max(limits.peak_gflops for limits in self.limits)

    @property
    def bandwidth_gb_per_s(self) -> float:
        return max(limits.bandwidth_gb_per_s for limits in self.limits)


def save(path: Path, models: list[Figures]) -> None:
    """The file is replaced in one step, so it is whole whenever the run is cut off."""
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps([asdict(figures) for figures in models], indent=1))
    partial.replace(path)


def load(path: Path) -> list[Figures]:
    models = []
    for fields in json.loads(path.read_text()):
        fields["costs"] = Costs(**fields["costs"])
        fields["limits"] = [Limits(**limits) for limits in fields["limits"]]
        models.append(Figures(**fields))
    return models
