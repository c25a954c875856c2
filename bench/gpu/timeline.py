"""Where the card's time went in a window of a trace. All times are in nanoseconds."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from bench.gpu.report import table_head, table_line

SHOWN_KERNELS = 100
SHOWN_GAPS = 8
NAME_LENGTH = 100


@dataclass(frozen=True)
class Activity:
    """A kernel, a copy or a fill."""

    name: str
    grid: str
    start: int
    end: int


@dataclass
class Usage:
    count: int = 0
    duration: int = 0  # This counts time that overlaps with other activities.
    exclusive: int = 0  # This does not.


@dataclass(frozen=True)
class Gap:
    start: int  # From the start of the window.
    length: int
    before: str
    after: str


@dataclass
class Summary:
    """The exclusive times and the gaps add up to the length of the window."""

    length: int
    usage: dict[tuple[str, str], Usage]  # By name and grid.
    gaps: list[Gap]  # The largest is first.

    @property
    def idle(self) -> int:
        return sum(gap.length for gap in self.gaps)


def summarize(activities: Iterable[Activity], start: int, end: int) -> Summary:
    """Activities may overlap, so each is charged only for how far it moves the end."""
    inside = [activity for activity in activities if activity.end > start and activity.start < end]
    usage: dict[tuple[str, str], Usage] = defaultdict(Usage)
    gaps = []
    busy_until = start
    last = "the window's start"
    for activity in sorted(inside, key=lambda activity: (activity.start, activity.end)):
        if activity.start > busy_until:
            gaps.append(Gap(busy_until - start, activity.start - busy_until, last, activity.name))
        entry = usage[activity.name, activity.grid]
        entry.count += 1
        entry.duration += activity.end - activity.start
        finish = min(activity.end, end)
        if finish > busy_until:
            entry.exclusive += finish - max(activity.start, busy_until)
            busy_until = finish
            last = activity.name
    if busy_until < end:
        gaps.append(Gap(busy_until - start, end - busy_until, last, "the window's end"))
    return Summary(end - start, dict(usage), sorted(gaps, key=lambda gap: gap.length, reverse=True))


def headline(summary: Summary) -> str:
    share = summary.idle / summary.length
    return f"{summary.length / 1e6:.2f} ms, of which the card is idle for {summary.idle / 1e6:.2f} ms ({share:.1%})"


def usage_table(summary: Summary, steps: int | None) -> list[str]:
    def line(name: str, grid: str, usage: Usage) -> str:
        cells = [
            name[:NAME_LENGTH],
            grid,
            str(usage.count),
            f"{usage.duration / usage.count / 1e3:.1f}",
            f"{usage.exclusive / usage.count / 1e3:.1f}",
            f"{usage.exclusive / 1e6:.3f}",
            f"{usage.exclusive / summary.length:.1%}",
        ]
        if steps:
            cells.append(f"{usage.exclusive / steps / 1e3:.1f}")
        return table_line(*cells)

    titles = ["Kernel", "Grid", "Count", "Mean, µs", "Mean exclusive, µs", "Exclusive, ms", "Share"]
    if steps:
        titles.append("Exclusive a step, µs")
    lines = [table_head(*titles)]
    ranked = sorted(summary.usage.items(), key=lambda item: item[1].exclusive, reverse=True)
    lines += [line(name, grid, usage) for (name, grid), usage in ranked[:SHOWN_KERNELS]]
    rest: dict[str, Usage] = defaultdict(Usage)
    for (name, _), usage in ranked[SHOWN_KERNELS:]:
        rest[name].count += usage.count
        rest[name].duration += usage.duration
        rest[name].exclusive += usage.exclusive
    return lines + [line(name, "other grids", usage) for name, usage in rest.items()]


def gap_table(summary: Summary) -> list[str]:
    lines = [table_head("Gap, µs", "At, ms", "Before it", "After it")]
    for gap in summary.gaps[:SHOWN_GAPS]:
        times = [f"{gap.length / 1e3:.1f}", f"{gap.start / 1e6:.2f}"]
        lines.append(table_line(*times, gap.before[:NAME_LENGTH], gap.after[:NAME_LENGTH]))
    return lines


def render(title: str, summary: Summary, steps: int | None) -> str:
    """`steps` is the number of decode steps in a window that holds nothing else."""
    lead = f"{headline(summary)} in {len(summary.gaps)} gaps."
    if steps:
        lead += f" Each of {steps} steps takes {summary.length / steps / 1e3:.0f} µs"
        lead += f", with {summary.idle / steps / 1e3:.0f} µs idle."
    return "\n".join([f"## {title}", "", lead, "", *usage_table(summary, steps), "", *gap_table(summary), ""])
