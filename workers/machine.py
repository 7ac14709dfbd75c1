"""The host's cores and memory, and what a job's processes use of the host."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # a container's quota; "max" means none
        quota, period = map(int, (_CGROUPS / "cpu.max").read_text().split())
        cores = min(cores, max(1, quota // period))
    with suppress(KeyError, ValueError):  # not every Slurm binds a job to its cores
        cores = min(cores, int(os.environ["SLURM_CPUS_ON_NODE"]))
    return cores


def free_memory() -> int:
    """Bytes that jobs could take, within the limit of a container or a Slurm job."""
    free = psutil.virtual_memory().available
    with suppress(OSError):
        own = _CGROUPS / Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip().lstrip("/")
        for group in (own, *own.parents):
            with suppress(OSError, ValueError, KeyError):  # "max" means no limit
                held = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                free = min(free, int((group / "memory.max").read_text()) - int(held["anon"]))
    return int(free)


def used_by(pids: Iterable[int]) -> tuple[float, int]:
    """The CPU seconds and the bytes of some processes and their descendants. Mapped libraries are shared, so free."""
    seconds, memory = 0.0, 0
    for pid in pids:
        with suppress(psutil.Error):
            top = psutil.Process(pid)
            for process in (top, *top.children(recursive=True)):
                with suppress(psutil.Error):
                    held = process.memory_info()
                    seconds += sum(process.cpu_times()[:4])
                    memory += held.rss - getattr(held, "shared", 0)
    return seconds, memory
