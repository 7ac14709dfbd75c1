"""The mean and the band of some seeds' series, and the points of them that are worth drawing."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from labq.model.series import Series
from results.analysis.statistics import spread_factor

Numbers = NDArray[np.float64]
Indices = NDArray[np.intp]

BINS = 400  # across a panel; each is narrower than a line is thick
_MAX_STEPS = 100_000  # once a mean has so many, a further seed adds only its ends and its spikes


@dataclass(frozen=True)
class Curve:
    x: Numbers
    mean: Numbers  # NaN where a seed is not finite, or there is none
    spread: Numbers  # NaN also where there is one seed
    n: Indices

    @property
    def low(self) -> Numbers:
        return self.mean - self.spread

    @property
    def high(self) -> Numbers:
        return self.mean + self.spread

    @property
    def is_undefined(self) -> NDArray[np.bool_]:
        return np.isnan(self.mean) & (self.n > 0)

    @property
    def has_fewer(self) -> bool:
        return len(np.unique(self.n)) > 1

    def at(self, where: Indices | slice) -> Curve:
        return Curve(self.x[where], self.mean[where], self.spread[where], self.n[where])


def mean_curve(read: Callable[[], Iterable[Series]], n_seeds: int, spread: str, smooth: int = 1) -> Curve:
    """At every step of any seed. A seed counts from its first step to its last, along straight lines between them.

    `read` is called twice, so that only one series is in memory at a time.
    """
    x = _all_steps(read(), n_seeds)
    mean, squares, n = np.zeros(len(x)), np.zeros(len(x)), np.zeros(len(x))
    with np.errstate(all="ignore"):
        for series in read():
            steps, values = np.asarray(series.steps), smoothed(np.asarray(series.values), smooth)
            own = slice(np.searchsorted(x, steps[0]), np.searchsorted(x, steps[-1], side="right"))
            if not np.array_equal(x[own], steps):
                values = np.interp(x[own], steps, values)
            n[own] += 1
            gap = values - mean[own]  # Welford's update, which keeps a small spread about a large mean
            mean[own] += gap / n[own]
            squares[own] += gap * (values - mean[own])
        counts = n.astype(np.intp)
        factors = np.array([spread_factor(k, spread) if k > 1 else np.nan for k in range(counts.max(initial=0) + 1)])
        return Curve(
            x, finite(np.where(counts, mean, np.nan)), finite(np.sqrt(squares / (n - 1)) * factors[counts]), counts
        )


def finite(values: Numbers) -> Numbers:
    return np.where(np.isfinite(values), values, np.nan)


def smoothed(values: Numbers, window: int) -> Numbers:
    """A centred moving average of the finite values. The others stay as they are."""
    if window == 1:
        return values
    is_finite, ones, start = np.isfinite(values), np.ones(window), (window - 1) // 2
    # A running total would be quicker, but one huge value would spoil all the sums after it.
    sums, counts = (
        np.convolve(each, ones)[start : start + len(values)] for each in (np.where(is_finite, values, 0), is_finite)
    )
    return np.where(is_finite, sums / np.maximum(counts, 1), values)


def within(curve: Curve, low: float | None, high: float | None) -> Curve:
    return curve.at(visible_part(curve.x, low, high))


def visible_part(x: Numbers, low: float | None, high: float | None) -> slice:
    """With a point beyond each limit, so that the line reaches the edge."""
    start = 0 if low is None else max(0, int(np.searchsorted(x, low, side="right")) - 1)
    return slice(start, None if high is None else int(np.searchsorted(x, high)) + 1)


def thinned(curve: Curve, *, is_log: bool = False, bins: int = BINS) -> Curve:
    """Some of its points, which look like all: the extremes of mean and band, gaps, and where seeds come or go."""
    x = curve.x
    if len(x) <= 4 * bins:
        return curve.at(np.arange(len(x)))
    place = np.log(np.maximum(x, x[x > 0][0])) if is_log and x[-1] > 0 else x
    changes = np.flatnonzero(np.diff(curve.n))
    kept = outline(place, bins, [curve.mean, curve.high], [curve.mean, curve.low])
    return curve.at(np.unique(np.concatenate([kept, changes, changes + 1])))


def _all_steps(seeds: Iterable[Series], n_seeds: int) -> Numbers:
    shared, more = np.empty(0), []
    for series in seeds:
        steps = np.asarray(series.steps)
        if np.array_equal(shared[: len(steps)], steps):
            continue
        if len(shared) < _MAX_STEPS:
            shared = np.union1d(shared, steps) if len(shared) else steps
        else:
            values, bins = finite(np.asarray(series.values)), max(1, min(BINS, _MAX_STEPS // (2 * n_seeds)))
            more.append(steps[outline(steps, bins, [values], [values])])
            shared = np.concatenate([steps[steps < shared[0]], shared, steps[steps > shared[-1]]])
    return np.unique(np.concatenate([shared, *more])) if more else shared


def outline(x: Numbers, bins: int, peaks: list[Numbers], troughs: list[Numbers]) -> Indices:
    """The ends; and for each bin the highest of `peaks`, the lowest of `troughs`, and the first edge of a gap."""
    starts = np.unique(np.searchsorted(x, np.linspace(x[0], x[-1], bins, endpoint=False)))
    sizes = np.diff(starts, append=len(x))

    def firsts(is_wanted: NDArray[np.bool_]) -> Indices:
        found = np.flatnonzero(is_wanted)
        after = np.searchsorted(found, starts)
        return found[after[after < len(found)]]

    kept, spans = [np.array([0, len(x) - 1])], list(map(slice, starts.tolist(), (starts + sizes).tolist()))
    for extreme, place, rows in ((np.fmax, np.ndarray.argmax, peaks), (np.fmin, np.ndarray.argmin, troughs)):
        for row in rows:
            # One pass, but it takes NaN for an extreme.
            found = starts + np.array([place(row[span]) for span in spans], np.intp)
            has_gap = np.isnan(row[found]).any()
            kept.append(firsts(row == np.repeat(extreme.reduceat(row, starts), sizes)) if has_gap else found)
    edges = firsts(np.diff(np.isnan(peaks[0])))
    return np.unique(np.concatenate([*kept, edges, edges + 1]))
