"""What one source reported, in the order of writing. A metric is a reduction of this, and a `Series` is its curve."""

from __future__ import annotations

import math
import operator
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, islice

from labq.model.series import Series
from labq.reading.numbers import Unread

MAX_REPORTS = 1_000_000  # that are held of one source
MAX_LAST = MAX_REPORTS // 10  # the latest of them, which thinning leaves alone
COUNTED = "report"  # the unit of a series without steps
THINNED, REDONE = "thinned_values", "redone_steps"  # codes of notices
COLUMNS = ("values", "steps", "times", "places")


def doubles(numbers: Iterable[float] = ()) -> array[float]:
    return array("d", numbers)


@dataclass
class Reports:
    """Each column is as long as `values`, or is empty. NaN stands for a step or a time that was not given."""

    values: array[float] = field(default_factory=doubles)
    steps: array[float] = field(default_factory=doubles)
    times: array[float] = field(default_factory=doubles)
    places: array[float] = field(default_factory=doubles)  # once it is thinned: which report each was, from 1
    count: int = 0  # with those that were thinned out
    unit: str = "step"
    unread: Unread | None = None  # the latest place where a value was certainly meant, and none can be read
    unread_after: int = 0  # so many reports
    doubts: dict[str, int] = field(default_factory=dict)  # by a notice's code, after how many reports it last arose
    limit: int = MAX_REPORTS

    @property
    def has_steps(self) -> bool:
        return any(map(math.isfinite, self.steps))

    @property
    def is_thinned(self) -> bool:
        return len(self.values) < self.count

    def numbering(self) -> Sequence[float]:
        return self.places or range(1, len(self.values) + 1)

    def add(self, values: Sequence[float], steps: Sequence[float] = (), times: Sequence[float] = ()) -> None:
        self.extend(Reports(doubles(values), doubles(steps), doubles(times), count=len(values)))

    def add_unread(self, unread: Unread) -> None:
        if unread.is_certain:
            self.unread, self.unread_after = unread, self.count
        else:
            self.doubts["unread_value"] = self.count

    def extend(self, later: Reports) -> None:
        held = len(self.values)
        if self.is_thinned or later.is_thinned:
            self.places = self.places or doubles(self.numbering())
            self.places.extend(self.count + place for place in later.numbering())
        for own, new in ((self.steps, later.steps), (self.times, later.times)):
            if own or new:
                own.extend(doubles([math.nan]) * (held - len(own)))
                own.extend(new or doubles([math.nan]) * len(later.values))
        self.values.extend(later.values)
        if later.unread:
            self.unread, self.unread_after = later.unread, self.count + later.unread_after
        self.doubts.update({code: self.count + after for code, after in later.doubts.items()})
        self.count += later.count
        if len(self.values) > self.limit:
            self._thin()

    def first(self, held: int) -> Reports:
        """The values of it that stand first, and nothing that is in doubt."""
        values, steps, times, places = (getattr(self, name)[:held] for name in COLUMNS)
        return Reports(values, steps, times, places, int(places[-1]) if places else len(values), self.unit)

    def before(self, step: float) -> Reports:
        """Without the values from a step on, which a restart has made void."""
        stays = [not each >= step for each in self.steps] if step < math.inf else []
        if all(stays):
            return self
        values, steps, times, places = (doubles(compress(getattr(self, name), stays)) for name in COLUMNS)
        count = int(places[-1]) if places else len(values)
        doubts = {code: min(after, count) for code, after in self.doubts.items()}
        if self.count - count > len(self.values) - len(values):  # the extremes that thinning kept may be void
            doubts[THINNED] = count
        after = min(self.unread_after, count)
        columns = {"values": values, "steps": steps, "times": times, "places": places}
        return replace(self, **columns, count=count, unread_after=after, doubts=doubts)  # type: ignore[arg-type]

    def as_series(self) -> Series:
        """Of several values at one step, the last. One without a step, among others that have theirs, is left out."""
        steps, values, times = self.steps, self.values, self.times if any(map(math.isfinite, self.times)) else None
        if not self.has_steps:
            return Series(doubles(self.numbering()), values, COUNTED, times)
        if not (all(map(math.isfinite, steps)) and all(map(operator.lt, steps, islice(steps, 1, None)))):
            latest = {step: index for index, step in enumerate(steps) if math.isfinite(step)}
            order = [latest[step] for step in sorted(latest)]
            steps, values = doubles(map(steps.__getitem__, order)), doubles(map(values.__getitem__, order))
            times = times and doubles(map(times.__getitem__, order))
        return Series(steps, values, self.unit, times)

    def _thin(self) -> None:
        """Keep the latest tenth. Of the rest, keep evenly spaced ones and those that `min` and `max` depend on."""
        self.places = self.places or doubles(self.numbering())
        older = self.values[: len(self.values) - self.limit // 10]
        stride = 1 << (4 * self.count // self.limit).bit_length()
        stays = bytearray((place - 1) % stride == 0 for place in islice(self.places, len(older)))
        if sound := doubles(compress(older, map(operator.eq, older, older))):
            stays[older.index(min(sound))] = stays[older.index(max(sound))] = True
        if len(sound) < len(older):
            stays[next(index for index, value in enumerate(older) if value != value)] = True
        for name in COLUMNS:
            column = getattr(self, name)
            setattr(self, name, doubles(compress(column, stays)) + column[len(older) :])
