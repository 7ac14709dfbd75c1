"""The table for a paper, as a query shapes it, with the chosen parameters and the tests as tables of their own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from labq.errors import BadInput
from results.analysis.aggregate import free_name
from results.analysis.differences import Contrast, against, find_baseline, rival_axes
from results.analysis.display import NumberStyle
from results.analysis.filtering import DATASET, RUN
from results.analysis.measurements import Experiment
from results.analysis.merging import Run
from results.analysis.pivot import Entry, Heading, Pivot, arrange, named_axes
from results.analysis.query import Query
from results.analysis.statistics import spread_of
from results.tables.cells import Place, Speller, place_of, shared_note, short
from results.tables.contrasts import contrast_sheet, notes_on_tests
from results.tables.markup import DIFFERS, MARKUPS, QUOTED, Figure, Sheet
from results.tables.quoted import Quoted, quoted_places
from results.tables.stored import csv_text

PARTS = ("table", "chosen", "differences")

TEST_COLUMNS = ("difference", "low", "high", "p", "p_adjusted")

C = TypeVar("C")


@dataclass(frozen=True)
class TableOptions:
    against: str | None = None  # a value, or NAME=VALUE
    paired: bool = False
    spread: str = "std"
    digits: int | None = None
    quoted: Mapping[str, Quoted] = field(default_factory=dict)  # by the label of its row


class PaperTable:
    """With no columns named, they are the datasets. With no rows, those are all that is left and is not selected."""

    def __init__(self, runs: Mapping[str, Run], query: Query, options: TableOptions) -> None:
        self.options, experiment = options, Experiment(runs, query)
        rows, columns = named_axes(experiment)
        if not columns and DATASET not in rows and len(experiment.datasets()) > 1:
            columns = [DATASET]
        baseline = None
        if options.against is not None:
            axes = [axis for axis in (*rows, *columns) if axis != DATASET]
            baseline = find_baseline(experiment, options.against, axes if query.rows else rival_axes(experiment))
            if baseline[0] == RUN and RUN not in axes:
                experiment = Experiment(runs, query, by_run=True)
        if not rows and not query.select:
            rows = [axis for axis in experiment.varied() if axis not in columns]
        if baseline and baseline[0] not in (*rows, *columns):
            rows = [baseline[0], *rows]
        self.pivot: Pivot = arrange(experiment, rows, columns)
        self.baseline = query.label(baseline[1]) if baseline else ""
        self.contrasts: list[Contrast] = against(self.pivot, *baseline, paired=options.paired) if baseline else []

    def parts(self) -> list[str]:
        """Those of `PARTS` that it has."""
        has = (True, bool(self.pivot.query.select and self.pivot.selection.free), bool(self.contrasts))
        return [part for part, is_there in zip(PARTS, has, strict=True) if is_there]

    def sheet(self, part: str = "table") -> Sheet[Figure | None]:
        if part not in self.parts():
            if part == "chosen":
                raise BadInput("There are no chosen parameters without --select, and a parameter that is left to it.")
            raise BadInput("There are no differences without --against, and something to test against it.")
        if part == "differences":
            return contrast_sheet(
                self.contrasts, self._names, self._titles(), ("each one", self.baseline), self.options.digits
            )
        return self._chosen() if part == "chosen" else self._main()

    def render(self, format: str, parts: Sequence[str] = ()) -> str:
        """All its parts, unless some are named. CSV is one table, which holds them all."""
        if format == "csv":
            return self._csv()
        gap = "\n\\bigskip\n" if format == "latex" else "\n"
        return gap.join(MARKUPS[format](self.sheet(part)) for part in parts or self.parts())

    def records(self) -> list[dict[str, Any]]:
        """One for each entry and metric. Parameters are renamed text, and numbers are unrounded."""
        table, spread, label = self.pivot, self.options.spread, self.pivot.query.label
        facts = ["metric", "mean", "std", "n", "n_planned", spread, "mixed_code"]
        taken = {*facts, *(TEST_COLUMNS if self.contrasts else ())}
        axes = [*table.row_axes, *table.column_axes, *table.selection.free]
        taken |= {axis.name for axis in axes if not axis.is_param}
        titles = {axis: free_name(axis.name, "param", taken) if axis.is_param else axis.name for axis in axes}
        tests = {(id(each.entry), each.metric): asdict(each.result) for each in self.contrasts}
        records = []
        for entry in table.entries.values():
            values = table.place(entry) | {axis: entry.value(axis) for axis in table.selection.free}
            for name, cell in entry.cells.items():
                record: dict[str, Any] = {titles[axis]: value and label(value) for axis, value in values.items()}
                record |= {"metric": name, "mean": cell.mean, "std": cell.std, "n": cell.n, "n_planned": cell.n_planned}
                record |= {spread: spread_of(cell, spread), "mixed_code": " ".join(entry.mixed) or None}
                test = tests.get((id(entry), name), {})
                records.append(record | {key: test.get(key) for key in TEST_COLUMNS if self.contrasts})
        return records

    def _csv(self) -> str:
        digits, records = self.options.digits, self.records()

        def rounded(key: str, item: Any) -> Any:
            is_rounded = digits is not None and isinstance(item, float) and key not in ("p", "p_adjusted")
            return f"{item:.{digits}f}" if is_rounded else item

        rows = [[rounded(*item) for item in record.items()] for record in records]
        return csv_text([records[0].keys(), *rows]) if records else ""

    def style(self, metric: str) -> NumberStyle:
        """How the main table spells a metric."""
        return self._spelt[1].styles[metric]

    @cached_property
    def _spelt(self) -> tuple[Sheet[Place | None], Speller]:
        table, options = self.pivot, self.options
        marked = {(id(each.entry), each.metric) for each in self.contrasts if each.result.is_significant}

        def place(entry: Entry | None, name: str) -> Place | None:
            return place_of(table, entry, name, DIFFERS if (id(entry), name) in marked else "")

        grid = self._grid(table.rows, table.columns, table.metrics, place)
        for label, quoted in reversed(list(options.quoted.items())):
            names = [short(label) + QUOTED, *[""] * (len(grid.stub) - 1)]
            grid.rows.insert(0, (names, quoted_places(table, label, quoted)))
        places = [each for _, row in grid.rows for each in row if each]
        return grid, Speller(table, places, options.digits, options.spread)

    def _main(self) -> Sheet[Figure | None]:
        table, options, (grid, speller) = self.pivot, self.options, self._spelt
        first = short(table.query.label(table.metrics[0]))
        notes = [f"Shown: {first}."] if self._is_metric_unnamed(table.metrics) else []
        notes += [*speller.notes(), *table.notes(), *table.caveats()]
        if self.contrasts:
            notes += [
                f"{DIFFERS}: differs from {short(self.baseline)} at the 5% level.",
                *notes_on_tests(self.contrasts),
            ]
        notes += [f"{QUOTED}: quoted, and not run here."] if options.quoted else []
        rows = [(names, list(map(speller.figure, row))) for names, row in grid.rows]
        ends_in_average = table.is_transposed and table.rows[-1].is_average
        return Sheet(grid.stub, grid.columns, rows, notes, ends_in_average, is_one_piece=True)

    def _chosen(self) -> Sheet[Figure | None]:
        table, label = self.pivot, self.pivot.query.label
        axes = {table.experiment.vocabulary.name(axis): axis for axis in table.selection.free}

        def chosen(entry: Entry | None, name: str) -> Figure | None:
            values = [each.value(axes[name]) for each in entry.measurements] if entry else []
            texts = [short(label(value)) if value else "-" for value in values]
            return Figure([texts[0] if len(set(texts)) == 1 else " / ".join(texts)], is_text=True) if texts else None

        rows, columns = ([each for each in side if not each.is_average] for side in (table.rows, table.columns))
        grid = self._grid(rows, columns, list(axes), chosen)
        notes = [f"The chosen {' and '.join(map(label, axes))}.", *shared_note(table)]
        return Sheet(grid.stub, grid.columns, grid.rows, notes, is_one_piece=True)

    def _grid(
        self,
        rows: Sequence[Heading],
        columns: Sequence[Heading],
        names: Sequence[str],
        fill: Callable[[Entry | None, str], C],
    ) -> Sheet[C]:
        """With a column for each of `names` under each column of the pivot."""
        table, label = self.pivot, self.pivot.query.label
        titles = [
            (short(table.label(each, table.column_axes)), short(label(name))) for each in columns for name in names
        ]
        if self._is_metric_unnamed(names):
            titles = [("", title or "(none)") for title, _ in titles]
        lines = [
            (
                [short(label(value)) if value else "" for value in row.values] or [""],
                [fill(table.entry(row, column), name) for column in columns for name in names],
            )
            for row in rows
        ]
        return Sheet([short(label(axis.name)) for axis in table.row_axes] or [""], titles, lines)

    def _is_metric_unnamed(self, names: Sequence[str]) -> bool:
        return len(names) == 1 and bool(self.pivot.column_axes)

    def _titles(self) -> list[str]:
        table = self.pivot
        names = [axis.name for axis in (*table.row_axes, *table.column_axes)]
        if len(table.metrics) > 1:
            names.append("metric")
        return [table.query.label(name) for name in names]

    def _names(self, contrast: Contrast) -> list[str]:
        assert contrast.entry
        table = self.pivot
        names: list[object] = [*table.place(contrast.entry).values()]
        if len(table.metrics) > 1:
            names.append(contrast.metric)
        return [table.query.label(name) if name else "" for name in names]
