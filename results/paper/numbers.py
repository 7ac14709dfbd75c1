"""The numbers that a paper's text quotes, each as a LaTeX macro."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from labq.errors import BadInput
from results.analysis.aggregate import identity
from results.analysis.differences import find_baseline
from results.analysis.display import NumberStyle
from results.analysis.filtering import DATASET
from results.analysis.merging import Run
from results.analysis.pivot import Entry, Pivot, pivot
from results.analysis.query import Condition, Query, unknown
from results.analysis.statistics import Difference, difference, spread_of
from results.paper.evidence import Evidence
from results.tables.contrasts import spell_difference, spell_p
from results.tables.markup import escape_latex, latex_numbers
from results.tables.pivoted import TEST_COLUMNS, PaperTable, TableOptions

OF_A_CELL = ("mean", "mean_spread", "spread", "n")
OF_A_TEST = TEST_COLUMNS
MISSING = r"\textbf{??}"  # as LaTeX sets a reference that leads nowhere

# The commands of LaTeX's own that one might name a number after. \newcommand refuses these and all others.
_TAKEN = """
    alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi chi psi omega
    Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega min max sum prod log exp dim deg det inf sup lim arg Pr
    a b c d i j k l o r t u v H L O P S aa ae oe ss le ge ne pm mp lq rq to in it bf rm sc sf sl tt em
    abstract author begin bar box caption cite count date day document figure hat input item label large left
    line lower month number over par part ref relax right section skip small span table text time title today
    top value year
"""


@dataclass(frozen=True)
class Number:
    """One metric of one entry, with its baseline if it has one."""

    table: Pivot
    entry: Entry
    metric: str
    baseline: Evidence | None = None
    test: Difference | None = None

    def evidence(self, show: str) -> list[Evidence]:
        own = Evidence(self.table, [self.entry], [self.metric])
        return [own, self.baseline] if self.baseline and show in OF_A_TEST else [own]

    def is_in(self, table: PaperTable) -> bool:
        def jobs(entry: Entry) -> set[tuple[str, str]]:
            return {(each.run, each.job.name) for each in entry.sources}

        return jobs(self.entry) in map(jobs, table.pivot.entries.values())

    def spell(self, show: str, style: NumberStyle, spread: str) -> str | None:
        """As LaTeX. None if there is no such number."""
        cell = self.entry.cells[self.metric]
        if show in OF_A_TEST:
            if (number := getattr(self.test, show, None)) is None:
                return None
            is_p = show.startswith("p")
            return latex_numbers([spell_p(number) if is_p else spell_difference(number, style).removeprefix("+")])
        if show == "n":
            return str(len(cell.by_seed) if cell.by_seed else cell.n)
        if cell.mean is None:
            return None
        spelt = style.spell(cell.mean, spread_of(cell, spread))
        if show == "mean":
            return latex_numbers(spelt[:1])
        return latex_numbers(spelt[1:] if show == "spread" else spelt) if spelt[1:] else None

    def chosen(self, name: str) -> str:
        """A parameter of its point, as LaTeX."""
        axis = self.table.experiment.vocabulary.axis(name)
        if value := self.entry.value(axis):
            return escape_latex(self.table.query.label(value))
        if any(each.value(axis) for each in self.entry.measurements):
            raise BadInput(f"Each dataset has its own {name}. Name one under --where, or use --select-on average.")
        raise BadInput(f"Its jobs have no parameter {name}.")


def from_runs(runs: Mapping[str, Run], query: Query, options: TableOptions) -> Number:
    """The one point that the query leaves, averaged over its datasets."""
    table = pivot(runs, query)
    entry, metric = next(iter(table.entries.values())), _one_metric(table, query.metrics)
    _require(entry, metric)
    if options.against is None:
        return Number(table, entry, metric)
    vocabulary = table.experiment.vocabulary
    named = [(vocabulary.axis(each.name), each) for each in query.where]
    axis, value = find_baseline(table.experiment, options.against, [axis for axis, _ in named if axis != DATASET])
    if any(identity(each.value(axis)) == identity(value) for each in table.experiment.measurements):
        raise BadInput(f"It would be tested against itself. Name another {axis.name} under --where.")
    # A baseline need not have the method's own parameters, so the empty value passes too.
    where = [_or_lacking(each) if other.is_param else each for other, each in named if other != axis]
    name = next(each.name for other, each in named if other == axis)
    baseline = Evidence.of(pivot(runs, replace(query, where=[*where, Condition(name, [str(value)])], metrics=[metric])))
    _require(baseline.entries[0], metric)
    test = difference(entry.cells[metric], baseline.entries[0].cells[metric], paired=options.paired)
    return Number(table, entry, metric, baseline, test)


def from_table(source: PaperTable, where: Sequence[Condition], metrics: Sequence[str]) -> Number:
    """The cell whose row and column `where` names. With no dataset named, it is the average."""
    table = source.pivot
    metric, axes = _one_metric(table, metrics), [*table.row_axes, *table.column_axes]
    tests = [table.experiment.vocabulary.accepted(each) for each in where]
    if stray := [axis.name for axis, _ in tests if axis not in axes]:
        raise unknown("row or column {} in that table", stray[0], (axis.name for axis in axes))
    wants_average = DATASET not in dict(tests) and any(each.is_average for each in table.entries.values())
    found = [
        entry
        for entry in table.entries.values()
        if entry.is_average == wants_average
        and all(identity(table.place(entry)[axis]) in accepted for axis, accepted in tests)
    ]
    if len(found) != 1:
        names = " and ".join(axis.name for axis in axes)
        raise BadInput(f"It fits {len(found):,} cells of that table. Under --where, name the {names} of one.")
    _require(found[0], metric)
    for each in source.contrasts:
        if each.entry is found[0] and each.metric == metric and each.baseline:
            return Number(table, found[0], metric, Evidence(table, [each.baseline], [metric]), each.result)
    return Number(table, found[0], metric)


def check_macro_name(name: str) -> None:
    if not re.fullmatch("[A-Za-z]+", name):
        raise BadInput("a LaTeX command has only the letters a to z and A to Z. Write `topOne` for `top_1`.")
    if name.startswith("end") or name in _TAKEN.split():
        raise BadInput(f"LaTeX keeps \\{name} for itself. Choose another name, such as `my{name.title()}`.")


def macros(values: Mapping[str, str]) -> str:
    """numbers.tex. A box makes signs and words look the same in text and in a formula."""
    boxed = {name: text if re.fullmatch("[0-9.]+", text) else f"\\mbox{{{text}}}" for name, text in values.items()}
    return "".join(f"\\newcommand{{\\{name}}}{{{text}}}\n" for name, text in boxed.items())


def _one_metric(table: Pivot, asked: Sequence[str]) -> str:
    if len(names := asked or table.metrics) != 1:
        raise BadInput(f"A number has one metric. Name it with --metric: {' or '.join(names)}.")
    if names[0] not in table.metrics:
        raise unknown("metric {} in that table", names[0], table.metrics)
    return names[0]


def _require(entry: Entry, metric: str) -> None:
    if metric not in entry.cells:
        raise BadInput(f"None of its jobs has the metric {metric}.")


def _or_lacking(condition: Condition) -> Condition:
    values = condition.values
    if condition.is_negated:
        return condition
    return condition._replace(values=f"{values}," if isinstance(values, str) else [*values, ""])
