"""From numbers to places in a small SVG chart: its axes, dots and lines."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from results.page.labels import told_apart

WIDTH, HEIGHT = 360, 230
LEFT, RIGHT, TOP, BOTTOM = 50, 348, 10, 188  # of the plotted area

_LARGEST, _SMALLEST = 1e300, 1e-300  # beyond these, the arithmetic of an axis would overflow
_LOG_RATIO = 50  # between the largest and the least number, for a log axis
_CLOCK_STEPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200)
_CHAR_WIDTH = 7

T = TypeVar("T")


class Tick(NamedTuple):
    at: float
    label: str


class Dot(NamedTuple):
    x: float
    y: float
    kind: str  # its classes in the style sheet
    tip: str
    spread: tuple[float, float] | None = None  # the ends of its whisker
    point: str = ""  # its id


class Line(NamedTuple):
    path: str
    kind: str


@dataclass(frozen=True)
class Axis:
    """Takes numbers from `low` to `high`, which on a log axis are exponents, to places from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float
    is_log: bool = False
    ticks: list[Tick] = field(default_factory=list)

    def place(self, number: float) -> float:
        """A number beyond either end is put there."""
        if self.is_log:
            number = math.log10(number) if number > 0 else self.low
        share = min(1.0, max(0.0, (number - self.low) / (self.high - self.low)))
        return round(self.start + share * (self.end - self.start), 1)

    def mark(self, numbers: Iterable[float], labels: Iterable[str]) -> Axis:
        self.ticks.extend(map(Tick, map(self.place, numbers), labels))
        return self


@dataclass
class Chart:
    title: str
    x_title: str
    x: Axis
    y: Axis
    dots: list[Dot] = field(default_factory=list)
    lines: list[Line] = field(default_factory=list)

    def path(self, points: Iterable[tuple[float, float]]) -> str:
        """The line breaks at a number that cannot be drawn."""
        parts, is_down = [], False
        for x, y in points:
            if is_drawable(y):
                place = f"{self.x.place(x):g} {self.y.place(y):g}"
                parts.append(f"L{place}" if is_down else f"M{place}h0")  # with round caps, a lone number is a dot
            is_down = is_drawable(y)
        return "".join(parts)


def is_drawable(number: Any) -> bool:
    return isinstance(number, (int, float)) and not isinstance(number, bool) and abs(number) < _LARGEST


def fits_log(numbers: Iterable[float]) -> bool:
    """Whether they span decades, and would crowd at the foot of a linear axis."""
    ordered = sorted(numbers)
    low, middle, high = ordered[0], ordered[(len(ordered) - 1) // 2], ordered[-1]
    return low > 0 and high >= _LOG_RATIO * low and middle < high / 4


def x_axis(numbers: Sequence[float], is_log: bool = False) -> Axis:
    return _axis(numbers, LEFT, RIGHT, is_log)


def y_axis(numbers: Sequence[float], is_log: bool = False) -> Axis:
    return _axis(numbers, BOTTOM, TOP, is_log)


def band_axis(labels: Sequence[str]) -> Axis:
    """Band n is around the number n."""
    room = max(3, int((RIGHT - LEFT) / len(labels) / _CHAR_WIDTH))
    axis = Axis(-0.5, len(labels) - 0.5, LEFT, RIGHT)
    return axis.mark(range(len(labels)), map(told_apart(labels, room).__getitem__, labels))


def time_axis(length_s: float, start: float = LEFT, end: float = RIGHT, count: int = 5) -> Axis:
    length_s = max(length_s, 0.01)
    step: float = _round_step(length_s / count)
    if length_s > count:
        days = 86400 * _round_step(max(1, length_s / count / 86400))
        step = next((each for each in _CLOCK_STEPS_S if each >= length_s / count), days)
    size, unit = next(pair for pair in ((86400, "d"), (3600, "h"), (60, "min"), (1, "s")) if max(1, step) >= pair[0])
    numbers = [n * step for n in range(int(length_s / step) + 1)]
    return Axis(0, length_s, start, end).mark(numbers, (f"{n / size:g} {unit}" if n else "0" for n in numbers))


def sample_evenly(items: Sequence[T], count: int) -> list[T]:
    """At most `count` of them, evenly spaced, with the first and the last."""
    if len(items) <= count:
        return list(items)
    return [items[n * (len(items) - 1) // (count - 1)] for n in range(count)]


def _axis(numbers: Sequence[float], start: float, end: float, is_log: bool) -> Axis:
    low, high = min(numbers), max(numbers)
    if is_log and low > _SMALLEST and high >= 10 * low:
        return _log_axis(math.log10(low), math.log10(high), start, end)
    size = max(abs(low), abs(high))
    is_flat = high - low <= max(size * 1e-9, _SMALLEST)
    margin = (size / 10 if size > _SMALLEST else 1) if is_flat else (high - low) * 0.05
    low, high = low - margin, high + margin
    step = _round_step((high - low) / 6)
    if all(number == int(number) for number in numbers):
        step = max(1, step)
    marks = [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]
    return Axis(low, high, start, end).mark(marks, map(_label, marks))


def _log_axis(low: float, high: float, start: float, end: float) -> Axis:
    margin = (high - low) * 0.05
    low, high = low - margin, high + margin
    exponents = range(math.floor(low), min(300, math.floor(high)) + 1, math.ceil((high - low) / 6))
    numbers = (digit * 10.0**exponent for exponent in exponents for digit in ((1, 3) if high - low < 3 else (1,)))
    marks = [number for number in numbers if number and low <= math.log10(number) <= high]
    return Axis(low, high, start, end, True).mark(marks, map(_label, marks))


def _round_step(least: float) -> float:
    decade = 10.0 ** math.floor(math.log10(least))
    return next(digit * decade for digit in (1, 2, 5, 10, 20) if digit * decade >= least)


def _label(number: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if size <= abs(number) < size * 1000:
            return f"{number / size:.10g}{suffix}"
    if not number or 1e-3 <= abs(number) < 1e3:
        return f"{number:.11g}"
    digits, _, exponent = f"{number:.10e}".partition("e")
    return f"{digits.rstrip('0').rstrip('.')}e{int(exponent)}"
