"""Looking at a submitted run: its status, its news until it ends, and why its jobs wait."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass

from broker import cluster, ondemand, settings
from broker.health import refusal_to_write
from broker.hosts import Host, obstacle, settle
from broker.ledger import Ledger
from broker.records import RunProgress, Silence
from broker.remote import waking
from labq.errors import MachineFault, NoBroker
from labq.files import exists_now
from labq.model.outcome import Outcome
from labq.model.spec import Policy, Resources
from labq.model.states import State
from labq.model.text import counted, spell_seconds
from producers.turns import why_in_line
from results.counts import verdict_of
from results.rundir import RunDir
from results.view import RunView

_UNHELD_S = 2.0  # how long a standing consumer gets to take a run
_UNATTENDED_S = 5.0  # and how long any gets, before a status says that none has
_LATEST_CHANGES = 400
_MOST_FAILURES = 10


@dataclass(frozen=True)
class Status:
    """How a run stood when it was asked. Its fields and `ok` are public; only labq makes one.

    `state` is running, succeeded, failed or cancelled; or interrupted, if the broker lost the run. A paused run has
    not ended, so its state is running.
    """

    state: str
    counts: dict[str, int]  # jobs by the name of their state, zeros included
    paused: bool = False
    limit: int | None = None  # of a live run: the most jobs that may run at once

    @property
    def ok(self) -> bool:
        return self.state == "succeeded"


def status_of(view: RunView) -> Status:
    counts = view.counts()
    if view.progress and not view.progress.phase.is_over:
        state = "running"
    elif view.run.finished.exists():
        state = verdict_of(counts)
    else:
        state = "running" if not view.progress and view.run.living_in(settings.lease_s()) else "interrupted"
    live = view.progress if state == "running" else None
    by_name = {state.value: counts[state] for state in State}
    return Status(state, by_name, bool(live and live.paused_by), live.limit if live else None)


def spell_state(state: str, progress: RunProgress | None, priority: str | None = None) -> str:
    """A run's state for people, with what holds it back or puts it first."""
    if state != "running" or not progress:
        return state
    parts = [f"paused by {progress.paused_by}" if progress.paused_by else state]
    if progress.limit:
        parts.append(f"limit {progress.limit:,}")
    if priority not in (None, Policy.priority):
        parts.append(f"{priority} priority")
    return ", ".join(parts)


def follow(view: RunView) -> Iterator[dict[str, Outcome] | NoBroker]:
    """Yield the jobs that moved, or the broker's absence, several times a second until the run has finished."""
    assert view.ledger
    began = held_at = time.monotonic()
    while True:
        try:
            yield view.refresh()
        except NoBroker as error:
            yield error
            if cluster.is_local():
                cluster.revive(view.ledger)
            time.sleep(0.5)
            continue
        except FileNotFoundError:
            raise MachineFault(f"{view.run.path} is gone. Was it deleted?") from None
        if has_finished(view):
            if exists_now(view.run.finished) or not view.progress:
                return
            raise MachineFault(f"The run ended, but {view.progress.remarks}. Mend that, then `labq resume` it.")
        if not view.progress:
            raise NoBroker(f"The broker has lost this run. Finished jobs are safe: `labq resume {view.run.path}`.")
        now = time.monotonic()
        if view.progress.held:
            held_at = now
        elif now - held_at > _UNHELD_S:
            with suppress(NoBroker):
                if (entry := view.ledger.entry(view.id)) and entry.is_mine:
                    ondemand.consumer().ensure()
            held_at = now
        time.sleep(0.02 if view.progress.done or now - began < 2 else 0.1)


def why_unattended(view: RunView, ledger: Ledger) -> str | None:
    """What to say of an open run that no consumer has taken, although one had the time."""
    progress = None if cluster.is_local() else ledger.progress(view.id)
    if not progress or progress.held or progress.age_s < _UNATTENDED_S:
        return None
    if progress.phase.is_over or not (entry := ledger.entry(view.id)):
        return None
    who = "you run" if entry.is_mine else f"{entry.opened_by.partition(':')[2]} runs"
    return f"No consumer serves it, so it gets no tables or mail until {who} `labq watch {view.run.number}`."


def silences_of(view: RunView) -> dict[str, Silence]:
    """By running job whose host by SSH is silent."""
    is_running = view.progress and view.progress.counts[State.RUNNING]
    return view.ledger.silences(view.id) if view.ledger and is_running else {}


def spell_silences(silences: Collection[Silence]) -> dict[str, str]:
    """A line for each host."""
    lines = {}
    for host in sorted({each.host for each in silences}):
        own = [each for each in silences if each.host == host]
        first = min(own, key=lambda each: each.left_s)
        lines[host] = (
            f"{host} has been silent for {spell_seconds(first.silent_s)}, with {counted(len(own), 'job')} running. "
            f"Unless it is back, {'that moves' if len(own) == 1 else 'they move'} in {spell_seconds(first.left_s)} "
            f"(host_timeout). If it is gone for good: labq host remove {host} --forget"
        )
    return lines


def has_finished(view: RunView) -> bool:
    return view.progress.phase.is_over if view.progress else view.run.finished.exists()


def glance(run: RunDir, ledger: Ledger, progress: RunProgress) -> RunView | None:
    """A view whose only jobs are those that run, are next, or failed lately. It is not to be refreshed.

    It takes no longer for a million jobs than for ten.
    """
    view = RunView(run, ledger)
    if not (entry := ledger.entry(view.id)):
        return None
    moved = ledger.latest_changes(view.id, _LATEST_CHANGES)
    failed = [name for name, outcome in moved.items() if outcome.state is State.FAILED][-_MOST_FAILURES:]
    view.plan, view.progress = entry.plan, progress
    for name in dict.fromkeys([*ledger.leased_jobs(view.id), *failed]):
        if (job := ledger.job(view.id, name)) and (outcome := ledger.outcome(view.id, name)):
            view.jobs.append(job)
            view.outcomes[name] = outcome
    view.jobs.sort(key=lambda job: view.outcome(job).state is not State.RUNNING)
    return view


def why_waiting(view: RunView, *, turns: bool = True) -> dict[str, str]:
    """For each stage with queued jobs that no live worker can start, the reason. A full broker holds up any stage.

    With `turns`, colleagues who have the cards are a reason too.
    """
    queued = {name for name, outcome in view.outcomes.items() if outcome.state is State.QUEUED}
    stages = {job.stage for job in view.jobs if job.name in queued} if queued else set()
    if not (view.progress and (ledger := view.ledger)) or view.progress.phase.is_over:
        return {}
    if refusal := refusal_to_write(ledger):
        text = str(refusal).rstrip(".")
        return dict.fromkeys(sorted(stages) or list(view.plan.stages)[:1], text[0].lower() + text[1:])
    if not stages:
        return {}
    queue, allowed = view.plan.policy.queue, view.plan.policy.hosts
    hosts = [host for host in ledger.hosts() if host.serves(queue, allowed)]
    refusals = ledger.refusals(view.id)
    # A host by SSH counts before its worker is up, unless that has failed.
    present = {host.ssh_name for host in hosts}
    hosts += [entry.offer for name, entry in waking.chosen(allowed).items() if name not in present]
    absences = waking.absences(allowed)
    refusals |= {host.id: absences[host.ssh_name] for host in hosts if host.ssh_name in absences and host.ssh_name}
    found = {name: _why(view.plan.stages[name].resources, queue, hosts, refusals, turns) for name in sorted(stages)}
    return {name: reason for name, reason in found.items() if reason}


def _why(request: Resources, queue: str, hosts: list[Host], refusals: dict[str, str], turns: bool) -> str | None:
    request = settle(request, hosts)
    if hosts and all(host.stopping and host.on_demand for host in hosts):
        return "the local worker is replaced when its running jobs have ended"
    if not (hosts := [host for host in hosts if not host.stopping]):
        return f"no worker serves queue {queue}; start one with `celery -A workers worker -Q {queue}`"
    reasons = [refusals.get(host.id) or obstacle(host, request) for host in hosts]
    if (able := reasons.count(None)) >= request.nodes:
        willing = [host for host, reason in zip(hosts, reasons, strict=True) if not reason]
        return why_in_line(request, willing) if turns else None
    if request.nodes > 1:
        reasons.insert(0, f"it needs {request.nodes} workers, and {able} can run it")
    distinct = list(dict.fromkeys(filter(None, reasons)))
    return "; ".join(distinct[:3]) + (f"; and {len(distinct) - 3} more such reasons" if len(distinct) > 3 else "")
