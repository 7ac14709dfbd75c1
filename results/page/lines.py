"""One line of a chart: a seed's series or the mean of several, thinned so that its spikes stay.

The numbers are those of `labq plot`. This imports NumPy, so the consumer imports it only for a run that has curves.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from labq.model.codec import Json
from labq.model.series import Series
from results.figures.curves import Numbers, finite, mean_curve, outline, smoothed, thinned, visible_part, within


@dataclass(frozen=True)
class Look:
    by_time: bool = False  # seconds since a job's first value, and not steps
    smooth: int = 1  # the values in a moving average
    bins: int = 400  # each keeps its highest and its lowest value
    zoom: tuple[float, float] | None = None
    digits: int | None = None


def seed_line(series: Series, look: Look) -> Json | None:
    if not (placed := _placed(series, look)):
        return None
    x, y = np.asarray(placed.steps), smoothed(np.asarray(placed.values), look.smooth)
    if look.zoom:
        part = visible_part(x, *look.zoom)
        x, y = x[part], y[part]
    if len(x) > 2 * look.bins:
        y = y if np.isfinite(y).all() else finite(y)
        kept = outline(x, look.bins, [y], [y])
        x, y = x[kept], y[kept]
    return {"unit": placed.unit, "length": len(placed), "n": 1, "x": _places(x, look), "y": _listed(y, look.digits)}


def mean_line(read: Callable[[], Iterable[Series]], n_jobs: int, look: Look) -> Json | None:
    """With one sample deviation, and for each value the number of seeds behind it. `read` is called twice."""
    units: dict[str, None] = {}

    def seeds() -> Iterator[Series]:
        for series in filter(None, (_placed(each, look) for each in read())):
            units[series.unit] = None
            yield series

    whole = mean_curve(seeds, n_jobs, "std", look.smooth)
    if not len(whole.x):
        return None
    curve = thinned(within(whole, *(look.zoom or (None, None))), bins=look.bins)
    line = {"unit": " or ".join(units), "length": len(whole.x), "n": int(whole.n.max()), "x": _places(curve.x, look)}
    line |= {"y": _listed(curve.mean, look.digits), "spread": _listed(curve.spread, look.digits and 3)}
    return line | ({"seeds": curve.n.tolist()} if (curve.n != line["n"]).any() else {})


def _placed(series: Series, look: Look) -> Series | None:
    """With its times for steps, if they are wanted. None if it has none."""
    if not look.by_time:
        return series
    if not series.times:
        return None
    is_timed = np.isfinite(times := np.asarray(series.times))
    times = np.maximum.accumulate(times[is_timed])  # a job may go on under another host's clock
    return replace(series, steps=times - times[:1], values=np.asarray(series.values)[is_timed], unit="time")


def _places(x: Numbers, look: Look) -> list[float]:
    is_whole = np.abs(x).max(initial=0) < 1e15 and (x == x.round()).all()
    places: list[float] = (x.astype(np.int64) if is_whole else x.round(3) if look.by_time else x).tolist()
    return places


def _listed(numbers: Numbers, digits: int | None) -> list[float]:
    listed: list[float] = numbers.tolist()
    return [float(f"{each:.{digits}g}") for each in listed] if digits else listed
