"""What one attempt has yet to send home: its logs as they grow, its files now and then, and all the rest at its end."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO, Any

from broker.remote.files import landing, trees
from broker.remote.files.trees import FILE, FOLDER, LINK, Entry, Tree
from broker.remote.wire import LinkDown
from labq.model.attempt import AttemptSpec
from labq.model.paths import JobDir
from labq.reading.listings import digest_of, names_matching
from labq.reading.sources import files_named

CHECKPOINT_S = 300.0

_LIVE_BYTES_S = 2 << 20  # the most that a running job's file sends each second
_LIVE_BYTES = 1 << 20  # the most that one parcel appends to it
# A checkpoint is put off, a few times at most, while a large file was written so lately that it may be half saved.
_AT_REST_NS = 5 * 10**9
_LARGE_BYTES = 4 << 20
_PUT_OFF_S, _MOST_PUT_OFF = 10.0, 6


@dataclass
class Item:
    entry: Entry
    path: Path
    append_at: int | None = None
    digest: int | None = None  # of a file that may grow


@dataclass
class Parcel:
    head: dict[str, Any]
    items: dict[str, Item]
    held: Mapping[str, int] = field(default_factory=dict)
    go_on: Callable[[], bool] = lambda: True

    def write(self, stream: IO[bytes]) -> None:
        for place, it in list(self.items.items()):
            if not trees.send(stream, place, it.entry, it.path, self.held, append_at=it.append_at, go_on=self.go_on):
                if place in self.head.get("sizes", ()) and self.head.get("is_last"):
                    raise LinkDown(f"{place} changed while it was sent")
                del self.items[place]
        trees.end(stream)

    def size(self) -> int:
        """Of what is still to be sent."""
        done = (
            it.append_at or self.held.get(trees.staged_name(place, it.entry), 0) for place, it in self.items.items()
        )
        return sum(it.entry.size for it in self.items.values()) - sum(done)


class Outbox:
    def __init__(self, spec: AttemptSpec, job: JobDir, token: str, at_home: Tree) -> None:
        self.spec, self.job, self.token = spec, job, token
        self.slot: Path | None = None  # its own working directory, which stands for work/ while it runs
        self.is_running = True
        self.live_turn, self.checkpoint_turn = threading.Lock(), threading.Lock()
        self.checkpoint_at = time.monotonic() + CHECKPOINT_S
        self._at_home = at_home
        self._tried: set[str] = set()  # a call that was cut may have had its effect
        self._digests: dict[str, int] = {}
        self._next_send_at: dict[str, float] = {}  # by place, which limits the rate of each live file
        self._began_ns, self._put_off = time.time_ns() - 10**7, 0

    def _parcel(self, items: dict[str, Item], **more: Any) -> Parcel:
        self._tried.update(items)
        spec = self.spec
        head = {"run": spec.origin.run_id, "job": spec.work.job.name, "number": spec.number, "token": self.token}
        return Parcel(head | more, items)

    def arrived(self, parcel: Parcel, lacking: Iterable[str]) -> None:
        for place, item in parcel.items.items():
            self._at_home[place] = item.entry
            self._digests[place] = item.digest or 0
        for place in (*lacking, *parcel.head.get("removed", ())):
            self._at_home.pop(place, None)
        self._tried.difference_update(parcel.head.get("removed", ()))

    def files(self) -> Tree:
        return trees.scan(self.job.path, lambda place: landing.is_own(place, self.spec.number))

    def is_unsent(self, place: str, entry: Entry) -> bool:
        return self._at_home.get(place) != entry

    def _grown(self, place: str, entry: Entry, path: Path) -> Item:
        """Only its new end, if the rest is at home."""
        item, before = Item(entry, path), self._at_home.get(place)
        if before and not before.size:
            item.append_at = 0
        elif before and before.size < entry.size:
            item.append_at = before.size if self._digests.get(place) == digest_of(path, before.size) else None
        return item

    def _live_files(self) -> dict[str, Path]:
        attempt = self.job.attempt(self.spec.number)
        own = [*map(attempt.rank_log, attempt.ranks()), attempt.logged, attempt.command]
        own += [attempt.files_before, attempt.found, attempt.restarted]
        found = {str(path.relative_to(self.job.path)): path for path in own}
        for top, folder in (("out", self.job.out), ("work", self.slot)):
            for pattern in files_named(self.spec.work.stage.metrics) if folder else ():
                assert folder
                real = folder.resolve()
                for path in ((folder / name).resolve() for name in names_matching(folder, pattern)):
                    if path.is_relative_to(real) and path.stat().st_mtime_ns >= self._began_ns:
                        found[f"{top}/{path.relative_to(real)}"] = path
        return found

    def live(self) -> Parcel | None:
        """All that metrics are read from."""
        items, now = {}, time.monotonic()
        with suppress(OSError):
            for place, path in self._live_files().items():
                entry = trees.entry_of(path)
                is_due = now >= self._next_send_at.get(place, 0)
                if is_due and entry and entry.kind == FILE and self.is_unsent(place, entry):
                    item = self._grown(place, entry, path)
                    if item.append_at is None and place not in self._at_home:
                        item.append_at = 0
                    if item.append_at is not None and entry.size > item.append_at + _LIVE_BYTES:
                        item.entry = entry._replace(size=item.append_at + _LIVE_BYTES)
                    item.digest, items[place] = digest_of(path, item.entry.size), item
                    self._next_send_at[place] = now + (item.entry.size - (item.append_at or 0)) / _LIVE_BYTES_S
        return self._parcel(items, sizes={place: it.entry.size for place, it in items.items()}) if items else None

    def checkpoint(self) -> Parcel | None:
        """All else that it has written so far. It lands whole or not at all."""
        began, live = time.monotonic(), self._live_files()
        self.checkpoint_at = began + _PUT_OFF_S
        found = {f"out/{place}": Item(it, self.job.out / place) for place, it in trees.scan(self.job.out).items()}
        if slot := self.slot:
            for place, entry in trees.scan(
                slot, lambda it: it.rpartition("/")[2] not in (".git", "__pycache__")
            ).items():
                if entry.mtime_ns >= self._began_ns or f"work/{place}" in self._at_home:
                    found[f"work/{place}"] = Item(entry, slot / place)
        due = {
            place: item
            for place, item in found.items()
            if self.is_unsent(place, item.entry) and place not in live and not self.is_to_leave(place)
            if item.entry.kind != LINK or trees.stays_inside(place, item.entry.target)
        }
        fresh = [
            p for p, it in due.items() if it.entry.kind == FILE and time.time_ns() - it.entry.mtime_ns < _AT_REST_NS
        ]
        if any(due[place].entry.size > _LARGE_BYTES for place in fresh):  # it may be saving just now
            self._put_off += 1
            if self._put_off <= _MOST_PUT_OFF:
                return None
            due = {place: item for place, item in due.items() if place not in fresh}
        self._put_off, self.checkpoint_at = 0, began + CHECKPOINT_S
        # Older checkpoints are removed at home only if all that replaces them travels with this parcel.
        gone = [place for place in list(self._at_home) if place.startswith(("out/", "work/")) and place not in found]
        held_back = (self.is_unsent(p, it.entry) for p, it in found.items() if p not in due and p not in live)
        if any(map(self.is_to_leave, found)) or any(held_back):
            gone = []
        if not self.is_running or not any(item.entry.kind != FOLDER for item in due.values()):
            return None
        parcel = self._parcel(due, removed=[place for place in gone if place not in live], count=len(due))
        parcel.go_on = lambda: self.is_running
        return parcel

    def last(self, tree: Tree, about: Mapping[str, Any]) -> Parcel:
        """With it, the job's folder at home holds what `tree` lists. Only a group's leader has anything `about` it."""
        items = {}
        for place, entry in tree.items():
            path = self.job.path / place
            if entry.kind == FOLDER or self.is_unsent(place, entry):
                is_log = entry.kind == FILE and place.startswith("attempts/")  # which somebody may be following
                items[place] = self._grown(place, entry, path) if is_log else Item(entry, path)
        removed = [place for place in {*self._at_home, *self._tried} if place not in tree and about]
        sizes = {
            place: entry.size
            for place, entry in tree.items()
            if entry.kind == FILE and (about or place in items)
            if not trees.is_within(place, self.job.written.name)  # another job may still be writing that
        }
        return self._parcel(items, is_last=True, removed=removed, sizes=sizes, **about)

    def is_to_leave(self, place: str) -> bool:
        """A pattern matches a name at any depth, or a path from out/ or work/, and takes a folder whole."""
        top, *names = place.split("/")
        spellings = [*names, *("/".join(names[:end]) for end in range(2, len(names) + 1))]
        patterns = [pattern.strip("/").removeprefix("**/") for pattern in self.spec.policy.leave]
        return top in ("out", "work") and any(fnmatchcase(it, pattern) for it in spellings for pattern in patterns)
