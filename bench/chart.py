"""The CPU benchmark's headline rows as an SVG bar chart."""

from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from bench.figures import INT8, LABELS, OWN, Figures
from bench.peers import PEERS
from bench.report import machine
from bench.units import RATE, TIME, Unit, tile_count
from bench.workload import AT_ONCE

# There is no background, so each colour is a middle tone that shows on a white page and on a black one.
INK = "#737c87"
OWN_COLOUR = "#12897d"
PEER_COLOUR = "#8c959f"

# These sizes are in pixels.
COLUMNS = 2
PANEL_WIDTH = 420
HEADING_HEIGHT = 44
ROW_HEIGHT = 22
PANEL_GAP = 18
LABEL_WIDTH = 102
LONGEST_BAR = 185
BAR_HEIGHT = 14


@dataclass
class Panel:
    title: str
    subtitle: str
    values: dict[str, float]  # Each engine has one.
    unit: Unit


def headline_panels(figures: Figures) -> list[Panel]:
    model = Path(figures.model).name.removesuffix("-Instruct")

    def panel(title: str, measurement: str, figure: str, unit: Unit) -> Panel:
        tiles = figures.batch_tiles if measurement == "batch" else figures.photo_tiles
        better = "shorter" if unit.less_is_better else "longer"
        subtitle = f"{model}, {tile_count(tiles)} a photo; {better} is better"
        values = figures.medians(measurement, figure, [OWN, INT8, *PEERS])
        return Panel(title, subtitle, values, unit)

    return [
        panel("First token about a photo", "photo", "first_token_seconds", TIME),
        panel("Decode, one stream", "photo", "tokens_per_second", RATE),
        panel("Second question about the same photo", "photo", "second_question_seconds", TIME),
        panel(f"{AT_ONCE} requests at once", "batch", "seconds", TIME),
    ]


def write(parent: Element, words: str, x: float, y: float, style: dict[str, str]) -> None:
    SubElement(parent, "text", style, x=f"{x:.1f}", y=f"{y:.1f}").text = words


def draw(group: Element, panel: Panel) -> None:
    write(group, panel.title, 0, 16, {"font-size": "15", "font-weight": "600"})
    write(group, panel.subtitle, 0, 33, {"font-size": "12"})
    for row, (engine, value) in enumerate(panel.values.items()):
        top = HEADING_HEIGHT + row * ROW_HEIGHT
        length = max(1, LONGEST_BAR * value / max(panel.values.values()))
        style = {} if engine in PEERS else {"fill": OWN_COLOUR, "font-weight": "600"}
        box = {"x": LABEL_WIDTH + 8, "y": top, "width": round(length, 1), "height": BAR_HEIGHT, "rx": 2}
        colour = PEER_COLOUR if engine in PEERS else OWN_COLOUR
        SubElement(group, "rect", {name: str(size) for name, size in box.items()}, fill=colour)
        write(group, LABELS[engine], LABEL_WIDTH, top + 12, style | {"text-anchor": "end"})
        write(group, panel.unit.show(value), LABEL_WIDTH + 14 + length, top + 12, style)


def chart(models: list[Figures]) -> str:
    """The panels of one measure are side by side, so two models take a column each."""
    by_measure = zip(*map(headline_panels, models), strict=True)
    panels = [panel for measure in by_measure for panel in measure if panel.values]
    font = {"font-family": "system-ui, -apple-system, 'Segoe UI', Helvetica, Arial, sans-serif", "font-size": "13"}
    svg = Element("svg", font, xmlns="http://www.w3.org/2000/svg", role="img", fill=INK)
    SubElement(svg, "title").text = "tapetum against other engines on one CPU"
    top = 0
    for first in range(0, len(panels), COLUMNS):
        line = panels[first : first + COLUMNS]
        for column, panel in enumerate(line):
            group = SubElement(svg, "g", transform=f"translate({column * PANEL_WIDTH} {top})")
            draw(group, panel)
        bars = max(len(panel.values) for panel in line)
        top += HEADING_HEIGHT + ROW_HEIGHT * bars + PANEL_GAP
    machines = dict.fromkeys(machine(figures) for figures in models)
    write(svg, "; ".join(machines), 0, top + 6, {"font-size": "12"})
    width = COLUMNS * PANEL_WIDTH
    height = top + 12
    svg.attrib |= {"width": str(width), "height": str(height), "viewBox": f"0 0 {width} {height}"}
    indent(svg)
    return tostring(svg, encoding="unicode") + "\n"
