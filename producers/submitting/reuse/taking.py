"""Copying an earlier job into a run. Never by a link of either kind: a write or a removal in one would reach both."""

from __future__ import annotations

import fcntl
import os
import shutil
from contextlib import suppress
from dataclasses import replace

from labq.model.code import copy_records
from labq.model.outcome import Outcome
from labq.model.outputs import digest_of_outputs, outputs_of
from labq.model.paths import JobDir, write_outcome
from labq.model.spec import Job
from producers.submitting.reuse.finding import Reusable
from results.rundir import RunDir

_FICLONE = 0x40049409  # Linux's request for a copy that shares its blocks until either is written
_CLONED_BYTES = 1 << 20
_LINKS_INTO_RUN = (".git", "cwd", ".listing.json")


def take(match: Reusable, run: RunDir, new: Job, generation: str, own_attempts: int) -> Outcome:
    """Raises OSError, with the job's folder as it was. What that held goes to its `before-reuse/`."""
    name = new.name
    old, job, outcome = match.run.job(match.job.name), run.job(name), match.outcome
    fresh = JobDir(run.private / "taking" / name)
    shutil.rmtree(fresh.path, ignore_errors=True)
    try:
        fresh.path.parent.mkdir(exist_ok=True)
        _copy(str(old.path), str(fresh.path), (str(old.path), os.path.realpath(old.path)), "")
        if digest_of_outputs(outputs_of(old)) != outcome.outputs:
            raise OSError("its outputs changed meanwhile")
        if own_attempts:  # the numbers of a job's attempts never go back
            for number in range(outcome.attempts, 0, -1):
                with suppress(FileNotFoundError):
                    fresh.attempt(number).path.rename(fresh.attempt(number + own_attempts).path)
        outcome = replace(
            outcome,
            attempts=outcome.attempts + own_attempts,
            reused_from=outcome.reused_from or f"{match.run.path.name}/{match.job.name}",
            inputs=[generation],
            ran_as=new.id,
            outputs=digest_of_outputs(outputs_of(fresh)),
        )
        last = fresh.attempt(outcome.attempts)
        fresh.log.symlink_to(last.log.relative_to(fresh.path))
        for path in (last.result, fresh.result):
            write_outcome(path, name, outcome)
        copy_records(match.run, run, {outcome.source or "": outcome.reads, **(outcome.went_on_from or {})})
        with suppress(FileNotFoundError):
            job.path.rename(fresh.path / "before-reuse")
        fresh.path.rename(job.path)
    except BaseException:
        with suppress(OSError):
            (fresh.path / "before-reuse").rename(job.path)
        shutil.rmtree(fresh.path, ignore_errors=True)
        raise
    return outcome


def _copy(folder: str, dest: str, tops: tuple[str, ...], prefix: str) -> None:
    os.mkdir(dest)
    is_output = prefix.startswith(("out/", "work/"))
    with os.scandir(folder) as entries:
        for entry in entries:
            path, place = f"{dest}/{entry.name}", prefix + entry.name
            if place in ("log.txt", "result.json", "before-reuse") or (not is_output and entry.name in _LINKS_INTO_RUN):
                continue
            if entry.is_symlink():
                target = os.readlink(entry)
                if top := next((top for top in tops if f"{target}/".startswith(f"{top}/")), None):
                    target = os.path.relpath(target, f"{top}/{prefix}")
                os.symlink(target, path)
            elif entry.is_dir():
                _copy(entry.path, path, tops, f"{place}/")
            elif entry.is_file():
                if entry.stat().st_size < _CLONED_BYTES or not _clone(entry.path, path):
                    shutil.copyfile(entry, path)
                shutil.copystat(entry, path)


def _clone(original: str, path: str) -> bool:
    with suppress(OSError), open(original, "rb") as reader, open(path, "wb") as writer:
        fcntl.ioctl(writer, _FICLONE, reader.fileno())
        return True
    return False
