"""Following the series of a job that may still run, at a bounded cost in time and memory."""

from __future__ import annotations

from contextlib import suppress

from labq.model.series import Series
from labq.model.spec import Job
from labq.reading.sources import FAULTS, Sources, metric_named, source_id, sources_of
from labq.reading.stored import read_series, read_stored
from results.view import RunView

_PATIENCE_S = 0.2  # with a regex, since other runs wait meanwhile


class Trace:
    """Of a job's latest attempt. Each call reads about `budget_bytes` more of each file, and `limit` values are held.

    `too_slow` holds the sources that are given up. A run's jobs share it, so that a slow regex is tried once.
    """

    def __init__(self, view: RunView, job: Job, too_slow: set[str], limit: int) -> None:
        self.stage, self.attempt = view.plan.stages[job.stage], view.result_dir(job).attempt(view.result(job).attempts)
        folders = view.result_folders(job)
        self._sources = Sources(
            self.stage, self.attempt, folders, is_complete=False, limit=limit, patience_s=_PATIENCE_S
        )
        self._sources.too_slow = too_slow

    def names(self, budget_bytes: int) -> list[str]:
        """The declared metrics, then the other names that it has logged. With no budget, only those that are stored."""
        names = [metric.name for metric in self.stage.metrics]
        with suppress(OSError):
            self._sources.budget_bytes = budget_bytes
            logged = read_stored(self.attempt, only="").logged
            names += self._sources.logged_at_hand() if logged is None and budget_bytes else logged or []
        return list(dict.fromkeys(names))

    def series(self, name: str, budget_bytes: int) -> Series | None:
        self._sources.budget_bytes = budget_bytes
        for source in sources_of(metric_named(self.stage, name)):
            with suppress(*FAULTS):
                if series := read_series(self.attempt, source_id(source)):
                    return series
                if budget_bytes and (series := self._sources.reports(source).as_series()):
                    return series
        return None
