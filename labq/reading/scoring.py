"""From an attempt that exited 0 to its outcome. Workers do this once, and a resume again if the metrics changed."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path

from labq.files import write_text
from labq.model.codec import Json
from labq.model.outcome import Cause, CauseCode, Outcome
from labq.model.paths import AttemptDir, read_outcome
from labq.model.spec import Metric, Stage
from labq.model.states import State
from labq.reading.listings import list_files, names_matching
from labq.reading.metrics import Missing, definition_of, is_about_metrics, notice_about, read_metrics
from labq.reading.reports import Reports
from labq.reading.sources import FAULTS, Sources, files_named, glob_of, metric_named, source_id, sources_of
from labq.reading.stored import Stored, read_stored, write_stored

# A longer output is searched for a series only when a metric needs it, or somebody asks for the curve.
MAX_EAGER_BYTES = 1 << 24
_PATIENCE_S = 1.0  # with a regex whose series no metric needs


def note_files_before(stage: Stage, attempt: AttemptDir, folders: Sequence[Path]) -> None:
    """Record what earlier attempts left in the job's folders, so that what this one writes can be told from it."""
    if listing := list_files(files_named(stage.metrics), folders):
        write_text(attempt.files_before, json.dumps(listing))


def definitions_of(stage: Stage) -> str:
    """A digest of how a stage's metrics are read. It is stored, so defaults stay out: a later field has one."""
    return hashlib.sha256(json.dumps(stage.metrics, default=_as_given, sort_keys=True).encode()).hexdigest()[:8]


def _as_given(metric: Metric) -> Json:
    return {each.name: given for each in fields(metric) if (given := getattr(metric, each.name)) != each.default}


def score(stage: Stage, attempt: AttemptDir, folders: Sequence[Path], outcome: Outcome) -> Outcome:
    """Read the metrics of an attempt, and store its series. It has succeeded if none is missing."""
    sources, stored = Sources(stage, attempt, folders, is_complete=True), read_stored(attempt)
    outcome, missing = _read(sources, stored, outcome)
    _collect_and_save(sources, stored)
    return _judged(outcome, missing)


def score_again(
    stage: Stage, before: Stage | None, attempt: AttemptDir, folders: Sequence[Path], outcome: Outcome, *, saves: bool
) -> Outcome:
    """As `score`, for an outcome that was read as `before` says. No number of it is lost, though its file may be."""
    sources, stored = Sources(stage, attempt, folders, is_complete=True), read_stored(attempt)
    if before and definitions_of(before) == outcome.scored:
        for metric in (each for each in before.metrics if each.name in outcome.metrics):
            own = (each for each in outcome.notices if is_about_metrics(each))
            codes = [each.code for each in own if each == notice_about(metric.name, each.code)]
            stored.values[definition_of(metric, before.metrics)] = outcome.metrics[metric.name], codes
    has_succeeded = State.SUCCEEDED in (outcome.state, (read_outcome(attempt.result) or outcome).state)
    outcome, missing = _read(sources, stored, outcome)
    if saves:
        _collect_and_save(sources, stored)
    if missing and has_succeeded:
        gone = [each.name for each in missing if _is_gone(metric_named(stage, each.name), before, sources)]
        outcome = replace(outcome, notices=[*outcome.notices, *(notice_about(name, "files_gone") for name in gone)])
        missing = [each for each in missing if each.name not in gone]
    return _judged(outcome, missing)


def keep_series(stage: Stage, attempt: AttemptDir, folders: Sequence[Path]) -> None:
    """For an attempt that failed or was stopped, and so is not scored."""
    _collect_and_save(Sources(stage, attempt, folders, is_complete=False), Stored())


def store_series(sources: Sources, reports: dict[str, Reports]) -> None:
    """Add to what is stored with an attempt that has ended, by `source_id`."""
    stored = read_stored(sources.attempt)
    stored.reports.update(reports)
    _save(sources, stored)


def _read(sources: Sources, stored: Stored, outcome: Outcome) -> tuple[Outcome, list[Missing]]:
    others = [notice for notice in outcome.notices if not is_about_metrics(notice)]
    outcome = replace(outcome, scored=definitions_of(sources.stage), metrics={}, hint=None, notices=others)
    try:
        reading = read_metrics(sources, stored)
    except (OSError, ValueError) as error:
        return outcome, [Missing("", Cause(CauseCode.METRIC_MISSING, f"its metrics could not be read: {error}"), [])]
    return replace(outcome, metrics=reading.values, notices=[*others, *reading.notices]), reading.missing


def _judged(outcome: Outcome, missing: list[Missing]) -> Outcome:
    if not missing:
        return outcome.ended(State.SUCCEEDED)
    return replace(outcome, hint="\n".join(missing[0].nearest) or None).ended(State.FAILED, missing[0].cause)


def _is_gone(metric: Metric, before: Stage | None, sources: Sources) -> bool:
    """Whether a metric may be missing because the job's files were removed, and not because it is misspelt."""
    with suppress(OSError):
        earlier = (each for each in before.metrics if glob_of(each) and not each.fallback) if before else ()
        if any(not sources.parts(each, sources.history.certain) for each in earlier):
            return True
        return bool(glob_of(metric)) and not any(names_matching(folder, "**") for folder in sources.folders)
    return False


def _collect_and_save(sources: Sources, stored: Stored) -> None:
    sources.patience_s = _PATIENCE_S
    for source in (source for metric in sources.stage.metrics for source in sources_of(metric)):
        with suppress(*FAULTS, ValueError):
            is_wanted = source_id(source) not in stored.reports and not _can_wait(source, sources)
            if is_wanted and (reports := sources.reports(source)).count:
                stored.reports[source_id(source)] = reports
    _save(sources, stored)


def _can_wait(source: Metric, sources: Sources) -> bool:
    if glob_of(source) or source.is_logged or sources.has_read(source):
        return False
    return sum(attempt.log.stat().st_size for attempt in sources.history.certain) > MAX_EAGER_BYTES


def _save(sources: Sources, stored: Stored) -> None:
    """Single values in the attempt's own logs are as quickly read again, so a short job gets no file."""
    with suppress(OSError, ValueError):
        if stored.logged is None:
            stored.logged = list(sources.logged())
            for source in map(Metric, sources.logged_at_hand() if stored.logged else ()):
                if source_id(source) not in stored.reports:
                    stored.reports[source_id(source)] = sources.reports(source)
        may_be_cleaned = files_named(sources.stage.metrics) and stored.reports  # `labq clean` removes such files
        if may_be_cleaned or stored.values or any(reports.count > 1 for reports in stored.reports.values()):
            write_stored(sources.attempt, stored)
