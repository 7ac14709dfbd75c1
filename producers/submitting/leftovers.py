"""What jobs that start afresh have left in a shared src/, where they could find it and go on from it.

Native code writes unseen, so a file is put down to the jobs that were running when it was last written.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from labq.model.code import load_listing
from labq.model.paths import JobDir, read_outcome
from producers.source.entries import is_within
from results.code.listing import recover_listing
from results.view import RunView


@dataclass
class Leftovers:
    theirs: dict[str, str] = field(default_factory=dict)  # the job that wrote each place
    doubtful: list[str] = field(default_factory=list)  # written by one of them, or by a job that ran beside it
    needed: list[str] = field(default_factory=list)  # the same, but the other job is still to run, or to be followed


def find_leftovers(view: RunView, afresh: set[str], needed: set[str]) -> Leftovers:
    run, digest, found = view.run, view.run.read_info().source_digest, Leftovers()
    if not (afresh and digest and (listing := load_listing(run, digest) or recover_listing(run, digest))):
        return found
    files = [
        place for place in _files(run.src) if place not in listing.files and not is_within(place, view.plan.shared)
    ]
    spans = [(name, *span) for name in os.listdir(run.jobs) for span in _spans(run.job(name))] if files else []
    for place in sorted(files):
        with suppress(FileNotFoundError):
            at = (run.src / place).lstat().st_mtime
            writers = {name for name, began, ended in spans if began <= at <= ended}
            if writers and writers <= afresh:
                found.theirs[place] = min(writers)
            elif writers & afresh:
                (found.needed if (writers - afresh) & needed else found.doubtful).append(place)
    return found


def _files(top: Path) -> Iterator[str]:
    for folder, inner, names in os.walk(top):
        inner[:] = [name for name in inner if name not in ("__pycache__", ".git")]
        yield from (str(Path(folder, name).relative_to(top)) for name in names)


def _spans(job: JobDir) -> Iterator[tuple[float, float]]:
    """When each attempt ran. One that has left no result may be running still."""
    for attempt in map(job.attempt, range(1, job.last_attempt() + 1)) if job.path.is_dir() else ():
        with suppress(OSError, ValueError):
            if (outcome := read_outcome(attempt.result)) and outcome.started:
                yield outcome.started, attempt.result.stat().st_mtime
            else:
                yield min(path.lstat().st_mtime for path in attempt.path.iterdir()), math.inf
