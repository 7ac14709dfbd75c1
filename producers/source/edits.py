"""What has happened since a source was frozen: the user's edits to the project, and what jobs wrote into the copy."""

from __future__ import annotations

import filecmp
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from results.rundir import RunDir


def edited_since(frozen: Path, source: Path, configs: Iterable[str | Path | None]) -> list[str]:
    """The places whose originals are newer than their frozen copy, and differ from it, but for labq's `configs`."""
    left_out, found = {os.path.realpath(path) for path in configs if path}, []
    for folder, folders, names in os.walk(frozen):
        original = source / os.path.relpath(folder, frozen)
        folders[:] = sorted(
            name for name in folders if name not in ("__pycache__", ".git") and os.path.isdir(original / name)
        )
        for name in sorted(names):
            with suppress(OSError):
                was, now = os.lstat(copy := os.path.join(folder, name)), os.stat(path := original / name)
                is_newer = stat.S_ISREG(was.st_mode) and now.st_mtime_ns > was.st_mtime_ns
                if is_newer and not filecmp.cmp(copy, path, shallow=False) and os.path.realpath(path) not in left_out:
                    found.append(str(path.relative_to(source)))
    return found


def written_beside(run: RunDir, other: Path, carried: Sequence[str]) -> list[str]:
    """The places in the run's src/ that jobs wrote, there or in an earlier one, and that another source lacks."""
    frozen_at = run.info.stat().st_mtime

    def under(folder: Path) -> Iterator[str]:
        for path in (run.src / folder).glob("*"):
            place = folder / path.name
            if path.name in (".git", "__pycache__"):  # the old commits and refs would hide the new ones
                continue
            if not os.path.lexists(other / place):
                if path.lstat().st_mtime > frozen_at or any(map(place.is_relative_to, carried)):
                    yield str(place)
            elif all(each.is_dir() and not each.is_symlink() for each in (path, other / place)):
                yield from under(place)

    return list(under(Path()))
