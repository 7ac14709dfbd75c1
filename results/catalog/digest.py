"""What a listing needs of a run, in two small files of its own. Both are caches, made anew if they do not fit."""

from __future__ import annotations

import json
import math
import time
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from labq.files import write_text
from results.code.mixing import MixedCode
from results.disk import Usage, walk
from results.rundir import RunDir

FORMAT_VERSION = 1
MAX_VALUES = 100  # of one parameter
RUNNING = "running"  # a state, and the stamp of a run in it

T = TypeVar("T", "Digest", "Size")


class Best(msgspec.Struct, frozen=True):
    """The point that ranks first."""

    metric: str
    value: float
    params: dict[str, str]  # the swept ones
    is_complete: bool
    is_mixed: bool


class Digest(msgspec.Struct, frozen=True):
    stamp: str  # of the run when this was made; see `stamp_of`
    id: str
    name: str
    user: str
    created: str
    dir: str  # where the run lay when it was last submitted or resumed
    project: str
    verdict: str  # what the counts would make of a finished run
    counts: dict[str, int]
    best: Best | None
    note: str
    tags: list[str]
    commands: list[str]
    params: dict[str, list[str]]  # each one's values as they were typed, with `seed` and `dataset`
    cut: list[str]  # the parameters that have over MAX_VALUES
    mixed: MixedCode
    format: int = FORMAT_VERSION


class Size(msgspec.Struct, frozen=True):
    stamp: str
    bytes: int | None  # None if measuring took too long
    at: float  # Unix time
    took_s: float
    format: int = FORMAT_VERSION


def stamp_of(run: RunDir) -> str | None:
    """The text of `_finished.txt`, which differs for each end of a run, and stays when the run is copied."""
    try:
        with open(f"{run.path}/_finished.txt", "rb", buffering=0) as file:
            return file.read().decode(errors="replace")
    except FileNotFoundError:
        return None


def load(run: RunDir, kind: type[T]) -> T | None:
    with suppress(OSError, ValueError, msgspec.ValidationError), open(_path(run, kind), "rb", buffering=0) as file:
        stored = msgspec.convert(json.loads(file.read()), kind)
        return stored if stored.format == FORMAT_VERSION else None
    return None


def save(run: RunDir, record: T) -> T:
    with suppress(OSError):  # a run that may only be read is worked out each time
        write_text(Path(_path(run, type(record))), json.dumps(msgspec.to_builtins(record)))
    return record


def measure(run: RunDir, stamp: str, limit_s: float = math.inf) -> Size:
    """Walk the run directory, and store its size. A walk that is given up keeps the earlier figure."""
    began, usage = time.monotonic(), Usage()
    for _, info in walk(str(run.path)):
        usage.add(info)
        if (took_s := time.monotonic() - began) > limit_s:
            size, at = (earlier.bytes, earlier.at) if (earlier := load(run, Size)) else (None, 0)
            stamp = stamp if limit_s > 1 else ""  # so that a hasty try is followed by a patient one
            return save(run, Size(stamp, size, at, 2 * took_s))
    return save(run, Size(stamp, usage.taken, time.time(), time.monotonic() - began))


def _path(run: RunDir, kind: type[T]) -> str:
    """As text, since pathlib would take most of a listing's time."""
    return f"{run.path}/.labq/{kind.__name__.lower()}.json"
