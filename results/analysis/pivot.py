"""Rows against columns, with one point in each cell: the shape of every table, figure and comparison."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from labq.errors import BadInput
from labq.model.text import counted
from labq.model.values import Value
from results.analysis.aggregate import AVERAGE, Cell, identity
from results.analysis.filtering import DATASET, RUN, SEED, Axis
from results.analysis.measurements import Experiment, Measurement, differing, spell_place
from results.analysis.merging import Run, Source
from results.analysis.query import Query, unknown
from results.analysis.selection import Selection, select
from results.code.mixing import mixed_files

Key = tuple[Hashable, ...]


class Heading(NamedTuple):
    """Of a row or a column: a value for each of its axes, or None where its points lack that parameter."""

    key: Key
    values: tuple[Value | None, ...]

    @classmethod
    def of(cls, values: Iterable[Value | None]) -> Heading:
        values = tuple(values)
        return cls(tuple("average" if value is AVERAGE else identity(value) for value in values), values)

    @property
    def is_average(self) -> bool:
        return "average" in self.key


@dataclass(frozen=True)
class Entry:
    """What stands where a row and a column meet."""

    row: Heading
    column: Heading
    cells: dict[str, Cell]  # by metric
    measurements: list[Measurement]  # one for each dataset that it covers

    @property
    def is_average(self) -> bool:
        return self.row.is_average or self.column.is_average

    @property
    def sources(self) -> list[Source]:
        return [source for each in self.measurements for source in each.sources]

    @cached_property
    def mixed(self) -> list[str]:
        """The files that differ between the code of its jobs. A sound entry has none."""
        return mixed_files((source.outcome, source.code) for source in self.sources)

    def value(self, axis: Axis) -> Value | None:
        """Of its point. None if that differs between the datasets."""
        return None if differing(self.measurements, [axis]) else self.measurements[0].value(axis)


@dataclass(frozen=True)
class Pivot:
    experiment: Experiment
    row_axes: Sequence[Axis]
    column_axes: Sequence[Axis]
    rows: list[Heading]
    columns: list[Heading]
    entries: dict[tuple[Key, Key], Entry]  # row by row. Where no job ran there is none
    selection: Selection

    @property
    def query(self) -> Query:
        return self.experiment.query

    @property
    def metrics(self) -> list[str]:
        return self.experiment.metrics

    @property
    def is_transposed(self) -> bool:
        """Its rows are the datasets, so what is compared stands side by side."""
        return _is_transposed(self.row_axes)

    def entry(self, row: Heading, column: Heading) -> Entry | None:
        return self.entries.get((row.key, column.key))

    def place(self, entry: Entry) -> dict[Axis, Value | None]:
        return dict(zip((*self.row_axes, *self.column_axes), (*entry.row.values, *entry.column.values), strict=True))

    def label(self, heading: Heading, axes: Sequence[Axis]) -> str:
        """Renamed. A word speaks for itself, and a number needs its parameter's name: `Ours, lr=0.1`."""
        label = self.query.label
        values = [(axis, value) for axis, value in zip(axes, heading.values, strict=True) if value]
        return ", ".join(
            label(value)
            if isinstance(value.data, str) or str(value) in self.query.rename
            else f"{label(axis.name)}={value}"
            for axis, value in values
        )

    def notes(self, chosen_for: str | None = None) -> list[str]:
        """How the numbers came about, for a caption. A figure has its own word for a cell or a row."""
        query, notes, datasets = self.query, [], self.experiment.datasets()
        is_averaged = len(datasets) > 1 and DATASET not in (*self.row_axes, *self.column_axes)
        if query.select and (names := " and ".join(query.label(axis.name) for axis in self.selection.free)):
            scope = "cell" if query.select_on == "cell" else "column" if self.is_transposed else "row"
            if scope == "cell" and is_averaged:
                scope = "cell and dataset"
            end = "highest" if self.experiment.maximizes(query.select) else "lowest"
            scope = chosen_for or scope
            notes.append(f"For each {scope}, {names} chosen by the {end} mean {query.label(query.select)}.")
        if is_averaged:
            notes.append(f"Averaged over {len(datasets):,} datasets.")
        return notes

    def caveats(self, *, shows_scores: bool = True) -> list[str]:
        """What a reader should know before she trusts the selection. A validation curve is shown as no score."""
        query, choices, caveats = self.query, self.selection.choices, []
        if not query.select or not self.selection.free:
            return []
        name, runs = query.select, self.experiment.runs
        if shows_scores and any(run.column(name) and run.column(name) in map(run.column, self.metrics) for run in runs):
            caveats.append(f"{query.label(name)} is both selected on and shown, so it is optimistic.")
        if count := sum(len(choice.passed_over) for choice in choices):
            caveats.append(f"Selection passed over {counted(count, 'point')} that {_be(count)} incomplete or NaN.")
        if rivals := [choice.outdone_by for choice in choices if choice.outdone_by]:
            score, axes = rivals[0].score, [*self.selection.free, *self.row_axes, *self.column_axes, DATASET]
            shared = [axis for axis in dict.fromkeys(axes) if not differing(rivals[0].measurements, [axis])]
            caveats.append(
                f"{len(rivals):,} of those {_be(len(rivals))} better so far: "
                f"{spell_place(rivals[0].measurements[0], shared)} has {query.label(name)} {score.mean:.6g} "
                f"from {score.n:,} of {counted(score.n_planned, 'job')}."
            )
        scored = [choice for choice in choices if choice.chosen.score.number is not None]
        if count := sum(choice.chosen.score.number is None and choice.is_tied for choice in choices):
            caveats.append(
                f"For {counted(count, 'choice')} no point has a {query.label(name)} to go by, and the first is shown."
            )
        if count := sum(choice.is_tied for choice in scored):
            caveats.append(f"For {counted(count, 'choice')} the best points tie, and the first of them is shown.")
        if count := sum(not choice.chosen.is_complete for choice in scored):
            caveats.append(f"For {counted(count, 'choice')} no point was complete, and the best so far is shown.")
        if not all(choice.is_level for choice in choices):
            caveats.append("Some points were compared on more seeds than others.")
        return caveats

    def remarks(self) -> list[str]:
        """For the user who asked, and not for her readers."""
        count = self.experiment.repeats
        repeats = f"Left out {counted(count, 'job')} that another run has too. Of each, the newest success counts."
        return [*self.experiment.remarks, *([repeats] if count else [])]


def pivot(runs: Mapping[str, Run], query: Query) -> Pivot:
    """`runs` go by the names to show. Datasets that are neither rows nor columns are averaged."""
    experiment = Experiment(runs, query)
    return arrange(experiment, *named_axes(experiment))


def named_axes(experiment: Experiment) -> tuple[list[Axis], list[Axis]]:
    """The query's rows and columns."""
    query = experiment.query
    rows, columns = (list(map(experiment.vocabulary.axis, names)) for names in (query.rows, query.columns))
    axes = [*rows, *columns]
    if SEED in axes:
        raise BadInput("Seeds are averaged. For one by itself, use --where seed=VALUE; results.csv lists them all.")
    if twice := [axis.name for axis in axes if axes.count(axis) > 1]:
        raise BadInput(f"{twice[0]} is given twice to {query.axis_options}. Name it once.")
    return rows, columns


def arrange(experiment: Experiment, rows: Sequence[Axis], columns: Sequence[Axis]) -> Pivot:
    query, axes = experiment.query, [*rows, *columns]
    rivals = [axis for axis in (columns if _is_transposed(rows) else rows) if axis != DATASET]
    selection = select(experiment, axes, [*axes, DATASET] if query.select_on == "cell" else rivals)
    has_average = query.average and DATASET in axes and len(experiment.datasets()) > 1

    def headings(each: Measurement, *, as_average: bool = False) -> tuple[Heading, Heading]:
        row, column = (
            Heading.of(AVERAGE if as_average and axis == DATASET else each.value(axis) for axis in side)
            for side in (rows, columns)
        )
        return row, column

    places: dict[tuple[Key, Key], tuple[Heading, Heading]] = {}
    members: dict[tuple[Key, Key], list[Measurement]] = defaultdict(list)
    chosen = set(selection.measurements)
    for as_average in (False, True) if has_average else (False,):
        for each in experiment.measurements:  # all of them, so that the order does not depend on what was chosen
            row, column = headings(each, as_average=as_average)
            places.setdefault((row.key, column.key), (row, column))
            if each in chosen and (each.row.dataset or not as_average):
                members[row.key, column.key].append(each)

    def entry(row: Heading, column: Heading) -> Entry:
        own, is_single = members[row.key, column.key], DATASET in axes and not (row.is_average or column.is_average)
        cells = {
            name: own[0].cell(name) if is_single else experiment.over_datasets(own, name) for name in experiment.metrics
        }
        return Entry(row, column, {name: cell for name, cell in cells.items() if cell}, own)

    row_list = _ordered(experiment, rows, (row for row, _ in places.values()))
    column_list = _ordered(experiment, columns, (column for _, column in places.values()))
    row_ranks, column_ranks = ({each.key: rank for rank, each in enumerate(side)} for side in (row_list, column_list))
    filled = sorted(members, key=lambda key: (row_ranks[key[0]], column_ranks[key[1]]))
    entries = {key: entry(*places[key]) for key in filled}
    return Pivot(experiment, rows, columns, row_list, column_list, entries, selection)


def check_labels(experiment: Experiment, names: Iterable[str]) -> None:
    """Refuse a name to rename or to order by that stands nowhere in the runs."""
    vocabulary = experiment.vocabulary
    if names := list(names):
        axes = [*vocabulary.params, DATASET, RUN]
        known = [*(axis.name for axis in axes), str(AVERAGE), *experiment.metrics]
        known += [column.label for run in experiment.runs for column in run.summary.columns]
        known += [str(value) for axis in axes for value in vocabulary.values(axis).values()]
        if stray := [name for name in names if name not in known]:
            raise unknown("value, parameter or metric {}", stray[0], known)


def _ordered(experiment: Experiment, axes: Sequence[Axis], headings: Iterable[Heading]) -> list[Heading]:
    """As in the configs, but for the values that the query puts first. An average follows its datasets."""
    found, order = list({each.key: each for each in headings}.values()), list(experiment.query.order)
    if not order and (len(axes) < 2 or not any(each.is_average for each in found)):
        return found
    ranks: list[dict[Hashable, int]] = [{} for _ in axes]
    for heading in found:
        for seen, key, value in zip(ranks, heading.key, heading.values, strict=True):
            seen.setdefault(key, order.index(str(value)) if str(value) in order else len(order) + len(seen))
    return sorted(found, key=lambda each: [seen[key] for seen, key in zip(ranks, each.key, strict=True)])


def _is_transposed(rows: Sequence[Axis]) -> bool:
    return list(rows) == [DATASET]


def _be(count: int) -> str:
    return "is" if count == 1 else "are"
