"""Matching a changed config's jobs with those that a run has.

One rule decides. Each old job is restated in the new plan's terms, as far as that leaves what it computed the same, and
is the new job that has the id which it then gets. An old job that is left over was changed if its stage now does other
work or a new job stands in its place, and otherwise was taken out.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from labq.errors import BadInput
from labq.model.spec import Job, Plan
from labq.model.sweep import fingerprint, job_id
from labq.model.values import Value
from producers.submitting.stage_changes import StageChanges, difference, names_used

Values = dict[str, Value]


class Change(NamedTuple):
    """An old job that the new plan would compute in another way."""

    job: Job  # restated
    before: Values  # its parameters, seed and dataset
    successor: Job | None
    of_stage: list[str]  # the differences in its stage's work


@dataclass(frozen=True)
class Match:
    jobs: list[Job]  # the new plan's, under the names that they have in the run
    retired: list[Job]  # all that the run has ever had and the new plan has not
    changes: list[Change]
    taken_over: set[str]  # the names that pass from a changed job to a new one
    stages: dict[str, str]  # the new name of each old stage
    passed_over: set[str]  # fixed parameters that changed, though not for the stages that are never given them


def match(
    old: Plan,
    old_jobs: Sequence[Job],
    retired: Sequence[Job],
    new: Plan,
    new_jobs: Sequence[Job],
    assumed: Values,
    *,
    is_live: bool = False,
) -> Match:
    if old.kind != new.kind:
        raise BadInput(f"It is a {old.kind} run, and this is a {new.kind} config. Leave out --resume to start anew.")
    by_name = {job.name: job for job in (*retired, *old_jobs)}
    by_folder = {job.out: job for job in by_name.values() if job.out}
    new_jobs = [_recognised(job, by_folder.get(job.out or "")) for job in new_jobs] if by_folder else new_jobs
    restating = _Restating(old, by_name, new, new_jobs, assumed, StageChanges(old, new, assumed, is_live=is_live))
    known, doubles = _distinct(by_name, restating)
    successors = _Successors(new, [job for job in new_jobs if job.id not in known])
    changes = []
    for job in (restating.job(each.name) for each in old_jobs):
        if job.id not in restating.wanted:
            before, of_stage = restating.values[job.name], restating.differences.get(job.name, [])
            swept = {name: value for name, value in before.items() if name not in old.params}
            if (successor := successors.find(job, swept)) or of_stage:
                changes.append(Change(job, before, successor, of_stage))
    taken_over = {each.job.name for each in changes} & {job.name for job in new_jobs if job.id not in known}
    taken = by_name.keys() - taken_over
    names = {
        job.name: known[job.id].name if job.id in known else f"{job.name}__{job.id[:8]}"
        for job in new_jobs
        if job.id in known or job.name in taken
    }
    renamed = {before: after for before, after in names.items() if before != after}
    jobs = [_rename(job, renamed) for job in new_jobs] if renamed else list(new_jobs)
    changes = [each._replace(successor=each.successor and _rename(each.successor, renamed)) for each in changes]
    left = [job for job in known.values() if job.id not in restating.wanted and job.name not in taken_over]
    return Match(jobs, [*left, *doubles], changes, taken_over, restating.stages.names, restating.passed_over)


def _distinct(jobs: Mapping[str, Job], restating: _Restating) -> tuple[dict[str, Job], list[Job]]:
    """The restated jobs by id, and the doubles, which are not restated.

    An assumption can make an old job equal to one that had the parameter all along. The latter keeps the id.
    """
    known: dict[str, Job] = {}
    doubles = []
    for job in sorted(jobs.values(), key=lambda job: restating.job(job.name).id != job.id):
        if known.setdefault((restated := restating.job(job.name)).id, restated) is not restated:
            doubles.append(job)
    return known, doubles


def spell_change(change: Change, new: Plan) -> list[str]:
    if not change.successor:
        return change.of_stage

    def inputs(job: Job, values: Values) -> dict[str, str]:
        spelt = {name: repr(it.data) if isinstance(it.data, str) else str(it) for name, it in values.items()}
        return {**spelt, **job.variables, "after": job.after or "", "out": job.out or ""}

    before, after = inputs(change.job, change.before), inputs(change.successor, new.work(change.successor).values())
    found = [line for key in before | after for line in difference(key, before.get(key), after.get(key))]
    return [*change.of_stage, *found] or [f"the job {change.job.name} would get other inputs"]


class _Restating:
    """Old jobs in the new plan's terms: under its names for their stages, and with the parameters that it adds."""

    def __init__(
        self,
        old: Plan,
        jobs: Mapping[str, Job],
        new: Plan,
        new_jobs: Sequence[Job],
        assumed: Values,
        stages: StageChanges,
    ) -> None:
        self._old, self._jobs, self._new, self._assumed = old, jobs, new, assumed
        self.wanted = {job.id for job in new_jobs}
        self._shapes: dict[str, dict[frozenset[str], None]] = {}  # by stage, the sets of names that its jobs have
        self._params = set(new.params)  # one of them may be called seed or dataset
        for job in {(job.stage, *job.point): job for job in new_jobs}.values():
            self._params.update(job.point)
            self._shapes.setdefault(job.stage, {})[frozenset(new.work(job).values())] = None
        self.stages = stages
        self.values: dict[str, Values] = {}
        self.differences: dict[str, list[str]] = {}
        self.passed_over: set[str] = set()
        self._done: dict[str, Job] = {}
        # A fixed parameter that is plainly meant for some stages is no input of the others.
        changed = {name for name in old.params | new.params if old.params.get(name) != new.params.get(name)}
        changed -= {name for job in (*jobs.values(), *new_jobs) for name in job.point} if changed else set()
        uses = [names_used(stage, changed) for plan in (old, new) for stage in plan.stages.values()]
        self._foreign = {name: set().union(*uses) - names_used(stage, changed) for name, stage in old.stages.items()}

    def job(self, name: str) -> Job:
        if name not in self._done:
            self._done[name] = self._restate(self._jobs[name])
        return self._done[name]

    def _restate(self, job: Job) -> Job:
        own = {name: value for name, value in (("seed", job.seed), ("dataset", job.dataset)) if value}
        params = {**self._old.params, **job.point}
        self.values[job.name] = {**params, **own}
        if not (stage := self.stages.names.get(job.stage)):
            return job
        if found := self.stages.between(job.stage, stage, frozenset((*params, *own, *job.variables))):
            self.differences[job.name] = found
            # `env` is no part of an id, so a job may have that of a new one and yet differ from it.
            return replace(job, stage=stage, id=f"{job.id}-" if job.id in self.wanted else job.id)
        before = self._jobs.get(job.after or "")
        parent = self.job(before.name) if before else None
        if job.id in self.wanted:
            return replace(job, id=f"{job.id}-") if parent and parent.id not in self.wanted else job
        if job.id != job_id(self._old.stages[job.stage], params, job.dataset, job.seed, before):
            return job  # it was made under a still earlier plan, or by a kind of run that has ids of its own
        foreign = self._foreign[job.stage]
        params = {name: value for name, value in params.items() if name not in foreign}
        params |= {name: value for name, value in self._new.params.items() if name in foreign}
        choices: Iterable[Iterable[str]] = [(), *self._shapes.get(stage, ()), self._assumed] if self._assumed else [()]
        for names in choices:
            restated = self._with(
                job, stage, params, {n: self._assumed[n] for n in names if n in self._assumed}, parent
            )
            if restated.id in self.wanted:
                self.passed_over |= foreign
                break
        self.values[job.name] = {**self._assumed, **params, **own}
        return restated

    def _with(self, job: Job, stage: str, params: Values, assumed: Values, parent: Job | None) -> Job:
        added = {name: value for name, value in assumed.items() if name not in params}
        seed, dataset = (None if name in self._params else added.pop(name, None) for name in ("seed", "dataset"))
        seed, dataset, params = job.seed or seed, job.dataset or dataset, {**params, **added}
        point = {name: value for name, value in params.items() if self._new.params.get(name) != value}
        identity = job_id(self._new.stages[stage], params, dataset, seed, parent)
        return replace(job, id=identity, stage=stage, point=point, dataset=dataset, seed=seed)


class _Successors:
    """Finds the new job that stands where an old one stood: it agrees with it in all that both of them vary.

    One that has a seed or a dataset never stands for one that has none, so a run may gain those with no assumption.
    """

    def __init__(self, plan: Plan, added: Sequence[Job]) -> None:
        self._plan = plan
        self._alike: dict[tuple[object, frozenset[str]], list[Job]] = {}
        for job in added:
            self._alike.setdefault((_sort_of(job), frozenset(plan.work(job).values())), []).append(job)
        self._indexes: dict[object, dict[tuple[str, ...], Job]] = {}

    def find(self, job: Job, swept: Values) -> Job | None:
        for (sort, names), jobs in self._alike.items():
            if sort == _sort_of(job):
                common = sorted(names & swept.keys())
                if (key := (sort, names, *common)) not in self._indexes:
                    self._indexes[key] = {_place(self._plan.work(it).values(), common): it for it in reversed(jobs)}
                if found := self._indexes[key].get(_place(swept, common)):
                    return found
        return None


def _sort_of(job: Job) -> object:
    return job.stage, job.seed is None, job.dataset is None


def _place(values: Values, names: Sequence[str]) -> tuple[str, ...]:
    return tuple(fingerprint(values[name]) for name in names)


def _recognised(job: Job, known: Job | None) -> Job:
    """The id of a job with a folder of its own depends on that folder's path, which changes if the project is moved."""
    is_same = known and (known.stage, known.point, known.variables) == (job.stage, job.point, job.variables)
    return replace(job, id=known.id) if known and is_same else job


def _rename(job: Job, names: dict[str, str]) -> Job:
    return replace(
        job,
        name=names.get(job.name, job.name),
        after=job.after and names.get(job.after, job.after),
        behind=job.behind and names.get(job.behind, job.behind),
        upstream={stage: names.get(name, name) for stage, name in job.upstream.items()},
    )
