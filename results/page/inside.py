"""Opening a file only if it lies in a run's directory. Jobs and colleagues may put links and pipes there."""

from __future__ import annotations

import errno
import os
import stat
from pathlib import Path
from typing import BinaryIO

from labq.model.paths import RunPaths
from labq.reading.logs import last_lines_of


def open_inside(run: RunPaths, path: Path) -> BinaryIO:
    """A regular file, through links that stay in the run. Raises OSError."""
    root, real = Path(os.path.realpath(run.path)), Path(os.path.realpath(path))
    if not real.is_relative_to(root):
        raise PermissionError(errno.EACCES, "it leads out of the run directory")
    descriptor = os.open(root, os.O_RDONLY)
    for name in real.relative_to(root).parts:  # one at a time, in case a link has taken a folder's place meanwhile
        folder = descriptor
        try:
            descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        finally:
            os.close(folder)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise PermissionError(errno.EACCES, "it is no regular file")
    return open(descriptor, "rb")


def lines_inside(run: RunPaths, log: Path, count: int) -> list[str]:
    """The end of a log; nothing if it cannot be read."""
    try:
        with open_inside(run, log) as file:
            return last_lines_of(file, count)
    except OSError:
        return []
