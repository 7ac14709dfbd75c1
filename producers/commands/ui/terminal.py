"""Running a labq command as the terminal that started `labq ui` would, so that the page does nothing of its own."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
from collections.abc import Sequence

from broker import settings
from labq.errors import BadInput

# Python puts the working directory first, and a project may have a package of the same name as one of labq's.
_MAIN = "import sys; sys.path[:] = filter(None, sys.path); from producers.entry import main; main()"


def spell(words: Sequence[str]) -> str:
    return shlex.join(["labq", *words])


def run_labq(words: Sequence[str], folder: str | None = None) -> str:
    """What it said on stderr. If it fails, that is raised."""
    if any("\0" in word for word in words):
        raise BadInput("A command cannot hold a NUL character.")
    done = subprocess.run(
        [sys.executable, "-c", _MAIN, *words],
        cwd=folder,
        env={**os.environ, "LABQ_HOME": str(settings.home().parent)} if folder and "LABQ_HOME" in os.environ else None,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="backslashreplace",
        start_new_session=True,  # Ctrl-C on the server does not cut a resume short, and ssh asks no password there
    )
    if done.returncode:
        raise BadInput(done.stderr.strip().removeprefix("labq: ") or f"The command exited with {done.returncode}.")
    return done.stderr.strip()
