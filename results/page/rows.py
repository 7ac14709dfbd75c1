"""A run's points and jobs as compact rows, which assets/model.js reads. They are those of the two CSV files."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from labq.model.codec import Json
from labq.model.spec import Job
from labq.model.states import State
from labq.model.text import shorten
from labq.model.values import Value
from results.analysis.aggregate import Row, identity
from results.counts import count_states
from results.figures.styles import name_of, share_out
from results.page.charts import is_drawable
from results.page.encoding import encode
from results.page.labels import told_apart
from results.page.ranking import Entry, Figure, Ranking
from results.page.timeline import spell_place
from results.tables.markup import MIXED
from results.view import RunView

MAX_PARAMS = 40

_BEST_FIRST = 100  # where not all points fit, so many of the best come before those with failures
_TEXT_CHARS = 300
_WHOLE_CHARS = 60  # a column with no longer value is shown whole


class MeanRow(NamedTuple):
    """One of summary.csv. Numbers that stand for text, here and below, are places in `values` or `texts`."""

    dataset: int | None
    figures: list[Figure]
    n: int
    n_planned: int


class PointRow(NamedTuple):
    id: str
    rank: int | None
    style: int  # as in the run's figures
    params: list[int | None]
    states: dict[State, int]
    means: list[MeanRow]  # the last is the one that ranks it


class JobRow(NamedTuple):
    """One of results.csv."""

    name: str
    point: int
    state: State
    stage: int
    dataset: int | None
    seed: int | None
    figures: list[tuple[float | None, str] | None]
    seconds: float | None
    where: int
    cause: int
    attempts: int


class _Values:
    """The values of one column, each once."""

    def __init__(self) -> None:
        self.size = 0  # about so many bytes, encoded
        self._places: dict[Hashable, int] = {}
        self._values: list[Value] = []

    def place(self, value: Value | None) -> int | None:
        if value is None:
            return None
        if (key := identity(value)) not in self._places:
            self._places[key] = len(self._values)
            self._values.append(value)
            self.size += 2 * len(encode(str(value)[:_TEXT_CHARS])) + 25
        return self._places[key]

    def listed(self) -> list[tuple[str, str, float | None]]:
        """Each one's label, its text, and the number that it sorts by."""
        texts = list(map(str, self._values))
        is_short = all(len(text) <= _WHOLE_CHARS for text in texts)
        labels = told_apart(texts, _WHOLE_CHARS) if is_short else told_apart(texts)
        return [
            (labels[str(it)][:_TEXT_CHARS], shorten(str(it), _TEXT_CHARS), it.data if is_drawable(it.data) else None)
            for it in self._values
        ]


class Rows:
    def __init__(self, view: RunView, ranking: Ranking) -> None:
        self._view, self._ranking, self._mixing = view, ranking, view.mixing()
        self._params = {name: _Values() for name in ranking.varied[:MAX_PARAMS]}
        self._datasets, self._seeds = _Values(), _Values()
        self._texts: dict[str, int] = {}
        self._size = 0
        by_label = {column.label: column for column in ranking.summary.columns}
        self._columns = [by_label.get(label) for label in ranking.labels]
        self._styles = share_out(self._line_name(point.params) for point in ranking.summary.points)

    def table(self, budget_bytes: int) -> Json:
        """As many as fit: the best points, those with failures, and the rest by rank. Failed jobs come first too."""
        view, ranking = self._view, self._ranking
        failed = {name for name, outcome in view.outcomes.items() if outcome.state is State.FAILED}
        entries = list(enumerate(ranking.entries))
        entries.sort(
            key=lambda pair: pair[0] >= _BEST_FIRST and failed.isdisjoint(job.name for job in pair[1].point.jobs)
        )
        kept: dict[int, PointRow] = {}
        for order, entry in entries:
            if not self._fits(row := self._point(entry), budget_bytes // 2):
                break
            kept[order] = row
        orders = sorted(kept)
        wanted = [(at, job) for at, order in enumerate(orders) for job in ranking.entries[order].point.jobs]
        jobs: dict[int, JobRow] = {}
        for order, (at, job) in sorted(enumerate(wanted), key=lambda pair: pair[1][1].name not in failed):
            if not self._fits(own := self._job(job, at), budget_bytes):
                break
            jobs[order] = own
        names, metrics = told_apart(self._params), told_apart(ranking.labels)
        return {
            "params": [(shorten(name, 200), names[name], values.listed()) for name, values in self._params.items()],
            "datasets": self._datasets.listed(),
            "seeds": self._seeds.listed(),
            "texts": list(self._texts),
            "metrics": [(shorten(label, 200), metrics[label]) for label in ranking.labels],
            "is_ranked": ranking.goal is not None and len(ranking.entries) > 1,
            "is_averaged": ranking.is_averaged,
            "points": [kept[order] for order in orders],
            "jobs": [jobs[order] for order in sorted(jobs)],
            "omitted": {"points": len(ranking.entries) - len(kept), "jobs": len(view.jobs) - len(jobs)},
        }

    def _fits(self, row: PointRow | JobRow, budget_bytes: int) -> bool:
        self._size += len(encode(row))
        columns = (*self._params.values(), self._datasets, self._seeds)
        return self._size + sum(each.size for each in columns) <= budget_bytes

    def _line_name(self, params: dict[str, Value]) -> str:
        return name_of(map(params.get, self._ranking.varied))

    def _point(self, entry: Entry) -> PointRow:
        point = entry.point
        params = [values.place(point.params.get(name)) for name, values in self._params.items()]
        means = [self._mean(row, point.jobs_of(row) if self._mixing else ()) for row in point.rows]
        states = dict(count_states(point.jobs, self._view.outcomes))
        return PointRow(entry.id, entry.rank, self._styles[self._line_name(point.params)], params, states, means)

    def _mean(self, row: Row, jobs: Sequence[Job]) -> MeanRow:
        figures = [self._ranking.figure(label, row.cells.get(label)) for label in self._ranking.labels]
        if jobs and self._mixing.among(jobs):
            figures = [it if it.key is None else it._replace(aside=it.aside + MIXED) for it in figures]
        return MeanRow(self._datasets.place(row.dataset), figures, row.n, row.n_planned)

    def _job(self, job: Job, point: int) -> JobRow:
        now, metrics = self._view.outcome(job), self._view.result(job).metrics
        figures = [
            self._ranking.spelt(it.label, metrics[it.name])[:2]
            if it and it.stage == job.stage and it.name in metrics
            else None
            for it in self._columns
        ]
        return JobRow(
            job.name,
            point,
            now.state,
            self._text(job.stage),
            self._datasets.place(job.dataset),
            self._seeds.place(job.seed),
            figures,
            now.seconds and round(now.seconds, 3),
            self._text(spell_place(now)),
            self._text(now.cause or ""),
            now.attempts,
        )

    def _text(self, text: str) -> int:
        if text not in self._texts and (text := shorten(text, _TEXT_CHARS)) not in self._texts:
            self._texts[text] = len(self._texts)
            self._size += len(encode(text))
        return self._texts[text]
