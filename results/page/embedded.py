"""The curves that report.html carries: of as many points as fit, in each of the ways that it offers to draw them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from msgspec import Raw

from labq.model.codec import Json
from labq.model.spec import Job
from results.page.curves import featured, in_order, line_about, seed_groups
from results.page.encoding import encode
from results.page.ranking import Entry, Ranking
from results.page.traces import Trace
from results.view import RunView

MAX_BYTES = 1_500_000
MAX_NAMES = 12
MAX_JOBS = 300  # beyond those of the featured points
MAX_POINT_JOBS = 60
MAX_VALUES = 5_000_000  # beyond those of the featured points
READ_BYTES = 4 << 20  # of logs, for one page

_HELD = 5000  # values of one name of a running job
_LOOKS = ((False, 1), (True, 1), (False, 10), (False, 100))  # by time, and the smoothing
_DIGITS = 6
_NAMES_TRIED = 4 * MAX_NAMES  # since some have no curve
_BIN_BYTES = 80  # about what one bin of a line takes


class _Layout(NamedTuple):
    """What is drawn of every point."""

    names: tuple[str, ...]
    looks: tuple[tuple[bool, int], ...]
    bins: int

    @classmethod
    def fitting(cls, lengths: Mapping[str, int], n_jobs: int) -> _Layout:
        """`lengths` has the longest series of each name. The lines of `n_jobs` are to fit in MAX_BYTES."""
        names, longest = tuple(lengths)[:MAX_NAMES], max(lengths.values(), default=0)
        looks = tuple((by_time, smooth) for by_time, smooth in _LOOKS if smooth == 1 or 2 * smooth <= longest)
        n_lines = max(1, n_jobs * len(names) * len(looks))
        return cls(names, looks, max(8, min(120, MAX_BYTES // (_BIN_BYTES * n_lines))))


@dataclass(frozen=True)
class _Drawn:
    lines: list[Raw]
    values: int  # that were read for them

    @property
    def size(self) -> int:
        return sum(map(len, self.lines))


class EmbeddedCurves:
    """Keeps its place in running jobs' files, and the lines of the points that have ended."""

    def __init__(self) -> None:
        self._traces: dict[Path, Trace] = {}
        self._too_slow: set[str] = set()
        self._drawn: dict[Hashable, _Drawn] = {}

    def read(self, view: RunView, ranking: Ranking) -> Json:
        first = featured(view, ranking)
        traces = [self._trace(view, job) for entry in first for job in _started(view, entry)]
        self._traces = {trace.attempt.path: trace for trace in traces}
        budget = READ_BYTES // max(1, len(traces))
        directions = in_order(ranking, (name for trace in traces for name in trace.names(budget)))
        tried = list(directions)[:_NAMES_TRIED]
        budget = budget // max(1, len(tried)) + 1
        longest = {name: max(len(trace.series(name, budget) or ()) for trace in traces) for name in tried}
        lengths = {name: length for name, length in longest.items() if length > 1}
        layout = _Layout.fitting(lengths, len(traces))
        return {
            "names": [(name, directions[name]) for name in layout.names],
            "omitted_names": len(lengths) - len(layout.names),
            "smoothings": sorted({smooth for _, smooth in layout.looks}),
            "featured": [entry.id for entry in first],
            "lines": self._lines(view, ranking, first, layout, budget),
        }

    def _lines(self, view: RunView, ranking: Ranking, first: list[Entry], layout: _Layout, budget: int) -> list[Raw]:
        """Of the `first` points, and then of the others by rank until a limit is reached."""
        ids = {entry.id for entry in first}
        others = (entry for entry in ranking.entries if entry.id not in ids and _started(view, entry))
        lines: list[Raw] = []
        kept: dict[Hashable, _Drawn] = {}
        size = jobs = values = 0
        for entry in [*first, *others] if layout.names else ():
            own, is_first = _started(view, entry), entry.id in ids
            key = layout, *((job.name, view.result(job).started) for job in own)
            drawn = self._drawn.get(key) or self._draw(view, entry, layout, budget if is_first else 0)
            size += drawn.size
            if not is_first:
                jobs, values = jobs + len(own), values + drawn.values
            if size > MAX_BYTES or jobs > MAX_JOBS or values > MAX_VALUES:
                break
            if all(view.result(job).state.is_final and self._trace(view, job).attempt.series.exists() for job in own):
                kept[key] = drawn
            lines += drawn.lines
        self._drawn = kept
        return lines

    def _trace(self, view: RunView, job: Job) -> Trace:
        new = Trace(view, job, self._too_slow, _HELD)
        known = self._traces.get(new.attempt.path)
        return known if known and known.stage == new.stage else new

    def _draw(self, view: RunView, entry: Entry, layout: _Layout, budget: int) -> _Drawn:
        """With no budget, from stored series alone."""
        from results.page.lines import Look, mean_line, seed_line

        lines, values, started = [], 0, {job.name for job in _started(view, entry)}
        for group in seed_groups(entry.point.jobs):
            traces = [(job, self._trace(view, job)) for job in group if job.name in started]
            for name in layout.names:
                seeds = [(job, series) for job, trace in traces if (series := trace.series(name, budget))]
                every = [series for _, series in seeds]
                values += sum(map(len, every))
                for by_time, smooth in layout.looks if seeds else ():
                    look = Look(by_time, smooth, layout.bins, digits=_DIGITS)
                    found = [([job], False, seed_line(series, look)) for job, series in seeds]
                    if len(group) > 1:
                        found.append((group, True, mean_line(every.copy, len(seeds), look)))
                    how = {"by_time": by_time, "smooth": smooth, "is_alone": len(group) == 1}
                    lines += [
                        Raw(encode(line_about(view, entry.id, jobs, name, is_mean=is_mean) | how | line))
                        for jobs, is_mean, line in found
                        if line
                    ]
        return _Drawn(lines, values)


def _started(view: RunView, entry: Entry) -> list[Job]:
    return [job for job in entry.point.jobs if view.result(job).attempts][:MAX_POINT_JOBS]
