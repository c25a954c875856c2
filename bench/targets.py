"""Judge the CPU benchmark's figures by the project's targets."""

from dataclasses import dataclass

from bench.figures import BEFORE, INT8, INT8_NO_DRAFTS, LABELS, NO_DRAFTS, OWN, Figures, Unmeasured
from bench.peers import PEERS
from bench.units import RATE, TIME, Unit, rate, seconds
from bench.workload import ANSWER_TOKENS, COPIED_TOKENS


@dataclass
class Outcome:
    own: str
    against: str
    ratio: str
    met: bool


def share_of_peak(figures: Figures, own: str, flops_per_second: float, target: float) -> Outcome:
    gflops = flops_per_second / 1e9
    share = gflops / figures.peak_gflops
    return Outcome(
        own=f"{own}, {gflops:.0f} GFLOP/s",
        against=f"the peak, {figures.peak_gflops:.0f} GFLOP/s",
        ratio=f"{share:.1%}",
        met=share >= target,
    )


def speed_up(own: float, others: dict[str, float], unit: Unit, target: float) -> Outcome:
    """The ratio is to the best of `others`."""
    if not others:
        raise Unmeasured
    ratio = min(unit.speed_up(own, other) for other in others.values())
    against = "; ".join(f"{label}, {unit.show(other)}" for label, other in others.items())
    return Outcome(unit.show(own), against, f"{ratio:.2f}×", ratio >= target)


def either(first: Outcome, second: Outcome) -> Outcome:
    return Outcome(
        own=second.own,
        against=f"{first.against}; {second.against}",
        ratio=f"{first.ratio}; {second.ratio}",
        met=first.met or second.met,
    )


@dataclass
class Targets:
    """Each method judges one target, or raises `Unmeasured`."""

    figures: Figures

    def against_peers(self, measurement: str, figure: str, unit: Unit, target: float) -> Outcome:
        own = self.figures.median(measurement, OWN, figure)
        by_name = self.figures.medians(measurement, figure, list(PEERS))
        by_label = {LABELS[name]: value for name, value in by_name.items()}
        return speed_up(own, by_label, unit, target)

    def against(self, engine: str, measurement: str, figure: str, unit: Unit, target: float) -> Outcome:
        own = self.figures.median(measurement, OWN, figure)
        other = self.figures.median(measurement, engine, figure)
        return speed_up(own, {LABELS[engine]: other}, unit, target)

    def against_before(self, measurement: str, figure: str, unit: Unit, target: float) -> Outcome:
        return self.against(BEFORE, measurement, figure, unit, target)

    def longest_thread(self, stage: str, parts: int) -> Outcome:
        if stage not in self.figures.shares:
            raise Unmeasured
        own_parts = 1 / self.figures.shares[stage]
        return Outcome("counted", "an even share, 1/64", f"1/{own_parts:.1f}", own_parts >= parts)

    def first_token(self, measurement: str, figure: str, tiles: int, target: float) -> Outcome:
        time = self.figures.median(measurement, OWN, figure)
        prompt_tokens = self.figures.median(measurement, OWN, "prompt_tokens")
        flops = self.figures.costs.first_token_flops(tiles, prompt_tokens)
        return share_of_peak(self.figures, seconds(time), flops / time, target)

    def bandwidth(self, target: float) -> Outcome:
        """It is measured without drafts, so that every token is one pass over the weights."""
        speed = self.figures.median("decode", NO_DRAFTS, "tokens_per_second")
        prompt_tokens = self.figures.median("decode", NO_DRAFTS, "prompt_tokens")
        mean_context = prompt_tokens + ANSWER_TOKENS / 2
        gb_per_s = speed * self.figures.costs.decode_bytes(mean_context) / 1e9
        share = gb_per_s / self.figures.bandwidth_gb_per_s
        return Outcome(
            own=f"{rate(speed)} without drafts, {gb_per_s:.1f} GB/s",
            against=f"the bandwidth, {self.figures.bandwidth_gb_per_s:.1f} GB/s",
            ratio=f"{share:.1%}",
            met=share >= target,
        )

    def streams(self, times_one: float, share: float) -> Outcome:
        speed = self.figures.median("streams", OWN, "tokens_per_second")
        alone = self.figures.median("streams", OWN, "alone_tokens_per_second")
        context = self.figures.median("streams", OWN, "context_tokens")
        flops_per_second = speed * self.figures.costs.decode_flops(context)
        return either(
            speed_up(speed, {"one stream": alone}, RATE, times_one),
            share_of_peak(self.figures, rate(speed), flops_per_second, share),
        )

    def second_question(self, target: float) -> Outcome:
        first = self.figures.median("photo", OWN, "first_token_seconds")
        second = self.figures.median("photo", OWN, "second_question_seconds")
        return speed_up(second, {"the first question": first}, TIME, target)

    def pause(self, parts: int) -> Outcome:
        pause = self.figures.median("pause", NO_DRAFTS, "pause_seconds")
        photo = self.figures.median("pause", NO_DRAFTS, "photo_seconds")
        return Outcome(
            own=f"{seconds(pause)} without drafts",
            against=f"that photo, {seconds(photo)}",
            ratio=f"1/{photo / pause:.1f}",
            met=photo / pause >= parts,
        )

    def drafts(self, measurement: str, target: float) -> Outcome:
        own = self.figures.median(measurement, OWN, "tokens_per_second")
        plain = self.figures.median(measurement, NO_DRAFTS, "tokens_per_second")
        return speed_up(own, {"without drafts": plain}, RATE, target)

    def copy(self, target: float) -> Outcome:
        outcome = self.drafts("copy", target)
        copied = self.figures.median("copy", OWN, "copied_tokens")
        if copied < COPIED_TOKENS:
            outcome.own += f", but it copied only {copied:.0f}"
            outcome.met = False
        return outcome

    def int8_first_token(self, target: float) -> Outcome:
        own = self.figures.median("photo", INT8, "first_token_seconds")
        default = self.figures.median("photo", OWN, "first_token_seconds")
        return speed_up(own, {"the default": default}, TIME, target)

    def int8_decode(self, target: float) -> Outcome:
        """It is measured without drafts, since the two give different answers and one may repeat itself more."""
        own = self.figures.median("decode", INT8_NO_DRAFTS, "tokens_per_second")
        default = self.figures.median("decode", NO_DRAFTS, "tokens_per_second")
        return speed_up(own, {"the default": default}, RATE, target)

    def gap(self, most: float) -> Outcome:
        gap = self.figures.median("gap", INT8, "gap")
        bf16_gap = self.figures.median("gap", INT8, "bf16_gap")
        ratio = gap / bf16_gap
        return Outcome(f"{gap:.3f}", f"transformers in bf16, {bf16_gap:.3f}", f"{ratio:.2f}×", ratio <= most)

    def launch(self, most_seconds: float, times_sooner: float) -> Outcome:
        own = self.figures.median("launch", OWN, "seconds")
        if not self.figures.runs("launch", "transformers"):
            return Outcome(seconds(own), "", "", own <= most_seconds)
        outcome = self.against_peers("launch", "seconds", TIME, times_sooner)
        outcome.met |= own <= most_seconds
        return outcome
