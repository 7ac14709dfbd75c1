"""What a figure takes beyond its query."""

from __future__ import annotations

from dataclasses import dataclass

from labq.errors import BadInput
from labq.model.text import shorten
from results.analysis.query import unknown
from results.analysis.statistics import SPREADS

COLUMN_INCHES = 3.25
MAX_INCHES = 30
MAX_SMOOTH = 10_000
_MAX_LIMIT = 1e100  # Matplotlib's arithmetic on ticks overflows near the largest floats

Limits = tuple[float | None, float | None]


@dataclass(frozen=True)
class FigureOptions:
    """Each is named as its flag of `labq plot`."""

    x: str | None = None  # a parameter, dataset or run; by default the steps
    spread: str = "std"
    width: float = COLUMN_INCHES
    height: float | None = None  # by default, what the panels and the legend need
    log_x: bool | None = None  # by default, where a parameter's values ask for it
    log_y: bool = False
    xlim: str | None = None  # LOW,HIGH; either may be empty
    ylim: str | None = None
    xlabel: str | None = None
    ylabel: str | None = None
    smooth: int = 1  # the values in a moving average
    share_y: bool = False

    def __post_init__(self) -> None:
        if self.spread not in SPREADS:
            raise unknown("spread {}", self.spread, SPREADS)
        for name, inches in (("width", self.width), ("height", self.height)):
            if inches is not None and not 1 <= inches <= MAX_INCHES:
                raise BadInput(f"--{name} is in inches, from 1 to {MAX_INCHES}. A column is {COLUMN_INCHES} wide.")
        if not 1 <= self.smooth <= MAX_SMOOTH:
            raise BadInput(f"--smooth takes a number of values, from 1 to {MAX_SMOOTH:,}.")
        for name, limits, is_log in (("x", self.x_limits, self.log_x), ("y", self.y_limits, self.log_y)):
            if is_log and any(limit is not None and limit <= 0 for limit in limits):
                raise BadInput(f"A log axis has only positive numbers. Raise --{name}lim, or leave out --log-{name}.")

    @property
    def x_limits(self) -> Limits:
        return _limits("xlim", self.xlim)

    @property
    def y_limits(self) -> Limits:
        return _limits("ylim", self.ylim)


def _limits(name: str, text: str | None) -> Limits:
    if text is None:
        return None, None
    error = BadInput(f"--{name} takes LOW,HIGH, as 0,100 or ,100, with the lower first. {shorten(text, 40)} is not so.")
    try:
        low, high = (float(part) if part.strip() else None for part in text.split(","))
    except ValueError:
        raise error from None
    given = [limit for limit in (low, high) if limit is not None]
    if not all(abs(limit) <= _MAX_LIMIT for limit in given) or given != sorted(set(given)):
        raise error
    return low, high
