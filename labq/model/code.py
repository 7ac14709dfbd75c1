"""The two records behind "the same code": what a frozen source holds, and what a job touched in it.

Both lie in a run's `.labq/code/`, each under its digest, so that alike jobs share one and an outcome holds only that.
A place is a path from the project's top. A folder's ends in a slash, and the top's is empty.
"""

from __future__ import annotations

import hashlib
import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from labq.files import exists_now, refuse_newer, write_text
from labq.model import codec
from labq.model.paths import RunPaths

FORMAT = 1
ALIAS = "link "  # begins the content of a symbolic link within the project; its target's place follows

T = TypeVar("T")


@dataclass(frozen=True)
class Listing:
    files: dict[str, str]  # a digest of each one's content and executable bit, by place
    papers: frozenset[str] = frozenset()  # documents and labq's own configs, which jobs are not expected to read
    mentions: dict[str, list[str]] = field(default_factory=dict)  # by script or config, the file names in its text


@dataclass(frozen=True)
class Reads:
    unseen: frozenset[str] = frozenset()  # programs that it ran and that took no notes. With any, nothing is proved
    opened: frozenset[str] = frozenset()  # for reading, whether they were there or not
    named: frozenset[str] = frozenset()  # files and folders in its arguments or its children's
    listed: frozenset[str] = frozenset()
    searched: frozenset[str] = frozenset()  # folders that Python looked for modules in
    imported: frozenset[str] = frozenset()  # the last parts of the names that it looked for

    def __or__(self, other: Reads) -> Reads:
        return Reads(**{name: places | getattr(other, name) for name, places in vars(self).items()})


UNKNOWN = Reads(unseen=frozenset({"?"}))  # of a job that left no notes


def store_listing(run: RunPaths, source: str, listing: Listing) -> None:
    _store(_path(run, "source", source), codec.to_plain(listing))


def load_listing(run: RunPaths, source: str) -> Listing | None:
    return _load(Listing, _path(run, "source", source))


def store_reads(run: RunPaths, reads: Reads) -> str:
    """Returns the digest to load it by."""
    plain = {name: sorted(places) for name, places in vars(reads).items()}
    digest = hashlib.sha256(json.dumps(plain).encode()).hexdigest()[:12]
    if not (path := _path(run, "reads", digest)).exists():
        _store(path, plain)
    return digest


def load_reads(run: RunPaths, digest: str | None) -> Reads | None:
    return _load(Reads, _path(run, "reads", digest)) if digest else None


def copy_records(origin: RunPaths, run: RunPaths, reads_by_source: Mapping[str, str | None]) -> None:
    for source, reads in reads_by_source.items():
        for kind, digest in (("source", source), ("reads", reads)):
            if digest and not (path := _path(run, kind, digest)).exists() and _path(origin, kind, digest).exists():
                shutil.copyfile(_path(origin, kind, digest), path)


def _path(run: RunPaths, kind: str, digest: str) -> Path:
    return run.private / "code" / f"{kind}-{digest}.json"


def _store(path: Path, plain: codec.Json) -> None:
    path.parent.mkdir(exist_ok=True)
    write_text(path, json.dumps({"format": FORMAT, **plain}))


def _load(kind: type[T], path: Path) -> T | None:
    """None if it is missing or damaged."""
    try:
        stored = json.loads(path.read_bytes()) if exists_now(path) else {}
        version = int(stored["format"])
    except (OSError, ValueError, LookupError, TypeError):
        return None
    refuse_newer(path, version, FORMAT)
    try:
        return codec.from_plain(kind, stored)
    except ValueError:
        return None
