"""Settings that come from the environment."""

from __future__ import annotations

import getpass
import math
import os
import socket
import sys
from pathlib import Path

from labq.errors import BadInput

BROKER_VARIABLES = ("LABQ_BROKER", "CELERY_BROKER_URL")
FLOWER_NOTE_VARIABLE = "LABQ_FLOWER_NOTE"  # private: from `labq flower` to the Flower that it becomes
HUB_VARIABLE = "LABQ_HUB"  # private: a `Posting` as JSON. Only a worker that a hub started has it
ON_DEMAND_VARIABLE = "LABQ_ON_DEMAND"  # private: marks a daemon that a command started, and that leaves when idle
BATCH_VARIABLE = "LABQ_BATCH_JOB"  # private: the Slurm job that `labq slurm` started this worker in


def broker_url() -> str | None:
    """The shared broker's URL, or None for the local cluster."""
    return next((url for name in BROKER_VARIABLES if (url := os.environ.get(name, "").strip())), None)


def home() -> Path:
    """The state of this user's daemons. A Slurm allocation has its own, as they use its cards and die with it."""
    host, allocation = host_home(), os.environ.get("SLURM_JOB_ID", "")
    return host.with_name(f"{host.name}-slurm-{allocation}") if allocation.isdecimal() else host


def host_home() -> Path:
    """This user's state on this host."""
    root = Path(os.environ.get("LABQ_HOME") or "~/.local/state/labq").expanduser().absolute()
    return root / socket.gethostname()


def has_terminal() -> bool:
    """Whether the user can be asked a question."""
    return all(stream and stream.isatty() for stream in (sys.stdin, sys.stderr))


def locks() -> Path:
    """Where this host's workers meet. No cleaner removes the default, and a service's private /tmp does not hide it."""
    return Path(os.environ.get("LABQ_LOCKS") or "/dev/shm").expanduser().absolute()


def user() -> str:
    try:
        return os.environ.get("LABQ_USER") or getpass.getuser()
    except (KeyError, OSError):  # a container's uid may have no name
        return str(os.getuid())


def person() -> str:
    """Who gives this command. People who share an account differ in LABQ_USER."""
    return f"{os.getuid()}:{user()}"


def lease_s() -> float:
    return _positive("LABQ_LEASE_S", 30)


def tick_s() -> float:
    """The time between a daemon's heartbeats."""
    return min(1.0, lease_s() / 6)


def idle_s() -> float:
    return _positive("LABQ_IDLE_S", 60)


def gpu_ignore() -> list[str]:
    return sorted(filter(None, map(str.strip, os.environ.get("LABQ_GPU_IGNORE", "").split(","))))


def slots(default: int) -> int:
    number = _positive("LABQ_SLOTS", default)
    if number != int(number):
        raise BadInput(f"LABQ_SLOTS is {number:g}. Set it to a whole number, or unset it.")
    return int(number)


def is_on_demand() -> bool:
    return ON_DEMAND_VARIABLE in os.environ


def has_hub() -> bool:
    """Whether this process is on a host that was reached by SSH."""
    return bool(os.environ.get(HUB_VARIABLE))


def batch_job() -> str:
    return os.environ.get(BATCH_VARIABLE, "")


def _positive(name: str, default: float) -> float:
    text = os.environ.get(name) or str(default)
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise BadInput(f"{name} is {text!r}. Set it to a number above 0, or unset it.")
    return number
