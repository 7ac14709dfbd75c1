"""The boundary of an attempt: a worker is given an `AttemptSpec`, and gives back an `AttemptResult`."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum

from labq.model.codec import Json
from labq.model.outcome import Outcome
from labq.model.spec import Mail, Policy, Tracking, Work

COMMAND_FORMAT = 1


@dataclass(frozen=True)
class Scratch:
    """For an attempt that must leave its run as it is."""

    folder: str  # where it works instead. It exists
    source: str  # the frozen source to copy: the run's, an earlier one, or a new one
    carried: list[str] = field(default_factory=list)  # what jobs wrote into the run's src/, and `source` lacks
    continues: bool = False  # it begins with a copy of the job's files


@dataclass(frozen=True)
class Origin:
    """Where a run's files are, as its submitter sees them. A workspace turns these into paths on its own host."""

    run_id: str
    run_dir: str
    project: str
    python: str  # as `paths.portable` spells it
    frozen: bool  # jobs work in the run's copy of the project
    former_projects: list[str] = field(default_factory=list)  # an editable install may still point there
    own_workdir: bool = False
    shared: list[str] = field(default_factory=list)
    source_digest: str | None = None
    scratch: Scratch | None = None
    generation: str = ""


@dataclass(frozen=True)
class Secrets:
    """What only the ledger holds, and only until the run closes."""

    env: dict[str, str] = field(default_factory=dict, repr=False)
    base_env: dict[str, str] | None = field(default=None, repr=False)  # replaces the worker's own, under `env`
    mail: Mail | None = None
    job_env: dict[str, list[str]] = field(default_factory=dict, repr=False)  # text, placeholder, text, ..., text


@dataclass(frozen=True)
class AttemptSpec:
    """All that a worker needs for one attempt. Paths in `work` are relative to the project, if they lie in it."""

    origin: Origin
    work: Work
    number: int  # from 1
    generation: str  # of the run's plan; a resume begins a new one
    policy: Policy
    secrets: Secrets
    track: Tracking | None = None
    may_be_pruned: bool = False
    python_on_path: bool = False

    @property
    def run_key(self) -> str:
        """Attempts with the same one have the same source and plan, so they may share slots and warm parents."""
        return f"{self.origin.run_id}/{self.generation}"


@dataclass(frozen=True)
class Prepared:
    """What a workspace settled for one attempt. A group's leader passes it on to the other hosts."""

    workdir: str | None = None  # the name of the copy of src/ that it works in, if it has one
    checkpoint: str | None = None  # the path of the one that it goes on from; absolute, or from the run directory
    is_mirrored: bool = False  # all this was made on a host that shares no disk


@dataclass(frozen=True)
class Command:
    """An attempt's command.json: what was started. It is filled in from the plan, and so holds no secret."""

    argv: list[str]
    cwd: str
    env: dict[str, str]  # the entries of `env` that pass it values; a `${VAR}` is not expanded
    arguments: Json | None  # of a function
    format: int = COMMAND_FORMAT


class Verdict(str, Enum):
    """Whose doing an attempt's end was. From this the ledger decides whether the job runs again."""

    SUCCEEDED = "succeeded"
    FAILED = "failed"  # by its own fault: costs a retry
    LOST = "lost"  # by the host's fault: counts against max_lost
    STOPPED = "stopped"  # on request: costs nothing
    CROWDED = "crowded"  # out of GPU memory, on a card that labq chose to share: costs nothing, and the run packs less


@dataclass(frozen=True)
class AttemptResult:
    verdict: Verdict
    outcome: Outcome
