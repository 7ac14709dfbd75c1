"""The results that stand in the tables for jobs that are being run again, until those have succeeded."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path

from labq.errors import BadInput
from labq.model.left import Left, read_left
from labq.model.outcome import Outcome
from labq.model.paths import RunPaths, read_outcome
from labq.model.spec import Plan
from labq.model.states import State


@dataclass(frozen=True)
class Earlier(Outcome):
    """A job's success from before a rerun."""

    now: State = State.WAITING  # where the rerun stands

    @classmethod
    def of(cls, outcome: Outcome, now: State) -> Earlier:
        return cls(**{each.name: getattr(outcome, each.name) for each in fields(Outcome)}, now=now)


def rerun_refusal(plan: Plan) -> str | None:
    """Why no job of this kind of run can start afresh."""
    if plan.dataset:
        return "--rerun cannot replace a dataset's chunks. Remove the chunks and resume, or record anew."
    if plan.dept:
        return "--rerun cannot empty a DePT run's folders, which lie outside it. Start a new run."
    if plan.search and plan.search.prune:
        return "--rerun cannot undo a search's pruning, which went by the old curves. Start a new run."
    return None


def read_earlier(run: RunPaths, names: Container[str]) -> dict[str, Outcome]:
    found = ((name, read_outcome(run.earlier(name).result)) for name in _folders(run) if name in names)
    return {name: outcome for name, outcome in found if outcome and outcome.state is State.SUCCEEDED}


def being_replaced(run: RunPaths) -> set[str]:
    """The jobs that were started afresh, until the run has ended with their success."""
    return {name.partition("~")[0] for name in _folders(run)}


def remove_replaced(run: RunPaths, outcomes: Mapping[str, Outcome], abandon: Callable[[Left], None]) -> None:
    """Remove what was kept of the jobs that have succeeded since, and `abandon` what of it is on a host.

    Hold the run's lock.
    """
    for name in _folders(run):
        job = name.partition("~")[0]
        if job in outcomes and run.job(job).stored_outcome().state is State.SUCCEEDED:
            run.earlier(name).result.unlink(missing_ok=True)  # first, so that a part never passes for the whole
            with suppress(BadInput):  # a damaged record must not keep the run from ending
                if left := read_left(run.earlier(name)):
                    abandon(left)
            shutil.rmtree(run.earlier(name).path, ignore_errors=True)
    if run.replaced.is_dir() and not _folders(run):
        run.replaced.rmdir()
    if run.held.is_dir() and being_replaced(run).isdisjoint(outcomes):
        _give_back(run.held, run.src)
        shutil.rmtree(run.held)


def _give_back(held: Path, home: Path) -> None:
    """What has been written anew meanwhile stays."""
    for entry in list(held.iterdir()):
        if not os.path.lexists(twin := home / entry.name):
            entry.rename(twin)
        elif all(path.is_dir() and not path.is_symlink() for path in (entry, twin)):
            _give_back(entry, twin)


def _folders(run: RunPaths) -> list[str]:
    return [entry.name for entry in os.scandir(run.replaced) if entry.is_dir()] if run.replaced.is_dir() else []
