"""The run directory itself as the workspace, on a disk that this host shares with the submitter."""

from __future__ import annotations

import glob
import json
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from labq.files import exists_now, is_out_of_reach, unmask_group, write_text
from labq.model.accounts import Account
from labq.model.attempt import AttemptSpec, Origin, Prepared
from labq.model.commands import render_files
from labq.model.handover import hand_over, is_anothers
from labq.model.left import require_fetched
from labq.model.outcome import Outcome
from labq.model.paths import ORIGINAL_REPOSITORY, PROJECT, RunPaths, resolved, write_outcome
from labq.reading.scoring import note_files_before
from workers.workspaces.base import AttemptPaths, Superseded, Workspace


class SharedWorkspace(Workspace):
    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        self._run = RunPaths(Path(origin.run_dir))
        self._cwd = self._run.src if origin.frozen else Path(origin.project)
        self._written = self._run.jobs

    def refusal(self, host: str) -> str | None:
        try:
            is_seen = exists_now(self._run.info) and exists_now(self._cwd)
            is_seen = is_seen and json.loads(self._run.info.read_bytes())["id"] == self.origin.run_id
        except (OSError, ValueError, KeyError):
            is_seen = False
        if closed := self._closed(host):
            return closed
        if not is_seen:
            return f"{host} cannot see {self._cwd}; all hosts must share it and the run directory"
        if not os.access(self._written, os.W_OK | os.X_OK):
            return f"the worker on {host} may not write in {self._written}; give its user write access"
        if not os.access(python := resolved(self.origin.python, self.origin.project), os.X_OK):
            return f"{host} has no {python}; share the environment, or set `python`"
        return None

    def _closed(self, host: str) -> str | None:
        """The refusal, where permissions are the cause."""
        me, run, python = Account.of(os.getuid()), self._run, Path(resolved(self.origin.python, self.origin.project))
        who = f"the worker on {host} runs as {me.name}, who may not"
        if me.is_kept_from(run.info) or me.is_kept_from(run.jobs, os.W_OK) or me.is_kept_from(run.src):
            return f"{who} write in {run.path}; {me.to_work_in(run.path.parent, run.path)}"
        if me.is_kept_from(self._cwd):
            return f"{who} read {self._cwd}; {me.to_read([self._cwd])}"
        if me.is_kept_from(python, os.X_OK):
            return f"{who} run {python}; {me.to_run(python)}"
        return None

    def is_out_of_reach(self) -> bool:
        return is_out_of_reach(self._run.path)

    def prepare(self, spec: AttemptSpec) -> Prepared:
        job = self._run.job(spec.work.job.name)
        if is_anothers(self._run):  # for good, since a process has one umask. Jobs inherit it
            unmask_group()
        if spec.number > 1:  # another host may have made these since this one looked
            for folder in (job.attempt(spec.number - 1).path, job.out, job.work):
                exists_now(folder)
        if job.last_attempt() > spec.number:  # this worker stood still for a lease after its claim
            raise Superseded
        try:
            job.begin_attempt(spec.number)
        except FileExistsError:  # Redis lost its last moments, and gave out this number again
            raise Superseded from None
        for name in spec.work.job.upstream.values():
            require_fetched(self._run.job(name))
        prepared = Prepared(self._make_workdir(spec))
        paths, stage = self.locate(spec, prepared), spec.work.stage
        for path, text in render_files(spec.work, paths.places).items():
            write_text(Path(path), text)
        if (paths.cwd / ".git" / ORIGINAL_REPOSITORY).is_symlink():
            # From `{out}`, where Hydra may go, git would search upwards and find the user's repository.
            (job.path / ".git").unlink(missing_ok=True)
            (job.path / ".git").symlink_to(os.path.relpath(paths.cwd / ".git", job.path))
        note_files_before(stage, paths.attempt, paths.folders)
        if spec.number > 1:
            prepared = replace(prepared, checkpoint=_newest(stage.checkpoint.file, paths) if stage.checkpoint else None)
            has_files = any(os.path.isdir(folder) and os.listdir(folder) for folder in paths.folders)
            may_save_elsewhere = not prepared.workdir or any(PROJECT in word for word in stage.command or ())
            if prepared.checkpoint or may_save_elsewhere or (has_files and not stage.checkpoint):
                write_text(paths.attempt.found, json.dumps({"checkpoint": prepared.checkpoint}))
        return prepared

    def locate(self, spec: AttemptSpec, prepared: Prepared) -> AttemptPaths:
        origin, job = self.origin, self._run.job(spec.work.job.name)
        checkpoint = prepared.checkpoint and str(self._run.path / prepared.checkpoint)
        places = replace(self._run.places(spec.work, origin.project, origin.python), checkpoint=checkpoint)
        cwd = self._run.slot(prepared.workdir) if prepared.workdir else self._cwd
        original = Path(origin.project) if origin.frozen else None
        folders = [Path(places.out), job.work]
        return AttemptPaths(self._run.path, job, job.attempt(spec.number), cwd, original, places, folders)

    def join(self, spec: AttemptSpec, prepared: Prepared) -> Prepared:
        if prepared.is_mirrored:  # its leader has made these on a disk of its own
            prepared = replace(prepared, workdir=self._make_workdir(spec))
            paths = self.locate(spec, prepared)
            paths.attempt.cwd.unlink(missing_ok=True)  # work/ is the leader's
            for path, text in render_files(spec.work, paths.places).items():
                write_text(Path(path), text)
        return prepared

    def _make_workdir(self, spec: AttemptSpec) -> str | None:
        return None

    def collect(self, spec: AttemptSpec, outcome: Outcome) -> None:
        job = self._run.job(spec.work.job.name)
        with suppress(OSError):  # the ledger carries it to the consumer all the same
            write_outcome(job.attempt(spec.number).result, spec.work.job.name, outcome)
            if job.last_attempt() == spec.number:
                (job.path / ".git").unlink(missing_ok=True)
        hand_over(self._run, job.path, *self._written_elsewhere(spec))

    def _written_elsewhere(self, spec: AttemptSpec) -> list[Path]:
        """Where a job's files are, besides its own directory. An unfrozen project is not labq's to change."""
        out = [Path(resolved(spec.work.job.out, self.origin.project))] if spec.work.job.out else []
        shared = [self._run.src / place for place in self.origin.shared] if self.origin.own_workdir else [self._run.src]
        return [*out, *shared]


def _newest(pattern: str, paths: AttemptPaths) -> str | None:
    """The job's latest checkpoint, which may be a folder, at the path where the job will see it."""
    for kept, seen in zip(paths.folders, (Path(paths.places.out), paths.cwd), strict=True):
        names = [
            name for name in {pattern, *glob.glob(pattern, root_dir=kept, recursive=True)} if exists_now(kept / name)
        ]
        if names and (seen / (name := max(names, key=lambda name: ((kept / name).stat().st_mtime_ns, name)))).exists():
            return str(seen / name)
    return None
