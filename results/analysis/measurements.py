"""Jobs averaged over their seeds: one measurement for each point and dataset, whichever run it is from."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from labq.errors import BadInput
from labq.model.spec import Plan
from labq.model.text import shorten
from labq.model.values import Value
from results.analysis.aggregate import AVERAGE, Cell, Point, Row, average, harmonic_cell, identity, summarize
from results.analysis.display import main_metrics, split_params
from results.analysis.filtering import DATASET, RUN, Axis, Filter, Vocabulary
from results.analysis.merging import Batch, Run, Source, aligned, batches_of, merge
from results.analysis.metrics import RunMetrics, direction
from results.analysis.query import Query, unknown


@dataclass(frozen=True, slots=True, eq=False)
class Measurement:
    run: Value
    metrics: RunMetrics
    point: Point
    row: Row
    sources: list[Source]  # its jobs, of every stage and seed

    @property
    def params(self) -> dict[str, Value]:
        return self.point.params

    @property
    def plan(self) -> Plan:
        return self.metrics.plan

    def value(self, axis: Axis) -> Value | None:
        return self.params.get(axis.name) if axis.is_param else self.run if axis == RUN else self.row.dataset

    def key(self, axes: Iterable[Axis]) -> tuple[Hashable, ...]:
        return tuple(identity(self.value(axis)) for axis in axes)

    def cell(self, name: str) -> Cell | None:
        column = self.metrics.column(name)
        return self.row.cells.get(column.label) if column else None

    def score(self, name: str) -> Cell | None:
        """As `cell`, but the whole point's where the metric's stage runs on other datasets."""
        column = self.metrics.column(name)
        return (self.cell(name) or self.point.cell(column.label)) if column else None

    def sources_of(self, name: str) -> list[Source]:
        """The jobs that give a metric, one for each seed."""
        column = self.metrics.column(name)
        return [source for source in self.sources if column and column.stage in (None, source.job.stage)]


class Experiment:
    """The measurements that a query is about.

    With `by_run`, runs are not merged, as where they are rows or columns. With `is_plain`, neither are their
    parameters aligned.
    """

    def __init__(self, runs: Mapping[str, Run], query: Query, *, is_plain: bool = False, by_run: bool = False) -> None:
        self.query, self._is_plain = query, is_plain
        batches = batches_of(runs) if is_plain else aligned(batches_of(runs))
        self.vocabulary = Vocabulary(batches)
        wanted = Filter(self.vocabulary, query.where)
        batches, self.repeats = wanted.jobs(batches), 0  # the jobs left out, since another run has them too
        if not (is_plain or by_run) and RUN not in map(self.vocabulary.axis, (*query.rows, *query.columns)):
            batches, self.repeats = merge(batches)
        self.remarks = wanted.remarks
        self.runs: list[RunMetrics] = []
        every = [each for batch in batches for each in self._measure(batch)]
        self.measurements = [each for each in every if wanted.has_dataset(each.row.dataset)]
        self.metrics = self._shown()
        self._datasets: dict[str, list[Hashable]] = {}
        if not is_plain:
            parts = [part for run in self.runs for name in self.metrics for part in run.parts(name)]
            used = {dataset for name in (*self.metrics, *parts) for dataset in self.datasets_of(name)}
            kept = [each for each in self.measurements if identity(each.row.dataset) in used]
            self.measurements = kept or self.measurements

    def maximizes(self, name: str) -> bool | None:
        return direction(name, self.runs, self.query.maximize, by_kin=not self._is_plain)

    def varied(self) -> list[Axis]:
        """What it takes to tell the points apart: the parameters that differ, after the run if they do not suffice."""
        axes = list(map(Axis, split_params([each.params for each in self.measurements])[0]))
        is_enough = len({each.key([*axes, DATASET]) for each in self.measurements}) == len(self.measurements)
        return axes if is_enough else [RUN, *axes]

    def datasets(self) -> list[Value]:
        named = (each.row.dataset for each in self.measurements if each.row.dataset)
        return list({identity(dataset): dataset for dataset in named}.values())

    def datasets_of(self, name: str) -> list[Hashable]:
        """Those on which any point has the metric. An average is over all, so that a point with fewer cannot win."""
        if name not in self._datasets:
            found = dict.fromkeys(identity(each.row.dataset) for each in self.measurements if each.cell(name))
            self._datasets[name] = [dataset for dataset in found if dataset] or list(found)
        return self._datasets[name]

    def over_datasets(self, measurements: Sequence[Measurement], name: str) -> Cell | None:
        """The average of measurements on different datasets."""
        if parts := measurements[0].metrics.parts(name):
            found = [cell for part in parts if (cell := self.over_datasets(measurements, part))]
            return harmonic_cell(found) if len(found) == len(parts) else None
        cells = {identity(each.row.dataset): cell for each in measurements if (cell := each.cell(name))}
        if not cells.keys() & self.datasets_of(name):
            # No number where its run has the metric, and no cell at all where it has not.
            return average([]) if any(each.score(name) for each in measurements) else None
        return average([cells.get(dataset) for dataset in self.datasets_of(name)])

    def _measure(self, batch: Batch) -> list[Measurement]:
        # A job that came from another run may have the name of one of this run's.
        jobs = [
            each.job if each.run == batch.name else replace(each.job, name=f"{each.run}/{each.job.name}")
            for each in batch.sources
        ]
        sources = {job.name: source for job, source in zip(jobs, batch.sources, strict=True)}
        summary = summarize(batch.plan, jobs, {name: source.outcome for name, source in sources.items()})
        self.runs.append(metrics := RunMetrics(batch.plan, summary))
        run, measurements = Value.of(batch.name), []
        for point in summary.points:
            own: dict[Hashable, list[Source]] = {}
            for job in point.jobs:
                own.setdefault(identity(job.dataset), []).append(sources[job.name])
            rows = (row for row in point.rows if row.dataset is not AVERAGE)
            measurements += [Measurement(run, metrics, point, row, own[identity(row.dataset)]) for row in rows]
        return measurements

    def _shown(self) -> list[str]:
        query = self.query
        main = (label for run in self.runs for label in main_metrics(run.summary))
        if not (shown := list(dict.fromkeys(query.metrics or main))):
            raise BadInput(
                "There are no numbers to report. Name some under `metrics` in the config, and resume the run."
            )
        results = [name for name in query.metrics if name not in query.logged]
        for name in (*results, *query.maximize, *filter(None, [query.select])):
            if not any(run.column(name) for run in self.runs):
                known = [each.label for run in self.runs for each in run.summary.columns]
                raise unknown("metric {}", name, [*known, *(query.logged if name in results else ())])
        return shown


def spell_place(measurement: Measurement, axes: Iterable[Axis]) -> str:
    """As `method=erm, dataset=wine`."""
    values = ((axis.name, measurement.value(axis)) for axis in axes)
    return ", ".join(f"{shorten(name, 40)}={shorten(str(value), 40)}" for name, value in values if value)


def differing(measurements: Sequence[Measurement], axes: Iterable[Axis]) -> list[Axis]:
    return [axis for axis in axes if len({identity(each.value(axis)) for each in measurements}) > 1]
