"""Refusing to run a later stage on the outputs of an earlier one that are no longer there."""

from __future__ import annotations

import shlex
import stat
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from labq.errors import BadInput
from labq.model.paths import JobDir
from labq.model.spec import Job
from labq.model.text import counted
from producers.paths import short_path
from producers.submission import Submission
from results.disk import walk
from results.earlier import rerun_refusal
from results.rundir import RunDir

_JOBS_NAMED = 10


def check_upstream(run: RunDir, submission: Submission, to_run: Sequence[Job]) -> None:
    """Hold the run's lock, which a clean holds too."""
    plan, config_text = submission.plan, submission.config_text
    running = {job.name for job in to_run}
    emptied_at = cache(lambda name: _emptied_at(run.job(name)))
    is_given = cache(lambda stage: plan.own_workdir or f"{{{stage}.out}}" in config_text)
    gone: dict[str, None] = {}
    for job in to_run:
        for stage, name in job.upstream.items():
            if name in running or name in gone:
                continue
            # A job may itself have moved away what it was given, and many a stage leaves nothing in its {out}.
            if run.job(name).cleaned.exists() or (is_given(stage) and emptied_at(name) > _ended_at(run.job(job.name))):
                gone[name] = None
    if names := list(gone):
        raise BadInput(
            f"A later stage needs the outputs of {counted(len(names), 'job')} of {short_path(run.path)}, and those "
            f"have been removed. Nothing was changed. {_remedy(submission, names)} Or `exclude` their points."
        )


def _remedy(submission: Submission, names: Sequence[str]) -> str:
    if rerun_refusal(submission.plan):
        return "To make them again, start a new run."
    wanted = set(names)
    stages = {job.stage: None for job in submission.jobs if job.name in wanted}
    is_whole = all(job.name in wanted for job in submission.jobs if job.stage in stages)
    is_shadowed = any("stage" in submission.plan.params_of(job) for job in submission.jobs)
    if len(names) > (1 if is_whole else _JOBS_NAMED) and not is_shadowed:
        others = "" if is_whole else ", which also names the jobs that still have theirs"
        return f"To make them again, add --rerun {shlex.quote('stage=' + ','.join(stages))}{others}."
    return f"To make them again, add {' '.join(f'--rerun {shlex.quote(name)}' for name in names)}."


def _emptied_at(job: JobDir) -> float:
    """When its out/ or work/ lost its last file, if that was after its end. Otherwise 0."""
    if not job.last_attempt():
        return 0
    if not job.out.exists():  # which every attempt has
        return job.path.stat().st_mtime
    changed_at = max(map(_empty_since, (job.out, job.work)))
    return changed_at if changed_at > _ended_at(job) else 0


def _empty_since(folder: Path) -> float:
    """0 if it holds a file, or is not there."""
    latest = folder.stat().st_mtime if folder.exists() else 0
    for _, info in walk(str(folder)):
        if not stat.S_ISDIR(info.st_mode):
            return 0
        latest = max(latest, info.st_mtime)
    return latest


def _ended_at(job: JobDir) -> float:
    """By the clock that stamps its folders. 0 if it has not run."""
    if not (number := job.last_attempt()):
        return 0
    with suppress(FileNotFoundError):
        return job.attempt(number).result.stat().st_mtime
    return float("inf")
