"""The CPU benchmark's figures against the project's targets, in Markdown."""

from dataclasses import dataclass

from bench.costs import Costs
from bench.limits import Limits
from bench.workload import PHOTO_TILES, Timing


@dataclass
class Row:
    measure: str
    own: str
    against: str
    ratio: float
    target: float
    is_share: bool = False  # Of a limit of the hardware, so it is shown as a percentage.
    is_ceiling: bool = False

    def markdown(self) -> str:
        met = self.ratio < self.target if self.is_ceiling else self.ratio >= self.target
        ratio = f"{self.ratio:.1%}" if self.is_share else f"{self.ratio:.2f}×"
        target = f"{self.target:.0%}" if self.is_share else f"{self.target:g}×"
        bound = "under" if self.is_ceiling else "at least"
        cells = [self.measure, self.own, self.against, ratio, f"{bound} {target}", "met" if met else "missed"]
        return f"| {' | '.join(cells)} |"


def report(limits: Limits, costs: Costs, own: Timing, peer: Timing, answer_tokens: int, peak_bytes: int) -> str:
    """`peer` is `transformers`, against which the targets are set."""
    flops = costs.first_token_flops(PHOTO_TILES, own.prompt_tokens)
    step_bytes = costs.decode_bytes(context_tokens=own.prompt_tokens + answer_tokens / 2)  # The mean over the answer.
    gb_per_second = step_bytes * own.tokens_per_second / 1e9
    rows = [
        Row(
            "The vision tower's products",
            f"{limits.tower_products_gflops:.0f} GFLOP/s",
            f"multiply-add peak, {limits.peak_gflops:.0f} GFLOP/s",
            limits.tower_products_gflops / limits.peak_gflops,
            target=0.75,
            is_share=True,
        ),
        Row(
            f"First token ({PHOTO_TILES} tiles, {flops / 1e12:.1f} TFLOP)",
            f"{own.first_token_seconds:.2f} s ({flops / own.first_token_seconds / 1e9:.0f} GFLOP/s)",
            f"`transformers`, {peer.first_token_seconds:.2f} s",
            peer.first_token_seconds / own.first_token_seconds,
            target=1.2,
        ),
        Row(
            f"Decode after {own.prompt_tokens} tokens",
            f"{own.tokens_per_second:.1f} tokens/s",
            f"`transformers`, {peer.tokens_per_second:.1f} tokens/s",
            own.tokens_per_second / peer.tokens_per_second,
            target=2,
        ),
        Row(
            f"Decode's reads ({step_bytes / 1e6:.0f} MB a token)",
            f"{gb_per_second:.1f} GB/s",
            f"memory bandwidth, {limits.bandwidth_gb_per_s:.1f} GB/s",
            gb_per_second / limits.bandwidth_gb_per_s,
            target=0.5,
            is_share=True,
        ),
        Row(
            "Peak resident memory",
            f"{peak_bytes / 1e6:.0f} MB",
            f"weights file, {costs.weights_file_bytes / 1e6:.0f} MB",
            peak_bytes / costs.weights_file_bytes,
            target=1.6,
            is_ceiling=True,
        ),
    ]
    heading = ["| Measure | tapetum | Against | Ratio | Target | Result |", "| --- | --- | --- | --- | --- | --- |"]
    return "\n".join(heading + [row.markdown() for row in rows])
