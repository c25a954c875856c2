"""What one run was asked for, and where its files are."""

from dataclasses import dataclass
from pathlib import Path

from bench.gpu.report import Report
from bench.gpu.shapes import Shape


@dataclass(frozen=True)
class Settings:
    device: str
    shape: Shape
    dtype: str
    families: list[str]
    family_dtypes: list[str]
    server_flags: list[str]
    stage_limits: dict[str, float]  # In seconds. A stage that is not here keeps its own.
    setup_limit: float
    folder: Path  # It may outlast the run.
    scratch: Path  # It does not.
    report: Report

    @property
    def checkpoint(self) -> Path:
        return self.folder / "checkpoint"

    @property
    def photos(self) -> Path:
        return self.folder / "photos"

    @property
    def bandwidth_file(self) -> Path:
        """It holds the device's measured bytes a second."""
        return self.folder / f"bandwidth-{self.device}.txt"

    @property
    def batch_file(self) -> Path:
        """It holds the seconds that the greedy batch took in this run."""
        return self.scratch / "batch.txt"
