"""The lines of any chosen rows, from the whole series, at the detail that the charts have room for."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated

import msgspec
from msgspec import Meta, Raw

from labq.errors import BadInput
from labq.model.codec import Json
from labq.model.series import Series
from labq.model.spec import Job
from producers.commands.ui.shelf import Shelf, Snapshot
from results.figures.options import MAX_SMOOTH
from results.page.curves import MAX_BEST, featured, in_order, line_about, seed_groups
from results.page.encoding import encode
from results.page.lines import Look, mean_line, seed_line
from results.page.traces import Trace
from results.series import series_names, series_of
from results.view import RunView

MAX_JOBS = 1000  # in one answer
MAX_NAMES = 24
DEFAULT_NAMES = 6

_MOST_BINS, _LEAST_BINS = 600, 60  # of one line
_CHART_BINS = 24_000  # of all lines of a name
_CACHE_BYTES = 30_000_000
_VALUES_PER_SERIES = 200_000  # that are held of a running job
_TRACED_VALUES = 2_500_000  # of all running jobs
_READ_BYTES = 16 << 20  # of running jobs' files, for one answer
_SEEDS_IN_MEMORY = 8  # for a mean. More are read twice instead

Pick = tuple[str, str, bool]  # a run, a job, and whether its whole point is meant


class CurveRequest(msgspec.Struct):
    runs: list[str]
    picks: list[Pick] | None = None
    names: list[str] = []
    seeds: bool = False
    by_time: bool = False
    smooth: Annotated[int, Meta(ge=1, le=MAX_SMOOTH)] = 1
    zoom: dict[str, tuple[float, float]] = {}  # by name


@dataclass(frozen=True)
class _Wanted:
    """The jobs behind one line in each chart: one job, or the seeds of a mean."""

    run: str
    view: RunView
    point: str
    jobs: list[Job]

    @property
    def started(self) -> list[Job]:
        return [job for job in self.jobs if self.view.result(job).attempts]


class LiveCurves:
    def __init__(self) -> None:
        self._lock = threading.Lock()  # one answer at a time bounds the memory
        self._lines: OrderedDict[Hashable, tuple[Raw | None, int]] = OrderedDict()  # of jobs that have ended
        self._bytes = 0
        self._traces: OrderedDict[Hashable, tuple[Trace, dict[str, int]]] = OrderedDict()  # with their series' lengths
        self._too_slow: set[str] = set()
        self._budget = _READ_BYTES
        # Freeing a large block raises glibc's mmap threshold. It then reuses the memory of long series.
        bytes(16 << 20)

    def answer(self, shelf: Shelf, asked: CurveRequest) -> Json:
        snapshots = {key: shelf.current(key) for key in asked.runs}
        picks = _featured(snapshots) if asked.picks is None else asked.picks
        wanted, omitted = _wanted(snapshots, picks, each_seed=asked.seeds)
        with self._lock:
            running = sum(not each.view.result(job).state.is_final for each in wanted for job in each.started)
            self._budget = _READ_BYTES // max(1, running)
            names: dict[str, bool | None] = {}
            for key, snapshot in snapshots.items():
                jobs = (job for each in wanted if each.run == key for job in each.started)
                names |= in_order(snapshot.ranking, (name for job in jobs for name in self._names(snapshot.view, job)))
            lines, faults = self._draw(wanted, [name for name in asked.names if name in names] or list(names), asked)
        return {
            "names": list(names.items()),
            "featured": [(key, name) for key, name, _ in picks] if asked.picks is None else [],
            "lines": lines,
            "omitted": omitted,
            "faults": faults,
        }

    def _draw(self, wanted: list[_Wanted], names: list[str], asked: CurveRequest) -> tuple[list[Raw], list[str]]:
        """A name of which no job has two values has no chart."""
        look = Look(asked.by_time, asked.smooth, max(_LEAST_BINS, min(_MOST_BINS, _CHART_BINS // max(1, len(wanted)))))
        lines: list[Raw] = []
        faults, shown = [], 0
        for name in names:
            found = []
            for each in wanted:
                try:
                    found.append(self._line(each, name, replace(look, zoom=asked.zoom.get(name))))
                except BadInput as error:
                    faults.append(str(error))
            if any(length > 1 for _, length in found):
                lines += [line for line, _ in found if line is not None]
                if (shown := shown + 1) == (MAX_NAMES if asked.names else DEFAULT_NAMES):
                    break
        return lines, faults[:3]

    def _line(self, wanted: _Wanted, name: str, look: Look) -> tuple[Raw | None, int]:
        """With the length of its whole series."""
        view, jobs = wanted.view, wanted.started
        stamps = ((_attempt_key(view, job), view.result(job).scored) for job in jobs)
        key = wanted.run, wanted.point, len(wanted.jobs), name, look, *stamps
        if key in self._lines:
            self._lines.move_to_end(key)
            return self._lines[key]

        def read() -> Iterator[Series]:
            return filter(None, (self._series(view, job, name, look.by_time) for job in jobs))

        if is_mean := len(wanted.jobs) > 1:
            held = list(read()) if len(jobs) <= _SEEDS_IN_MEMORY else None
            numbers = mean_line(read if held is None else lambda: held, len(jobs), replace(look, bins=look.bins // 2))
        else:
            numbers = next((seed_line(series, look) for series in read()), None)
        about = line_about(view, wanted.point, wanted.jobs, name, is_mean=is_mean) | {"run": wanted.run}
        line = (Raw(encode(about | numbers)), numbers["length"]) if numbers else (None, 0)
        if all(view.result(job).state.is_final for job in jobs):
            self._lines[key] = line
            self._bytes += _size(line[0])
            while self._bytes > _CACHE_BYTES:
                self._bytes -= _size(self._lines.popitem(last=False)[1][0])
        return line

    def _names(self, view: RunView, job: Job) -> list[str]:
        if view.result(job).state.is_final:
            self._traces.pop(_attempt_key(view, job), None)
            return series_names(view, job)
        return self._trace(view, job)[0].names(self._budget)

    def _series(self, view: RunView, job: Job, name: str, timed: bool) -> Series | None:
        if view.result(job).state.is_final:
            return series_of(view, job, name, timed=timed)
        trace, lengths = self._trace(view, job)
        series = trace.series(name, self._budget)
        lengths[name] = len(series or ()) + 100  # an empty series takes room too
        while len(self._traces) > 1 and sum(sum(each.values()) for _, each in self._traces.values()) > _TRACED_VALUES:
            self._traces.popitem(last=False)
        return series

    def _trace(self, view: RunView, job: Job) -> tuple[Trace, dict[str, int]]:
        key = _attempt_key(view, job)
        held = self._traces[key] = self._traces.get(key) or (Trace(view, job, self._too_slow, _VALUES_PER_SERIES), {})
        self._traces.move_to_end(key)
        return held


def _featured(snapshots: Mapping[str, Snapshot]) -> list[Pick]:
    """What is drawn before the user has picked anything."""
    best = max(1, MAX_BEST // max(1, len(snapshots)))
    return [(key, it.id, True) for key, each in snapshots.items() for it in featured(each.view, each.ranking, best)]


def _wanted(snapshots: Mapping[str, Snapshot], picks: list[Pick], *, each_seed: bool) -> tuple[list[_Wanted], int]:
    """The lines to draw, and how many picks there was no room for."""
    wanted, n_jobs, omitted = [], 0, 0
    for key, name, is_point in picks:
        if key not in snapshots or name not in snapshots[key].places:
            continue
        entry, job = snapshots[key].places[name]
        jobs = entry.point.jobs if is_point else [job]
        if n_jobs + len(jobs) > MAX_JOBS and n_jobs:
            omitted += 1
            continue
        n_jobs += len(jobs)
        groups = [[job] for job in jobs[:MAX_JOBS]] if each_seed else seed_groups(jobs)
        wanted += [_Wanted(key, snapshots[key].view, entry.id, group) for group in groups]
    return wanted, omitted


def _attempt_key(view: RunView, job: Job) -> Hashable:
    return view.run.path, job.name, view.result(job).attempts, view.result(job).started


def _size(line: Raw | None) -> int:
    return 500 + (0 if line is None else len(line))  # with its key
