"""Telling what each attempt wrote in a job's files, from listings that are made before it starts."""

from __future__ import annotations

import glob
import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

from labq.files import write_text
from labq.model.paths import AttemptDir
from labq.reading.parts import Part

# A path under {out} -> [inode, size, modification time, digest]. Times are only compared with themselves.
Listing = dict[str, list[int]]

EVENT_FILES = "**/*tfevents*"  # as TensorBoard knows its own

_DIGEST_BYTES = 1 << 16
_ANY_INODE = 0


def list_files(patterns: Iterable[str], folders: Sequence[Path]) -> Listing:
    """How the files that match stand before an attempt, so that what it writes can be told from the rest."""
    listing = {}
    for pattern in patterns:
        for name, path in files_matching(folders, pattern).items():
            with suppress(OSError):
                stat = path.stat()
                listing[name] = [stat.st_ino, stat.st_size, stat.st_mtime_ns, digest_of(path, stat.st_size)]
    return listing


def make_portable(attempt: AttemptDir) -> None:
    """Have an attempt's listing hold for copies of the files too."""
    if listing := _listing(attempt):
        write_text(attempt.files_before, json.dumps({name: [_ANY_INODE, *it[1:]] for name, it in listing.items()}))


def written_by(attempts: Sequence[AttemptDir], folders: Sequence[Path], pattern: str) -> list[tuple[Part, AttemptDir]]:
    """What is still there of each attempt's writing in the files that match, oldest first."""
    listings = [_listing(attempt) for attempt in attempts]
    parts = []
    for name, path in files_matching(folders, pattern).items():
        stat = path.stat()
        end, modified = stat.st_size, stat.st_mtime_ns
        for index, listing in reversed(list(enumerate(listings))):
            inode, size, modified_before, digest = listing.get(name, (None, 0, None, None))
            is_intact = inode in (stat.st_ino, _ANY_INODE) and end >= size and digest_of(path, size) == digest
            if is_intact and (end, modified) == (size, modified_before):
                continue
            start = size if is_intact and end > size else 0  # appended to, or else written anew
            parts.append((index, modified, path, start, end))
            if not start:
                break
            end, modified = size, modified_before or 0
    return [(Part(path, start, end), attempts[index]) for index, _, path, start, end in sorted(parts)]


def has_lost_lines(attempts: Sequence[AttemptDir], folders: Sequence[Path], pattern: str) -> bool:
    """Whether one of these attempts wrote over a file of an earlier one. A JSON document is always written whole."""
    listings = [_listing(attempt) for attempt in attempts[1:]]
    return any(
        name in listing and path.suffix != ".json" and not _begins_as(path, listing[name])
        for name, path in files_matching(folders, pattern).items()
        for listing in listings
    )


def _begins_as(path: Path, listed: list[int]) -> bool:
    _, size, _, digest = listed
    return path.stat().st_size >= size and digest_of(path, size) == digest


def _listing(attempt: AttemptDir) -> Listing:
    return dict(json.loads(attempt.files_before.read_bytes())) if attempt.files_before.exists() else {}


def files_matching(folders: Sequence[Path], pattern: str) -> dict[str, Path]:
    """The matches in the first folder that has any, by their paths from `{out}`. Event files count in every folder."""
    found = ([folder / name for name in names_matching(folder, pattern)] for folder in folders)
    if pattern == EVENT_FILES:  # each once, though a link such as `latest` leads to it too
        paths = sorted(chain(*found), key=lambda path: path == path.resolve())
        return {os.path.relpath(path, folders[0]): path for path in {path.resolve(): path for path in paths}.values()}
    return {os.path.relpath(path, folders[0]): path for path in next(filter(None, found), [])}


def names_matching(out: Path, pattern: str) -> list[str]:
    # The pattern itself is tried too, since a plain name may hold brackets.
    names = {pattern, *glob.glob(pattern, root_dir=out, recursive=True)}
    found = []
    for name in sorted(names):
        with suppress(OSError):
            if (out / name).is_file():
                found.append(name)
    return found


def digest_of(path: Path, size: int) -> int:
    """Stands for the first `size` bytes of a file, by their two ends."""
    with open(path, "rb") as file:
        head = file.read(min(size, _DIGEST_BYTES))
        file.seek(size - len(head))
        return int.from_bytes(hashlib.blake2b(head + file.read(len(head)), digest_size=6).digest(), "big")
