"""Making a run's digest: the consumer does with each table, and a listing for a run that has none that fits."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from broker import cluster, local
from broker.ledger import Ledger
from labq.errors import NoBroker
from labq.model.spec import Job, Plan
from labq.model.states import State
from results.analysis.aggregate import Summary, summarize
from results.catalog.digest import MAX_VALUES, Best, Digest
from results.counts import verdict_of
from results.notices import mixed_code
from results.rundir import RunDir
from results.view import RunView


def digest_of(view: RunView, stamp: str, summary: Summary | None = None) -> Digest:
    plan, info, counts = view.plan, view.info, view.counts()
    params = values_of(plan, view.jobs)
    return Digest(
        stamp=stamp,
        id=info.id,
        name=info.name,
        user=info.user,
        created=info.created,
        dir=info.dir,
        project=plan.source,
        verdict=verdict_of(counts),
        counts={state.value: counts[state] for state in State},
        best=_best(view, summary or summarize(plan, view.jobs, view.results)),
        note=plan.note or "",
        tags=plan.tags or [],
        commands=[stage.command_text for stage in plan.stages.values()],
        params={name: values[:MAX_VALUES] for name, values in params.items()},
        cut=[name for name, values in params.items() if len(values) > MAX_VALUES],
        mixed=mixed_code(view),
    )


def digest_from_disk(run: RunDir, stamp: str) -> Digest:
    view = RunView(run, None)
    view.refresh()
    return digest_of(view, stamp)


def values_of(plan: Plan, jobs: Iterable[Job]) -> dict[str, list[str]]:
    values: dict[str, dict[str, None]] = defaultdict(dict)
    for job in jobs:
        for name, value in (*job.point.items(), ("seed", job.seed), ("dataset", job.dataset)):
            if value:
                values[name][str(value)] = None
    return {name: list(each) for name, each in values.items()} | {name: [str(it)] for name, it in plan.params.items()}


def open_runs() -> set[str]:
    """The ids of those that the broker is working on. A local one that is down is not started to be asked."""
    with suppress(NoBroker):
        if not cluster.is_local() or local.is_up():
            ledger = Ledger(local.url()) if cluster.is_local() else cluster.connect()
            return {id for id in ledger.open_runs() if (now := ledger.progress(id)) and not now.phase.is_over}
    return set()


def _best(view: RunView, summary: Summary) -> Best | None:
    """With no goal, only a run of one point has a score: its first metric."""
    only = summary.columns[0].label if len(summary.points) == 1 and summary.columns else None
    if not (metric := summary.goal.metric if summary.goal else only) or not summary.points:
        return None
    point = summary.ranked()[0]
    if not (cell := point.cell(metric)) or cell.number is None:
        return None
    swept = {name: str(value) for name, value in point.jobs[0].point.items()}
    return Best(metric, cell.number, swept, point.is_complete(metric), bool(view.mixing().among(point.jobs)))
