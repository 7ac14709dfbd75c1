"""What a worker tells `labq doctor` about its host."""

from __future__ import annotations

import os
import platform
import shutil
import threading
from contextlib import suppress
from typing import Any

import labq

_PATIENCE_S = 2


def report(worker: str, folder: str = "", python: str = "", **_: str) -> dict[str, Any]:
    """`folder` is one that the doctor has just made in the output root. What could not be found out is missing."""
    found: dict[str, Any] = {"worker": worker, "version": labq.__version__, "python_version": platform.python_version()}
    with suppress(OSError):
        found["shared_memory"] = shutil.disk_usage("/dev/shm").total

    def look() -> None:
        found["has_python"] = os.access(python, os.X_OK)
        with suppress(OSError):
            os.listdir(os.path.dirname(folder))  # makes NFS look again
        found.update(sees=os.path.isdir(folder), may_write=os.access(folder, os.W_OK | os.X_OK))

    # This runs in Celery's loop, which a hung mount must not stop.
    thread = threading.Thread(target=look, daemon=True)
    thread.start()
    thread.join(_PATIENCE_S)
    return dict(found)
