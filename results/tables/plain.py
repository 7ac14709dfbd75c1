"""The table of `labq report` with no query: every point of every run, against the datasets.

See docs/reference/table-rules.md.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from results.analysis.aggregate import free_name
from results.analysis.display import split_params
from results.analysis.filtering import DATASET, RUN
from results.analysis.measurements import Experiment
from results.analysis.merging import Run
from results.analysis.pivot import Heading, Pivot, arrange
from results.analysis.query import Query
from results.tables.cells import Place, Speller, place_of, shared_note, short
from results.tables.markup import MARKUPS, Sheet
from results.tables.stored import csv_text


def render_report(
    runs: Mapping[str, Run],
    format: str = "markdown",
    metrics: Sequence[str] = (),
    digits: int | None = None,
    maximize: Mapping[str, bool] | None = None,
) -> str:
    """`runs` go by the names to show. `maximize` says of a metric whether more is better, where the config does not."""
    experiment = Experiment(runs, Query(metrics, maximize=maximize or {}), is_plain=True)
    points = [RUN, *experiment.vocabulary.params]
    if len({each.key([DATASET]) for each in experiment.measurements}) > 1:
        layout = _datasets_down(table := arrange(experiment, [DATASET], points), len(runs) > 1)
    else:
        layout = _points_down(table := arrange(experiment, points, [DATASET]), len(runs) > 1)
    if format == "csv":
        return _as_csv(layout, digits)
    speller = Speller(table, [place for _, places in layout.rows for place in places if place], digits)
    rows = [(list(map(short, names)), list(map(speller.figure, places))) for names, places in layout.rows]
    columns = [(short(point), short(metric)) for point, metric in layout.columns]
    notes = [*speller.notes(), *shared_note(table)]
    return MARKUPS[format](Sheet(list(map(short, layout.stub)), columns, rows, notes, table.rows[-1].is_average))


def render_rows(rows: Sequence[Mapping[str, str | int | None]], format: str = "markdown") -> str:
    """A table of text and counts, in which nothing is compared. All rows have the same keys."""
    if format == "csv":
        return csv_text([rows[0].keys(), *(row.values() for row in rows)])
    texts = ([f"{cell:,}" if isinstance(cell, int) else short(cell or "") for cell in row.values()] for row in rows)
    return MARKUPS[format](Sheet(list(rows[0]), [], [(row, []) for row in texts]))


def _datasets_down(table: Pivot, name_runs: bool) -> Sheet[Place | None]:
    given = {(entry.column.key, metric) for entry in table.entries.values() for metric in entry.cells}
    columns = [
        (point, metric)
        for point in table.columns
        for metric in table.metrics
        if not name_runs or (point.key, metric) in given
    ]
    rows = [
        ([str(row.values[0] or "(none)")], [place_of(table, table.entry(row, point), name) for point, name in columns])
        for row in table.rows
    ]
    varied = {
        str(each.run): split_params([point.params for point in each.metrics.summary.points])[0]
        for each in {each.run: each for each in table.experiment.measurements}.values()
    }

    def title(point: Heading) -> str:
        run, *values = point.values
        params = {axis.name: value for axis, value in zip(table.column_axes[1:], values, strict=True) if value}
        spelt = ", ".join(f"{name}={params[name]}" for name in varied[str(run)] if name in params)
        return f"{run} {spelt}".rstrip() if name_runs else spelt

    return Sheet(["dataset"], [(title(point), metric) for point, metric in columns], rows)


def _points_down(table: Pivot, name_runs: bool) -> Sheet[Place | None]:
    differing = split_params([each.params for each in table.experiment.measurements])[0]
    stub, rows = ["run"] if name_runs or not differing else [], []
    for entry in table.entries.values():
        point = entry.measurements[0]
        names = ([str(point.run)] if stub else []) + [str(point.params.get(name, "")) for name in differing]
        rows.append((names, [place_of(table, entry, metric) for metric in table.metrics]))
    taken = {*stub, *table.metrics}
    stub += [free_name(name, "param", taken) for name in differing]
    return Sheet(stub, [("", metric) for metric in table.metrics], rows)


def _as_csv(layout: Sheet[Place | None], digits: int | None) -> str:
    """Numbers stay numbers, so a cell takes four columns."""

    def spread(place: Place | None) -> list[str | float | None]:
        if place is None:
            return [None] * 4
        cell = place.cell
        numbers = (n if n is None or digits is None else f"{n:.{digits}f}" for n in (cell.mean, cell.std))
        return [*numbers, cell.n, cell.n_planned]

    parts = ("mean", "std", "n", "n_planned")
    header = [*layout.stub, *(f"{title}_{part}" for title in layout.titles() for part in parts)]
    rows = ([*names, *(item for place in places for item in spread(place))] for names, places in layout.rows)
    return csv_text([header, *rows])
