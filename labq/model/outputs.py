"""What a job left in out/ and work/. Its outcome holds a digest of that, which shows a later removal or change."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from labq.model.paths import JobDir


class Output(NamedTuple):
    place: str  # from the job's folder
    size: int = 0
    modified_ns: int = 0
    target: str | None = None  # of a symbolic link


def outputs_of(job: JobDir, most: int | None = None) -> list[Output]:
    return sorted(islice((output for top in ("out", "work") for output in _walk(f"{job.path}/{top}", top)), most))


def digest_of_outputs(outputs: list[Output]) -> str:
    return hashlib.sha256(ascii(list(map(tuple, outputs))).encode()).hexdigest()[:12]


def _walk(folder: str, prefix: str) -> Iterator[Output]:
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        for entry in entries:
            place = f"{prefix}/{entry.name}"
            if entry.is_symlink():
                yield Output(place, target=os.readlink(entry))
            elif entry.is_dir():
                yield Output(place)
                yield from _walk(entry.path, place)
            else:
                yield Output(place, entry.stat().st_size, entry.stat().st_mtime_ns)
