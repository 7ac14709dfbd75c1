"""`workdir: own`: the run directory as the workspace, with a working directory that no other running job has.

A job starts in a slot that holds the frozen source, then what the jobs that it comes after left, then what its own
earlier attempts left. What it has made or changed by its end is kept in its work/. Files go there and back as hard
links, so a large checkpoint is never copied, and work/ is whole at every moment.

While a job has a slot, that bears a name which is this job's alone. Scripts save absolute paths, and one that was saved
must lead to the same job's files or nowhere, never to those of the slot's next job.
"""

from __future__ import annotations

import hashlib
import json
import os
import secrets
import shutil
import stat
import threading
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from labq.files import exists_now, is_folder, remove, write_text
from labq.model.attempt import AttemptSpec
from labq.model.handover import hand_over
from labq.model.outcome import Notice
from labq.model.paths import AttemptDir, JobDir
from workers.workspaces.repeats import notice_repeats
from workers.workspaces.shared import SharedWorkspace
from workers.workspaces.slots import BYTECODE, Source, signature


@dataclass
class _Pool:
    source: Source
    idle: list[Path] = field(default_factory=list)


_pools: dict[str, _Pool] = {}  # this worker's, by run and generation. The consumer removes the slots at a run's end
_locks: dict[str, threading.Lock] = {}  # one for each pool, so that one run's stalled disk holds up no other


def forget_slots_except(generations: Container[str]) -> None:
    for key in [key for key in [*_pools, *_locks] if key not in generations]:
        _locks.pop(key, None)
        _pools.pop(key, None)


class OwnWorkspace(SharedWorkspace):
    _held: _Pool | None = None

    def _make_workdir(self, spec: AttemptSpec) -> str:
        job = self._run.job(spec.work.job.name)
        slot, attempt = self._run.slot(name := _slot_name(job)), job.attempt(spec.number)
        listing = self._run.private / "slots" / f"{spec.generation}.json"
        for earlier in map(job.attempt, range(1, spec.number)):
            if earlier.cwd.is_symlink():  # its worker was lost, with the job's files still in the slot
                self._salvage(spec, earlier, slot)
        with suppress(FileNotFoundError):  # never used again, since a process of a lost attempt may be left in it
            slot.rename(self._spare_slot())
        with _locks.setdefault(spec.run_key, threading.Lock()):
            pool = _pools.get(spec.run_key) or _Pool(Source(self._run.src, self.origin.shared, listing))
            _pools[spec.run_key], spare = pool, pool.idle.pop() if pool.idle else None
        if spare and spare.is_dir():
            spare.rename(slot)
        else:
            pool.source.copy_to(slot)
        for upstream in self._upstream(spec):
            _lay_over(upstream, slot, pool.source, shutil.copy2)
            with suppress(FileExistsError):  # for the absolute paths that it saved
                self._run.slot(_slot_name(upstream)).symlink_to(upstream.work.relative_to(self._run.path))
        _lay_over(job, slot, pool.source, _link)
        attempt.slot_listing.symlink_to(os.path.relpath(listing, attempt.path))
        attempt.cwd.symlink_to(os.path.relpath(slot, attempt.path))  # only now, or a part would pass for the whole
        self._held = pool
        return name

    def vacate(self, spec: AttemptSpec) -> list[Notice]:
        pool, self._held = self._held, None
        job = self._run.job(spec.work.job.name)
        if not pool or job.last_attempt() > spec.number:  # then its successor has taken its files
            return []
        hand_over(self._run, slot := self._run.slot(_slot_name(job)))
        differences, touched = pool.source.differences(slot)
        self._keep(spec, job.attempt(spec.number), slot, differences, pool.source)
        (job.path / ".git").unlink(missing_ok=True)  # it led into the slot
        slot.rename(spare := self._spare_slot())
        with suppress(OSError):  # or else the next job gets a new one
            pool.source.reset(spare, differences, touched)
            pool.idle.append(spare)
        return notice_repeats(self._run, job) if differences else []

    def _salvage(self, spec: AttemptSpec, attempt: AttemptDir, slot: Path) -> None:
        if exists_now(slot) and is_folder(slot):
            hand_over(self._run, slot)
            source = Source(self._run.src, self.origin.shared, attempt.slot_listing)
            self._keep(spec, attempt, slot, source.differences(slot)[0], source)
        attempt.cwd.unlink(missing_ok=True)

    def _spare_slot(self) -> Path:
        return self._run.slot(f"spare-{secrets.token_hex(4)}")

    def _upstream(self, spec: AttemptSpec) -> list[JobDir]:
        return [self._run.job(name) for name in spec.work.job.upstream.values()]

    def _keep(self, spec: AttemptSpec, attempt: AttemptDir, slot: Path, differences: list[str], source: Source) -> None:
        """Put what is the job's own in a new work/. The slot stays as it is, so after a kill this can be done again."""
        job, upstream = self._run.job(spec.work.job.name), self._upstream(spec)
        inherited = {place: each.work / place for each in upstream for place in _walk(each.work, "")}
        gone_before = {place for each in upstream for place in _removed(each)}
        fresh, old = attempt.path / ".work", attempt.path / ".work-before"
        remove(fresh)
        differences = [top for top in differences if ".git" not in top.split("/")[:-1]]  # a submodule's index
        for top in differences:
            if source.is_shared(top) and os.path.isfile(slot / top) and not os.path.islink(slot / top):
                os.replace(slot / top, self._run.src / top)  # it was written beside its place and renamed
            for place in _walk(slot, top):
                if place not in inherited or not _is_same(slot / place, inherited[place]):
                    _carry(slot, place, fresh)
        candidates = {*(top for top in differences if not source.is_shared(top)), *inherited} - gone_before
        removed = sorted(place for place in candidates if not os.path.lexists(slot / place) and _is_kept(place))
        if removed or job.removed.exists():
            write_text(job.removed, json.dumps(removed))
        if job.work.exists():
            remove(old)
            job.work.rename(old)
        if fresh.exists():
            fresh.rename(job.work)
        attempt.cwd.unlink()
        remove(old)


def _slot_name(job: JobDir) -> str:
    return hashlib.blake2b(os.fsencode(job.path.name), digest_size=6).hexdigest()


def _is_kept(place: str) -> bool:
    """Even `git status` rewrites the index, and that is no work of the job's."""
    return place.partition("/")[0] != ".git" and BYTECODE not in place.split("/")


def _walk(root: Path, place: str) -> Iterator[str]:
    """`place` and all below it, each folder before what it holds."""
    if _is_kept(place) and os.path.lexists(root / place):
        if place:
            yield place
        for name in os.listdir(root / place) if is_folder(root / place) else ():
            yield from _walk(root, os.path.join(place, name))


def _is_same(first: Path, second: Path) -> bool:
    if first.is_symlink() and second.is_symlink():
        return os.readlink(first) == os.readlink(second)
    return (is_folder(first) and is_folder(second)) or signature(first.lstat()) == signature(second.lstat())


def _carry(slot: Path, place: str, work: Path) -> None:
    """Links are kept as the job saw them, except that none may name the slot, which is soon gone."""
    path, info = slot / place, (slot / place).lstat()
    (work / place).parent.mkdir(parents=True, exist_ok=True)
    if stat.S_ISDIR(info.st_mode):
        (work / place).mkdir(exist_ok=True)
    elif stat.S_ISREG(info.st_mode):
        _link(path, work / place)
    elif stat.S_ISLNK(info.st_mode):
        target, real_slot = os.readlink(path), slot.resolve()
        is_inside = Path(target).is_relative_to(real_slot)
        (work / place).symlink_to(os.path.relpath(target, (real_slot / place).parent) if is_inside else target)


def _lay_over(job: JobDir, slot: Path, source: Source, put_file: Callable[[Path, Path], object]) -> None:
    """Repeat in a slot what a job did to its working directory."""
    for place in _removed(job):
        if (slot / place).parent.resolve() == (slot.resolve() / place).parent:  # never through a link
            remove(slot / place)
    skipped: tuple[str, ...] = ()
    for place in _walk(job.work, ""):
        kept, path = job.work / place, slot / place
        if source.is_shared(place):  # since a resume
            skipped += (f"{place}/",)
        elif not place.startswith(skipped) and not (is_folder(kept) and is_folder(path)):
            remove(path)
            if kept.is_symlink():
                path.symlink_to(os.readlink(kept))
            elif kept.is_dir():
                path.mkdir()
            else:
                put_file(kept, path)


def _removed(job: JobDir) -> list[str]:
    return list(json.loads(job.removed.read_bytes())) if exists_now(job.removed) else []


def _link(original: Path, path: Path) -> None:
    try:
        os.link(original, path)
    except OSError:  # not every file system has hard links, and none gives one to another user's file
        shutil.copy2(original, path)
