"""An attempt on a host, as the run directory knows it: what it may send home, and where that lands."""

from __future__ import annotations

import hashlib
import json
import re
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from broker.records import RunEntry
from broker.remote.files import trees
from broker.remote.files.trees import FILE, FOLDER, LINK, Entry, Staging, Tree
from labq.files import remove, write_text
from labq.model import codec
from labq.model.code import Reads, store_reads
from labq.model.left import Left, write_left
from labq.model.outcome import Outcome
from labq.model.paths import JobDir, RunPaths, write_outcome
from labq.reading.listings import make_portable
from labq.recording.chunks import Chunk
from labq.recording.layout import DatasetDir

CHUNK = "chunk"  # in a job's folder: what it recorded, on its way into the dataset

_NOT_MOVED = re.compile(
    r"(log\.txt|result\.json|\.git|\.log-\d+|\.left\.json|\.cleaned|before-reuse|[^/]*\.partial"
    r"|attempts/\d+/(cwd|\.listing\.json|\.token|\.work|\.work-before))(/|$)"
)
_turn = threading.Lock()  # so that no attempt begins between the check of another and the landing of its files


def is_moved(place: str) -> bool:
    """Of a job's folder, each end keeps its own links and marks."""
    return not _NOT_MOVED.match(place)


def is_own(place: str, number: int) -> bool:
    """Whether it is an attempt's to send."""
    if place.partition("/")[0] != "attempts":
        return is_moved(place)
    own = f"attempts/{number}"
    is_result = trees.is_within(place, f"{own}/result.json")
    return is_moved(place) and not is_result and (place == "attempts" or trees.is_within(place, own))


def is_earlier(place: str, number: int) -> bool:
    """Whether an attempt begins with it."""
    return is_moved(place) and place not in (f"attempts/{number}", "written", CHUNK)


def is_input(place: str) -> bool:
    """Whether the jobs that follow need it."""
    return place.partition("/")[0] in ("out", "work", ".removed.json")


def token_of(job: JobDir, number: int) -> str | None:
    """It tells an attempt from one of the same number, as a job has after `--rerun`."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return (job.attempt(number).path / ".token").read_text("ascii", "replace")
    return None


def begin(job: JobDir, number: int, token: str, *, is_member: bool) -> str | None:
    """Returns the attempt's token, or None if it or a later one has begun elsewhere. It may be repeated."""
    with _turn:
        last, known = job.last_attempt(), token_of(job, number)
        if last > number or (is_member and last != number):
            return None
        if last == number and not is_member and known not in (token, None):
            return None
        if last == number and not is_member and not known and job.attempt(number).command.exists():
            return None  # a worker here has it. Without either file, the disk was full when it was begun
        if last < number:
            job.begin_attempt(number)
            for earlier in range(1, number):  # what comes home will replace the files that they listed
                make_portable(job.attempt(earlier))
        if not known:
            write_text(job.attempt(number).path / ".token", token)
        return known or token


class Landing:
    """One parcel of one attempt's files."""

    def __init__(self, entry: RunEntry, host: str, parcel: dict[str, Any]) -> None:
        if not trees.is_plain(name := parcel["job"]) or "/" in name:
            raise ValueError(f"{name!r} is no job")
        self._entry, self._host, self._parcel, self._run = entry, host, parcel, RunPaths(entry.dir)
        self._job, self._number = self._run.job(name), int(parcel["number"])
        self._attempt = self._job.attempt(self._number)
        sender = ascii((name, self._number, parcel["token"], host))  # a group has several hosts
        self.staging = Staging(self._run.incoming(hashlib.sha256(sender.encode()).hexdigest()[:16]))

    def is_known(self) -> bool:
        return bool(token := token_of(self._job, self._number)) and token == self._parcel["token"]

    def _admission(self) -> Callable[[str, Entry], bool]:
        """A stale attempt may still complete its own logs. What was long on its way must not undo the last parcel."""
        is_open = self.is_known() and (self._parcel.get("is_last") or not self._attempt.result.exists())
        is_current = self._job.last_attempt() == self._number

        def admits(place: str, entry: Entry) -> bool:
            is_log = place.partition("/")[0] == "attempts"
            if not (is_open and is_own(place, self._number) and (is_current or is_log)):
                return False
            if entry.kind == LINK:
                return not is_log and trees.stays_inside(place, entry.target)
            is_frame = place in ("out", "work", "attempts", f"attempts/{self._number}")
            return entry.kind == FOLDER or not is_frame

        return admits

    def _appendable(self, place: str) -> Path | None:
        with _turn, suppress(OSError):  # the last parcel brings it whole, and says what is wrong
            if self._admission()(place, Entry(FILE)):
                path = trees.reach(self._job.path, place)
                return path if (trees.entry_of(path) or Entry(FILE)).kind == FILE else None
        return None

    def receive(self, stream: IO[bytes]) -> Tree:
        return dict(trees.receive(stream, self.staging, admits=self._admission(), appendable=self._appendable))

    def land(self, tree: Tree) -> dict[str, Any]:
        """Says whether the attempt is stale, and which of the files that it counts on are not here."""
        parcel, job = self._parcel, self._job
        if self._parcel.get("count", len(tree)) > len(tree):  # half of a checkpoint is worse than the one before
            tree, parcel["removed"] = {}, []
        with _turn:
            admits = self._admission()
            tree = {place: entry for place, entry in tree.items() if admits(place, entry)}
            self._check_removals(tree)
            self.staging.install(job.path, tree)
            for place in parcel.get("removed", ()):
                if admits(place, Entry(FOLDER)) and not place.startswith("attempts") and place != "out":
                    trees.discard(job.path, place)
            if not self.is_known() or job.last_attempt() != self._number:
                remove(self.staging.folder)
                return {"is_stale": True}
        sizes = parcel.get("sizes", {}).items()
        lacking = [place for place, size in sizes if trees.is_plain(place) and not self._has(place, size)]
        if parcel.get("is_last") and not lacking:
            remove(self.staging.folder)
            if outcome := parcel.get("outcome"):
                self._conclude(codec.from_plain(Outcome, outcome))
        return {"lacking": lacking}

    def _has(self, place: str, size: int) -> bool:
        found = trees.entry_of(self._job.path / place)
        return bool(found and found.kind == FILE and found.size >= size)

    def _check_removals(self, tree: Tree) -> None:
        """A worker here would repeat them in its working directory."""
        if entry := tree.get(name := self._job.removed.name):
            places: Iterable[str] = json.loads(self.staging.path(name, entry).read_bytes())
            if not isinstance(places, list) or not all(map(trees.is_plain, places)):
                raise ValueError(f"{name} names places outside the working directory")

    def _conclude(self, outcome: Outcome) -> None:
        for reads in self._parcel.get("reads", ()):
            store_reads(self._run, codec.from_plain(Reads, reads))
        if self._entry.plan.dataset and (self._job.path / CHUNK).is_dir():
            self._record(self._job.path / CHUNK)
        if given := self._parcel.get("left"):
            left = codec.from_plain(Left, {**given, "host": self._host})
            if not all(trees.is_plain(place) and place.startswith(("out/", "work/")) for place in left.files):
                raise ValueError("it leaves files that are no outputs")
            write_left(self._job, left)
        write_outcome(self._attempt.result, self._job.path.name, outcome)

    def _record(self, handed: Path) -> None:
        plan = self._entry.plan.dataset
        assert plan
        dataset, seed = DatasetDir(plan.ds_dir), int(self._job.path.name.removeprefix("seed-"))
        chunk = Chunk(dataset, seed, plan.n_frames_per_chunk, plan.format)
        with chunk.staging() as folder:  # first, as `record_chunk` explains
            if not dataset.is_owned_by(self._entry.dir):
                raise ValueError(f"this run no longer owns {plan.ds_dir}")
            chunk.take(handed, folder)
        chunk.remove_attempts()
        remove(handed)
