"""Submitting and loading from Python, and the handle to a run."""

from __future__ import annotations

import os
import sys
import time
import traceback
import warnings
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

from broker import settings
from labq.errors import BadInput, NoBroker
from producers import locate
from producers.following import Status, follow, has_finished, status_of
from producers.planning.kinds import plan_config
from producers.planning.single import plan_function
from producers.submitting.start import start
from results.catalog.roots import remember
from results.notices import warnings_of
from results.tables.series_rows import series_table
from results.tables.stored import results_table, typed_rows
from results.view import RunView

__all__ = ["Run", "Status", "load", "submit", "submit_function"]


class Run:
    """The handle that `submit`, `submit_function` and `load` return. A run goes on whatever becomes of its handle.

    `dir`, `status`, `wait`, `pause`, `resume`, `limit`, `cancel`, `results` and `series` are public. The constructor
    and subclassing are not.
    """

    def __init__(self, view: RunView) -> None:
        self._view = view

    def __repr__(self) -> str:
        return f"<labq run {self.dir}>"

    @property
    def dir(self) -> Path:
        """The run directory."""
        return self._view.run.path

    def status(self) -> Status:
        """How the run stands now."""
        return status_of(self._refreshed())

    def wait(self, timeout: float | None = None) -> Status:
        """Wait until the run's files are written. Raises TimeoutError after `timeout` seconds; the run goes on."""
        began = time.monotonic()
        for _ in follow(self._view) if self._needs_broker() else ():
            if timeout is not None and time.monotonic() - began > timeout and not has_finished(self._view):
                raise TimeoutError(f"{self.dir} is still running after {timeout:g} s")
        for warning in warnings_of(self._view):
            _warn(warning)
        return status_of(self._view)

    def cancel(self) -> None:
        """Stop the running jobs and start no more. The run can be resumed. One that has finished stays as it is."""
        if self._needs_broker() and self._view.ledger:
            self._view.ledger.cancel_run(self._view.id, f"{settings.user()} cancelled the run")

    def pause(self, *, now: bool = False) -> None:
        """Start no more jobs. With `now`, the running ones stop too, and run again later at no cost in retries."""
        if self._needs_broker() and self._view.ledger:
            self._view.ledger.pause(self._view.id, settings.user(), now=now)

    def resume(self) -> None:
        """Go on after `pause`. It does nothing to a run that is not paused."""
        if self._needs_broker() and self._view.ledger:
            self._view.ledger.unpause(self._view.id, settings.user())

    def limit(self, max_parallel: int | None) -> None:
        """Start a job only while fewer than this many are running. None lifts the limit."""
        if max_parallel is not None and not (type(max_parallel) is int and 0 < max_parallel < 10**9):
            raise BadInput(f"A limit is a number of jobs from 1 up, or None, and not {max_parallel!r}.")
        if self._needs_broker() and self._view.ledger:
            self._view.ledger.limit(self._view.id, settings.user(), max_parallel)

    def results(self) -> list[dict[str, Any]]:
        """The rows of results.csv as they stand now, with typed values. Columns may be added: read them by name."""
        view = self._refreshed()
        return typed_rows(results_table(view.plan, view.jobs, view.results))

    def series(self, name: str) -> list[dict[str, Any]]:
        """A row for each value of a metric or logged name: job, stage, parameters, dataset, seed, step and value."""
        return typed_rows(series_table(self._refreshed(), name))

    def _refreshed(self) -> RunView:
        if not self._view.ledger and not self._view.run.finished.exists():  # it may have been resumed since its load
            self._view = locate.view_of(self._view.run)
        self._view.refresh()
        return self._view

    def _needs_broker(self) -> bool:
        """False for a finished run that was loaded without one. Raises if an unfinished run has none."""
        if self._view.ledger or self._refreshed().ledger:
            return True
        if self._view.run.finished.exists():
            return False
        raise NoBroker(f"This run has not finished, and no broker here has it. Go on with `labq resume {self.dir}`.")


def load(run: str | int | os.PathLike[str]) -> Run:
    """A run by its directory, its number or its name, as commands take them. A finished one needs no broker."""
    return Run(locate.view_of(locate.find_run(str(run) if isinstance(run, int) else os.fspath(run))))


def submit(config: str | os.PathLike[str] | Mapping[str, Any]) -> Run:
    """Submit a grid or record config, given as a path or as a dict, and return at once.

    Raises `labq.errors.BadInput` or `labq.errors.NoBroker`, with nothing created. Notes become warnings.
    """
    return _started(start(plan_config(config), say=_warn))


def submit_function(function: str, /, **kwargs: Any) -> Run:
    """Submit one call of `pkg.mod.fn(**kwargs)`, with the current directory as its project."""
    return _started(start(plan_function(function, kwargs, settings={}), say=_warn))


def _started(view: RunView) -> Run:
    remember(view.run.path.parent)
    return Run(view)


def _warn(note: str) -> None:
    """At the line of the user's that submitted."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    ours = takewhile(lambda module: module.startswith("producers."), modules)
    warnings.warn(note, stacklevel=len(list(ours)) + 1)
