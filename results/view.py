"""A run as it stands: its plan from the run directory, and its outcomes from the ledger or, failing that, from disk."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from pathlib import Path

from broker.ledger import Ledger
from broker.records import RunProgress
from labq.errors import NoBroker
from labq.model.outcome import UNSTARTED, Cause, CauseCode, Outcome
from labq.model.paths import JobDir
from labq.model.spec import Job
from labq.model.states import State
from results.code import Code, RunCode
from results.code.mixing import Mixing
from results.counts import count_states
from results.earlier import Earlier, read_earlier
from results.rundir import RunDir


class RunView:
    def __init__(self, run: RunDir, ledger: Ledger | None) -> None:
        self.run = run
        self.ledger = None if run.original() else ledger
        self.info = run.read_info()
        self.id = self.info.id
        self.label = f"{self.info.user}-{run.path.name}"
        self.progress: RunProgress | None = None  # None when the ledger does not know the run
        self.outcomes: dict[str, Outcome] = {}
        self.jobs: list[Job] = []
        self._names: set[str] = set()
        self._earlier: dict[str, Outcome] = {}
        self._generation: str | None = None
        self._cursor = 0
        self._code: RunCode | None = None

    def refresh(self) -> dict[str, Outcome]:
        """Catch up, and return the jobs that moved."""
        try:
            return self._from_ledger(self.ledger) if self.ledger else self._from_disk()
        except NoBroker:
            if not self.run.finished.exists():
                raise
            return self._from_disk()

    @property
    def has_ended(self) -> bool:
        """No job runs or is still to run. The run's last files may not be written yet."""
        return bool(self.progress.done) if self.progress else self.run.finished.exists()

    def counts(self) -> Counter[State]:
        return count_states(self.jobs, self.outcomes)

    def outcome(self, job: Job) -> Outcome:
        return self.outcomes.get(job.name, UNSTARTED)

    def result(self, job: Job) -> Outcome:
        """What tables and curves show: its outcome or, until a rerun has succeeded, its `Earlier` one."""
        outcome, earlier = self.outcome(job), self._earlier.get(job.name)
        return Earlier.of(earlier, outcome.state) if earlier and outcome.state is not State.SUCCEEDED else outcome

    @property
    def results(self) -> dict[str, Outcome]:
        """`result` by job."""
        if not self._earlier:
            return self.outcomes
        return self.outcomes | {job.name: self.result(job) for job in self.jobs if job.name in self._earlier}

    def result_dir(self, job: Job) -> JobDir:
        """The folder that `result` came from."""
        return self.run.earlier(job.name) if isinstance(self.result(job), Earlier) else self.run.job(job.name)

    def result_folders(self, job: Job) -> list[Path]:
        """As `RunPaths.folders_of`, for `result`."""
        folder = self.result_dir(job)
        return self.run.folders_of(job) if job.out else [folder.out, folder.work]

    def code_of(self, outcome: Outcome) -> Code:
        self._code = self._code or RunCode(self.run)
        return self._code.of(outcome)

    def mixing(self) -> Mixing:
        return Mixing(self.results, self.code_of)

    def add_jobs(self, jobs: list[Job]) -> None:
        """Save a search's new jobs, which must come before the ledger hears of them. Hold the run's lock."""
        self.run.write_plan(self.plan, [*self.jobs, *jobs])
        self._take_in(jobs)

    def read_additions(self) -> None:
        """Take in the jobs that a search has saved since the plan was read."""
        saved = self.run.read_plan()[1]
        if jobs := [job for job in saved if job.name not in self._names and job.stage in self.plan.stages]:
            self._take_in(jobs)

    def _take_in(self, jobs: list[Job]) -> None:
        self.jobs = [*self.jobs, *jobs]
        self._names.update(job.name for job in jobs)

    def _read_plan(self) -> None:
        self.plan, self.jobs = self.run.read_plan()
        self._code = None  # a resume may have frozen the source anew
        self._names = {job.name for job in self.jobs}
        self._earlier = read_earlier(self.run, self._names)

    def _from_ledger(self, ledger: Ledger) -> dict[str, Outcome]:
        progress, moved, cursor = ledger.changes(self.id, self._cursor)
        while progress and progress.generation != self._generation:
            self._generation, self.outcomes = progress.generation, {}
            self._read_plan()
            if self._cursor:
                progress, moved, cursor = ledger.changes(self.id, 0)
        if not progress:
            return self._from_disk()
        self.progress, self._cursor = progress, cursor
        if self.plan.search and (sum(progress.counts.values()) > len(self.jobs) or not moved.keys() <= self._names):
            self.read_additions()
        moved = {name: outcome for name, outcome in moved.items() if name in self._names}
        self.outcomes.update(moved)
        if progress.done:
            unsent = Cause(CauseCode.CANCELLED, progress.cancelled or "its producer ended before it was submitted")
            for name in self._names.difference(self.outcomes):
                stored = self.run.job(name).stored_outcome()
                cancelled = Outcome(attempts=stored.attempts).ended(State.CANCELLED, unsent)
                self.outcomes[name] = stored if stored.state.is_final else cancelled
        return moved

    def _from_disk(self) -> dict[str, Outcome]:
        self.progress, self._generation, self._cursor = None, None, 0
        self._read_plan()
        self.outcomes = {job.name: self.run.job(job.name).stored_outcome() for job in self.jobs}
        if self.run.finished.exists():  # a job that was cancelled before it started has no directory
            for name, outcome in self.outcomes.items():
                if not outcome.state.is_final:
                    self.outcomes[name] = replace(outcome, state=State.CANCELLED)
        return dict(self.outcomes)
