"""The run directory, a run's durable record. With labq/model/paths.py, this module has the paths in it."""

from __future__ import annotations

import json
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec

from labq.errors import BadInput
from labq.files import age_s, locked, refuse_newer, replacing, write_text
from labq.model import codec
from labq.model.outcome import Notice
from labq.model.paths import Places, RunPaths, portable
from labq.model.spec import Job, Plan
from labq.model.states import State
from labq.model.upgrade import plan_from
from results.relocation import Relocation, first_dir, is_same_folder

FORMAT_VERSION = 2

_NUMBER = re.compile(r"[0-9]+")


@dataclass(frozen=True)
class Commit:
    commit: str
    branch: str | None
    dirty: bool | None


@dataclass(frozen=True)
class Interpreter:
    executable: str
    version: str | None


class RunInfo(msgspec.Struct, frozen=True):
    """run.json: who submitted the run, and from what."""

    id: str
    user: str
    name: str = ""
    host: str = ""
    created: str = ""
    labq: str = ""
    config: str | None = None
    source: str = ""
    source_digest: str | None = None
    git: Commit | None = None
    python: Interpreter | None = None
    packages: dict[str, str] = {}
    assumed: dict[str, str] = {}  # by --assume, what the jobs used that ran before a parameter was added
    dir: str = msgspec.field(name="_dir", default="")  # where it lay while its project was `source`
    carried: list[str] = msgspec.field(name="_carried", default=[])  # what jobs wrote into an earlier src/


@dataclass(frozen=True)
class Conclusion:
    """What `_finished.txt` says, for programs."""

    state: str  # succeeded, failed or cancelled
    counts: dict[State, int]


class RunDir(RunPaths):
    @classmethod
    def create(cls, root: Path, name: str) -> RunDir:
        """Make the next numbered directory under `root`."""
        root.mkdir(parents=True, exist_ok=True)
        with locked(root / ".labq.lock"):
            run = cls.next(root, name)
            run.path.mkdir()
        run.private.mkdir()
        run.jobs.mkdir()
        return run

    @classmethod
    def next(cls, root: Path, name: str) -> RunDir:
        number = max((run.number for run in cls.under(root)), default=-1) + 1
        return cls(root / f"{number:05d}-{name}")

    @classmethod
    def under(cls, root: Path) -> list[RunDir]:
        """Every directory in `root` whose name begins with a number, lowest first. Some may be another tool's."""
        if not root.is_dir():
            return []
        with os.scandir(root) as entries:
            runs = [cls(root / entry.name) for entry in entries if _NUMBER.match(entry.name) and entry.is_dir()]
        return sorted(runs, key=lambda run: run.number)

    @classmethod
    def is_own_name(cls, name: str) -> bool:
        """Whether a run directory keeps this name for itself."""
        run = cls(Path("run"))
        members = [getattr(run, each) for each in dir(cls) if isinstance(getattr(cls, each), property)]
        return name.startswith(("src-", "slot-")) or run.path / name in members

    @property
    def number(self) -> int:
        match = _NUMBER.match(self.path.name)
        return int(match[0]) if match else -1

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def log(self) -> Path:
        return self.path / "log.txt"

    @property
    def results_csv(self) -> Path:
        return self.path / "results.csv"

    @property
    def summary_csv(self) -> Path:
        return self.path / "summary.csv"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def best(self) -> Path:
        return self.path / "best.yaml"

    @property
    def rungs(self) -> Path:
        return self.private / "rungs.jsonl"

    @property
    def durations(self) -> Path:
        return self.private / "durations.json"

    @property
    def abort(self) -> Path:
        return self.path / "abort.txt"

    @property
    def finished(self) -> Path:
        return self.path / "_finished.txt"

    @property
    def error_file(self) -> Path:
        return self.path.with_name(f"{self.path.name}-error.txt")

    @property
    def plan_file(self) -> Path:
        """The plan on its first line, then a job per line: one file, so that the two change together."""
        return self.private / "plan.jsonl"

    @property
    def restart(self) -> Path:
        """The jobs that a resume is about to start afresh; see producers/submitting/restarting.py."""
        return self.private / "restart.json"

    @property
    def slurm_batch(self) -> Path:
        return self.private / "slurm.json"

    @property
    def slurm_logs(self) -> Path:
        return self.path / "slurm"

    def lock(self) -> AbstractContextManager[None]:
        """Held to open the run and to finish it, so that a resume and a consumer take turns."""
        return locked(self.private / "lock")

    def places_of(self, plan: Plan, job: Job) -> Places:
        return self.places(plan.work(job), plan.source, plan.python)

    def is_run(self) -> bool:
        return self.info.is_file() and self.plan_file.is_file()

    def write_info(self, info: RunInfo) -> None:
        stored = {"format": FORMAT_VERSION, **codec.to_plain(info), "_dir": info.dir or str(self.path)}
        write_text(self.info, json.dumps(stored, indent=1) + "\n", durable=True)

    def amend_info(self, info: RunInfo) -> None:
        """Keeps the file's time, which tells the files that were frozen in src/ from those that jobs wrote there."""
        frozen_at = self.info.stat().st_mtime_ns
        self.write_info(info)
        os.utime(self.info, ns=(frozen_at, frozen_at))

    def read_info(self) -> RunInfo:
        with _undamaged(self.info):
            stored = json.loads(self.info.read_bytes())
            refuse_newer(self.path, stored["format"], FORMAT_VERSION)
            return codec.from_plain(RunInfo, {**stored, "_dir": stored.get("_dir") or first_dir(self, self.config)})

    def relocation(self) -> Relocation:
        info = self.read_info()
        return Relocation.find(self, info.dir, info.source, info.config)

    def original(self) -> RunDir | None:
        """The run directory that this is a copy of. The two have one id, and what a ledger has under it is not ours."""
        info = self.read_info()
        was = RunDir(Path(info.dir))
        with suppress(OSError, BadInput):
            if not is_same_folder(was.path, self.path) and was.read_info().id == info.id:
                return was
        return None

    def write_plan(self, plan: Plan, jobs: Iterable[Job]) -> None:
        with replacing(self.plan_file, durable=True) as file:
            file.write(codec.dumps(plan.with_paths(partial(portable, project=plan.source))) + "\n")
            file.writelines(_job_line(job, plan.source) for job in jobs)

    def read_plan(self, *, with_jobs: bool = True) -> tuple[Plan, list[Job]]:
        """With its paths as they are now, wherever the run and its project have been moved."""
        current = self.relocation().current
        with _undamaged(self.plan_file), open(self.plan_file, encoding="ascii") as file:
            plan = plan_from(json.loads(file.readline())).with_paths(current)
            return plan, [codec.loads(Job, line).with_paths(current) for line in file] if with_jobs else []

    def read_retired(self) -> list[Job]:
        """Jobs that a resume took out. Their directories stay, and are theirs again if they come back."""
        path, current = self.private / "retired.jsonl", self.relocation().current
        with _undamaged(path):
            lines = path.read_text("ascii").splitlines() if path.exists() else []
            return [codec.loads(Job, line).with_paths(current) for line in lines]

    def write_retired(self, jobs: Iterable[Job], project: str) -> None:
        with replacing(self.private / "retired.jsonl", durable=True) as file:
            file.writelines(_job_line(job, project) for job in jobs)

    def write_conclusion(self, conclusion: Conclusion) -> None:
        write_text(self.private / "conclusion.json", codec.dumps(conclusion))

    def read_conclusion(self) -> Conclusion | None:
        """Of a finished run. One that was finished in format 1 has none, and its jobs must be counted."""
        with suppress(FileNotFoundError, ValueError):
            if self.finished.exists():
                return codec.loads(Conclusion, (self.private / "conclusion.json").read_text("ascii"))
        return None

    def write_notices(self, notices: list[Notice]) -> None:
        write_text(self.private / "notices.json", codec.dumps(notices))

    def read_notices(self) -> list[Notice]:
        """Those about the run as a whole. A job's own are in its outcome."""
        with suppress(FileNotFoundError, ValueError):
            return codec.loads(list[Notice], (self.private / "notices.json").read_text("ascii"))
        return []

    def write_limit(self, max_parallel: int | None, limit: int | None) -> None:
        """Keep what `labq limit` has put in place of the config's key, for a resume that Redis cannot tell."""
        if limit == max_parallel:
            self._limit_file.unlink(missing_ok=True)
        else:
            write_text(self._limit_file, json.dumps({"format": 1, "max_parallel": max_parallel, "limit": limit or 0}))

    def limit_over(self, max_parallel: int | None) -> int | None:
        """What `labq limit` has set, with 0 for no limit. It is forgotten once the key has another value."""
        with suppress(FileNotFoundError), _undamaged(self._limit_file):
            stored = json.loads(self._limit_file.read_text("ascii"))
            if stored["max_parallel"] == max_parallel:
                return int(stored["limit"])
            self._limit_file.unlink()
        return None

    @property
    def _limit_file(self) -> Path:
        return self.private / "limit.json"

    def remove_transfers(self) -> None:
        """Call when all jobs have ended. A host that was lost while it sent files never comes back for them."""
        for folder in self.private.glob(self.incoming("*").name):
            shutil.rmtree(folder, ignore_errors=True)

    def remove_slots(self) -> None:
        """Call when all jobs have ended. One that holds a lost attempt's files stays, for that job's next attempt."""
        if slots := self.slots():
            in_use = {link.resolve() for link in self.jobs.glob("*/attempts/*/cwd")}
            for slot in slots:
                if slot.is_symlink():
                    slot.unlink()
                elif slot.resolve() not in in_use:
                    shutil.rmtree(slot, ignore_errors=True)

    def beat(self, cluster: str) -> None:
        """Show, to those who use another broker too, that the run is alive in `cluster`."""
        write_text(self.private / "heartbeat", cluster)

    def living_in(self, lease_s: float) -> str | None:
        """The cluster that gave the run a heartbeat within a lease, unless the run has finished."""
        heartbeat = self.private / "heartbeat"
        if self.finished.exists() or not heartbeat.exists() or age_s(heartbeat) >= lease_s:
            return None
        return None if self.original() else heartbeat.read_text()

    def note(self, *events: str) -> None:
        """Add lines to the run's log. Its writers may be in different time zones, so each line names its own."""
        stamp = time.strftime("%Y-%m-%d %H:%M:%S%z")
        with open(self.log, "a", encoding="utf-8", errors="backslashreplace") as file:
            file.write("".join(f"{stamp}  {event}\n" for event in events))


@contextmanager
def _undamaged(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError) as error:
        raise BadInput(f"{path} is damaged ({error}). Restore it, or start a new run.") from None


def new_id() -> str:
    """For a run. Its label and its number may be another project's too."""
    return secrets.token_hex(6)


def _job_line(job: Job, project: str) -> str:
    return json.dumps(codec.to_sparse(job.with_paths(lambda path: portable(path, project)))) + "\n"
