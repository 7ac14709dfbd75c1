"""A look at a live run that takes no longer for a million jobs than for ten."""

from __future__ import annotations

from typing import Any

from broker.connection import reaching
from broker.ledger import Ledger, Standing
from labq.states import State
from results.rundir import RunDir
from results.view import RunView

_LATEST_CHANGES = 400
_MOST_FAILURES = 10


def glance(run: RunDir, ledger: Ledger, standing: Standing) -> RunView | None:
    """A view whose only jobs are those that run, are next, or failed lately. It is not to be refreshed."""
    view = RunView(run, ledger)
    if not (entry := ledger.entry(view.id)):
        return None
    with reaching(ledger.url):
        leases: Any = ledger.redis.zrange("labq:leases", 0, -1)
        changes: Any = ledger.redis.llen(f"labq:run:{view.id}:changes")
    moved = ledger.changes(view.id, max(0, changes - _LATEST_CHANGES))[1]
    failed = [name for name, outcome in moved.items() if outcome.state is State.FAILED][-_MOST_FAILURES:]
    under_way = sorted({lease.split("/")[1] for lease in leases if lease.startswith(f"{view.id}/")})
    view.plan, view.standing = entry.plan, standing
    for name in dict.fromkeys([*under_way, *failed]):
        if (job := ledger.job(view.id, name)) and (outcome := ledger.outcome(view.id, name)):
            view.jobs.append(job)
            view.outcomes[name] = outcome
    view.jobs.sort(key=lambda job: view.outcome(job).state is not State.RUNNING)
    return view
