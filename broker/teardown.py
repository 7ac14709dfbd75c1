"""`labq down`: stopping what was started on demand, in an order that leaves every run finished and resumable."""

from __future__ import annotations

import signal
from collections.abc import Callable

from broker import cluster, local, ondemand
from broker.connection import LedgerInUse
from broker.keeper import other_clients
from broker.ledger import Ledger
from broker.remote import membership

_TIMEOUT_S = 30


def take_down(say: Callable[[str], None]) -> None:
    if not cluster.is_local():
        say("Stopped this host's on-demand consumer." if _stop(ondemand.consumer()) else "Nothing was started here.")
        return
    if not (ledger := cluster.connect_if_used()):
        membership.stop_all(None, say)
        say("The local cluster is not running.")
        return
    try:
        ledger.hosts()
    except LedgerInUse:  # stopping the earlier release's daemons is how its runs pass to this one, so none is cancelled
        for process in (ondemand.keeper(), ondemand.worker(), ondemand.consumer()):
            _stop(process)
        if ledger.hosts() or ledger.open_runs():
            ondemand.keeper().ensure()
            say("Stopped the daemons of the earlier release. Its open runs go on with this one's.")
            return
    if not cluster.standing_workers(ledger):
        _end_runs(ledger, say)
    _stop(ondemand.keeper())  # first, as it starts the others again
    try:
        _stop(ondemand.worker())
        membership.stop_all(ledger, say)
        if not cluster.standing_workers(ledger) or not ledger.open_runs():
            _stop(ondemand.consumer())
        ondemand.wait_until(lambda: not other_clients(ledger), 2)  # a producer may still be printing its table
        with local.lock():
            if not other_clients(ledger):
                local.stop_redis(forget=not ledger.open_runs())
    finally:
        if local.is_up():
            ondemand.keeper().ensure()
    say("Redis stays, since a worker, Flower or a command is attached." if local.is_up() else "Stopped.")


def _end_runs(ledger: Ledger, say: Callable[[str], None]) -> None:
    entries = ledger.open_entries()
    for entry in entries:
        if ledger.cancel_run(entry.id, "`labq down` stopped the cluster"):
            say(f"Cancelled {entry.dir}; `labq resume` goes on with it.")

    def have_finished() -> bool:
        return all(not (progress := ledger.progress(entry.id)) or progress.phase.is_over for entry in entries)

    grace_s = max((entry.plan.policy.grace_s for entry in entries), default=0)
    ondemand.wait_until(have_finished, grace_s + ledger.lease_s + _TIMEOUT_S)


def _stop(daemon: ondemand.Process) -> bool:
    """Says whether it was running."""
    was_running = daemon.pid() is not None
    if not daemon.stop(_TIMEOUT_S):
        daemon.stop(_TIMEOUT_S, signal.SIGKILL)
    return was_running
