"""Where a job's files are: the part of a run directory that attempts touch, and paths in the project.

results/rundir.py adds the rest of the run directory, which no worker needs.
docs/reference/run-directory.md shows the layout.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from labq.files import make_folder, write_text
from labq.model.codec import to_plain, to_sparse
from labq.model.outcome import Outcome
from labq.model.spec import Job, Work
from labq.model.upgrade import outcome_from

ORIGINAL_REPOSITORY = "labq-original"  # in the frozen source's private .git, the link to the user's
RESULT_FORMAT = 1  # of result.json
PROJECT = "{source}"  # stands for the project's folder at the start of a stored path


def portable(path: str, project: str) -> str:
    """A path as it is stored and sent: relative to the project if it lies there, so that it holds wherever that is."""
    return PROJECT + path.removeprefix(project) if f"{path}/".startswith(f"{project}/") else path


def resolved(path: str, project: str) -> str:
    """The inverse of `portable`."""
    return project + path.removeprefix(PROJECT) if f"{path}/".startswith(f"{PROJECT}/") else path


@dataclass(frozen=True)
class Places:
    """The paths that a job's placeholders stand for."""

    python: str
    out: str
    source: str
    config: str
    upstream_out: Mapping[str, str]  # stage -> the `{out}` of the job there that this one follows
    checkpoint: str | None = None


@dataclass(frozen=True)
class AttemptDir:
    """`jobs/<job>/attempts/<n>/`, which only that attempt writes until it has ended."""

    path: Path

    @property
    def log(self) -> Path:
        return self.path / "log.txt"

    def rank_log(self, rank: int | None) -> Path:
        return self.path / f"rank{rank}.txt" if rank else self.log

    def ranks(self) -> list[int]:
        """Those that have a log."""
        return sorted({0, *(int(log.stem[4:]) for log in self.path.glob("rank*.txt") if log.stem[4:].isdecimal())})

    @property
    def command(self) -> Path:
        return self.path / "command.json"

    @property
    def logged(self) -> Path:
        """One JSON object per `labq.log` call: {"time": ..., "step": ... or null, "metrics": {name: number}}."""
        return self.path / "metrics.jsonl"

    @property
    def returned(self) -> Path:
        """What a function returned: {"value": as JSON, "repr": text, "metrics": {dotted name: number}}."""
        return self.path / "return.json"

    @property
    def series(self) -> Path:
        """The values of its metrics and logged names, by step. Whoever first reads them after its end may write it."""
        return self.path / ".series"

    @property
    def raised(self) -> Path:
        """The class of the exception that a function raised, with its module."""
        return self.path / ".raised"

    @property
    def files_before(self) -> Path:
        """What `{out}` held when the attempt began, if anything."""
        return self.path / ".before.json"

    @property
    def slot_listing(self) -> Path:
        """A link to the listing of the source that its own working directory was copied from."""
        return self.path / ".listing.json"

    @property
    def found(self) -> Path:
        """Written if it may go on from an earlier attempt's files: {"checkpoint": the one it was given, or null}."""
        return self.path / ".found.json"

    @property
    def restarted(self) -> Path:
        """Written if a warm start was given up: the byte of the log at which the cold one begins."""
        return self.path / ".restarted"

    @property
    def working(self) -> Path:
        """With `quiet_timeout`, a group's hosts tell each other that they are at work by rewriting this."""
        return self.path / ".working"

    @property
    def cwd(self) -> Path:
        """A link to its own working directory, for as long as that holds files which are not in work/ yet."""
        return self.path / "cwd"

    @property
    def result(self) -> Path:
        return self.path / "result.json"


@dataclass(frozen=True)
class JobDir:
    path: Path

    @property
    def out(self) -> Path:
        return self.path / "out"

    @property
    def work(self) -> Path:
        """What it made or changed in its own working directory."""
        return self.path / "work"

    @property
    def cleaned(self) -> Path:
        """An empty file, there from when `labq clean` removes its outputs until it runs again."""
        return self.path / ".cleaned"

    @property
    def left(self) -> Path:
        """Lists the outputs that `leave` keeps on a host. See labq/model/left.py."""
        return self.path / ".left.json"

    @property
    def written(self) -> Path:
        """What changed outside its own folders while it ran on a host that shares no disk."""
        return self.path / "written"

    @property
    def removed(self) -> Path:
        """A JSON list of the paths that it removed there."""
        return self.path / ".removed.json"

    @property
    def log(self) -> Path:
        return self.path / "log.txt"

    @property
    def result(self) -> Path:
        """The outcome that the ledger accepted. The consumer writes it."""
        return self.path / "result.json"

    def config(self, suffix: str) -> Path:
        """The job's `{config}`."""
        return self.path / f"config{suffix}"

    def attempt(self, number: int) -> AttemptDir:
        return AttemptDir(self.path / f"attempts/{number}")

    def telling_log(self, outcome: Outcome) -> Path:
        """The log that shows why it failed."""
        return self.attempt(outcome.attempts).rank_log(outcome.rank) if outcome.rank else self.log

    def last_attempt(self) -> int:
        """The highest attempt on disk, or 0."""
        try:
            return max((int(name) for name in os.listdir(self.path / "attempts") if name.isdecimal()), default=0)
        except FileNotFoundError:
            return 0

    def stored_outcome(self) -> Outcome:
        """The accepted outcome, or that of a later attempt which ended before the consumer heard of it."""
        accepted, last = read_outcome(self.result), self.last_attempt()
        if accepted and accepted.attempts >= last:
            return accepted
        return read_outcome(self.attempt(last).result) or Outcome(attempts=last)

    def accept(self, outcome: Outcome) -> bool:
        """Make an outcome the job's result. False if it was already."""
        text = _outcome_text(self.path.name, outcome)
        if (stored := read_outcome(self.result)) and _outcome_text(self.path.name, stored) == text:
            return False
        make_folder(self.path)
        write_text(self.result, text)
        return True

    def begin_attempt(self, number: int) -> AttemptDir:
        """Create an attempt's directory and point the job's log at it."""
        attempt = self.attempt(number)
        make_folder(self.path)  # without parents, so that a deleted run stays deleted
        self.out.mkdir(exist_ok=True)
        attempt.path.parent.mkdir(exist_ok=True)
        attempt.path.mkdir()
        attempt.log.touch()
        self.cleaned.unlink(missing_ok=True)
        self.left.unlink(missing_ok=True)
        link = self.path / f".log-{number}"
        link.symlink_to(attempt.log.relative_to(self.path))
        os.replace(link, self.log)
        return attempt


def _outcome_text(job: str, outcome: Outcome) -> str:
    gpu_use = to_sparse(outcome.gpu_use) if outcome.gpu_use else {}
    keys = to_plain(replace(outcome))  # a copy, since a decoded record lacks the fields that are at their defaults
    return json.dumps({"format": RESULT_FORMAT, "job": job, **keys, "gpu_use": gpu_use}, indent=1) + "\n"


def write_outcome(path: Path, job: str, outcome: Outcome) -> None:
    write_text(path, _outcome_text(job, outcome))


def read_outcome(path: Path) -> Outcome | None:
    """The outcome in a result.json; None if there is none, or a power cut left it empty."""
    try:
        return outcome_from(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, AttributeError):
        return None


@dataclass(frozen=True)
class RunPaths:
    path: Path  # absolute

    @property
    def info(self) -> Path:
        return self.path / "run.json"

    @property
    def src(self) -> Path:
        return self.path / "src"

    @property
    def private(self) -> Path:
        return self.path / ".labq"

    @property
    def jobs(self) -> Path:
        return self.path / "jobs"

    @property
    def replaced(self) -> Path:
        """What jobs had before they were started afresh: `<job>` if that is a result, and else `<job>~<anything>`."""
        return self.path / "replaced"

    @property
    def held(self) -> Path:
        """Files from src/ that may be those of a job that starts afresh, or another's. They go back afterwards."""
        return self.private / "held"

    def earlier(self, name: str) -> JobDir:
        """A job's folder as it was when it had succeeded, while it is being run again."""
        return JobDir(self.replaced / name)

    def slot(self, name: str) -> Path:
        """A copy of src/ for one job at a time. It lies beside src/, so that a relative path means the same in both."""
        return self.path / f"slot-{name}"

    def incoming(self, name: str) -> Path:
        """Files from another host, until all of them are whole."""
        return self.private / f"incoming-{name}"

    def slots(self) -> list[Path]:
        return list(self.path.glob(self.slot("*").name))

    def job(self, name: str) -> JobDir:
        return JobDir(self.path.joinpath("jobs", name))

    def folders_of(self, job: Job) -> list[Path]:
        """Where a metric's or a checkpoint's `file` is looked for, in this order."""
        return [self.out_of(job), self.job(job.name).work]

    def out_of(self, job: Job) -> Path:
        return Path(job.out) if job.out else self.job(job.name).out

    def places(self, work: Work, project: str, python: str) -> Places:
        job, template = work.job, work.stage.template
        return Places(
            python=resolved(python, project),
            out=resolved(str(self.out_of(job)), project),
            source=project,
            config=str(self.job(job.name).config(template.suffix)) if template else "",
            upstream_out={stage: str(self.job(name).out) for stage, name in job.upstream.items()},
        )
