"""From a query to a chart: which lines and panels there are, and their numbers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from labq.errors import BadInput
from labq.model.series import Series
from labq.model.values import Value
from results.analysis.aggregate import Cell, identity
from results.analysis.filtering import DATASET, Axis
from results.analysis.measurements import Experiment
from results.analysis.merging import is_number
from results.analysis.pivot import Entry, Heading, Key, Pivot, arrange, named_axes
from results.analysis.query import Query
from results.analysis.statistics import spread_of
from results.code import differences
from results.figures.chart import Chart, Line, Panel, Point
from results.figures.curves import Curve, finite, mean_curve, thinned, within
from results.figures.options import FigureOptions
from results.figures.styles import Style, assign, name_of
from results.series import series_names, series_of
from results.view import RunView

MAX_LINES = 63  # as many as there are pairs of a colour and a marker
MAX_PANELS = 48


class Plotter:
    """In its pivot, a parameter on the x axis is the last axis of the rows."""

    def __init__(
        self, views: Mapping[str, RunView], query: Query, options: FigureOptions, among: Mapping[str, RunView]
    ) -> None:
        self._views, self._options, self._among = views, options, among
        has_step = any("step" in job.point for view in views.values() for job in view.jobs)
        x = None if options.x == "step" and not has_step else options.x
        if x and options.smooth > 1:
            raise BadInput("--smooth is for curves over steps. Leave it out, or leave out --x.")
        self.pivot = _arrange(views, query, x)
        self._x = self.pivot.row_axes[-1] if x else None
        self._by = self.pivot.row_axes[:-1] if x else self.pivot.row_axes
        self._axes = [*self.pivot.column_axes, *self.pivot.row_axes, *self.pivot.selection.free]
        self._units: dict[str, None] = {}
        self._longest: dict[str, int] = {}  # by metric, the most values that a seed has
        self._places: dict[object, float] = {}  # on the x axis, by a value's identity

    def chart(self) -> Chart:
        pivot, options, label = self.pivot, self._options, self.pivot.query.label
        lines: dict[Key, list[Heading]] = {}
        for row in pivot.rows:
            lines.setdefault(row.key[: len(self._by)], []).append(row)
        counts = ("lines", len(lines), MAX_LINES), ("panels", len(pivot.columns) * len(pivot.metrics), MAX_PANELS)
        for what, count, limit in counts:
            if count > limit:
                raise BadInput(
                    f"That would be {count:,} {what}, and a figure holds {limit}. "
                    "Keep fewer with --where or -m, or choose among them with --by NAME --select METRIC."
                )
        scale, ticks = self._x_axis() if self._x else ("log" if options.log_x else "linear", {})
        named = [(rows, self._heading(rows[0])) for rows in lines.values()]
        styles, panels, looks = assign(self._among, self._by), [], []
        legend: dict[int, str] = {}
        for rows, heading in named:
            style = styles[name_of(heading.values)]
            while Style.numbered(style) in map(Style.numbered, legend):  # as when the runs have hundreds of points
                style += 1
            legend[style] = pivot.label(heading, self._by) or ("others" if self._by else "")
            looks.append((rows, style))
        for metric in pivot.metrics:
            for column in pivot.columns:
                found = [([each for row in rows if (each := pivot.entry(row, column))], style) for rows, style in looks]
                drawn = [self._line(entries, metric, legend[style], style) for entries, style in found if entries]
                y_label = label(metric) if options.ylabel is None else options.ylabel
                panels.append(Panel(pivot.label(column, pivot.column_axes), metric, y_label, drawn))
        shown, units = self._metrics_in(panels), list(self._units)
        x_label = label(self._x.name) if self._x else " or ".join(map(label, units))
        return Chart(
            [panel for panel in panels if panel.metric in shown],
            legend,
            [axis.name for axis in self._axes],
            x_label if options.xlabel is None else options.xlabel,
            self._x is not None,
            scale,
            ticks,
            units,
        )

    def _heading(self, row: Heading) -> Heading:
        return Heading.of(row.values[: len(self._by)])

    def _metrics_in(self, panels: Sequence[Panel]) -> list[str]:
        """Those that there is something to draw of. One that was asked for by name must be among them."""
        metrics, shown = self.pivot.metrics, []
        for metric in metrics:
            has_numbers = any(line.curve.n.any() for panel in panels if panel.metric == metric for line in panel.lines)
            if has_numbers and (self._x or self._longest[metric] > 1):
                shown.append(metric)
            elif self.pivot.query.metrics or (metric == metrics[-1] and not shown):
                if self._x:
                    raise BadInput(f"No job has succeeded with a value of {metric}. `labq status` shows how they do.")
                raise BadInput(
                    f"No job has more than one value of {metric}, so it has no curve. "
                    "Print or log it at every epoch, or draw it against a parameter with --x NAME."
                )
        return shown

    def _x_axis(self) -> tuple[str, dict[float, str]]:
        """Its scale and its ticks."""
        assert self._x
        query, is_log, name = self.pivot.query, self._options.log_x, self._x.name
        values = list({identity(value): value for row in self.pivot.rows if (value := row.values[-1])}.values())
        if not values:
            raise BadInput(f"None of these jobs has {name}. Give --x another parameter, or widen --where.")
        numbers = [float(value.data) for value in values if is_number(value) and np.isfinite(float(value.data))]
        if len(set(numbers)) < len(values):
            if is_log or self._options.xlim:
                raise BadInput(f"The values of {name} are not all numbers. Leave out --log-x and --xlim.")
            first = list(query.order)
            values.sort(key=lambda value: first.index(str(value)) if str(value) in first else len(first))
            scale, numbers = "categories", list(map(float, range(len(values))))
        elif is_log or (is_log is None and _is_geometric(numbers)):
            has_zero = min(numbers) <= 0 or any(each is not None and each <= 0 for each in self._options.x_limits)
            scale = "symlog" if has_zero else "log"
        else:
            scale = "linear"
        self._places = {identity(value): number for value, number in zip(values, numbers, strict=True)}
        return scale, dict(sorted(zip(numbers, map(query.label, values), strict=True)))

    def _line(self, entries: list[Entry], metric: str, label: str, style: int) -> Line:
        if self._x:
            entries = sorted(entries, key=lambda entry: self._places.get(entry.row.key[-1], np.inf))
            cells = [entry.cells.get(metric, Cell(None, None, 0, 0)) for entry in entries]
            x = [self._places.get(entry.row.key[-1]) for entry in entries]
            numbers = x, [cell.mean for cell in cells], [spread_of(cell, self._options.spread) for cell in cells]
            places, means, spreads = (finite(np.array(each, dtype=float)) for each in numbers)
            curve = Curve(places, means, spreads, np.array([cell.n for cell in cells]))
            planned, is_whole = [cell.n_planned for cell in cells], all(cell.n == cell.n_planned for cell in cells)
        else:
            curve, n_planned, is_whole = self._curve(entries[0], metric)
            planned = [n_planned]
        places_of = ([_text(entry.value(axis)) for axis in self._axes] for entry in entries)
        sources = [source for entry in entries for source in entry.sources]
        drawn = (each for each in sources if (each.has_succeeded if self._x else each.outcome.attempts))
        mixed = differences({source.code for source in drawn})
        return Line(label, style, curve, list(map(Point, places_of, planned)), not is_whole, mixed)

    def _curve(self, entry: Entry, metric: str) -> tuple[Curve, int, bool]:
        """Also the number of its jobs, and whether each succeeded and has a series."""
        (measurement,), options = entry.measurements, self._options
        column = measurement.metrics.column(metric)
        sources = measurement.sources_of(metric) if column else measurement.sources
        lengths: dict[int, int] = {}

        def read() -> Iterator[Series]:
            for index, source in enumerate(sources):
                if series := series_of(self._views[source.run], source.job, column.name if column else metric):
                    self._units[series.unit], lengths[index] = None, len(series)
                    yield series

        curve = within(mean_curve(read, len(sources), options.spread, options.smooth), *options.x_limits)
        self._longest[metric] = max([self._longest.get(metric, 0), *lengths.values()])
        is_whole = len(lengths) == len(sources) and all(source.has_succeeded for source in sources)
        return thinned(curve, is_log=bool(options.log_x)), len(sources), is_whole


def _arrange(views: Mapping[str, RunView], query: Query, x: str | None) -> Pivot:
    """Datasets become panels. With no `--by`, what else varies makes lines; but numbers are left to `--select`."""
    logged = () if x else _logged_only(views, query.metrics)
    rows = [*query.rows, *filter(None, [x])]
    asked = replace(query, rows=rows, average=False, logged=logged, axis_options="--by, --panels or --x")
    experiment = Experiment(views, asked)
    lines, panels = named_axes(experiment)
    if len(experiment.datasets()) > 1 and DATASET not in (*lines, *panels):
        panels.append(DATASET)

    def has_words(axis: Axis) -> bool:
        return axis.is_param and not all(map(is_number, experiment.vocabulary.values(axis).values()))

    if not query.rows:
        free = [axis for axis in experiment.varied() if axis not in (*lines, *panels)]
        lines = [*(axis for axis in free if not query.select or has_words(axis)), *lines]
    return arrange(experiment, lines, panels)


def _logged_only(views: Mapping[str, RunView], metrics: Sequence[str]) -> list[str]:
    """The names of all series, if one of `metrics` is no job's result, as while the first jobs still run."""
    results = {name for view in views.values() for outcome in view.results.values() for name in outcome.metrics}
    if results.issuperset(metrics):
        return []
    return list(dict.fromkeys(name for view in views.values() for job in view.jobs for name in series_names(view, job)))


def _is_geometric(numbers: Sequence[float]) -> bool:
    """Whether a log axis spreads them more evenly. A zero among them is set apart."""
    positive = np.array(sorted(number for number in numbers if number > 0))
    if min(numbers) < 0 or len(positive) < 2 or positive[-1] < 4 * positive[0]:
        return False
    if len(positive) == 2:
        return bool(positive[-1] >= 10 * positive[0])
    linear, log = (np.diff(each).max() / np.ptp(each) for each in (positive, np.log(positive)))
    return bool(log < linear)


def _text(value: Value | None) -> str | None:
    return None if value is None else str(value)
