"""Which earlier job can stand for each new one, or why none can. Touches nothing."""

from __future__ import annotations

import math
import os
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import TypeVar

from labq.errors import BadInput
from labq.model.code import Listing
from labq.model.outcome import UNSTARTED, CauseCode, Outcome
from labq.model.outputs import Output, digest_of_outputs, outputs_of
from labq.model.spec import ALL, Job, Plan
from labq.model.states import State
from labq.reading.scoring import definitions_of, score_again
from producers.source.entries import is_within
from producers.submission import Submission
from producers.submitting.reuse.data import LITTER, Changes, NamedPaths, stamp
from producers.submitting.reuse.inputs import KEY, Inputs, stored_inputs
from producers.submitting.reuse.variables import Signer
from results.code import Code, RunCode, counts_for, edits_since
from results.code.mixing import spell_files
from results.crosstalk import written_by_jobs
from results.rundir import RunDir

T = TypeVar("T")

_OTHER_PACKAGES = ("other_environment", "environment_changed")  # the codes of such warnings
_EXPLAINED_RUNS = 20  # further back, a run that can give nothing is not read for the sake of a reason
_QUICK_OUTPUTS = 5_000
_QUICK_PLAN_BYTES = 1 << 20


@dataclass(frozen=True)
class Reusable:
    """An earlier run's job that can stand for a new one."""

    run: RunDir
    job: Job
    outcome: Outcome  # with the metrics as the new plan defines them
    bytes: int


@dataclass
class Findings:
    matches: dict[str, Reusable] = field(default_factory=dict)  # by the new job's name, each after those it follows
    reasons: dict[str, str] = field(default_factory=dict)  # for the other jobs
    has_all_runs: bool = True
    has_all_data: bool = True


def refusal(submission: Submission) -> str | None:
    """Why no job of this kind of run is ever reused."""
    plan = submission.plan
    if submission.destination or plan.dept:
        return "these jobs write outside the run directory, and a resume keeps what is there"
    if not plan.frozen:
        return "with `snapshot: false`, there is no telling which code a job runs"
    if plan.search and plan.search.prune:
        return "a search that prunes judges each job while it runs"
    return None


def _keyed(plan: Plan, jobs: Iterable[Job]) -> Iterator[tuple[Job, str]]:
    """Equal keys mean equal parameters, also upstream. Alike jobs of one run are repeats, and are numbered."""
    keys: dict[str, str] = {}
    repeats: Counter[str] = Counter()
    for job in jobs:
        values = sorted((name, repr(value)) for name, value in plan.work(job).values().items())
        key = repr((job.stage, values, sorted(job.variables.items()), keys.get(job.after or "")))
        repeats[key] += 1
        keys[job.name] = f"{key}{repeats[key]}"
        yield job, keys[job.name]


def _changed(what: Collection[str]) -> str | None:
    return f"{spell_files(sorted(what))} changed" if what else None


def _differing(old: Mapping[str, str], new: Mapping[str, str]) -> set[str]:
    return {name for name, _ in old.items() ^ new.items()}


def _shared_writes(run: RunDir) -> str | None:
    if places := [it for it in written_by_jobs(run) if not any(map(LITTER.fullmatch, it.split("/")))]:
        return f"jobs wrote {min(places)} into the folder that they share. Write to {{out}}, or set `workdir: own`"
    return None


class Finder:
    """With `patience_s`, it gives up on what takes longer, so its matches are only an estimate."""

    def __init__(
        self, submission: Submission, inputs: Inputs, listing: Listing, sign: Signer, patience_s: float = math.inf
    ) -> None:
        self.submission, self.inputs, self.listing, self.sign = submission, inputs, listing, cache(sign)
        self.named, self.stamp = NamedPaths(submission), cache(stamp)
        self.definitions = {name: definitions_of(stage) for name, stage in submission.plan.stages.items()}
        self.config = submission.config_path and os.path.realpath(submission.config_path)
        self.changes = Changes(time.monotonic() + patience_s / 2)
        self.deadline = time.monotonic() + patience_s

    def find(self, jobs: list[Job], own: RunDir | None, ended: Mapping[str, Outcome]) -> Findings:
        """`ended` has the outcomes of the run's other jobs, which these may follow."""
        found = Findings()
        wanted = None if jobs is self.submission.jobs else {job.name for job in jobs}  # None: all
        runs = [run for run in reversed(RunDir.under(self.submission.output)) if run != own]
        if reason := self.inputs.doubt or (own and not self.is_quick and runs and _shared_writes(own)):
            return Findings(reasons={job.name: reason for job in jobs})
        try:
            every = self._in_time(_keyed(self.submission.plan, self.submission.jobs if runs else ()))
            left = {key: job for job, key in every if wanted is None or job.name in wanted}
            for age, run in enumerate(self._in_time(runs)):
                if not left:
                    break
                with suppress(OSError, BadInput):  # another tool's folder, or a run that is damaged or being removed
                    if self.is_quick and run.plan_file.stat().st_size > _QUICK_PLAN_BYTES:
                        found.has_all_runs = False
                        continue
                    earlier = _Earlier(run, self)
                    if earlier.may_give() or (age < _EXPLAINED_RUNS and not self.is_quick):
                        self._look_in(earlier, left, found, ended)
        except _OutOfTime:
            found.has_all_runs = False
        found.has_all_data = not self.changes.is_cut_short
        if not self.is_quick:
            new = "no earlier run has a job with these parameters"
            found.reasons = {
                job.name: found.reasons.get(job.name, new) for job in jobs if job.name not in found.matches
            }
        return found

    @property
    def is_quick(self) -> bool:
        return self.deadline < math.inf

    def _in_time(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            if time.monotonic() > self.deadline:
                raise _OutOfTime
            yield item

    def _look_in(self, earlier: _Earlier, left: dict[str, Job], found: Findings, ended: Mapping[str, Outcome]) -> None:
        for old, key in self._in_time(_keyed(*earlier.planned)):
            if job := left.get(key):
                upstream = {
                    stage: found.matches[name].outcome if name in found.matches else ended.get(name, UNSTARTED)
                    for stage, name in job.upstream.items()
                }
                if isinstance(answer := earlier.match(old, job, upstream), Reusable):
                    found.matches[job.name] = answer
                    del left[key]
                else:
                    found.reasons.setdefault(job.name, f"{answer} (compared with {earlier.run.path.name})")


class _OutOfTime(Exception):
    pass


class _Earlier:
    """One earlier run. What its jobs have in common is worked out once."""

    def __init__(self, run: RunDir, new: Finder) -> None:
        self.run, self._new, self._inputs = run, new, stored_inputs(run)
        self._setting, self._code, self._links = cache(self._why_setting), cache(self._why_code), cache(self._why_links)

    @cached_property
    def planned(self) -> tuple[Plan, list[Job]]:
        return self.run.read_plan()

    @cached_property
    def _run_code(self) -> RunCode:
        return RunCode(self.run)

    @cached_property
    def _crosstalk(self) -> str | None:
        return _shared_writes(self.run) if self.run.src.is_dir() else "its src/ is gone"

    def may_give(self) -> bool:
        return any(not self._setting(each, stage) for each in self._inputs for stage in self._new.inputs.stages)

    def match(self, old: Job, job: Job, upstream: Mapping[str, Outcome]) -> Reusable | str:
        outcome = self.run.job(old.name).stored_outcome()
        has_ended_well = outcome.state is State.SUCCEEDED or outcome.cause_code is CauseCode.METRIC_MISSING
        if not has_ended_well or outcome.exit_code != 0:
            return "it has not succeeded"
        if not outcome.inputs or not self._inputs.keys() >= set(outcome.inputs):
            return "what it ran with was not recorded"
        if outcome.ran_as != old.id:
            return "it ran before a resume changed its parameters, command or stage"
        if any(notice.code in _OTHER_PACKAGES for notice in outcome.notices):
            return "it ran on a host with other packages than were recorded"
        code, generations = self._run_code.of(outcome), tuple(outcome.inputs)
        reason = (
            next(filter(None, (self._setting(each, job.stage) for each in generations)), None)
            or self._code(code, generations[:-1])
            or self._why_upstream(old, outcome, upstream)
            or self._crosstalk
            or next(filter(None, (self._links(each, code) or self._why_paths(each, job) for each in generations)), None)
        )
        return reason or self._with_outputs(old, job, outcome)

    def _why_setting(self, generation: str, stage: str) -> str | None:
        old, new = self._inputs[generation], self._new.inputs
        booked = self._new.submission.plan.stages[stage].resources
        if ALL in (booked.ranks, booked.gpus):
            return "its number of ranks or cards depends on the worker. Give a number"
        if old.common.get(KEY) != new.common[KEY]:
            return "it was submitted by another user, or with another LABQ_HOME"
        work = _differing(old.stages.get(stage, {}), new.stages[stage])
        return old.doubt or _changed(work) or _changed(_differing(old.common, new.common))

    def _why_code(self, code: Code, earlier: tuple[str, ...]) -> str | None:
        """An attempt that began again from step 0 may still have used a file that an earlier one left."""
        sources = {self._inputs[each].source or "" for each in earlier} - {code.source, *dict(code.went_on_from)}
        code = replace(code, went_on_from=(*code.went_on_from, *((source, "") for source in sources)))
        return _changed(edits_since(code, self._new.listing))

    def _why_upstream(self, old: Job, outcome: Outcome, upstream: Mapping[str, Outcome]) -> str | None:
        """It must have followed the very execution that the new job follows. A taken outcome keeps its start."""
        for stage, now in upstream.items():
            then = self.run.job(old.upstream[stage]).stored_outcome()
            if now.state is not State.SUCCEEDED:
                return f"the `{stage}` job that it follows runs again"
            if not then.started or then.started != now.started or then.started > (outcome.started or 0):
                return f"it followed another `{stage}` job"
            if self._whole_outputs(old.upstream[stage], then) is None:
                return f"the outputs of the `{stage}` job that it followed were removed or changed"
        return None

    def _why_links(self, generation: str, code: Code) -> str | None:
        old, new = self._inputs[generation], self._new.inputs
        for place in sorted(old.links.keys() | new.links.keys()):
            path = new.links.get(place) or old.links[place]
            is_kept = old.links.get(place) == new.links.get(place)
            if reason := self._why_path(old, path) if is_kept else f"{place} changed":
                may_be_paper = "." in os.path.basename(place) and not os.path.isdir(path)
                if not may_be_paper or counts_for(code, place, self._new.listing, is_config=path == self._new.config):
                    return reason
        # A folder of code may lie around the project, which is compared by its frozen copy.
        own = (self._new.submission.plan.source, os.path.realpath(self._new.submission.output))
        return next(filter(None, (self._why_path(old, folder, own) for folder in new.folders)), None)

    def _why_paths(self, generation: str, job: Job) -> str | None:
        paths = sorted(self._new.named.of(job))
        return next(filter(None, (self._why_path(self._inputs[generation], path) for path in paths)), None)

    def _why_path(self, old: Inputs, path: str, left_out: Collection[str] = ()) -> str | None:
        new = self._new
        if (before := old.stamps.get(new.sign(path))) is None:
            return "a path that it names was not recorded"
        since_ns = min(old.since_ns, new.inputs.since_ns)
        changed = path if before != new.stamp(path) else new.changes.since(path, since_ns, left_out)
        return changed and f"{changed.removeprefix(new.submission.plan.source + '/')} changed"

    def _whole_outputs(self, name: str, outcome: Outcome) -> list[Output] | None:
        """None unless they are as the job left them. `labq clean` leaves a mark, even where it found none."""
        folder, most = self.run.job(name), _QUICK_OUTPUTS if self._new.is_quick else None
        outputs = outputs_of(folder, most)
        is_same = len(outputs) == most or digest_of_outputs(outputs) == outcome.outputs
        return outputs if is_same and not folder.cleaned.exists() else None

    def _with_outputs(self, old: Job, job: Job, outcome: Outcome) -> Reusable | str:
        folder = self.run.job(old.name)
        outputs, attempt = self._whole_outputs(old.name, outcome), folder.attempt(outcome.attempts)
        if outputs is None or not attempt.log.exists():
            return "its outputs or logs were removed or changed"
        for output in (each for each in outputs if each.target is not None):
            target = os.path.normpath(os.path.join(folder.path, os.path.dirname(output.place), output.target or ""))
            tops = (str(self.run.path), os.path.realpath(self.run.path))
            is_own = is_within(target, (f"{top}/jobs/{old.name}" for top in tops))
            if not is_own and not (os.path.isabs(output.target or "") and not target.startswith(tops)):
                return f"its {output.place} is a link that leads out of the job's folder"
        if outcome.scored != self._new.definitions[job.stage] and not self._new.is_quick:
            stage, before = self._new.submission.plan.stages[job.stage], self.planned[0].stages[old.stage]
            outcome = score_again(stage, before, attempt, self.run.folders_of(old), outcome, saves=False)
        if outcome.state is not State.SUCCEEDED or any(each.code == "files_gone" for each in outcome.notices):
            return "a metric is missing from its logs and outputs"
        return Reusable(self.run, old, outcome, sum(each.size for each in outputs))
