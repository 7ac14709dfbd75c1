"""Asking another program, such as git or the jobs' Python, where having no answer is no error."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path


def output_of(argv: list[str], cwd: Path, env: dict[str, str], patience_s: float, given: str = "") -> str | None:
    """What it prints with `given` as its input. None if it is missing, fails or takes too long."""
    try:
        done = subprocess.run(
            argv, cwd=cwd, env=env, input=os.fsencode(given), capture_output=True, timeout=patience_s, check=True
        )
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
    return os.fsdecode(done.stdout)
