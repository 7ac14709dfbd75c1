"""What lies in a folder, and how much of the disk it takes."""

from __future__ import annotations

import os
import stat
from collections import Counter
from collections.abc import Container, Iterator
from contextlib import suppress

_BLOCK_BYTES = 512


def walk(folder: str, mounts: Container[str] = ()) -> Iterator[tuple[str, os.stat_result]]:
    """All that is below a folder, each folder before what it holds. No link is followed, and no mount is entered.

    A bind mount has its parent's device, so it is known only if its real path is among `mounts`.
    """
    try:
        device, folders = os.stat(folder).st_dev, [folder]
    except OSError:
        return
    while folders:
        with suppress(OSError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                try:
                    info = entry.stat(follow_symlinks=False)
                except OSError:
                    continue
                is_folder = stat.S_ISDIR(info.st_mode)
                if entry.path not in mounts and not (is_folder and info.st_dev != device):
                    yield entry.path, info
                    if is_folder:
                        folders.append(entry.path)


def bytes_of(info: os.stat_result) -> int:
    return info.st_blocks * _BLOCK_BYTES


class Usage:
    """Counts blocks and not lengths, so a sparse file is small, and a file with several names counts once."""

    def __init__(self) -> None:
        self.taken = 0  # bytes
        self.freed = 0  # bytes, if all these names go: a file that has another name elsewhere stays
        self._names: Counter[tuple[int, int]] = Counter()

    def add(self, info: os.stat_result) -> None:
        size, names, seen = bytes_of(info), 1, 1
        if info.st_nlink > 1 and not stat.S_ISDIR(info.st_mode):
            self._names[info.st_dev, info.st_ino] += 1
            names, seen = info.st_nlink, self._names[info.st_dev, info.st_ino]
        if seen == 1:
            self.taken += size
        if seen == names:
            self.freed += size
