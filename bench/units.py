"""How the CPU benchmark's table and chart write their figures."""

from collections.abc import Callable
from dataclasses import dataclass


def seconds(value: float) -> str:
    if value < 1:
        return f"{value * 1000:.0f} ms"
    if value < 10:
        return f"{value:.2f} s"
    return f"{value:.1f} s"


def rate(value: float) -> str:
    return f"{value:.1f} tokens/s"


def tile_count(count: int) -> str:
    return "1 tile" if count == 1 else f"{count} tiles"


@dataclass(frozen=True)
class Unit:
    show: Callable[[float], str]
    less_is_better: bool

    def speed_up(self, own: float, other: float) -> float:
        return other / own if self.less_is_better else own / other


TIME = Unit(seconds, less_is_better=True)
RATE = Unit(rate, less_is_better=False)
