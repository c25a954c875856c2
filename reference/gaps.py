"""Judge and print how far tapetum's log-probabilities are from those of `transformers` in f32. Needs no `torch`."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

# `tapetum serve` flags, by the name of the dtype that they give.
DTYPE_FLAGS = {"float32": ["--dtype", "float32"], "default": []}
FLOAT32_LIMIT = 1e-3
# Any other dtype may have this share of the gap of `transformers` in bf16.
DEFAULT_SHARE = 0.5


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
    bf16_gaps: list[float]  # The gaps of `transformers` in bf16 along the same tokens. float32 does not need them.

    def limit(self) -> float:
        if self.dtype == "float32":
            return FLOAT32_LIMIT
        return DEFAULT_SHARE * fmean(self.bf16_gaps[: len(self.gaps)])

    def misses(self) -> list[str]:
        is_exact = self.dtype == "float32"
        gap = fmean(self.gaps)
        is_close = gap < self.limit() if is_exact else gap <= self.limit()
        misses = []
        if not self.same_prompt:
            misses.append("prompt tokens differ")
        if not is_close:
            misses.append("gap too wide")
        if is_exact and self.agreed != self.length:
            misses.append("answers differ")
        return misses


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
