"""Giving the terminal to a session. Producers import nothing of workers, so this process becomes one of theirs."""

from __future__ import annotations

import os
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

import labq
from labq.model import codec
from labq.model.session import Session


def hand_over(session: Session) -> NoReturn:
    with tempfile.TemporaryFile("w+", encoding="ascii") as file:  # it has no name, since it may hold secrets
        file.write(codec.dumps(session))
        file.seek(0)
        os.set_inheritable(file.fileno(), True)
        os.chdir(Path(labq.__file__).parents[1])  # so that `-m` finds no `workers` of the user's
        os.execv(sys.executable, [sys.executable, "-m", "workers.terminal", str(file.fileno())])
