"""A figure of some runs: mean curves over seeds, or a metric against a parameter."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from functools import cached_property
from importlib import import_module
from types import ModuleType

import numpy as np

from labq.errors import BadInput
from labq.model.text import counted, shorten
from results.analysis.query import Query, unknown
from results.analysis.statistics import SPREADS
from results.code.listing import PLOTTED_COLUMNS
from results.code.mixing import spell_files
from results.figures.chart import Chart, Line, Panel
from results.figures.curves import Numbers
from results.figures.options import FigureOptions
from results.figures.plotting import Plotter
from results.tables.stored import csv_text
from results.view import RunView

__all__ = ["FORMATS", "FigureOptions", "PaperFigure"]

FORMATS = ("pdf", "svg", "png")

_LINES_NAMED = 3


class PaperFigure:
    """The query's rows are the lines and its columns the panels.

    Colours are shared out over the runs `among`, by default `views`. Figures that are given the same ones agree.
    """

    def __init__(
        self,
        views: Mapping[str, RunView],
        query: Query,
        options: FigureOptions,
        among: Mapping[str, RunView] | None = None,
    ) -> None:
        self.options = options
        self._plotter = Plotter(views, query, options, {**(among or {}), **views})
        self.pivot = self._plotter.pivot
        self._selects_on_validation = any(
            metric.at and query.select in (metric.at, f"{name}.{metric.at}")
            for view in views.values()
            for name, stage in view.plan.stages.items()
            for metric in stage.metrics
        )

    @cached_property
    def chart(self) -> Chart:
        return self._plotter.chart()

    def render(self, format: str) -> bytes:
        """The same bytes for the same numbers, as long as Matplotlib's version stays."""
        if format not in FORMATS:
            raise unknown("format {}", format, FORMATS)
        try:
            return bytes(_drawing().render(self.chart, self.options, format))
        except UserWarning:
            raise BadInput("The labels leave no room for the panels. Give a larger --width or --height.") from None

    def csv(self) -> str:
        """A row for each point that is drawn."""
        chart, kind = self.chart, self.options.spread
        own = ["metric", *([] if chart.has_parameter else ["step"]), "mean", kind, *PLOTTED_COLUMNS]
        names = [f"param.{name}" if name in own else name for name in chart.axis_names]
        rows: list[list[object]] = [[*names, *own]]
        for panel, line in chart.lines():
            curve = line.curve
            numbers = (each.tolist() for each in (curve.x, curve.mean, curve.spread, curve.low, curve.high, curve.n))
            for index, (x, mean, *band, n) in enumerate(zip(*numbers, strict=True)):
                place, planned = line.points[index if chart.has_parameter else 0]
                step = [] if chart.has_parameter else [int(x) if x.is_integer() else x]
                band = [None if math.isnan(each) else each for each in band]
                rows.append([*place, panel.metric, *step, mean if n else None, *band, n, planned])
        return csv_text(rows)

    def notes(self) -> list[str]:
        """How the figure came about, for its caption."""
        chart, options = self.chart, self.options
        notes = (
            [f"Mean ± {SPREADS[options.spread]} over seeds."]
            if any((line.curve.n > 1).any() for _, line in chart.lines())
            else []
        )
        if options.smooth > 1:
            notes.append(f"Each seed is smoothed over {options.smooth:,} values.")
        return [*notes, *self.pivot.notes("point" if chart.has_parameter else "line")]

    def caveats(self) -> list[str]:
        """What a reader should know before she trusts the figure."""
        chart, options = self.chart, self.options
        faults: dict[str, list[str]] = {}
        for panel, line in chart.lines():
            curve = line.curve
            found = {
                "Not every job succeeded and gave a number": line.is_incomplete,
                f"Jobs ran different code ({spell_files(line.mixed)})": bool(line.mixed),
                "Seeds cover different steps, so part is a mean of fewer": not chart.has_parameter and curve.has_fewer,
                "A seed gave NaN or infinity, which leaves a gap": curve.is_undefined.any(),
                "No mean lies within the limits of the axes": _is_hidden(line, options),
                "Means of zero or less are not on the log axis": options.log_y and (curve.mean <= 0).any(),
                "Steps of zero or less are not on the log axis": chart.x_scale == "log" and (curve.x <= 0).any(),
            }
            for fault in filter(found.get, found):
                faults.setdefault(fault, []).append(_spell_line(panel, line))
        caveats = [f"{fault}: {_some(list(dict.fromkeys(names)))}." for fault, names in faults.items()]
        if len(chart.units) > 1:
            caveats.append(f"The steps do not all count the same thing: {' and '.join(chart.units)}.")
        if missing := _drawing().missing_glyphs(chart):
            caveats.append(f"The font lacks {shorten(missing, 20)}, so codes stand in. Use --rename OLD=NEW.")
        return [*caveats, *self.pivot.caveats(shows_scores=chart.has_parameter or not self._selects_on_validation)]


def _is_hidden(line: Line, options: FigureOptions) -> bool:
    def is_beyond(numbers: Numbers, low: float | None, high: float | None) -> bool:
        known = numbers[~np.isnan(numbers)]
        if not len(known):
            return False
        return bool((low is not None and known.max() < low) or (high is not None and known.min() > high))

    return is_beyond(line.curve.x, *options.x_limits) or is_beyond(line.curve.mean, *options.y_limits)


def _spell_line(panel: Panel, line: Line) -> str:
    return shorten(" in ".join(filter(None, [line.label or panel.metric, panel.title])), 80)


def _some(names: list[str]) -> str:
    more = f"; and {counted(len(names) - _LINES_NAMED, 'more line')}" if names[_LINES_NAMED:] else ""
    return "; ".join(names[:_LINES_NAMED]) + more


def _drawing() -> ModuleType:
    """Matplotlib's import fails on an MPLBACKEND that it does not know, and files need no backend."""
    backend = os.environ.pop("MPLBACKEND", None)
    try:
        return import_module("results.figures.drawing")
    finally:
        if backend is not None:
            os.environ["MPLBACKEND"] = backend
