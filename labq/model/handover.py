"""Letting a run's submitter read and remove what its jobs made, where they ran as another account."""

from __future__ import annotations

import os
import stat
from collections import Counter
from contextlib import suppress
from pathlib import Path

from labq.files import is_groups
from labq.model.paths import RunPaths


def is_anothers(run: RunPaths) -> bool:
    """Whether a run is another account's, and shared with this one through its group."""
    with suppress(OSError):
        return run.path.stat().st_uid != os.getuid() and is_groups(run.path)
    return False


def hand_over(run: RunPaths, *paths: Path) -> None:
    """Give the run's group what this account has at or below `paths`. In a run of its own, nothing is even listed.

    Nothing outside changes: no symbolic link is followed, and a file that also has a name elsewhere is left.
    """
    if not is_anothers(run):
        return
    with suppress(OSError):
        walk, real_run = _Walk(run.path.stat().st_gid), run.path.resolve()
        for path in paths:
            if path.is_relative_to(run.path):
                path = real_run / path.relative_to(run.path)
            if os.path.realpath(path) == str(path):
                walk.visit(str(path), None)


class _Walk:
    """It goes by descriptors, since a job that still runs may put a link in a name's place at any moment."""

    def __init__(self, gid: int) -> None:
        self._uid, self._gid = os.getuid(), gid
        self._names_seen: Counter[tuple[int, int]] = Counter()  # by file

    def visit(self, name: str, parent: int | None) -> None:
        with suppress(OSError, RecursionError):
            info = os.stat(name, dir_fd=parent, follow_symlinks=False)
            if not (stat.S_ISDIR(info.st_mode) or self._needs_change(info)):
                return
            handle = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)  # which needs no right to read
            try:
                itself, info = f"/proc/self/fd/{handle}", os.fstat(handle)
                if self._needs_change(info) and self._is_only_here(info):
                    with suppress(PermissionError):  # an ACL may have let us in, and not the group
                        os.chown(itself, -1, self._gid)
                        os.chmod(itself, _opened(info.st_mode))
                for inner in os.listdir(itself) if stat.S_ISDIR(info.st_mode) else ():
                    self.visit(inner, handle)
            finally:
                os.close(handle)

    def _needs_change(self, info: os.stat_result) -> bool:
        is_ours = info.st_uid == self._uid and (stat.S_ISDIR(info.st_mode) or stat.S_ISREG(info.st_mode))
        return is_ours and (info.st_gid, stat.S_IMODE(info.st_mode)) != (self._gid, _opened(info.st_mode))

    def _is_only_here(self, info: os.stat_result) -> bool:
        self._names_seen[info.st_dev, info.st_ino] += 1
        return stat.S_ISDIR(info.st_mode) or self._names_seen[info.st_dev, info.st_ino] >= info.st_nlink


def _opened(mode: int) -> int:
    """A file that the group can read stays as it is, or a copy of the source would pass for one that a job changed."""
    bits = stat.S_IMODE(mode)
    if stat.S_ISDIR(mode):
        return bits | stat.S_ISGID | 0o770
    return bits if bits & stat.S_IRGRP else bits & 0o777 | 0o440 | (bits & 0o700) >> 3
