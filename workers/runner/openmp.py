"""Clearing up after LLVM's and Intel's OpenMP, which conda's torch and numpy load.

It makes a file in /dev/shm for each process, a forked one too, and removes it in a destructor. No parent, runner,
warm job or killed job runs that, so a large run would fill /dev/shm.
"""

from __future__ import annotations

import os


def remove_file_of(pid: int) -> None:
    """The file only serves to detect a second OpenMP in that process, so it can go once that loads nothing more."""
    try:  # noqa: SIM105 (every job would wait for `contextlib`)
        os.unlink(f"/dev/shm/__KMP_REGISTERED_LIB_{pid}_{os.getuid()}")
    except OSError:
        pass
