"""A config, checked and planned: all that a submit needs, with nothing created yet."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from labq.model.spec import Job, Mail, Plan
from producers.slurm.batch import Batch
from results.rundir import RunDir

Say = Callable[[str], None]  # tells the user something on the way
Done = dict[str, dict[str, float]]  # the jobs whose work is there, with their metrics


class Destination(Protocol):
    """A place outside the run directory that the jobs fill, such as a dataset. What it holds decides what is done."""

    def check(self, run: RunDir | None, *, try_code: bool) -> None:
        """Refuse what `run`, or a new one, may not do there. Touches nothing; with `try_code`, may run the user's."""

    def survey(self, say: Say) -> Done:
        """Touches nothing."""

    def claim(self, run: RunDir, say: Say, *, is_new: bool) -> Done:
        """Make it ready for the run's jobs."""


@dataclass(frozen=True)
class SnapshotOptions:
    ignore: list[str] = field(default_factory=list)  # patterns as in .gitignore
    extra: dict[Path, str] = field(default_factory=dict)  # absolute original -> its relative place in src/
    secret_files: list[Path] = field(default_factory=list)  # absolute; linked and never copied
    own_workdir: bool = False  # as in the plan, like `shared`
    shared: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Submission:
    plan: Plan
    jobs: list[Job]  # each after the jobs that it waits for
    output: Path  # the absolute root of run directories
    config_text: str  # the run's config.yaml: resolved, without secrets, and a config that plans the same jobs
    config_path: Path | None = None
    snapshot: SnapshotOptions = field(default_factory=SnapshotOptions)
    env: dict[str, str] = field(default_factory=dict, repr=False)  # expanded, so for the ledger only
    job_env: dict[str, list[str]] = field(default_factory=dict, repr=False)  # the same, cut at its placeholders
    reuse: bool = False  # take the results of earlier runs where they still hold
    mail: Mail | None = None
    slurm: Batch | None = None
    remove_dirs: list[Path] = field(default_factory=list)  # absolute; emptied before a fresh run
    destination: Destination | None = None
    notes: list[str] = field(default_factory=list)  # to show the user
    faults: list[str] = field(default_factory=list)  # notes in a dry run, and otherwise bad input
