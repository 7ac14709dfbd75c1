"""Measuring and removing what jobs have in out/ and work/. All else in a job's directory stays."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from broker.remote.files.fetching import give_up
from labq.errors import LabqError
from labq.model.left import read_left
from labq.model.spec import Job
from labq.model.text import counted, spell_bytes
from results.catalog.digest import measure, stamp_of
from results.cleaning.choosing import Rules, choose
from results.disk import Usage, bytes_of, walk
from results.rundir import RunDir
from results.series import hold_series
from results.view import RunView


class Outputs:
    """Those of one run's jobs, less whatever is mounted there."""

    def __init__(self, run: RunDir) -> None:
        self._run = RunDir(run.path.resolve())
        self._mounts = {each.mountpoint for each in psutil.disk_partitions(all=True)}

    def of(self, job: Job) -> Iterator[tuple[str, os.stat_result]]:
        own = self._run.job(job.name)
        for folder in (own.out, own.work):
            above = (folder, own.path, self._run.jobs)
            if not any(str(path) in self._mounts or path.is_symlink() for path in above):
                yield from walk(str(folder), self._mounts)

    def count(self, job: Job, usage: Usage) -> bool:
        """Says whether it has any."""
        has_any = self._run.job(job.name).left.exists()
        for _, info in self.of(job):
            has_any = True
            usage.add(info)
        return has_any


@dataclass
class Removal:
    jobs: int = 0
    freed: int = 0  # bytes
    faults: list[str] = field(default_factory=list)


def remove_outputs(
    view: RunView, rules: Rules, unfinished: Mapping[RunDir, str], agreed: Collection[tuple[str, float | None]]
) -> Removal:
    """`agreed` are the jobs that were shown, each with its start. The run may have been resumed since."""
    run, removal = view.run, Removal()
    with run.lock():  # which a resume holds until the run is live
        choice, outputs = choose(view, rules, unfinished), Outputs(run)
        jobs = [job for job in choice.cleaned if (job.name, view.outcome(job).started) in agreed]
        if choice.why_not:
            removal.faults.append(f"It is left as it is, since {choice.why_not}.")
        elif len(jobs) < len(agreed):
            removal.faults.append(
                f"The outputs of {counted(len(agreed) - len(jobs), 'job')} stay, since it was resumed."
            )
        for job in jobs:
            try:
                if not hold_series(view, job):
                    removal.faults.append(f"The outputs of {job.name} stay, since its curves cannot be stored.")
                    continue
                run.job(job.name).cleaned.touch()  # first, so that what a kill leaves does not pass for the whole
                _remove(outputs, job, removal)
                if left := read_left(run.job(job.name)):
                    give_up(run.job(job.name), left)
                    removal.freed += left.size
            except (OSError, LabqError) as error:
                removal.faults.append(f"Cannot clean {job.name}: {error}.")
        if removal.jobs:
            with suppress(OSError):
                run.note(f"cleaned {counted(removal.jobs, 'job')}, which freed {spell_bytes(removal.freed)}")
    if removal.jobs:
        measure(run, stamp_of(run) or "")
    return removal


def _remove(outputs: Outputs, job: Job, removal: Removal) -> None:
    folders = []
    for path, info in outputs.of(job):
        if stat.S_ISDIR(info.st_mode):
            if not os.access(path, os.R_OK | os.W_OK | os.X_OK):
                os.chmod(path, info.st_mode | stat.S_IRWXU)
            folders.append((path, info))
        else:
            os.unlink(path)
            if info.st_nlink == 1:
                removal.freed += bytes_of(info)
    for path, info in reversed(folders):
        try:
            os.rmdir(path)
            removal.freed += bytes_of(info)
        except OSError as error:
            if error.errno != errno.ENOTEMPTY:  # as one that holds a mount is
                raise
    removal.jobs += 1
