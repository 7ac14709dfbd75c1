"""The handle to a submitted run."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from broker import cluster, ondemand, settings
from broker.ledger import Ledger
from labq.errors import MachineFault, NoBroker
from labq.spec import Outcome
from labq.states import State
from results.outputs import verdict_of
from results.rundir import RunDir
from results.tables.stored import results_table, typed_rows
from results.view import RunView

_UNHELD_S = 2.0  # how long a standing consumer gets to take a run


@dataclass(frozen=True)
class Status:
    """`state` is running, succeeded, failed or cancelled; or interrupted, if the broker lost the run."""

    state: str
    counts: dict[str, int]  # jobs by state

    @property
    def ok(self) -> bool:
        return self.state == "succeeded"


def status_of(view: RunView) -> Status:
    counts = view.counts()
    if view.standing and view.standing.phase != "finished":
        state = "running"
    elif view.run.finished.exists():
        state = verdict_of(counts)
    else:
        state = "running" if not view.standing and view.run.living_in(settings.lease_s()) else "interrupted"
    return Status(state, {state.value: counts[state] for state in State})


class Run:
    """A run goes on whatever becomes of its handle."""

    def __init__(self, run: RunDir, ledger: Ledger) -> None:
        self._ledger = ledger
        self._view = RunView(run, ledger)

    def __repr__(self) -> str:
        return f"<labq run {self.dir}>"

    @property
    def dir(self) -> Path:
        """The run directory."""
        return self._view.run.path

    def status(self) -> Status:
        self._view.refresh()
        return status_of(self._view)

    def wait(self, timeout: float | None = None) -> Status:
        """Wait until the run's files are written. Raises TimeoutError after `timeout` seconds; the run goes on."""
        began = time.monotonic()
        for _ in follow(self._view, self._ledger):
            if timeout is not None and time.monotonic() - began > timeout and not _has_finished(self._view):
                raise TimeoutError(f"{self.dir} is still running after {timeout:g} s")
        return status_of(self._view)

    def cancel(self) -> None:
        """Stop the running jobs and start no more. The run can be resumed."""
        self._ledger.cancel_run(self._view.id, f"{settings.user()} cancelled the run")

    def results(self) -> list[dict[str, Any]]:
        """The rows of results.csv as they stand now, with typed values."""
        self._view.refresh()
        return typed_rows(results_table(self._view.plan, self._view.jobs, self._view.outcomes))


def follow(view: RunView, ledger: Ledger) -> Iterator[dict[str, Outcome] | NoBroker]:
    """Yield the jobs that moved, or the broker's absence, several times a second until the run has finished."""
    began = held_at = time.monotonic()
    while True:
        try:
            yield view.refresh()
        except NoBroker as error:
            yield error
            if cluster.is_local():
                cluster.revive(ledger)
            time.sleep(0.5)
            continue
        except FileNotFoundError:
            raise MachineFault(f"{view.run.path} is gone. Was it deleted?") from None
        if _has_finished(view):
            if view.run.finished.exists() or not view.standing or _appears(view.run.finished):
                return
            raise MachineFault(f"The run ended, but {view.standing.remarks}. Mend that, then `labq resume` it.")
        if not view.standing:
            raise NoBroker(f"The broker has lost this run. Finished jobs are safe: `labq resume {view.run.path}`.")
        now = time.monotonic()
        if view.standing.held:
            held_at = now
        elif now - held_at > _UNHELD_S:
            ondemand.consumer().ensure()
            held_at = now
        time.sleep(0.02 if view.standing.done or now - began < 2 else 0.1)


def _has_finished(view: RunView) -> bool:
    return view.standing.phase == "finished" if view.standing else view.run.finished.exists()


def _appears(path: Path) -> bool:
    """NFS remembers that a file was absent, until its folder is listed again."""
    return path.parent.is_dir() and path in path.parent.iterdir()
