"""Writing report.html, and deciding when. Nothing that goes wrong here reaches the run."""

from __future__ import annotations

import logging
import time

from labq.files import write_text
from labq.model.states import State
from results.kinds import RunKind
from results.page.embedded import EmbeddedCurves
from results.page.rendering import render
from results.page.sections import Readers, Sections

logger = logging.getLogger("labq.consumer")

MIN_PAUSE_S, MAX_PAUSE_S = 2, 20  # between two pages; it grows with the run's age
PAUSE_PER_COST = 20  # A page costs time in proportion to the run. Spending a twentieth keeps the cost per job flat.

_TABLE_BYTES = 2_000_000


class PageWriter:
    """For one run."""

    def __init__(self) -> None:
        self._kind: RunKind | None = None
        self._is_stale = True
        self._due_at = self._cost_s = 0.0
        self._complaints: set[str] = set()

    def keep_current(self, kind: RunKind, has_moved: bool) -> None:
        """Write the page if it is due. While a job runs, its curves grow though nothing moves."""
        progress = kind.view.progress
        self._is_stale |= has_moved or bool(progress and progress.counts.get(State.RUNNING))
        if self._is_stale and (began := time.monotonic()) >= self._due_at:
            self._is_stale = not self.write(kind)
            pause_s = min(MAX_PAUSE_S, max(MIN_PAUSE_S, progress.age_s / 10 if progress else 0))
            # The lesser of two costs, so that an import or a stalled disk does not leave the page old for long.
            earlier_s, self._cost_s = self._cost_s, time.monotonic() - began
            self._due_at = time.monotonic() + max(pause_s, PAUSE_PER_COST * min(earlier_s, self._cost_s))

    def write(self, kind: RunKind) -> bool:
        """Says whether it could."""
        try:
            write_text(kind.view.run.report, render(self._parts(kind)))
        except Exception as error:
            self._complain(kind, "report.html could not be written", error)
            return False
        return True

    def _parts(self, kind: RunKind) -> dict[str, object]:
        if kind is not self._kind:  # a resume may have changed anything
            self._kind, self._curves, self._readers = kind, EmbeddedCurves(), Readers()
        page = Sections(
            kind, self._readers, lambda name, error: self._complain(kind, f"report.html lacks its {name}", error)
        )
        parts = {
            "table": page.table(_TABLE_BYTES),
            "analysis": page.analysis(),
            "faults": page.faults(),
            "curves": page.part("curves", lambda: self._curves.read(kind.view, page.ranking))
            if kind.compares_points
            else None,
        }
        return {"head": page.head(), **parts}  # the head names the parts that failed

    def _complain(self, kind: RunKind, what: str, error: Exception) -> None:
        if what not in self._complaints:
            self._complaints.add(what)
            logger.warning("%s: %s: %s", kind.view.label, what, error, exc_info=not isinstance(error, OSError))
