"""The cards with their holders, as `labq workers` has them, and the runs whose jobs wait."""

from __future__ import annotations

from broker import cluster
from broker.hosts import Turns
from broker.ledger import Ledger
from broker.records import RunEntry
from broker.remote import waking
from labq.errors import LabqError
from labq.model.codec import Json, from_plain
from labq.model.states import State
from labq.model.text import counted
from producers.commands.ui.shelf import Shelf, key_of
from producers.commands.workers import survey
from producers.following import glance, why_waiting
from producers.terminal.people import turns_rows
from results.rundir import RunDir


def machines(shelf: Shelf, _: object) -> Json:
    ledger = shelf.broker.ledger()
    workers = survey(ledger) if ledger else []
    for worker in workers:
        people = from_plain(Turns, worker["turns"]).people if worker["turns"] else []
        worker["turns"] = turns_rows(people) if people[1:] else None
    if cluster.is_local():
        idle = "The local cluster starts one with the first job."
    else:
        idle = f"Start one for {cluster.name()} with `celery -A workers worker -Q gpu`."
    runs = list(filter(None, (_open_run(ledger, entry) for entry in ledger.open_entries()))) if ledger else []
    return {"workers": workers, "runs": runs, "absent": list(waking.absences(None).values()), "idle": idle}


def _open_run(ledger: Ledger, entry: RunEntry) -> Json | None:
    if not (progress := ledger.progress(entry.id)) or progress.phase.is_over:
        return None
    run, counts = RunDir(entry.dir), progress.counts
    waiting, reasons = counts[State.WAITING] + counts[State.QUEUED], []
    if progress.paused_by:
        reasons = [f"paused by {progress.paused_by}"]
    elif progress.limit and counts[State.RUNNING] >= progress.limit:
        reasons = [f"limited to {counted(progress.limit, 'job')} at once"]
    elif waiting:
        try:
            view = glance(run, ledger, progress)
            reasons = list(dict.fromkeys(why_waiting(view).values())) if view else []
        except (LabqError, OSError):
            reasons = ["its run directory cannot be read from here"]
    usual = "the cards or slots that it can use are busy" if counts[State.QUEUED] else "for the jobs before them"
    return {
        "key": key_of(run),
        "title": run.path.name,
        "owner": entry.owner,
        "running": counts[State.RUNNING],
        "waiting": waiting,
        "why": "; ".join(reasons) or usual,
    }
