"""Everything that a figure shows, before it is drawn."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from results.figures.curves import Curve


class Point(NamedTuple):
    place: Sequence[str | None]  # a value for each of `Chart.axis_names`
    n_planned: int


@dataclass(frozen=True)
class Line:
    label: str
    style: int
    curve: Curve  # against a parameter, x is NaN for jobs that lack it: a level across the panel
    points: list[Point]  # one for each value of a parameter, or one for all the steps
    is_incomplete: bool
    mixed: list[str]  # the files that differ between the code of its jobs


@dataclass(frozen=True)
class Panel:
    title: str
    metric: str
    y_label: str
    lines: list[Line]


@dataclass(frozen=True)
class Chart:
    panels: list[Panel]  # metric by metric
    legend: dict[int, str]  # labels by style, in order
    axis_names: list[str]
    x_label: str
    has_parameter: bool
    x_scale: str = "linear"  # or log, symlog or categories
    ticks: dict[float, str] = field(default_factory=dict)  # a parameter's values, in order
    units: Sequence[str] = ()  # of the steps

    def lines(self) -> Iterator[tuple[Panel, Line]]:
        return ((panel, line) for panel in self.panels for line in panel.lines)
