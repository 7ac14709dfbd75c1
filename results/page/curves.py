"""Which jobs' series make a line together, and which points are drawn before anybody has chosen."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from itertools import islice

from labq.model.codec import Json
from labq.model.spec import Job
from labq.model.states import State
from labq.model.text import shorten
from results.analysis.aggregate import identity
from results.analysis.metrics import RunMetrics, direction
from results.page.ranking import Entry, Ranking, spell
from results.view import RunView

MAX_BEST = 5
MAX_RUNNING = 2


def featured(view: RunView, ranking: Ranking, best: int = MAX_BEST) -> list[Entry]:
    """The best few points, and some that are running."""
    started = (entry for entry in ranking.entries if any(view.result(job).attempts for job in entry.point.jobs))
    first = list(islice(started, best))
    running = (entry for entry in started if State.RUNNING in ranking.states(entry))
    return [*first, *islice(running, MAX_RUNNING)]


def seed_groups(jobs: Iterable[Job]) -> list[list[Job]]:
    """Of a point's jobs, those that differ only in their seed."""
    groups: dict[Hashable, list[Job]] = {}
    for job in jobs:
        groups.setdefault((job.stage, identity(job.dataset)), []).append(job)
    return list(groups.values())


def line_about(view: RunView, point: str, jobs: Sequence[Job], name: str, *, is_mean: bool) -> Json:
    """What a line is of. Lines that agree in `name` and `where` share a chart."""
    where = (shorten(jobs[0].stage, 80) if len(view.plan.stages) > 1 else "", spell(jobs[0].dataset, 80))
    return {
        "point": point,
        "job": None if is_mean else jobs[0].name,
        "seed": None if is_mean else spell(jobs[0].seed, 24),
        "name": name,
        "where": ", ".join(filter(None, where)),
        "planned": len(jobs),
    }


def in_order(ranking: Ranking, names: Iterable[str]) -> dict[str, bool | None]:
    """The table's metrics first. With each name, whether more of it is better."""
    order = {label: index for index, label in enumerate(ranking.labels)}
    runs = [RunMetrics(ranking.plan, ranking.summary)]
    ordered = sorted(dict.fromkeys(names), key=lambda name: order.get(name, len(order)))
    return {name: direction(name, runs, {}, by_kin=True) for name in ordered}
