"""Testing a table's entries against a baseline, or two methods against each other."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from labq.errors import BadInput
from labq.model.values import Value
from results.analysis.aggregate import Cell, identity
from results.analysis.filtering import DATASET, RUN, Axis
from results.analysis.measurements import Experiment
from results.analysis.merging import Run
from results.analysis.pivot import Entry, Pivot, arrange
from results.analysis.query import Condition, Query, unknown
from results.analysis.statistics import Difference, difference, holm

_NO_CELL = Cell(None, None, 0, 0)


@dataclass(frozen=True)
class Contrast:
    """An entry less its baseline, in one metric. A side that never ran there is None."""

    entry: Entry | None
    baseline: Entry | None
    metric: str
    result: Difference

    @property
    def dataset(self) -> Value | None:
        entry = self.entry or self.baseline
        return entry.value(DATASET) if entry else None


def find_baseline(experiment: Experiment, text: str, axes: Sequence[Axis]) -> tuple[Axis, Value]:
    """What `erm` or `method=erm` means, among `axes`."""
    vocabulary, given = experiment.vocabulary, text
    if "=" in text and not any(vocabulary.find(axis, text) for axis in axes):
        name, _, text = text.partition("=")
        if vocabulary.axis(name) not in axes:
            raise BadInput(f"--against {given} needs {name} in {experiment.query.axis_options}.")
        axes = [vocabulary.axis(name)]
    found = [(axis, vocabulary.values(axis)[key]) for axis in axes for key in vocabulary.find(axis, text)]
    values = ((axis, value) for axis in axes for value in vocabulary.values(axis).values())
    found = found or [(axis, value) for axis, value in values if experiment.query.label(value) == text]
    if not found:
        known = (str(value) for axis in axes for value in vocabulary.values(axis).values())
        raise unknown("row or column {} to test against", text, known)
    if len(found) > 1:
        meanings = " or ".join(f"{vocabulary.name(axis)}={value}" for axis, value in found)
        raise BadInput(f"--against {given} could be {meanings}. Write one of those.")
    return found[0]


def against(table: Pivot, axis: Axis, value: Value, *, paired: bool) -> list[Contrast]:
    """Each entry less the one that has `value` and stands in the same place otherwise, corrected together."""
    keys = [(*key[0], *key[1]) for key in table.entries]
    axes = [*table.row_axes, *table.column_axes]
    index = axes.index(axis)
    baselines = {
        key: each for key, each in zip(keys, table.entries.values(), strict=True) if key[index] == identity(value)
    }
    if not baselines:
        raise BadInput(f"The conditions leave no job with {axis.name}={value} to test against.")
    # A baseline that lacks a parameter, as `alpha` of another method, stands for all its values, unless there
    # is one that has the very value. None stands for another dataset.
    found = (tuple(bool(part) or each == DATASET for part, each in zip(key, axes, strict=True)) for key in baselines)
    shapes = sorted(dict.fromkeys(found), key=sum, reverse=True)

    def baseline_of(key: Sequence[Hashable]) -> Entry | None:
        key = [*key[:index], identity(value), *key[index + 1 :]]
        wanted = (tuple(part if has else None for part, has in zip(key, shape, strict=True)) for shape in shapes)
        return next(filter(None, map(baselines.get, wanted)), None)

    pairs = [
        (each, baseline_of(key)) for key, each in zip(keys, table.entries.values(), strict=True) if key not in baselines
    ]
    return _contrasts([(*pair, name) for pair in pairs for name in table.metrics if name in pair[0].cells], paired)


def head_to_head(
    runs: Mapping[str, Run], query: Query, sides: Sequence[Sequence[Condition]], *, paired: bool
) -> tuple[list[Pivot], list[Contrast]]:
    """The first side less the second, on each dataset. Each side selects among its own points."""
    tables = []
    for side in sides:
        experiment = Experiment(runs, replace(query, where=[*query.where, *side], average=False))
        tables.append(arrange(experiment, [], [DATASET]))
    jobs = [{(s.run, s.job.name) for each in table.experiment.measurements for s in each.sources} for table in tables]
    if jobs[0] & jobs[1]:
        raise BadInput("The two sides have jobs in common. Give each another value of one parameter, or another run.")
    found = [{entry.column.key: entry for entry in table.entries.values()} for table in tables]
    names = dict.fromkeys(name for table in tables for name in table.metrics)
    triples = [(found[0].get(key), found[1].get(key), name) for name in names for key in {**found[0], **found[1]}]
    return tables, _contrasts(triples, paired)


def rival_axes(experiment: Experiment) -> list[Axis]:
    """Those on which a baseline can lie, where the user has named no rows."""
    return [*experiment.vocabulary.params, RUN]


def _contrasts(triples: Sequence[tuple[Entry | None, Entry | None, str]], paired: bool) -> list[Contrast]:
    def cell(entry: Entry | None, name: str) -> Cell:
        return entry.cells.get(name, _NO_CELL) if entry else _NO_CELL

    results = holm([difference(cell(one, name), cell(other, name), paired=paired) for one, other, name in triples])
    return [Contrast(*triple, result) for triple, result in zip(triples, results, strict=True)]
