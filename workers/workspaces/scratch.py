"""`labq debug`: a scratch folder that stands in for the run directory, which is only read.

What the job would use of the run is copied there. The run's own kind of workspace then works on the copy, so the job
finds everything where it would in the run.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Container
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from labq.files import is_folder, remove
from labq.model.attempt import AttemptSpec, Origin, Prepared
from labq.model.outcome import Notice, Outcome
from labq.model.paths import RunPaths, resolved
from workers.workspaces.base import AttemptPaths
from workers.workspaces.own import OwnWorkspace
from workers.workspaces.shared import SharedWorkspace
from workers.workspaces.slots import BYTECODE

# Of one input, such as an upstream job's {out}. A larger one is linked.
MAX_COPIED_BYTES = 1 << 30
MAX_COPIED_FILES = 20_000


class ScratchWorkspace(SharedWorkspace):
    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        assert origin.scratch
        self._scratch = origin.scratch
        self._written = Path(origin.scratch.folder)
        self._cwd = Path(origin.scratch.source) if origin.frozen else self._cwd
        self.copy = RunPaths(self._written / self._run.path.name)
        kind = OwnWorkspace if origin.own_workdir else SharedWorkspace
        self._inner = kind(replace(origin, run_dir=str(self.copy.path), scratch=None))
        self.unprotected: list[Path] = []  # inputs that the job reaches in the run itself

    def prepare(self, spec: AttemptSpec) -> Prepared:
        self._run.info.stat()
        self.copy.jobs.mkdir(parents=True, exist_ok=True)
        self.copy.private.mkdir(exist_ok=True)
        if self.origin.frozen:
            self._bring_source()
        for name in spec.work.job.upstream.values():
            real, copy = self._run.job(name), self.copy.job(name)
            for original, path in ((real.out, copy.out), (real.work, copy.work), (real.removed, copy.removed)):
                self._bring_input(original, path)
        if self._scratch.continues:
            job = spec.work.job
            real, copy = self._run.job(job.name), self.copy.job(job.name)
            out = Path(resolved(str(self._run.out_of(job)), self.origin.project))
            for original, path in ((out.resolve(), copy.out), (real.work, copy.work), (real.removed, copy.removed)):
                self._copy(original, path)
        return self._inner.prepare(self._moved(spec))

    def locate(self, spec: AttemptSpec, prepared: Prepared) -> AttemptPaths:
        return self._inner.locate(self._moved(spec), prepared)

    def vacate(self, spec: AttemptSpec) -> list[Notice]:
        return self._inner.vacate(self._moved(spec))

    def collect(self, spec: AttemptSpec, outcome: Outcome) -> None:
        self._inner.collect(self._moved(spec), outcome)

    def _moved(self, spec: AttemptSpec) -> AttemptSpec:
        """Also a job that has an `{out}` of its own, outside the run, gets a scratch one."""
        origin = replace(self._inner.origin, run_id=self._scratch.folder)  # it shares no slots with another session
        return replace(spec, origin=origin, work=replace(spec.work, job=replace(spec.work.job, out=None)))

    def _bring_source(self) -> None:
        source, home = self._cwd, RunPaths(self._cwd.parent)
        shared = [place.rstrip("/") for place in self.origin.shared]
        self._copy(source, self.copy.src, {source / place for place in shared})
        for place in self._scratch.carried:
            self._copy(self._run.src / place, self.copy.src / place, {self._run.src / each for each in shared})
        for place in shared:
            self._bring_input(self._run.src / place, self.copy.src / place)
        neighbours = [path for path in home.path.iterdir() if path.is_symlink() and path not in home.slots()]
        for path in (*neighbours, *home.private.glob("git-*")):
            self._copy(path, self.copy.path / path.relative_to(home.path))

    def _bring_input(self, original: Path, path: Path) -> None:
        if _is_small(original):
            self._copy(original, path)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            remove(path)
            path.symlink_to(original)
            self.unprotected.append(original)

    def _copy(self, original: Path, path: Path, left_out: Container[Path] = ()) -> None:
        if original in left_out or original.name == BYTECODE or not os.path.lexists(original):
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        if not (is_folder(original) and is_folder(path)):
            remove(path)
        with suppress(FileNotFoundError):  # the run may be live
            if original.is_symlink():
                path.symlink_to(self._target(original))
            elif original.is_dir():
                path.mkdir(exist_ok=True)
                for name in os.listdir(original):
                    self._copy(original / name, path / name, left_out)
            elif original.is_file():
                shutil.copy2(original, path)

    def _target(self, link: Path) -> Path:
        """A link that leads into the run must lead into the copy."""
        target = Path(os.path.normpath(link.parent.resolve() / os.readlink(link)))
        twins = {self._cwd: self.copy.src, self._cwd.parent: self.copy.path} if self.origin.frozen else {}
        for original, twin in (twins | {self._run.path: self.copy.path}).items():
            for spelling in (original, original.resolve()):
                if target.is_relative_to(spelling):
                    return twin / target.relative_to(spelling)
        return target


def _is_small(top: Path) -> bool:
    paths, size = [top], 0
    for path in paths:
        with suppress(FileNotFoundError, NotADirectoryError):
            size += path.lstat().st_size
            paths += path.iterdir() if is_folder(path) else ()
        if size > MAX_COPIED_BYTES or len(paths) > MAX_COPIED_FILES:
            return False
    return True
