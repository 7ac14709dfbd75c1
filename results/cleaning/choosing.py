"""Whose outputs a clean may remove, and why the others stay. Nothing is changed here."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from broker import settings
from labq.errors import LabqError
from labq.model.outcome import CauseCode, Outcome
from labq.model.spec import Job
from results.analysis.aggregate import summarize
from results.rundir import RunDir
from results.view import RunView

OUTSIDE = "outside the run directory"

_NAMED_JOB = re.compile(r'/jobs/([^/"]+)')


@dataclass(frozen=True)
class Rules:
    keep_best: int = 0  # points of each run
    older_than_s: float = 0


@dataclass
class Choice:
    why_not: str | None = None  # of a run that is left whole
    cleaned: list[Job] = field(default_factory=list)
    kept: dict[str, list[Job]] = field(default_factory=dict)  # by the reason


def choose(view: RunView, rules: Rules, unfinished: Mapping[RunDir, str]) -> Choice:
    """Refreshes the view, which then also has the outcomes of the jobs that a resume took out.

    `unfinished` is from `plans_of_unfinished`.
    """
    view.refresh()
    run = view.run
    if (view.progress and not view.progress.phase.is_over) or run.living_in(settings.lease_s()):
        return Choice("it is running")
    if run.restart.exists():
        return Choice("a resume was killed before it could start jobs afresh: resume it")
    if time.time() - _last_active(run) < rules.older_than_s:
        return Choice("it is not that old")
    reasons: dict[str, str] = {}
    if rules.keep_best:
        summary = summarize(view.plan, view.jobs, view.results)
        points, goal = summary.ranked(), summary.goal
        cell = points[0].cell(goal.metric) if goal and points else None
        if len(points) > rules.keep_best and (not cell or cell.number is None):
            return Choice("nothing ranks its points: resume it with `maximize` or `minimize`")
        reasons = {job.name: "among the best" for point in points[: rules.keep_best] for job in point.jobs}
    for job in view.jobs:
        if _may_run_again(view.outcome(job)):
            reasons |= dict.fromkeys(job.upstream.values(), "needed by a later stage")
    retired = [job for job in run.read_retired() if job.name not in view.outcomes]
    view.outcomes.update({job.name: run.job(job.name).stored_outcome() for job in retired})
    for other, text in unfinished.items():
        for tail in re.findall(rf'{re.escape(run.path.name)}(?![\w.-])([^"]*)', text) if other != run else ():
            if not ((named := _NAMED_JOB.match(tail)) and named[1] in view.outcomes):
                return Choice(f"{other.path} names it, and has jobs to run")
            reasons[named[1]] = f"named by {other.path}"
    choice, real_jobs = Choice(), os.path.join(os.path.realpath(run.path), run.jobs.name)
    for job in (*view.jobs, *retired):
        folder = run.job(job.name)
        if _may_run_again(view.outcome(job)):
            reason: str | None = "for a resume"
        elif job.out or any(map(os.path.islink, (folder.out, folder.work))) or _lies_elsewhere(folder.path, real_jobs):
            reason = OUTSIDE
        else:
            reason = reasons.get(job.name)
        (choice.kept.setdefault(reason, []) if reason else choice.cleaned).append(job)
    return choice


def plans_of_unfinished(roots: Iterable[Path]) -> dict[RunDir, str]:
    """The stored plans of the runs that have jobs left to run. Such a job may be given a path in another run."""
    plans = {}
    for root in roots:
        for run in RunDir.under(root) if os.access(root, os.R_OK) else ():
            with suppress(OSError, LabqError):
                if not (run.finished.exists() and run.finished.read_text().startswith("succeeded")):
                    plans[run] = run.plan_file.read_text("ascii", "replace")
    return plans


def _may_run_again(outcome: Outcome) -> bool:
    return not outcome.state.is_good or outcome.cause_code is CauseCode.TARGET_MET


def _lies_elsewhere(folder: Path, real_parent: str) -> bool:
    return os.path.realpath(folder) != os.path.join(real_parent, folder.name)


def _last_active(run: RunDir) -> float:
    """`_finished.txt` says when it ended, which a copy does not change."""
    with suppress(OSError, ValueError, IndexError):
        return datetime.strptime(run.finished.read_text().splitlines()[1], "%Y-%m-%dT%H:%M:%S%z").timestamp()
    return max(path.stat().st_mtime for path in (run.log, run.plan_file) if path.exists())
