"""Failed jobs by cause, each with the end of one log."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from labq.model.text import shorten
from results.failures import MAX_CAUSES, MAX_JOBS_NAMED, failed_by_cause
from results.page.inside import lines_inside
from results.view import RunView

_LOG_LINES = 20
_LINE_CHARS = 240


class Fault(NamedTuple):
    cause: str
    n_jobs: int
    jobs: list[str]
    hint: str
    log: str  # its path in the run directory
    tail: str


class Faults(NamedTuple):
    faults: list[Fault]
    omitted: int  # jobs with rarer causes


class FaultReader:
    """Keeps the ends of logs, since finding one under a progress bar may take a long read."""

    def __init__(self) -> None:
        self._tails: dict[tuple[Path, float | None], str] = {}

    def faults(self, view: RunView) -> Faults | None:
        groups, faults, tails = failed_by_cause(view.jobs, view.outcomes), [], {}
        for cause, jobs in groups[:MAX_CAUSES]:
            outcome = view.outcome(jobs[0])
            log = view.run.job(jobs[0].name).telling_log(outcome)
            key = log, outcome.started
            tails[key] = self._tails.get(key) or _text(lines_inside(view.run, log, _LOG_LINES))
            names = [job.name for job in jobs[:MAX_JOBS_NAMED]]
            hint, where = _text((outcome.hint or "").splitlines()[:5]), str(log.relative_to(view.run.path))
            faults.append(Fault(shorten(cause, 500), len(jobs), names, hint, shorten(where, 200), tails[key]))
        self._tails = tails
        return Faults(faults, sum(len(jobs) for _, jobs in groups[MAX_CAUSES:])) if faults else None


def _text(lines: list[str]) -> str:
    return "\n".join(shorten(line, _LINE_CHARS) for line in lines)
