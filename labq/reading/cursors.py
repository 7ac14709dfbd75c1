"""A cursor takes the values of one source from one file, and keeps its place, so that a growing file is read once."""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Collection
from itertools import groupby, islice

from labq.model.spec import Metric
from labq.reading.events import BATCH_BYTES, read_events
from labq.reading.files import Keyed, Unreadable, logged_calls
from labq.reading.numbers import Unread
from labq.reading.parts import Part
from labq.reading.patterns import Mark, Pattern
from labq.reading.reports import MAX_REPORTS, Reports, doubles

MAX_NAMES = 1000  # of `labq.log`, that one pass collects besides those it was asked for
MAX_LOGGED = 2 * MAX_REPORTS  # the values of all those together
_BATCH = 4096


class Cursor(ABC):
    def __init__(self, offset: int, limit: int) -> None:
        self.offset = offset
        self.digest: int | None = None  # of the file as far as `offset`, if it may be written anew
        self.reports = Reports(limit=limit)
        self.restart = math.inf  # the lowest step at which its writer said that it began again

    def advance(self, part: Part, budget_bytes: int | None, *, is_complete: bool) -> None:
        """Read on to the part's end. Of a file that is not complete, read whole lines, and about so many bytes."""
        new = Part(part.path, self.offset, part.end, part.encoding)
        new = new if is_complete else new.whole_lines(budget_bytes)
        assert new.end is not None
        if new.end > new.start:
            try:
                self._read(new)
            except Unreadable as error:
                self.reports.add_unread(Unread(error.problem, error.detail))
            self.offset = new.end

    @abstractmethod
    def _read(self, part: Part) -> None: ...


class PatternCursor(Cursor):
    def __init__(self, offset: int, limit: int, pattern: Pattern, step: Pattern | None) -> None:
        super().__init__(offset, limit)
        self._pattern, self._step_pattern = pattern, step
        self._step: float | None = None
        self._is_step_after = False  # its value, on their line. The first value shows it

    def _read(self, part: Part) -> None:
        reports = self.reports
        for window in self._pattern.search(part, step=self._step_pattern):
            for kind, group in groupby(window, type):
                if kind is float:
                    values = doubles(group)  # type: ignore[arg-type]
                    reports.add(values, () if self._step is None else doubles([self._step]) * len(values))
                    continue
                for item in group:
                    if isinstance(item, Mark):
                        self._take_step(item)
                    elif isinstance(item, Unread):
                        reports.add_unread(item)

    def _take_step(self, mark: Mark) -> None:
        reports = self.reports
        if self._step is None and 0 < mark.values_before == reports.count:
            self._is_step_after, reports.steps = True, doubles([mark.step]) * len(reports.values)
        elif self._is_step_after and (count := min(mark.values_before, len(reports.steps))):
            reports.steps[-count:] = doubles([mark.step]) * count
        self._step = mark.step


class KeyCursor(Cursor):
    def __init__(self, offset: int, limit: int, key: str, step: str | None) -> None:
        super().__init__(offset, limit)
        self._keyed = Keyed(key, step)

    def _read(self, part: Part) -> None:
        steps: list[float] = []
        values: list[float] = []

        def flush() -> None:
            self.reports.add(values, steps if self._keyed.step else ())
            del steps[:], values[:]

        try:
            for step, value in self._keyed.read(part):
                if isinstance(value, Unread):
                    flush()
                    self.reports.add_unread(value)
                    continue
                steps.append(math.nan if step is None else step)
                values.append(value)
                if len(values) == _BATCH:
                    flush()
        finally:
            flush()


class LoggedCursor(Cursor):
    """Reads all names of `labq.log` in one pass. Where they are too many, it collects only the `wanted` ones."""

    def __init__(self, limit: int, wanted: Collection[str], step: str | None) -> None:
        super().__init__(0, limit)
        self.latest: dict[str, float] = {}  # of every name
        self.by_name: dict[str, Reports] = {}
        self._wanted, self._step = wanted, step
        self._is_full = False

    def has_passed_over(self, name: str) -> bool:
        return name in self.latest and name not in self.by_name

    def _read(self, part: Part) -> None:
        calls = logged_calls(part)
        while batch := list(islice(calls, _BATCH)):
            rows: dict[str, list[tuple[float, float, float]]] = {}
            for step, time, numbers in batch:
                step = numbers.get(self._step) if self._step else step
                step, time = math.nan if step is None else step, math.nan if time is None else time
                self.latest.update(numbers)
                for name, number in numbers.items():
                    rows.setdefault(name, []).append((number, step, time))
            for name, own in rows.items():
                has_room = not self._is_full and len(self.by_name) < MAX_NAMES
                if name not in self.by_name and (has_room or name in self._wanted):
                    self.by_name[name] = Reports(limit=self.reports.limit)
                if name in self.by_name:
                    self.by_name[name].add(*zip(*own, strict=True))
            if sum(len(each.values) for each in self.by_name.values()) > MAX_LOGGED:
                self._is_full = True
                self.by_name = {name: each for name, each in self.by_name.items() if name in self._wanted}


class EventCursor(Cursor):
    def __init__(self, offset: int, limit: int, tag: str) -> None:
        super().__init__(offset, limit)
        self._tag = tag
        self._seen_end = offset  # so that a torn record is not asked about until the file grows

    def advance(self, part: Part, budget_bytes: int | None, *, is_complete: bool) -> None:
        assert part.end is not None
        goal = min(part.end, self.offset + budget_bytes) if budget_bytes else part.end
        while self.offset < goal and self._seen_end != part.end:
            before = self.offset
            self._read(Part(part.path, self.offset, part.end))
            if self.offset < before + BATCH_BYTES:
                self._seen_end = part.end

    def _read(self, part: Part) -> None:
        batch = read_events(part, self._tag)
        for tag, group in groupby(batch.scalars, lambda scalar: scalar[0]):
            _, steps, times, values = zip(*group, strict=True)
            if tag is None:
                self.reports, self.restart = self.reports.before(min(steps)), min(self.restart, *steps)
            else:
                self.reports.add(values, steps, times)
        if batch.is_damaged:
            self.reports.doubts["damaged_events"] = self.reports.count
        self.offset = batch.offset


def unit_of(source: Metric) -> str:
    """What its steps count: the name of their key, or the last word before the number in their pattern."""
    if source.step and (source.text or source.regex):
        words = re.findall(r"[^\W\d]{2,}", re.split(r"\{\}|(?<!\\)\((?!\?[^P])", re.sub(r"\\\w", " ", source.step))[0])
        return words[-1].lower() if words else "step"
    return source.step or "step"
