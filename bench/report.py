"""The CPU benchmark's table against the project's targets, in Markdown."""

from collections.abc import Callable
from pathlib import Path

from bench.figures import LABELS, OWN, Figures, Unmeasured
from bench.peers import PEERS
from bench.targets import Outcome, Targets
from bench.units import RATE, TIME, tile_count
from bench.workload import ANSWER_TOKENS, AT_ONCE, COPIED_TOKENS, FULL_TILES, PREFILL_TOKENS, Sample

UNMEASURED = "not measured"


def tiles(count: int) -> str:
    if count == FULL_TILES:
        return tile_count(count)
    return f"{tile_count(count)} in place of {FULL_TILES}"


def rows(figures: Figures) -> list[tuple[str, str, Callable[[], Outcome]]]:
    """A measure, its target, and how to judge it. A measure with two targets has two rows."""
    judge = Targets(figures)
    ahead = "ahead of every peer"
    has_vnni = figures.limits[0].has_vnni
    int8_target = 1.4 if has_vnni else 1
    int8_set = "with VNNI" if has_vnni else "without VNNI"
    first = "first_token_seconds"
    speed = "tokens_per_second"
    second = "second_question_seconds"
    return [
        (
            f"First token, 1024×768 photo ({tiles(figures.photo_tiles)})",
            "75% of the peak",
            lambda: judge.first_token("photo", first, figures.photo_tiles, 0.75),
        ),
        ("", ahead, lambda: judge.against_peers("photo", first, TIME, 1)),
        (
            f"Prefill of {PREFILL_TOKENS:,} text tokens",
            "70% of the peak",
            lambda: judge.first_token("prefill", "seconds", 0, 0.7),
        ),
        ("Decode after that photo, sampled and streamed", "85% of the bandwidth", lambda: judge.bandwidth(0.85)),
        ("", ahead, lambda: judge.against_peers("photo", speed, RATE, 1)),
        (
            f"Decode, {AT_ONCE} streams on short prompts",
            "5× one stream, or 60% of the peak",
            lambda: judge.streams(5, 0.6),
        ),
        (
            f"{AT_ONCE} requests at once, a photo ({tiles(figures.batch_tiles)}) and {ANSWER_TOKENS} tokens each",
            "1.2× the best peer",
            lambda: judge.against_peers("batch", "seconds", TIME, 1.2),
        ),
        ("Second question about the same photo", "50× sooner", lambda: judge.second_question(50)),
        ("", ahead, lambda: judge.against_peers("photo", second, TIME, 1)),
        ("Longest pause in a stream while a photo is encoded", "1/20 of that photo's time", lambda: judge.pause(20)),
        (f"An answer that copies {COPIED_TOKENS} tokens of its prompt", "2× with drafts", lambda: judge.copy(2)),
        ("Drafts in decode after the photo", "at least 0.98×", lambda: judge.drafts("decode", 0.98)),
        (f"Drafts in {AT_ONCE} streams", "at least 0.98×", lambda: judge.drafts("streams", 0.98)),
        ("int8, first token", f"{int8_target}× {int8_set}", lambda: judge.int8_first_token(int8_target)),
        ("int8, decode without drafts", "1.6×", lambda: judge.int8_decode(1.6)),
        ("int8 log-probability gap from transformers in f32, worst case", "at most 3×", lambda: judge.gap(3)),
        ("Launch to `/health`, model cached", "1 s, or 10× sooner than transformers", lambda: judge.launch(1, 10)),
        (
            "First token against transformers",
            "2× without BF16",
            lambda: judge.against("transformers", "photo", first, TIME, 2),
        ),
        (
            "First token against the earlier build",
            "1.35× without BF16",
            lambda: judge.against_before("photo", first, TIME, 1.35),
        ),
        (
            "Prefill against the earlier build",
            "1.3× without BF16",
            lambda: judge.against_before("prefill", "seconds", TIME, 1.3),
        ),
        (
            f"{AT_ONCE} streams against the earlier build",
            "1.25×",
            lambda: judge.against_before("streams", speed, RATE, 1.25),
        ),
        (
            "Longest of 64 threads at Qwen2-VL-2B's shape, in decode at 4,096 tokens",
            "1/45 of the work",
            lambda: judge.longest_thread("decode", 45),
        ),
        ("The same, in the tower", "1/45 of the work", lambda: judge.longest_thread("tower", 45)),
    ]


def table(figures: Figures) -> list[str]:
    lines = [["Measure", "tapetum", "Against", "Ratio", "Target", "Result"], ["---"] * 6]
    for measure, target, judge in rows(figures):
        try:
            found = judge()
            lines.append([measure, found.own, found.against, found.ratio, target, "met" if found.met else "missed"])
        except Unmeasured:
            lines.append([measure, "", "", "", target, UNMEASURED])
    return [f"| {' | '.join(cells)} |" for cells in lines]


def run_counts(engines: dict[str, list[Sample]]) -> str:
    """One number if all engines ran as often, and otherwise each engine's."""
    counts = {len(runs) for runs in engines.values()}
    if len(counts) == 1:
        return str(counts.pop())
    each = ", ".join(f"{LABELS[name]} {len(runs)}" for name, runs in engines.items())
    return f"({each})"


def peer_note(figures: Figures, name: str) -> str:
    note = f"{LABELS[name]} {figures.engines[name]}."
    if any("second_question_seconds" not in run for run in figures.runs("photo", name)):
        note += " It keeps no prompt, so its first question's time stands for the second's."
    return note


def notes(figures: Figures) -> list[str]:
    runs = "; ".join(f"{measurement} {run_counts(engines)}" for measurement, engines in figures.samples.items())
    lines = [f"Runs behind each median: {runs or 'none'}. The limits are the best of {len(figures.limits)}."]
    lines += [peer_note(figures, name) for name in figures.engines if name in PEERS]
    photos = figures.runs("photo", OWN)
    if photos:
        peak = photos[0]["peak_resident_bytes"] / 1e6
        weights = figures.costs.weights_file_bytes / 1e6
        lines.append(f"Peak resident memory after one photo: {peak:.0f} MB, for a weights file of {weights:.0f} MB.")
    lines += [f"Failed: {failure}" for failure in figures.failures]
    return [f"- {line}" for line in lines]


def machine(figures: Figures) -> str:
    limits = figures.limits[0]
    return f"{limits.cpu}, {limits.threads} threads, {limits.instruction_set}"


def report(figures: Figures) -> str:
    return "\n".join([f"{Path(figures.model).name} on {machine(figures)}.", "", *table(figures), "", *notes(figures)])
