"""An attempt's metrics: those that its stage declares, and every number that it logged or returned."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain

from labq.model.outcome import Cause, CauseCode, Notice
from labq.model.paths import AttemptDir
from labq.model.spec import Metric
from labq.model.text import shorten
from labq.reading.events import tags_in
from labq.reading.files import Unreadable, keys_in
from labq.reading.hints import nearest_lines, nearest_names
from labq.reading.listings import files_matching, names_matching
from labq.reading.matching import TooSlow
from labq.reading.numbers import Unread
from labq.reading.patterns import Pattern
from labq.reading.reductions import Irreducible, Kept, anchor_of, keep, keep_at, window_of
from labq.reading.reports import REDONE, THINNED, Reports
from labq.reading.sources import FAULTS, Sources, glob_of, source_id, sources_of
from labq.reading.stored import Stored

_MAX_EVENT_FILES = 20  # in which tags to suggest are sought

_NOTICES = {
    "nan_passed_over": "{name} was NaN at times, and is the best of its other values. See whether the training "
    "diverged; `keep: last` gives its final value.",
    "unread_value": "{name} may be out of date: its label occurs again after the last number, with none that can be "
    'read. If a narrow line lost it, set `env: {{COLUMNS: "200"}}`. If it is on the next line, use a `regex`. If that '
    "line is about something else, make the pattern longer.",
    "unread_attempt": "{name} leaves out values of an earlier attempt that cannot be read. See that attempt's output.",
    "file_rewritten": "{name} leaves out what an earlier attempt wrote, since the script resumed and wrote the file "
    "anew. Have it append to the file, or read the metric from the output.",
    "may_have_resumed": "{name} is from the last attempt alone, and would differ if the earlier ones counted. labq "
    "cannot tell whether the script resumed or started over. If it resumes, name its save in `checkpoint`, under "
    "{{out}} or with `workdir: own`.",
    "few_values": "{name} is the mean of fewer values than its `last` asks for. See whether the job ended early.",
    "repeated_step": "{name} may not belong to the value that `at` names: several were reported at that step, and "
    "this is the last. Use a `step` that changes with each evaluation, or a pattern that matches once for each.",
    THINNED: "{name} may be inexact: its series was thinned for its length, and a restart then went back into the "
    "thinned part. Report it less often, or save checkpoints more often.",
    REDONE: "{name} may count a value from steps that a resumed attempt then repeated, since it has no steps of its "
    "own. Give it a `step`, and `labq resume` reads it again.",
    "stale_at": "{name} may belong to other weights than the value that `at` names: a resumed attempt reported that "
    "one again at the same step, and not this one. Report both at every evaluation.",
    "damaged_events": "{name} may be out of date: an event file is damaged, and was read only as far as the damage.",
    "files_gone": "{name} is empty: it cannot be read, and the job's files have been removed. Submit a new run for it.",
}


@dataclass(frozen=True)
class Missing:
    """A declared metric that the attempt did not give."""

    name: str
    cause: Cause
    nearest: list[str]  # the closest lines of the log, or the keys or files that are there


@dataclass(frozen=True)
class Reading:
    values: dict[str, float]
    missing: list[Missing]
    notices: list[Notice] = field(default_factory=list)


def is_about_metrics(notice: Notice) -> bool:
    return notice.code in _NOTICES


def notice_about(name: str, code: str) -> Notice:
    return Notice(code, _NOTICES[code].format(name=f"The metric {name}"))


def definition_of(metric: Metric, metrics: Sequence[Metric]) -> str:
    """Equal for the metrics that give the same number, whatever they are called. It is stored."""
    anchor = anchor_of(metric, metrics)
    sources = [[source_id(each), each.keep, each.last] for each in sources_of(metric)]
    return json.dumps([sources, anchor and definition_of(anchor, metrics)])


def read_metrics(sources: Sources, stored: Stored | None = None) -> Reading:
    """Read what an attempt gave, after those that it resumed.

    A declared metric wins over a returned number, and that over a logged one. What is `stored` is not read again.
    """
    history, metrics, stored = sources.history, sources.stage.metrics, stored or Stored()
    reader = _Reader(sources, history.certain, dict(stored.reports))
    # With the other attempts that might be the ones to count.
    rival = _Reader(sources, history.possible, {}) if history.possible != history.certain else None
    values, missing, notices = {}, [], []
    for metric in metrics:
        number: float | None
        if known := stored.values.get(definition_of(metric, metrics)):
            number, doubts = known
        else:
            number, doubts = reader.value(metric)
            if rival:
                theirs = rival.value(metric)[0]
                # The rival reads more attempts and nothing stored, so it finds less only if the files were removed.
                are_files_gone = theirs is None and stored.reports
                if repr(theirs) != repr(number) and not are_files_gone:  # by repr, so that NaN equals NaN
                    doubts.append("may_have_resumed")
        notices += [notice_about(metric.name, doubt) for doubt in doubts if doubt in _NOTICES]
        if number is None:
            missing.append(reader.explain(metric))
        else:
            values[metric.name] = number
    declared = {metric.name for metric in metrics}
    values.update({name: number for name, number in reader.given.items() if name not in declared})
    return Reading(values, missing, list(dict.fromkeys(notices)))


class _Reader:
    """Reads consecutive attempts as one."""

    def __init__(self, sources: Sources, attempts: Sequence[AttemptDir], stored: dict[str, Reports]) -> None:
        self.sources, self.attempts, self.stored = sources, attempts, stored
        self.returned = sources.returned()
        # Returned numbers also come first, since a printed table has room for only a few.
        self.given = {**self.returned, **sources.logged(attempts), **self.returned}
        self.faults: dict[Metric, tuple[str, list[str]]] = {}
        self.too_slow: set[Metric] = set()

    def value(self, metric: Metric) -> tuple[float | None, list[str]]:
        """With the codes of its notices."""
        kept = next((found for source in sources_of(metric) if (found := self.read(source))), None)
        return (kept.value, kept.doubts) if kept else (None, [])

    def read(self, source: Metric) -> Kept | None:
        try:
            return self._read(source)
        except Irreducible as error:
            self.faults[source] = error.args[0], [f"that step is {step:.15g}" for step in error.args[1:]]
        except Unreadable as error:
            self.faults[source] = f"{_place(source)} {error.problem}", [error.detail]
        except OSError as error:
            self.faults[source] = f"{_place(source)} cannot be read ({error.strerror})", []
        except re.error as error:
            self.faults[source] = f"its regex is not valid ({error})", []
        except TooSlow as error:
            self.faults[source] = str(error), []
            self.too_slow.add(source)
        return None

    def explain(self, metric: Metric) -> Missing:
        if (anchor := anchor_of(metric, self.sources.stage.metrics)) and not self.read(anchor):
            return Missing(metric.name, (first := self.explain(anchor)).cause, first.nearest)
        reasons = [self.faults.get(source) or self._why_not(source) for source in sources_of(metric)]
        cause = f"metric {metric.name} is missing: " + ", and ".join(reason for reason, _ in reasons)
        nearest = dict.fromkeys(line for _, lines in reasons for line in lines)
        code = CauseCode.SLOW_PATTERN if self.too_slow.intersection(sources_of(metric)) else CauseCode.METRIC_MISSING
        return Missing(metric.name, Cause(code, shorten(cause, 400)), list(nearest))

    def _read(self, source: Metric) -> Kept | None:
        key, anchor = source.key or source.name, anchor_of(source, self.sources.stage.metrics)
        if source.is_logged and key in self.returned and not self._reduces_logged(source):
            return Kept(self.returned[key], None, [])
        is_last = source.keep == "last" and not (anchor or source.step) and source_id(source) not in self.stored
        pattern = Pattern.of(source) if is_last else None
        reports = self._last_match(source, pattern) if pattern else self._reports(source)
        doubts = self._doubts(source, reports)
        if not reports.values:
            return None
        if not anchor:
            kept = keep(reports, source)
        elif self.read(anchor) and (anchors := self._reports(anchor)).values:
            kept = keep_at(reports, anchors, anchor)
            if kept.position is not None and reports.steps:
                doubts += ["stale_at"] if self._was_redone_alone(anchor, source, reports.steps[kept.position]) else []
        else:
            raise Irreducible(f"{anchor.name} has no steps, since it was only returned. Give it to `labq.log`")
        is_later = kept.position is not None and reports.numbering()[kept.position] > reports.doubts.get(REDONE, 0)
        if REDONE in doubts and is_later:
            doubts.remove(REDONE)
        return kept._replace(doubts=doubts + kept.doubts)

    def _was_redone_alone(self, anchor: Metric, source: Metric, step: float) -> bool:
        """Whether a later attempt reported the anchor at a step, and left the source's value there as it was."""
        with suppress(*FAULTS):
            for first in range(1, len(self.attempts)):
                theirs, own = (self.sources.reports(each, self.attempts[first:]).steps for each in (anchor, source))
                if step in theirs and step not in own:
                    return True
        return False

    def _reduces_logged(self, source: Metric) -> bool:
        """A returned number stands for the last, least or greatest. It has no step, and is no mean."""
        is_anchor = any(each.at == source.name for each in self.sources.stage.metrics)
        needs_series = source.at or source.step or source.keep == "mean" or is_anchor
        return bool(needs_series and self._reports(source).values)

    def _reports(self, source: Metric) -> Reports:
        return self.stored.get(source_id(source)) or self.sources.reports(source, self.attempts)

    def _doubts(self, source: Metric, reports: Reports) -> list[str]:
        """Those that bear on a metric. Raises if one of its values, or every step, cannot be read."""
        ignored = reports.count - window_of(source)
        if reports.unread and reports.unread_after > ignored:
            raise Unreadable(reports.unread.problem, reports.unread.shown.strip())
        if source.step and reports.values and not reports.has_steps:
            problem, nearest = self._why_no_steps(source)
            raise Unreadable(problem, ", ".join(nearest))
        # A label without a number matters only at the end, where it may stand for a later value.
        since = {"unread_value": reports.count - 1}
        return [code for code, after in reports.doubts.items() if after > since.get(code, ignored)]

    def _last_match(self, source: Metric, pattern: Pattern) -> Reports:
        """The end of its reports. Searching backwards spares nearly all of a long log."""
        reports, after = Reports(), list[Unread]()
        for value, is_own in self._backwards(source, pattern):
            if isinstance(value, float):
                reports.add([value])
                break
            if is_own and value.is_certain:
                reports.add_unread(value)
                break
            if is_own:
                after = [value]
            elif value.is_certain:
                reports.doubts["unread_attempt"] = 1
        for unread in after:
            reports.add_unread(unread)
        return reports

    def _backwards(self, source: Metric, pattern: Pattern) -> Iterator[tuple[float | Unread, bool]]:
        for part, by in reversed(self.sources.parts(source, self.attempts)):
            items = chain.from_iterable(map(reversed, pattern.search(part, backwards=True)))
            yield from ((item, by == self.attempts[-1]) for item in items if isinstance(item, (float, Unread)))

    def _why_no_steps(self, source: Metric) -> tuple[str, list[str]]:
        step, nearest = source.step or "", list[str]()
        if source.is_logged:
            return f"got no {step} in the same call, for its `step`", nearest_names(step, self.given)
        with suppress(IndexError, OSError):
            path = self.sources.parts(source, self.attempts)[-1][0].path
            nearest = (
                nearest_lines(path, step, 1) if source.text or source.regex else nearest_names(step, keys_in(path))
            )
        if source.text or source.regex:
            return f'has no match of its `step`, "{step}", before a value', nearest
        return f"has no {step} beside its values, for its `step`", nearest

    def _why_not(self, source: Metric) -> tuple[str, list[str]]:
        key, pattern, folders = source.key or source.name, source.text or source.regex, self.sources.folders
        if source.is_logged:
            return f"the job neither returned nor logged {key}", nearest_names(key, self.given)
        try:
            parts = [part for part, _ in self.sources.parts(source, self.attempts)]
            if (files := glob_of(source)) and not parts:
                return self._why_no_file(source, list(files_matching(folders, files)))
            if source.tensorboard:
                tags = tags_in(parts[-_MAX_EVENT_FILES:])
                return f"{_place(source)} has no scalar {source.tensorboard}", nearest_names(source.tensorboard, tags)
            if pattern:
                words = source.text or re.sub(r"\\.|\[[^\]]*\]|\?P<\w+>", " ", pattern)
                lines = nearest_lines(parts[-1].path, f"{words} {source.name}")
                return f'nothing in {_place(source)} matches "{pattern}"', lines
            return f"{source.file} has no number under {key}", nearest_names(key, keys_in(parts[-1].path))
        except (OSError, Unreadable):
            return f"{_place(source)} cannot be read", []

    def _why_no_file(self, source: Metric, matches: list[str]) -> tuple[str, list[str]]:
        folders, file = self.sources.folders, source.file or "event file"
        if source.tensorboard and source.file and matches:
            return f"the job wrote no event file in {file}", nearest_names(file, matches)
        if matches:
            return f"{source.file or 'each event file'} is left from before, and this attempt did not write to it", []
        has_work = any(folder.exists() for folder in folders[1:])
        where = "under {out} or in its own directory" if has_work else "under {out}"
        if source.tensorboard:
            return f"the job wrote no event file {where}. Make {{out}} its log directory, or set `workdir: own`", []
        others = [name for folder in folders for deep in ("*", "*/*") for name in names_matching(folder, deep)]
        return f"the job wrote no {file} {where}", nearest_names(file, others[:1000])


def _place(source: Metric) -> str:
    if source.tensorboard:
        return f"TensorBoard's log in {source.file}" if source.file else "TensorBoard's log"
    return "labq.log" if source.is_logged else source.file or "the output"
