"""Telling a broken host, or a broken run, from jobs that merely fail (see docs/explanation/guarantees.md).

A worker on which job after job fails within seconds, in the same way, is barred from the run while one of those jobs is
tried elsewhere. If it works there, the rest follow and the bar stays. If not, the jobs were at fault.
The ledger hears of each bar that stays, and sets a worker with several aside for all runs.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from broker.ledger import Ledger
from labq.model.outcome import Outcome
from labq.model.spec import Job
from labq.model.states import State
from results.view import RunView

QUICK_S = 30.0  # importing torch and finding a card broken takes less
STRIKES = 3
STRIKES_IF_PROVEN = 8  # for a worker on which a job has succeeded, since a grid's bad points often come in a row
FIRST_FAILURES = 10  # that stop a run in which nothing has succeeded


class _WorkerStage(NamedTuple):
    worker: str
    stage: str


class _Verdict(Enum):
    OPEN = auto()  # too few failures, or no other worker to compare with
    SUSPECT = auto()  # barred until another worker, which is running a job, proves healthy
    ON_TRIAL = auto()  # barred while one of its failed jobs runs elsewhere
    BROKEN = auto()
    CLEARED = auto()


@dataclass
class _Streak:
    """Quick failures with one cause, in a row, on one worker."""

    host: str
    cause: str
    jobs: list[str] = field(default_factory=list)
    verdict: _Verdict = _Verdict.OPEN
    probe: tuple[str, int] = ("", 0)  # the job that is tried elsewhere, and its attempts before that


class Triage:
    """For one generation of a run. It keeps nothing that the outcomes cannot give again."""

    def __init__(self, view: RunView, ledger: Ledger) -> None:
        self.plan = view.plan
        self._view = view
        self._ledger = ledger
        self._jobs = {job.name: job for job in view.jobs}
        self._streaks: dict[_WorkerStage, _Streak] = {}
        self._proven: set[_WorkerStage] = set()
        self._causes: dict[tuple[str, str], set[str]] = defaultdict(set)  # stage and cause -> workers
        self._running: dict[str, tuple[_WorkerStage, float]] = {}  # by job, with when it was first seen
        self._skipping: set[str] = set()  # jobs for whose sake others were skipped
        self._first_failures: dict[str, Outcome] | None = {}  # None once a job succeeds or causes differ

    def step(self, moved: Mapping[str, Outcome]) -> bool:
        """Returns whether jobs were sent back to the queue."""
        if len(self._jobs) < len(self._view.jobs):  # a search has added some
            self._jobs = {job.name: job for job in self._view.jobs}
        progress = self._view.progress
        if not progress or progress.cancelled:
            return False
        for name, outcome in sorted(moved.items(), key=lambda item: item[1].started or 0):
            self._observe(self._jobs[name], outcome)
        revived = [job for where, streak in self._streaks.items() for job in self._judge(where, streak)]
        # A host that was given up for its silence may bring a success after all.
        mended = {name for name in self._skipping & moved.keys() if moved[name].state is State.SUCCEEDED}
        self._skipping -= mended
        revived += mended
        bars = {where.worker: why for where, streak in self._streaks.items() if (why := _explain(streak))}
        if bars != progress.bars:
            self._ledger.set_bars(self._view.id, progress.generation, bars)
        if revived:
            self._revive(set(revived))
        elif not progress.done and (cause := self._common_cause()):
            self._ledger.cancel_run(self._view.id, f"its first jobs all failed in the same way ({cause})")
        return bool(revived)

    def _observe(self, job: Job, outcome: Outcome) -> None:
        where = _WorkerStage(outcome.worker or "", job.stage)
        if outcome.state is State.RUNNING:
            self._running.setdefault(job.name, (where, time.monotonic()))
            return
        self._running.pop(job.name, None)
        if outcome.state is State.SKIPPED and job.after:
            self._skipping.add(job.after)
        streak = self._streaks.get(where)
        is_open = not streak or streak.verdict is _Verdict.OPEN
        if outcome.state.is_good:
            self._proven.add(where)
            self._first_failures = None
            if is_open:
                self._streaks.pop(where, None)
        elif outcome.state is State.FAILED and outcome.worker and (cause := outcome.cause):
            self._causes[job.stage, cause].add(outcome.worker)
            # What fails again after a resume does not count, or a run that begins with bad points would never go on.
            if self._first_failures is not None and outcome.attempts <= self.plan.policy.retries + 1:
                if any(each.cause != cause for each in self._first_failures.values()):
                    self._first_failures = None
                else:
                    self._first_failures[job.name] = outcome
            if outcome.seconds is None or outcome.seconds > QUICK_S or self.plan.stages[job.stage].resources.nodes > 1:
                return
            if not streak or (is_open and streak.cause != cause):
                streak = self._streaks[where] = _Streak(outcome.host or "a worker", cause)
            if streak.cause == cause:
                streak.jobs.append(job.name)

    def _judge(self, where: _WorkerStage, streak: _Streak) -> list[str]:
        """Move a streak to its next verdict. Returns the jobs to run again."""
        strikes = STRIKES_IF_PROVEN if where in self._proven else STRIKES
        if streak.verdict is _Verdict.CLEARED or (streak.verdict is _Verdict.OPEN and len(streak.jobs) < strikes):
            return []
        if streak.verdict is _Verdict.BROKEN:  # jobs that it had begun before the bar may still be failing
            moving, streak.jobs = streak.jobs, []
            return moving
        working, healthy = self._other_workers(where)
        if streak.verdict is _Verdict.ON_TRIAL:
            name, attempts = streak.probe
            outcome = self._view.outcomes[name]
            if outcome.attempts > attempts and (outcome.state.is_good or self._has_lasted(name, QUICK_S)):
                streak.verdict = _Verdict.BROKEN
                self._ledger.blame(where.worker, self._view.info.user, self.plan.source, streak.cause)
                with suppress(OSError):
                    self._view.run.note(_explain(streak) or "")
                return self._judge(where, streak)
            if (outcome.attempts > attempts and outcome.state.is_final) or not healthy:
                streak.verdict = _Verdict.CLEARED
        elif healthy & self._causes[where.stage, streak.cause]:
            streak.verdict = _Verdict.CLEARED
        elif healthy:
            name = streak.jobs.pop(0)
            streak.verdict, streak.probe = _Verdict.ON_TRIAL, (name, self._view.outcomes[name].attempts)
            return [name]
        else:
            streak.verdict = _Verdict.SUSPECT if working - self._causes[where.stage, streak.cause] else _Verdict.OPEN
        return []

    def _other_workers(self, where: _WorkerStage) -> tuple[set[str], set[str]]:
        """The other workers that run jobs of this stage, and those of them that have shown that they can."""
        running = {name: other.worker for name, (other, _) in self._running.items() if other.stage == where.stage}
        healthy = {worker for worker, stage in self._proven if stage == where.stage}
        healthy |= {worker for name, worker in running.items() if self._has_lasted(name, QUICK_S)}
        barred = {other.worker for other, streak in self._streaks.items() if _explain(streak)} | {where.worker}
        if healthy := healthy - barred:
            healthy &= {host.id for host in self._ledger.hosts() if not host.stopping}
        return set(running.values()) - barred, healthy

    def _has_lasted(self, name: str, seconds: float) -> bool:
        return name in self._running and time.monotonic() - self._running[name][1] > seconds

    def _revive(self, names: set[str]) -> None:
        again = []
        for job in self._view.jobs:
            outcome = self._view.outcome(job)
            is_failed = job.name in names and outcome.state is State.FAILED
            if is_failed or (job.after in names and outcome.state is State.SKIPPED):
                names.add(job.name)
                again.append((job, Outcome(attempts=outcome.attempts)))
        self._ledger.put_jobs(self._view.id, again)

    def _common_cause(self) -> str | None:
        """Why the whole run is broken, if it is."""
        failures = self._first_failures or {}
        if len(failures) < FIRST_FAILURES:
            return None
        failed_on = {outcome.worker for outcome in failures.values()}
        patience_s = 5 + 2 * max(outcome.seconds or 0 for outcome in failures.values())
        if any(
            where.worker not in failed_on or self._has_lasted(name, patience_s)
            for name, (where, _) in self._running.items()
        ):
            return None
        point = self._jobs[next(iter(failures))].point
        if all(self._jobs[name].point == point for name in failures) and self._view.jobs[-1].point != point:
            return None  # one bad point, with many seeds and datasets
        return next(iter(failures.values())).cause


def _explain(streak: _Streak) -> str | None:
    if streak.verdict is _Verdict.BROKEN:
        return f"{streak.host} gets no more of this run: jobs that work elsewhere fail there ({streak.cause})"
    if streak.verdict in (_Verdict.SUSPECT, _Verdict.ON_TRIAL):
        return f"{streak.host} is left out while another worker shows whether it is at fault ({streak.cause})"
    return None
