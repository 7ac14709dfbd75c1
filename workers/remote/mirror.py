"""A run's directory on a host that shares no disk. It is made ready once for each generation, in the background."""

from __future__ import annotations

import json
import logging
import os
import re
import shutil
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from broker.records import RunEntry
from broker.remote.files import trees
from broker.remote.files.news import News
from broker.remote.files.survey import BEFORE_PATH, COPY, WITHHELD
from broker.remote.files.trees import FILE, FOLDER, LINK, Entry, Staging, Tree
from broker.remote.layout import Posting
from broker.remote.wire import Hub, LinkDown, Refused
from labq.files import remove, replacing, write_text
from labq.model import codec
from labq.model.attempt import Origin
from labq.model.digests import digest_of_file
from labq.model.paths import ORIGINAL_REPOSITORY, RunPaths
from labq.model.text import spell_bytes
from labq.recording.layout import DatasetDir
from workers.remote.cache import Cache
from workers.remote.environment import JobEnvironment, environment_for
from workers.remote.written import Watch

logger = logging.getLogger("labq.worker")

_MOMENT_S = 2.0  # for which the worker waits, before it leaves a job to others
_RETRY_S, _LONGEST_RETRY_S = 5.0, 300.0
_POLL_S = 0.5
_QUIET_S = 1.0  # what is ready by then is not worth a line
_SMALL_BYTES = 1 << 20  # so little is copied without waiting for another run's data


class Mirror:
    entry: RunEntry
    environment: JobEnvironment
    watch: Watch

    def __init__(
        self,
        origin: Origin,
        posting: Posting,
        hub: Hub,
        cache: Cache,
        others: Iterable[Mirror],
        on_ready: Callable[[str], object],
    ) -> None:
        self.posting, self.hub, self.cache, self._origin, self._others = posting, hub, cache, origin, others
        self.folder = posting.paths.runs / f"{origin.run_id}-{origin.generation}"
        self.run = RunPaths(self.folder / Path(origin.run_dir).name)
        self.dataset = DatasetDir(self.folder / ".dataset")
        self.news: dict[object, News] = {}  # by whoever has some
        self.users: weakref.WeakKeyDictionary[object, list[str]] = weakref.WeakKeyDictionary()  # and their jobs
        self.locks: dict[str, threading.Lock] = {}  # by job, while its folder is filled or removed
        self.whole: set[str] = set()  # the jobs that have succeeded, and whose outputs are here
        self.delivered: set[str] = set()  # the jobs whose files are at home
        self.withheld: list[str] = []  # places in src/ that look like secrets
        self.unsent: dict[str, list[str]] = {}  # variables of the hub's shell, by the place in src/ that asks for them
        self._private: list[str] = []  # the places of .env files
        self.ready_at_ns: int | None = None
        self._on_ready = on_ready
        self._maps = {os.path.normpath(top): there for top, there in posting.host.maps.items()}
        self._spellings: dict[str, str] = {}  # the path here of each of the hub's
        self._lock, self._thread = threading.Lock(), threading.Thread()
        self._fault: str | None = None
        self._began, self._retry_at, self._pause_s = time.monotonic(), 0.0, _RETRY_S
        self._is_abandoned = False

    def refusal(self, *, is_patient: bool = False) -> str | None:
        """None once it is ready."""
        with self._lock:
            if not (self.ready_at_ns or self._thread.is_alive()) and time.monotonic() >= self._retry_at:
                self._thread = threading.Thread(target=self._keep_trying, name="mirror", daemon=True)
                self._thread.start()
        self._thread.join(None if is_patient else max(0.0, self._began + _MOMENT_S - time.monotonic()))
        name, news = self.posting.host.name, self.news.get(self)
        if self.ready_at_ns:
            return self.lack_of_room(time.monotonic())
        return f"{name} {news.text}" if news else self._fault or f"{name} is getting ready"

    def lack_of_room(self, since: float) -> str | None:
        """Also if there is room again by now, as the worker makes some when the disk is full."""
        host, was_full = self.posting.host, self.cache.is_full() or self.cache.full_at > since
        return f"{host.name} has no room left in {host.dir}" if was_full else None

    def news_to_post(self) -> list[News]:
        return list(self.news.values()) if time.monotonic() - self._began > _QUIET_S else []

    def abandon(self) -> bool:
        """Says whether nothing uses it any more."""
        self._is_abandoned = is_unused = not self.users
        return is_unused and not self._thread.is_alive()

    def remove_secrets(self) -> None:
        """Also from jobs' own working directories, each of which has a copy."""
        for place in self._private:
            copies = self.run.slots() if place.startswith("src/") else []
            for path in (self.run.path / place, *(slot / place.removeprefix("src/") for slot in copies)):
                path.unlink(missing_ok=True)

    def respell(self, text: str) -> str:
        """With each path of the hub's replaced by the one that it has here."""
        if "/" not in text:
            return text
        tops = "|".join(map(re.escape, sorted(self._spellings, key=len, reverse=True)))
        return re.sub(rf"""{BEFORE_PATH}({tops})(?=$|[/\s:,;"'\])])""", lambda it: self._spellings[it[1]], text)

    def _keep_trying(self) -> None:
        while not self.ready_at_ns:
            try:
                self._is_abandoned = False
                self._get_ready()
            except LinkDown:
                time.sleep(_POLL_S)
                if self._is_abandoned:
                    break
            except Exception as error:
                if not isinstance(error, (Refused, OSError)):
                    logger.exception("could not get ready for %s", self.run.path.name)
                name = self.posting.host.name
                self._fault = str(error) if str(error).startswith(f"{name} ") else f"{name} cannot run it: {error}"
                self._retry_at = time.monotonic() + self._pause_s
                self._pause_s = min(2 * self._pause_s, _LONGEST_RETRY_S)
                break
        self.news.pop(self, None)

    def _call(self, verb: str, args: dict[str, Any], **streams: Any) -> Any:
        return self.hub.call(f"files.{verb}", {"run": self._origin.run_id, "maps": self._maps, **args}, **streams)

    def _get_ready(self) -> None:
        data: Tree = {}

        def read_data(stream: IO[bytes]) -> None:
            data.update((place, Entry(*entry)) for place, entry in map(json.loads, stream))

        survey, cache = self._call("survey", {}, receive=read_data), self.cache
        self.entry = entry = codec.from_plain(RunEntry, survey["entry"])
        source, digests, roots = trees.tree_from(survey["source"]), survey["digests"], survey["roots"]
        self.unsent = survey["unsent"]
        self._require(survey["expected"])
        cache.make()
        uses = {f"{cache.files}/{digest}": source[place].size for place, digest in digests.items()}
        uses |= {f"{cache.data}{root}": size for root, size in roots.items()}
        cache.hold(str(self.folder), uses)
        self._make_room(source, digests, self._lacking(data), roots)
        cache.record(str(self.folder))
        self._bring_source(source, digests)
        self._bring_data(data, roots)
        self.news.pop(self, None)
        self.environment = environment_for(entry, self.run.src, self.hub, self.posting, self._tell, cache.trim)
        if folders := [it for it in (self.environment.folder, self.environment.readers) if it]:
            cache.hold(str(self.folder), uses | {str(folder): _size_of(folder) for folder in folders})
            cache.record(str(self.folder))
        plan, own = entry.plan, str(self.posting.paths.path)
        (project := Path(f"{cache.data}{plan.source}")).mkdir(parents=True, exist_ok=True)
        self._spellings = {plan.source: str(project), plan.python: self.environment.python, own: own, **self._maps}
        if plan.dataset:
            self.dataset.private.mkdir(parents=True, exist_ok=True)
            self.dataset.write_owner(self.run.path)
            self._spellings[plan.dataset.ds_dir] = str(self.dataset.path)
        self.watch = Watch(self.run, source, data, cache.data, is_own=plan.own_workdir, meant=plan.shared)
        self.ready_at_ns = time.time_ns()
        self._on_ready(self._origin.run_id)

    def _require(self, expected: dict[str, str]) -> None:
        """`expected` has the paths that this host must have, and the hub's path of each."""
        for path, hubs in expected.items():
            if not os.path.exists(path):
                remedy = f"Say where it is there with `labq host add {self.posting.host.name} --map {hubs}=PATH`"
                if path == hubs:
                    remedy += ", or link it into the project and use a relative path, so that it is copied"
                raise Refused(f"{self.posting.host.name} has no {path}. {remedy}")

    def origin(self) -> Origin:
        """As a workspace on this host's own disk takes it."""
        origin = self._origin
        return replace(
            origin,
            run_dir=str(self.run.path),
            project=self.respell(origin.project),
            python=self.environment.python,
            former_projects=[origin.project, *origin.former_projects],
        )

    def _tell(self, text: str, share: float | None = None) -> None:
        """Each copy calls this as it goes, and so ends here once nobody waits for it."""
        if self._is_abandoned:
            raise LinkDown("the run has ended")
        self.news[self] = News(f"is {text}", share)

    def _lacking(self, data: Tree) -> Tree:
        files = ((place, entry) for place, entry in data.items() if entry.kind == FILE)
        return {place: entry for place, entry in files if trees.entry_of(f"{self.cache.data}/{place}") != entry}

    def _make_room(self, source: Tree, digests: dict[str, str], lacking: Tree, roots: dict[str, int]) -> None:
        new = [source[place] for place, digest in digests.items() if not (self.cache.files / digest).exists()]
        needed = sum(entry.size for entry in (*source.values(), *new, *lacking.values()))
        if lacking:
            held = self._staging().held()
            needed -= sum(held.get(trees.staged_name(*item), 0) for item in lacking.items()) if held else 0
        self.cache.trim(needed)
        if (room := self.cache.room()) < needed:
            host = self.posting.host
            largest = f" for the largest, {max(roots, key=roots.__getitem__)}" if roots else ""
            raise Refused(
                f"{host.name} has room for {spell_bytes(max(0, room))} in {host.dir}, and the source and data need "
                f"{spell_bytes(needed)}. Make room, or add the host anew with another --dir, or with --map{largest}"
            )

    def _staging(self) -> Staging:
        return Staging(self.cache.incoming)

    def _get(
        self,
        what: str,
        wanted: Tree,
        staging: Staging,
        top: Path,
        on_arrival: Callable[[str], object] = lambda place: None,
    ) -> None:
        total, done = sum(entry.size for entry in wanted.values()), 0

        def count(size: int) -> None:
            nonlocal done
            share = min(1.0, (done := done + size) / max(1, total))
            self._tell(f"copying {what}: {int(100 * share)}% of {spell_bytes(total)}", share)

        def ask(stream: IO[bytes]) -> None:
            stream.writelines(json.dumps(place).encode() + b"\n" for place in wanted)

        def take(stream: IO[bytes]) -> None:
            for place, entry in trees.receive(stream, staging, count=count):
                staging.install(top, {place: entry})
                missing.discard(place)
                on_arrival(place)

        if missing := set(wanted):
            self._call("get", {"is_data": what == "data", "held": staging.held()}, send=ask, receive=take)
            remove(staging.folder)
        if missing and what == "data":
            raise Refused(f"/{min(missing)} changed while it was copied")

    def _bring_source(self, source: Tree, digests: dict[str, str]) -> None:
        top, staging, wanted = self.run.path, Staging(self.folder / ".incoming"), {}
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for folder in (self.run.jobs, self.run.private):
            folder.mkdir(parents=True, exist_ok=True)
        staging.install(top, {place: self._led_here(it) for place, it in source.items() if it.kind != FILE})
        for place, entry in source.items():
            if entry.kind == FILE and trees.entry_of(top / place) != entry:
                if place in digests and (kept := self.cache.files / digests[place]).exists():
                    remove(path := trees.reach(top, place))
                    shutil.copyfile(kept, path)
                    path.chmod(entry.mode)
                    os.utime(path, ns=(entry.mtime_ns, entry.mtime_ns))
                else:
                    wanted[place] = entry

        def keep(place: str) -> None:
            if place in digests and digest_of_file(top / place) == digests[place]:
                with open(top / place, "rb") as file, replacing(self.cache.files / digests[place], binary=True) as copy:
                    shutil.copyfileobj(file, copy)

        self._private = [place for place, entry in source.items() if entry.kind == FILE and place not in digests]
        self._get("the source", wanted, staging, top, keep)
        hidden = [place for place, it in source.items() if it.target == WITHHELD]
        self.withheld = [place.removeprefix("src/") for place in hidden if not place.endswith(ORIGINAL_REPOSITORY)]

    def _led_here(self, entry: Entry) -> Entry:
        """A link to data that is copied leads to the copy."""
        is_copied = entry.target.startswith(COPY)
        return entry._replace(target=f"{self.cache.data}{entry.target.removeprefix(COPY)}") if is_copied else entry

    def _bring_data(self, data: Tree, roots: Iterable[str]) -> None:
        top = self.cache.data
        # What the jobs of a run that is still here have written among the data stays until that has ended.
        since_ns = min((at for other in list(self._others) if (at := other.ready_at_ns)), default=None)
        for root in (root[1:] for root in roots if data.get(root[1:], Entry(FILE)).kind == FOLDER):
            for place, entry in reversed(trees.scan(top / root, prefix=f"{root}/").items()):
                if place not in data and not (since_ns and entry.mtime_ns > since_ns):
                    with suppress(OSError):
                        (os.rmdir if entry.kind == FOLDER else os.unlink)(top / place)
        frame = {place: it for place, it in data.items() if it.kind == FOLDER or it.kind == LINK}
        self._staging().install(top, {p: it for p, it in frame.items() if trees.entry_of(top / p) != it})
        if lacking := self._lacking(data):
            is_small = sum(entry.size for entry in lacking.values()) < _SMALL_BYTES
            self._tell("copying data")
            with nullcontext() if is_small else self.cache.copying:
                staging = Staging(self.folder / ".incoming") if is_small else self._staging()
                self._get("data", self._lacking(lacking), staging, top)


def _size_of(environment: Path) -> int:
    """Measured once, since it has tens of thousands of files."""
    if not (note := environment / ".labq-size").exists():
        write_text(note, str(sum(entry.size for entry in trees.scan(environment).values())))
    return int(note.read_bytes())
