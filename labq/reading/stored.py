"""The series that are stored with an attempt. Private; docs/reference/formats.md has the layout."""

from __future__ import annotations

import json
import sys
from array import array
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import BinaryIO

from labq.files import refuse_newer, replacing
from labq.model.codec import Json
from labq.model.paths import AttemptDir
from labq.model.series import Series
from labq.reading.numbers import Unread
from labq.reading.reports import COLUMNS, Reports, doubles

FORMAT_VERSION = 1

_DAMAGE = (OSError, ValueError, LookupError, TypeError, EOFError)


@dataclass
class Stored:
    """What is known of an attempt that has ended, after those that it resumed."""

    reports: dict[str, Reports] = field(default_factory=dict)  # by `source_id`
    logged: list[str] | None = None  # all names in `labq.log`
    values: dict[str, tuple[float, list[str]]] = field(default_factory=dict)  # by definition, with notices' codes


def read_stored(attempt: AttemptDir, only: str | None = None) -> Stored:
    """With the reports of all sources, or of one. A damaged file counts as none."""
    with suppress(*_DAMAGE), open(attempt.series, "rb") as file:
        head, start = _head(attempt, file)
        stored = Stored({}, head["logged"], {key: (value, codes) for key, (value, codes) in head["values"].items()})
        for source, entry in head["sources"].items():
            if only in (None, source):
                values, steps, times, places = (_column(file, start, span) for span in entry["reports"])
                unread = entry["unread"] and Unread(**entry["unread"])
                facts = entry["count"], entry["unit"], unread, entry["unread_after"], entry["doubts"]
                stored.reports[source] = Reports(values, steps, times, places, *facts)
        return stored
    return Stored()


def read_series(attempt: AttemptDir, source: str, *, timed: bool = True) -> Series | None:
    """Reads no other source's values, and does no work for each of its own. Unless `timed`, nor its times."""
    with suppress(*_DAMAGE), open(attempt.series, "rb") as file:
        head, start = _head(attempt, file)
        unit, *spans = head["sources"][source]["curve"]
        steps, values, times = (_column(file, start, span) for span in (*spans[:2], spans[2] if timed else [0, 0]))
        return Series(steps, values, unit, times or None)
    return None


def write_stored(attempt: AttemptDir, stored: Stored) -> None:
    """A disk that is full or read-only costs only the time to read the logs again."""
    spans: dict[bytes, tuple[int, int]] = {}  # equal columns stand once, as the steps of names that are logged together
    end = 0

    def place(column: array[float]) -> tuple[int, int]:
        nonlocal end
        if (data := _little_endian(column).tobytes()) not in spans:
            spans[data], end = (end, len(column)), end + len(data)
        return spans[data]

    sources = {}
    for source, reports in stored.reports.items():
        curve = reports.as_series()
        sources[source] = {
            "reports": [place(getattr(reports, name)) for name in COLUMNS],
            "curve": [curve.unit, place(curve.steps), place(curve.values), place(curve.times or doubles())],
            "unread": reports.unread and asdict(reports.unread),
            **{name: getattr(reports, name) for name in ("count", "unit", "unread_after", "doubts")},
        }
    head = {"format": FORMAT_VERSION, "logged": stored.logged, "values": stored.values, "sources": sources}
    with suppress(OSError), replacing(attempt.series, binary=True) as file:
        file.write(json.dumps(head, separators=(",", ":")).encode() + b"\n")
        file.writelines(spans)


def _head(attempt: AttemptDir, file: BinaryIO) -> tuple[Json, int]:
    head = json.loads(file.readline())
    refuse_newer(attempt.series, head["format"], FORMAT_VERSION)
    return head, file.tell()


def _column(file: BinaryIO, start: int, span: list[int]) -> array[float]:
    offset, count = span
    file.seek(start + offset)
    column = doubles([0.0]) * count
    if count and file.readinto(column) != count * column.itemsize:  # type: ignore[attr-defined]
        raise EOFError
    return _little_endian(column)


def _little_endian(column: array[float]) -> array[float]:
    if sys.byteorder == "big":
        column = column[:]
        column.byteswap()
    return column
