"""The runs that the page has open: kept current, and dropped when they are too many."""

from __future__ import annotations

import copy
import hashlib
import logging
import math
import os
import threading
import time
from collections import OrderedDict
from functools import cached_property

from broker import cluster, local
from broker.ledger import Ledger
from labq.errors import BadInput, NoBroker
from labq.model.spec import Job
from labq.model.text import shorten
from results.catalog import roots
from results.catalog.digest import stamp_of
from results.kinds import kind_of
from results.page.encoding import encode
from results.page.ranking import Entry
from results.page.sections import Readers, Sections
from results.rundir import RunDir
from results.view import RunView

logger = logging.getLogger("labq.ui")

MAX_RUNS = 64
MAX_JOBS = 25_000  # of all open runs. Those in use stay, however large they are

_TABLE_BYTES = 20_000_000
_FRESH_S = 0.25
_FROM_DISK_S = 3.0  # between readings of an unfinished run that no broker has
_RETRY_S = 5.0
_IN_USE_S = 5.0
_PAUSE_PER_COST = 2  # so that a large run that moves all the time leaves the server time for the rest


def key_of(run: RunDir) -> str:
    """What the page calls a run. It never names a path, so it reaches only the runs that `labq runs` knows."""
    return hashlib.sha256(os.fsencode(run.path)).hexdigest()[:10]


class Broker:
    """Looking at the page starts no local cluster, and keeps none from stopping."""

    def __init__(self) -> None:
        self._ledger: Ledger | None = None
        self._fault, self._retry_at = "", 0.0

    def ledger(self) -> Ledger | None:
        """None if the local cluster is down. Raises NoBroker."""
        if cluster.is_local() and not local.is_up():
            return None
        if time.monotonic() < self._retry_at:
            raise NoBroker(self._fault)
        try:
            self._ledger = self._ledger or (Ledger(local.url()) if cluster.is_local() else cluster.connect())
        except NoBroker as error:
            self.note_fault(error)
            raise
        return self._ledger

    def note_fault(self, error: NoBroker) -> None:
        if time.monotonic() >= self._retry_at:
            self._fault, self._retry_at = str(error), time.monotonic() + _RETRY_S

    def let_go(self) -> None:
        """Close the idle connections, since the local Redis stays up while it has any."""
        if self._ledger and cluster.is_local():
            self._ledger.redis.connection_pool.disconnect(inuse_connections=False)


class Snapshot(Sections):
    """A run at one moment, which any thread may read."""

    @cached_property
    def table_json(self) -> bytes:
        return encode(self.table(_TABLE_BYTES))

    @cached_property
    def places(self) -> dict[str, tuple[Entry, Job]]:
        """By a job's name."""
        return {job.name: (entry, job) for entry in self.ranking.entries for job in entry.point.jobs}

    def job(self, name: str) -> Job:
        if name not in self.places:
            raise BadInput(f"{self.view.run.path.name} has no job {shorten(name, 80)}.")
        return self.places[name][1]


class OpenRun:
    def __init__(self, run: RunDir, broker: Broker) -> None:
        self.run, self._broker = run, broker
        self.snapshot: Snapshot | None = None
        self.trouble = ""  # why it is read from disk though it has not finished
        self.used_at = 0.0
        self._view: RunView | None = None
        self._stamp: str | None = None
        self._readers, self._lock, self._due_at = Readers(), threading.Lock(), 0.0

    def current(self) -> Snapshot:
        with self._lock:
            stamp, began = stamp_of(self.run), time.monotonic()
            if not self.snapshot or stamp != self._stamp or began >= self._due_at:
                self.snapshot = self._read(stamp)
                pause_s = math.inf if stamp else _FRESH_S if self.snapshot.view.progress else _FROM_DISK_S
                self._stamp = stamp
                self._due_at = time.monotonic() + max(pause_s, _PAUSE_PER_COST * (time.monotonic() - began))
            return self.snapshot

    def expire(self) -> None:
        self._due_at = 0.0

    def _read(self, stamp: str | None) -> Snapshot:
        try:
            ledger, self.trouble = None if stamp else self._broker.ledger(), ""
            if not self._view or stamp != self._stamp or self._view.ledger is not ledger:
                self._view, self.snapshot = RunView(self.run, ledger), None
            moved = self._view.refresh()
        except NoBroker as error:
            self._broker.note_fault(error)
            self._view, self.trouble = RunView(self.run, None), f"{error} This is what the run directory holds."
            moved = self._view.refresh()
        view, last = self._view, self.snapshot
        if last and not moved and (last.view.plan, last.view.outcomes.keys()) == (view.plan, view.outcomes.keys()):
            last.view.progress = view.progress
            return last
        frozen = copy.copy(view)
        frozen.outcomes = dict(view.outcomes)
        snapshot = Snapshot(kind_of(frozen), self._readers, self._complain)
        snapshot.places  # noqa: B018  # computed now, so that its time counts towards the pause in `current`
        return snapshot

    def _complain(self, part: str, error: Exception) -> None:
        logger.warning("%s lacks its %s: %s", self.run.path, part, error, exc_info=not isinstance(error, OSError))


class Shelf:
    def __init__(self) -> None:
        self.broker = Broker()
        self._known: dict[str, RunDir] = {}
        self._open: OrderedDict[str, OpenRun] = OrderedDict()
        self._lock = threading.Lock()

    def find(self, key: str) -> RunDir:
        if key not in self._known:
            folders = [root for root in roots.every_root() if os.access(root, os.R_OK)]
            self._known = {key_of(run): run for root in folders for run in RunDir.under(root)}
        if not (run := self._known.get(key)) or not run.is_run():
            raise BadInput("This run is not known here. It may have been moved or deleted: see `labq runs --scan`.")
        return run

    def open(self, key: str) -> OpenRun:
        run = self.find(key)
        with self._lock:
            opened = self._open[key] = self._open.get(key) or OpenRun(run, self.broker)
            self._open.move_to_end(key)
            opened.used_at = now = time.monotonic()
            while now - next(iter(self._open.values())).used_at > _IN_USE_S and self._is_full():
                self._open.popitem(last=False)
        return opened

    def current(self, key: str) -> Snapshot:
        return self.open(key).current()

    def _is_full(self) -> bool:
        jobs = sum(len(snapshot.view.jobs) for each in self._open.values() if (snapshot := each.snapshot))
        return len(self._open) > MAX_RUNS or jobs > MAX_JOBS
