"""What a runner is started with: one process of one attempt, with every path and value filled in."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from labq.model.paths import AttemptDir, JobDir
from labq.model.spec import Tracking

MARK = "LABQ_RUNNER"  # a variable whose value only one attempt's processes have


@dataclass
class Lease:
    """The ledger's word that an attempt is its job's current one. The heartbeat writes it, and runners ask for it."""

    renewed_at: float = -math.inf  # on the monotonic clock, from just before the ledger was asked


@dataclass(frozen=True)
class Launch:
    """One attempt at a command (`argv`) or a function. Its directory exists already."""

    python: str
    argv: list[str] | None
    function: str | None
    params: dict[str, Any]  # a function's arguments, and what `labq.context()` shows
    cwd: Path
    env: dict[str, str] = field(repr=False)  # the job's whole environment
    run_dir: Path
    job: JobDir
    attempt: int
    out: Path
    source: Path | None  # the original project, if `cwd` is its frozen copy
    timeout_s: float | None
    grace_s: float
    lease_s: float
    lease: Lease = field(default_factory=Lease)
    card_locks: Sequence[int] = ()  # descriptors that its processes inherit, so that its cards outlast a killed worker
    src: Path | None = None  # the run's frozen source, if `cwd` is a slot that was copied from it
    former_sources: list[str] = field(default_factory=list)  # where `source` lay before a move
    rank: int | None = None  # in a group
    is_group: bool = False
    is_trainer: bool = False
    track: Tracking | None = None
    run_key: str = ""  # its run and generation. Jobs with the same one may share parents
    warm: bool = True
    own_variables: frozenset[str] = frozenset()  # those of `env` that the config fills in for each job
    shown_env: dict[str, str] = field(default_factory=dict)  # those that pass it values, with no secret expanded

    @cached_property
    def dir(self) -> AttemptDir:
        return self.job.attempt(self.attempt)

    def private(self, name: str, suffix: str = "") -> Path:
        """A file of this rank's in the attempt's directory."""
        return self.dir.path / f".{name}{self.rank or ''}{suffix}"
