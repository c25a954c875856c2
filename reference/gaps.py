"""Judge and print how far tapetum's log-probabilities are from those of `transformers` in f32. Needs no `torch`."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

# `tapetum serve` flags, by the name of the dtype that they give.
DTYPE_FLAGS = {"float32": ["--dtype", "float32"], "default": []}
FLOAT32_LIMIT = 1e-3


@dataclass
class Result:
    """One case on one model in one dtype."""

    model: str
    case: str
    dtype: str
    same_prompt: bool
    length: int  # Steps in the answer.
    agreed: int  # Steps at which both sides chose the same token.
    gaps: list[float]  # One for each compared step.
    bf16_gaps: list[float]  # The yardstick, along the same tokens. Not needed for float32.

    def limit(self) -> float:
        return FLOAT32_LIMIT if self.dtype == "float32" else fmean(self.bf16_gaps[: len(self.gaps)])

    def misses(self) -> list[str]:
        exact, gap = self.dtype == "float32", fmean(self.gaps)
        checks = {
            "prompt tokens differ": self.same_prompt,
            "gap too wide": gap < self.limit() if exact else gap <= self.limit(),
            "answers differ": self.agreed == self.length or not exact,
        }
        return [miss for miss, passed in checks.items() if not passed]


def report(results: Iterable[Result]) -> bool:
    """Print a Markdown table, each row as it arrives, and say whether all passed."""
    print("| Model | Case | dtype | Steps agreed | Mean gap | Limit | Result |")
    print("| --- | --- | --- | --- | --- | --- | --- |", flush=True)
    passed = True
    for result in results:
        misses = result.misses()
        passed &= not misses
        print(
            f"| {result.model.split('/')[-1]} | {result.case} | {result.dtype} | {result.agreed}/{result.length} "
            f"| {fmean(result.gaps):.1e} | {result.limit():.1e} | {', '.join(misses) or 'ok'} |",
            flush=True,
        )
    return passed
