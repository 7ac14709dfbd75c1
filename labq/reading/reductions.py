"""From what a source reported to a metric's one number: `keep`, `last` and `at`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from labq.model.spec import Metric
from labq.reading.reports import THINNED, Reports


class Irreducible(Exception):
    """The values are there, and do not give the number. The text says why, with the remedy."""


class Kept(NamedTuple):
    value: float
    position: int | None  # among the reports, if it is one of them
    doubts: list[str]  # the codes of notices


def anchor_of(metric: Metric, metrics: Sequence[Metric]) -> Metric | None:
    """The metric that chooses the step for one with `at`. Planning has seen to it that there is no circle."""
    if metric.at is None:
        return None
    named = next(each for each in metrics if each.name == metric.at)
    return anchor_of(named, metrics) or named


def window_of(metric: Metric) -> float:
    """How many of the latest reports bear on it."""
    return 1 if metric.keep == "last" and not metric.at else metric.last or math.inf


def keep(reports: Reports, metric: Metric) -> Kept:
    """Of at least one value. The least and the greatest are the first of their ties, and NaN only if all are."""
    values = reports.values
    if metric.keep == "last":
        return Kept(values[-1], len(values) - 1, [])
    if metric.keep == "mean":
        if reports.is_thinned and not metric.last:
            raise Irreducible(f"it has over {reports.limit:,} values, too many for a mean of all. Add `last`")
        latest = values[-(metric.last or 0) :]
        doubts = ["few_values"] if reports.count < (metric.last or 0) else []
        doubts += [THINNED] if reports.count - reports.numbering()[-len(latest)] >= len(latest) else []
        return Kept(sum(latest) / len(latest), None, doubts)
    best = (min if metric.keep == "min" else max)((value for value in values if value == value), default=None)
    if best is None:
        return Kept(math.nan, None, [])
    return Kept(best, values.index(best), ["nan_passed_over"] if any(map(math.isnan, values)) else [])


def keep_at(reports: Reports, anchors: Reports, anchor: Metric) -> Kept:
    """The value at the step where another was kept. Without steps, the nth value goes with the nth."""
    index, name = keep(anchors, anchor).position, anchor.name
    if index is None:
        return Kept(math.nan, None, [])
    if reports.has_steps != anchors.has_steps:
        which = f"it has steps and {name} has none" if reports.has_steps else f"{name} has steps and it has none"
        raise Irreducible(f"{which}. Give both a `step`")
    if not reports.has_steps and reports.count != anchors.count:
        raise Irreducible(f"it and {name} have no steps, and not equally many values. Give both a `step`")
    own, theirs = (each.steps if each.has_steps else each.numbering() for each in (reports, anchors))
    if math.isnan(step := theirs[index]):
        raise Irreducible(f"the value of {name} that was kept has no step. Report a step before the first value")
    if not (found := [place for place, each in enumerate(own) if each == step]):
        if reports.is_thinned:
            raise Irreducible(f"it has over {reports.limit:,} values, too many for `at`. Report it less often")
        raise Irreducible(f"it has no value at the step where {name} was kept. Report both at the same steps", step)
    rivals = [place for place, each in enumerate(theirs) if each == step]
    if len(rivals) == len(found):  # as when each fold counts its epochs anew
        chosen = found[rivals.index(index)]
        return Kept(reports.values[chosen], chosen, [])
    is_clear = len({reports.values[place] for place in found}) == 1 and index == rivals[-1]
    return Kept(reports.values[found[-1]], found[-1], [] if is_clear else ["repeated_step"])
