"""Which colour, marker and dashes a line has, so that a method looks the same from figure to figure."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from labq.model.values import Value
from results.analysis.filtering import Axis
from results.analysis.merging import Run, aligned, batches_of, is_number

# Okabe and Ito's colours for the colour-blind, less the yellow, which is faint on white.
_COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#222222")
_MARKERS = "osD^vP<>*"
_DASHES = ((), (4, 1.5), (5, 1.2, 1.2, 1.2), (8, 2))


class Style(NamedTuple):
    color: str
    marker: str
    dashes: Sequence[float]

    @classmethod
    def numbered(cls, number: int) -> Style:
        dashes = _DASHES[number // len(_COLORS) % len(_DASHES)]
        return cls(_COLORS[number % len(_COLORS)], _MARKERS[number % len(_MARKERS)], dashes)


def name_of(values: Iterable[Value | None]) -> str:
    """Of a line. It does not depend on --rename, nor on how a number is spelt."""
    return "\n".join(f"{it.data:.17g}" if is_number(it) and abs(it.data) < 1e308 else str(it) for it in values if it)


def assign(runs: Mapping[str, Run], axes: Sequence[Axis]) -> dict[str, int]:
    """A style's number for every line that the runs could give, whatever a query keeps of them.

    A name has a colour of its own, by its checksum. If an earlier line has taken that, it gets the next free one.
    """
    if not axes:
        return {"": 0}
    batches = aligned(batches_of(dict(sorted(runs.items()))))
    return share_out(name_of(axis.of(source) for axis in axes) for batch in batches for source in batch.sources)


def share_out(names: Iterable[str]) -> dict[str, int]:
    """As `assign`, for lines that are named already."""
    numbers: dict[str, int] = {}
    size, waiting = len(_COLORS), iter(dict.fromkeys(names))
    while group := list(itertools.islice(waiting, size)):
        free = list(range(len(numbers), len(numbers) + size))
        for name in group:
            wish = zlib.crc32(name.encode(errors="replace"))
            numbers[name] = free.pop(min((((each - wish) % size), index) for index, each in enumerate(free))[1])
    return numbers
