"""Following a job's sources over its attempts. Metrics, curves and pruning all get their values here."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from labq.model.paths import AttemptDir
from labq.model.spec import Metric, Stage
from labq.reading.attempts import History, Steps, history_of, logged_steps, output_of
from labq.reading.cursors import Cursor, EventCursor, KeyCursor, LoggedCursor, PatternCursor, unit_of
from labq.reading.events import places_named
from labq.reading.files import Unreadable, is_document, logged_calls
from labq.reading.listings import EVENT_FILES, digest_of, has_lost_lines, written_by
from labq.reading.logs import size_now
from labq.reading.matching import TooSlow
from labq.reading.parts import Part
from labq.reading.patterns import Pattern
from labq.reading.reports import MAX_REPORTS, REDONE, THINNED, Reports

FAULTS = (OSError, Unreadable, TooSlow, re.error)  # that reading a source may raise

_STEP_KEYS = ("step", "global_step", "epoch")  # of a file that a metric is read from


def sources_of(metric: Metric) -> list[Metric]:
    return [metric, *sources_of(metric.fallback)] if metric.fallback else [metric]


def metric_named(stage: Stage, name: str) -> Metric:
    """A declared one, or else what `labq.log` has under the name."""
    return next((metric for metric in stage.metrics if metric.name == name), Metric(name))


def source_id(source: Metric) -> str:
    """Equal for the metrics that reduce the same values. It is stored."""
    given = {name: getattr(source, name) for name in ("text", "regex", "tensorboard", "file", "step")}
    given["key"] = None if source.text or source.regex or source.tensorboard else source.key or source.name
    return json.dumps({name: each for name, each in given.items() if each is not None})


def glob_of(source: Metric) -> str | None:
    """What matches its files. None for the output and for `labq.log`, which lie with the attempt."""
    return EVENT_FILES if source.tensorboard else source.file


def files_named(metrics: Sequence[Metric]) -> set[str]:
    return {pattern for metric in metrics for source in sources_of(metric) if (pattern := glob_of(source))}


@dataclass(frozen=True)
class _Piece:
    """What one attempt reported in one file."""

    reports: Reports
    attempt: AttemptDir
    path: Path
    restart: float = math.inf


class Sources:
    """Those of a job as far as one attempt. Asked again, it reads only what is new.

    Unless the attempt `is_complete`, it may be running or have been killed, and an unfinished line is left out.
    """

    def __init__(
        self,
        stage: Stage,
        attempt: AttemptDir,
        folders: Sequence[Path],
        *,
        is_complete: bool,
        limit: int = MAX_REPORTS,
        patience_s: float | None = None,
    ) -> None:
        self.stage, self.attempt, self.folders = stage, attempt, folders
        self.budget_bytes: int | None = None  # for each file and call, if the attempt is not complete
        self.patience_s = patience_s  # with the regexes that have yet to be tried
        self.too_slow: set[str] = set()  # by `source_id`. They are not tried again
        self._is_complete, self._limit = is_complete, limit
        self._cursors: dict[tuple[str, Path, int], Cursor] = {}
        self._logged: dict[tuple[Path, str | None, str | None], LoggedCursor] = {}
        self._history: History | None = None
        self._heard: set[str] = set()  # the sources that the last attempt had reported to when that was settled

    @property
    def history(self) -> History:
        self._history = self._history or history_of(self.stage, self.attempt, self._steps_of)
        return self._history

    def reports(self, source: Metric, attempts: Sequence[AttemptDir] | None = None) -> Reports:
        """Of the attempts that count, or of those given. Raises one of FAULTS."""
        pieces = self._pieces(source, attempts or self.history.certain)
        is_heard = any(piece.reports.count for piece in pieces if piece.attempt == self.attempt)
        if is_heard and not self._is_complete and source_id(source) not in self._heard:
            # Only with its first value can an attempt's steps show that it resumed.
            self._heard.update(map(source_id, [source, *map(Metric, self.logged([self.attempt]))]))
            self._history = None
            pieces = self._pieces(source, attempts or self.history.certain)
        joined = self._joined(source, pieces)
        file = None if source.tensorboard else source.file
        if file and has_lost_lines(attempts or self.history.certain, self.folders, file):
            joined.doubts["file_rewritten"] = 0
        return joined

    def has_read(self, source: Metric) -> bool:
        return any(key[0] == source_id(source) for key in self._cursors)

    def logged(self, attempts: Sequence[AttemptDir] | None = None) -> dict[str, float]:
        """The latest number of each name in `labq.log`."""
        cursors = (self._logged_cursor(attempt, None, None) for attempt in attempts or self.history.certain)
        return {name: number for cursor in cursors for name, number in cursor.latest.items()}

    def logged_at_hand(self) -> list[str]:
        """The names whose reports need no pass of their own."""
        cursors = [self._logged_cursor(attempt, None, None) for attempt in self.history.certain]
        return [name for name in self.logged() if not any(cursor.has_passed_over(name) for cursor in cursors)]

    def returned(self) -> dict[str, float]:
        return {
            name: number for *_, given in logged_calls(Part(self.attempt.returned)) for name, number in given.items()
        }

    def parts(self, source: Metric, attempts: Sequence[AttemptDir]) -> list[tuple[Part, AttemptDir]]:
        """What the attempts wrote of a source other than `labq.log`, oldest first."""
        if source.tensorboard:
            parts = written_by(attempts, self.folders, EVENT_FILES)
            places = places_named(source.file, self.folders) if source.file else None
            return [each for each in parts if places is None or places & {each[0].path, *each[0].path.parents}]
        if source.file:
            parts = written_by(attempts, self.folders, source.file)
        else:
            parts = [(output_of(attempt), attempt) for attempt in attempts]
        return [(part if by == self.attempt else part.without_torn_line(), by) for part, by in parts]

    def _pieces(self, source: Metric, attempts: Sequence[AttemptDir]) -> list[_Piece]:
        if source.is_logged:
            name, pieces = source.key or source.name, []
            for attempt in attempts:
                if (cursor := self._logged_cursor(attempt, source.step, None)).has_passed_over(name):
                    cursor = self._logged_cursor(attempt, source.step, name)
                pieces.append(_Piece(cursor.by_name.get(name, Reports()), attempt, attempt.logged))
            return pieces
        if source_id(source) in self.too_slow:
            raise TooSlow
        cursors = [(self._advanced(source, part, by), by, part.path) for part, by in self.parts(source, attempts)]
        pieces = [_Piece(cursor.reports, by, path, cursor.restart) for cursor, by, path in cursors]
        if source.tensorboard:  # a copy has another modification time
            pieces.sort(key=lambda piece: (attempts.index(piece.attempt), piece.reports.times[:1]))
        return pieces

    def _logged_cursor(self, attempt: AttemptDir, step: str | None, name: str | None) -> LoggedCursor:
        if (key := (attempt.logged, step, name)) not in self._logged:
            wanted = {name} if name else {each.key or each.name for each in self.stage.metrics if each.is_logged}
            self._logged[key] = LoggedCursor(self._limit, wanted, step)
        part = Part(attempt.logged, 0, size_now(attempt.logged), "utf-8")
        self._logged[key].advance(part, self.budget_bytes, is_complete=self._is_complete)
        return self._logged[key]

    def _advanced(self, source: Metric, part: Part, by: AttemptDir) -> Cursor:
        if part.end is None:
            part = replace(part, end=part.path.stat().st_size if self._is_complete else size_now(part.path))
        assert part.end is not None
        key = source_id(source), part.path, part.start
        is_whole = bool(source.file and not (source.text or source.regex or source.tensorboard)) and is_document(part)
        cursor = self._cursors.get(key)
        is_stale = cursor and (part.end < cursor.offset or (is_whole and part.end != cursor.offset))
        if not cursor or is_stale or (glob_of(source) and cursor.digest != digest_of(part.path, cursor.offset)):
            cursor = self._new_cursor(source, part.start)
        self._cursors.pop(key, None)  # one that fails has read a part of something, and would repeat it
        try:
            is_complete = self._is_complete or is_whole or (by != self.attempt and not self.budget_bytes)
            cursor.advance(part, self.budget_bytes, is_complete=is_complete)
        except TooSlow:
            self.too_slow.add(source_id(source))
            raise
        cursor.digest = digest_of(part.path, cursor.offset) if glob_of(source) else None
        self._cursors[key] = cursor
        return cursor

    def _new_cursor(self, source: Metric, offset: int) -> Cursor:
        if source.tensorboard:
            return EventCursor(offset, self._limit, source.tensorboard)
        if pattern := Pattern.of(source, self.patience_s):
            return PatternCursor(offset, self._limit, pattern, Pattern.of_step(source, self.patience_s))
        return KeyCursor(offset, self._limit, source.key or source.name, source.step)

    def _joined(self, source: Metric, pieces: Sequence[_Piece]) -> Reports:
        """Where a later attempt, or a later event file, goes back to a step, the earlier values from there are void."""
        joined = Reports(unit=unit_of(source), limit=self._limit)
        firsts = [_first_step(source, piece.reports) for piece in pieces]
        for index, piece in enumerate(pieces):
            void_from = math.inf
            for later, first in zip(pieces[index + 1 :], firsts[index + 1 :], strict=True):
                if source.tensorboard and later.path.parent == piece.path.parent:
                    void_from = min(void_from, first, later.restart)
                elif later.attempt != piece.attempt:
                    void_from = min(void_from, first)
                elif source.tensorboard and first <= max(piece.reports.steps, default=-math.inf):
                    raise self._ambiguous(source, pieces)
            reports = piece.reports.before(void_from)
            if piece.attempt != self.attempt:
                # What an interrupted attempt left damaged does not fail the one that finished its work.
                doubts = {"unread_attempt": reports.count} if reports.unread else {}
                doubts |= {code: after for code, after in reports.doubts.items() if code == THINNED}
                if piece.attempt in self.history.redone and reports.values and not reports.has_steps:
                    doubts[REDONE] = reports.count
                reports = replace(reports, unread=None, doubts=doubts)
            joined.extend(reports)
        return joined

    def _ambiguous(self, source: Metric, pieces: Sequence[_Piece]) -> Unreadable:
        names = (
            os.path.relpath(piece.path if piece.path.parent == folder else piece.path.parent, folder)
            for piece in pieces
            for folder in self.folders
            if piece.reports.count and piece.path.is_relative_to(folder)
        )
        problem = f"has {source.tensorboard} in several folders, at the same steps. Name one of them in `file`"
        return Unreadable(problem, ", ".join(dict.fromkeys(names)))

    def _steps_of(self, attempt: AttemptDir) -> Steps:
        """Those that show whether an attempt went on from the one before."""
        declared = [each for each in self.stage.metrics if each.step or each.tensorboard]
        return self._steps_in(declared, attempt) | (logged_steps(attempt) or self._table_steps(attempt))

    def _steps_in(self, sources: Sequence[Metric], attempt: AttemptDir) -> Steps:
        steps: Steps = {}
        for source in sources:
            with suppress(*FAULTS):
                for piece in self._pieces(source, self._attempts_since(attempt)):
                    if piece.attempt == attempt and (found := list(filter(math.isfinite, piece.reports.steps))):
                        steps.setdefault(source_id(source), []).extend(found)
        return steps

    def _table_steps(self, attempt: AttemptDir) -> Steps:
        """Those that an attempt added to the tables that metrics are read from, under the usual keys."""
        steps: Steps = {}
        keyed = (each for each in self.stage.metrics if not (each.text or each.regex or each.tensorboard))
        for file in {each.file for each in keyed if each.file}:
            with suppress(OSError):
                for part, by in written_by(self._attempts_since(attempt), self.folders, file):
                    for key in _STEP_KEYS if by == attempt else ():
                        cursor = KeyCursor(part.start, MAX_REPORTS, key, None)
                        cursor.advance(part.without_torn_line(), None, is_complete=True)
                        if cursor.reports.values:
                            steps.setdefault(f"{file} {key}", []).extend(cursor.reports.values)
        return steps

    def _attempts_since(self, attempt: AttemptDir) -> list[AttemptDir]:
        numbers = range(int(attempt.path.name), int(self.attempt.path.name) + 1)
        return [each for n in numbers if (each := AttemptDir(attempt.path.with_name(str(n)))).log.exists()]


def _first_step(source: Metric, reports: Reports) -> float:
    """A first call of `labq.log` that has no step says nothing of where it went on."""
    steps = reports.steps if source.step else reports.steps[:1]
    return next((step for step in steps if step == step), math.inf)
