"""The series of a run's jobs, for curves: from what is stored with an attempt, or else from the job's files."""

from __future__ import annotations

from labq.errors import BadInput
from labq.model.paths import AttemptDir
from labq.model.series import Series
from labq.model.spec import Job
from labq.reading.files import Unreadable
from labq.reading.matching import TooSlow
from labq.reading.reports import Reports
from labq.reading.scoring import store_series
from labq.reading.sources import Sources, glob_of, metric_named, source_id, sources_of
from labq.reading.stored import read_series, read_stored
from results.view import RunView


def series_of(view: RunView, job: Job, name: str, *, timed: bool = True) -> Series | None:
    """Of a declared metric or a logged name, as far as the job has come. None if it has no value."""
    if not (attempt := last_attempt(view, job)):
        return None
    metric, sources = metric_named(view.plan.stages[job.stage], name), _sources(view, job, attempt)
    for source in sources_of(metric):
        if series := read_series(attempt, source_id(source), timed=timed):
            return series
    for source in sources_of(metric):
        try:
            reports = sources.reports(source)
        except FileNotFoundError:
            continue
        except (OSError, TooSlow, Unreadable) as error:
            why = f"TensorBoard {error.problem}: {error.detail}" if isinstance(error, Unreadable) else error
            raise BadInput(f"The series {name} of {view.result_dir(job).path} cannot be read: {why}.") from None
        if reports.count:
            if view.result(job).state.is_final:
                store_series(sources, {source_id(source): reports})
            return reports.as_series()
        if source.is_logged and (returned := sources.returned().get(source.key or source.name)) is not None:
            (reports := Reports()).add([returned])
            return reports.as_series()
    return None


def series_names(view: RunView, job: Job) -> list[str]:
    """Its stage's declared metrics, then the other names that it logged."""
    names = [metric.name for metric in view.plan.stages[job.stage].metrics]
    if attempt := last_attempt(view, job):
        logged = read_stored(attempt, only="").logged
        if logged is None:
            logged = list((sources := _sources(view, job, attempt)).logged())
            if view.result(job).state.is_final:
                store_series(sources, {})
        names += logged
    return list(dict.fromkeys(names))


def hold_series(view: RunView, job: Job) -> bool:
    """Store every series that an ended job has in its out/ or work/. False if one would be lost with those."""
    if not (attempt := last_attempt(view, job)) or job.stage not in view.plan.stages:
        return True
    in_files = [each for metric in view.plan.stages[job.stage].metrics for each in sources_of(metric) if glob_of(each)]
    sources, found = _sources(view, job, attempt), {}
    for source in (each for each in in_files if not read_series(attempt, source_id(each))):
        try:
            if (reports := sources.reports(source)).count:
                found[source_id(source)] = reports
        except (FileNotFoundError, Unreadable):  # it gives no curve now either
            continue
        except TooSlow:
            return False
    if found:
        store_series(sources, found)
    return all(read_series(attempt, source) for source in found)


def last_attempt(view: RunView, job: Job) -> AttemptDir | None:
    number = view.result(job).attempts
    return view.result_dir(job).attempt(number) if number else None


def _sources(view: RunView, job: Job, attempt: AttemptDir) -> Sources:
    outcome = view.result(job)
    is_complete = outcome.state.is_final and outcome.exit_code == 0
    return Sources(view.plan.stages[job.stage], attempt, view.result_folders(job), is_complete=is_complete)
