"""What every workspace promises. tests/workers/test_workspaces.py holds each one to it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from labq.model.attempt import AttemptSpec, Origin, Prepared
from labq.model.outcome import Notice, Outcome
from labq.model.paths import AttemptDir, JobDir, Places


@dataclass(frozen=True)
class AttemptPaths:
    """An attempt's paths on this host, all absolute."""

    run_dir: Path
    job: JobDir
    attempt: AttemptDir
    cwd: Path
    original: Path | None  # the user's project, if `cwd` is a copy of it
    places: Places
    folders: list[Path]  # that hold the job's files once it has ended: `{out}` first


class Superseded(Exception):
    """An attempt with this number, or a later one, has begun already."""


class HostFault(Exception):
    """This host cannot take the attempt, and another may. The text names the host."""


class Workspace(ABC):
    """One run's files, as this host reaches them. An attempt calls `prepare`, `vacate` and `collect`, in that order."""

    def __init__(self, origin: Origin) -> None:
        self.origin = origin

    @abstractmethod
    def refusal(self, host: str) -> str | None:
        """Why this host cannot run the run's jobs, with the remedy. It is asked before any of them is claimed."""

    @abstractmethod
    def is_out_of_reach(self) -> bool:
        """Whether the server of its files gives errors, which may pass."""

    def fault(self) -> str | None:
        """Asked when a job has failed: what is wrong with this host, that may be the cause."""
        return None

    def localized(self, spec: AttemptSpec) -> AttemptSpec:
        """With the paths and variables that the job is to have on this host."""
        return spec

    @abstractmethod
    def prepare(self, spec: AttemptSpec) -> Prepared:
        """Make the source, the working directory, `{out}` and `{config}` ready.

        Raises Superseded, HostFault, BadInput or OSError.
        """

    @abstractmethod
    def locate(self, spec: AttemptSpec, prepared: Prepared) -> AttemptPaths:
        """Touches nothing, since a group's other hosts ask this too, and only its leader prepares."""

    def join(self, spec: AttemptSpec, prepared: Prepared) -> Prepared:
        """In place of `prepare`, on a group's other hosts. They call `part` in place of `vacate` and `collect`."""
        return prepared

    def part(self, spec: AttemptSpec) -> None:  # noqa: B027
        """Put what this host's ranks wrote in the run directory. Raises OSError."""

    def close(self) -> None:  # noqa: B027
        """The attempt has been reported, and needs none of its files here any more."""

    def vacate(self, spec: AttemptSpec) -> list[Notice]:
        """Once its last process has gone, free the working directory for the next job. Raises OSError."""
        return []

    @abstractmethod
    def collect(self, spec: AttemptSpec, outcome: Outcome) -> None:
        """Put the attempt's files and its outcome in the run directory, before the ledger hears of it.

        It is called again if a resume has the attempt's metrics read anew. Where the files are not there
        already, it raises Superseded or OSError if they do not arrive.
        """
