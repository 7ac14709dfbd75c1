"""What --assume and --rerun ask of a resume, in terms of the run's jobs."""

from __future__ import annotations

import shlex
import tempfile
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from labq.errors import BadInput
from labq.model.outcome import UNSTARTED, Outcome
from labq.model.spec import Job, Plan
from labq.model.text import counted, shorten
from labq.model.values import Value, type_scalar
from producers.planning.points import is_equal
from producers.source.snapshot import Snapshot, freeze
from producers.submitting.matching import Change, spell_change
from results.analysis.aggregate import identity
from results.analysis.filtering import Axis, Vocabulary
from results.analysis.merging import Batch, Source
from results.analysis.query import Condition, unknown
from results.code import Code, differences
from results.earlier import rerun_refusal
from results.rundir import RunDir
from results.view import RunView

ALL, STALE = "all", "stale"


@dataclass(frozen=True)
class Wishes:
    """A resume's flags, as they were typed."""

    resnapshot: bool = False
    rerun: Sequence[str] = ()
    assume: Sequence[str] = ()


def past_of(view: RunView, name: str) -> Outcome:
    """Also of a job that an earlier resume took out of the run."""
    return view.outcomes.get(name) or view.run.job(name).stored_outcome()


def assumptions(view: RunView, plan: Plan, jobs: Sequence[Job], texts: Sequence[str]) -> dict[str, Value]:
    """A value is spelt as in the new config, if that has an equal one."""
    if not texts:
        return {}
    new, old = _values(plan, jobs), _values(view.plan, view.jobs)
    earlier = [*view.jobs, *view.run.read_retired()]
    assumed: dict[str, Value] = {}
    for text in texts:
        name, has_value, spelt = (part.strip() for part in text.partition("="))
        if not (has_value and spelt):
            raise BadInput(f"--assume {shorten(text, 80)} lacks a value. Write NAME=VALUE, as in --assume dropout=0.")
        if name not in new:
            raise unknown("parameter {} in the config", name, new)
        data, values = type_scalar(spelt), new[name]
        equal = (it for it in values.values() if is_equal(it.data, data))
        value = values.get(spelt) or values.get(spelt.replace(" ", "")) or next(equal, Value(spelt, data))
        if assumed.setdefault(name, value) != value:
            raise BadInput(f"--assume gives {name} two values. Keep the one that the earlier jobs used.")
        if str(value) not in old.get(name, ()) and all(name in _given(view.plan, job) for job in earlier):
            used = shorten(", ".join(old[name]), 80)
            raise BadInput(f"The run's jobs were given {name} already, as {used}. Leave out --assume {text}.")
    return assumed


def _given(plan: Plan, job: Job) -> set[str]:
    return {*plan.params_of(job), *(name for name, value in (("seed", job.seed), ("dataset", job.dataset)) if value)}


def _values(plan: Plan, jobs: Sequence[Job]) -> dict[str, dict[str, Value]]:
    found: dict[str, dict[str, Value]] = {}
    for job in jobs:
        for name, value in plan.work(job).values().items():
            found.setdefault(name, {})[str(value)] = value
    return found


def jobs_to_rerun(
    view: RunView, plan: Plan, jobs: Sequence[Job], texts: Sequence[str], snapshot: Snapshot | None
) -> set[str]:
    """The jobs that --rerun names. Conditions narrow each other down, as in --where, and the other words add up."""
    if not texts:
        return set()
    if refusal := rerun_refusal(plan):
        raise BadInput(refusal)
    names = [job.name for job in jobs]
    conditions = [Condition.parse(text) for text in texts if "=" in text]
    picked = _jobs_that_meet(view, plan, jobs, conditions) if conditions else set()
    for word in (text for text in texts if "=" not in text):
        if word == ALL:
            picked.update(names)
        elif word == STALE:
            picked.update(_stale(view, jobs, snapshot))
        elif word in names:
            picked.add(word)
        else:
            error = unknown("job {}", word, [*names, STALE, ALL])
            raise BadInput(f"{error} --rerun takes a job's name, NAME=VALUE, stale or all.")
    return picked


def _jobs_that_meet(view: RunView, plan: Plan, jobs: Sequence[Job], conditions: Sequence[Condition]) -> set[str]:
    """`stage` counts as a parameter, unless there is one of that name."""
    code = view.code_of(UNSTARTED)
    whole = (replace(job, point={"stage": Value.of(job.stage), **plan.params_of(job)}) for job in jobs)
    sources = [Source(view.run.path.name, job, UNSTARTED, code) for job in whole]
    vocabulary, tests = Vocabulary([Batch(view.run.path.name, plan, sources)]), []
    either: dict[Axis, set[Hashable]] = defaultdict(set)
    for condition in conditions:
        axis, good = vocabulary.accepted(condition)
        if not condition.is_negated:  # no job has two values of one name, so either is meant
            either[axis] |= good
        tests.append((axis, good if condition.is_negated else either[axis]))
    met = {each.job.name for each in sources if all(identity(axis.of(each)) in good for axis, good in tests)}
    if not met:
        raise BadInput("No job meets all the conditions of --rerun. Leave one out, or name the jobs.")
    return met


def _stale(view: RunView, jobs: Sequence[Job], snapshot: Snapshot | None) -> list[str]:
    if not view.plan.frozen:
        raise BadInput("This run's source is not frozen, so labq cannot tell what is stale. Name the jobs to rerun.")
    with _present_code(view, snapshot) as present:
        codes = {job.name: view.code_of(past_of(view, job.name)) for job in jobs}
        stale = {code for code in set(codes.values()) if code.has_run and differences([code, present])}
    return [name for name, code in codes.items() if code in stale]


@contextmanager
def _present_code(view: RunView, snapshot: Snapshot | None) -> Iterator[Code]:
    """What the run's source will be. It is frozen apart, since the resume may yet be refused, or be a dry run."""
    if not snapshot:
        yield view.code_of(UNSTARTED)
        return
    with tempfile.TemporaryDirectory(prefix="labq-") as folder:
        trial = RunDir.create(Path(folder), "trial")
        yield Code(freeze(snapshot, trial.src, trial), trial, has_run=False)


def with_followers(names: set[str], jobs: Iterable[Job]) -> set[str]:
    return names | {job.name for job in jobs if not names.isdisjoint(job.upstream.values())} if names else set()


def check_changes(changes: Sequence[Change], plan: Plan, view: RunView, again: set[str]) -> None:
    """Refuse a change to a job that has a result, unless that job is to run again."""
    if plan.dataset or plan.dept:  # their folders cannot be emptied
        refused = list(changes)
    else:
        kept = (each for each in changes if not (each.successor.name in again if each.successor else again))
        refused = [each for each in kept if past_of(view, each.job.name).state.is_good]
    if not refused:
        return
    first = next((each for each in refused if each.successor), refused[0])
    after = plan.work(first.successor).values() if first.successor else {}
    remedies = []
    if added := {name: value for name, value in after.items() if name not in first.before}:
        flags = " ".join(f"--assume {shlex.quote(f'{name}={value}')}" for name, value in added.items())
        remedies.append(f"The earlier jobs were not given {', '.join(added)}. Say what they used, as in: {flags}")
    if not rerun_refusal(plan):
        stages = list(dict.fromkeys(each.job.stage for each in refused))
        is_all = len(stages) == len(plan.stages) or "stage" in after
        remedies.append(f"To run them again, add --rerun {ALL if is_all else shlex.quote('stage=' + ','.join(stages))}")
    what = "a job computes" if plan.dataset or plan.dept else f"{counted(len(refused), 'finished job')} computed"
    lines = "".join(f"\n  {line}" for line in spell_change(first, plan)[:20])
    raise BadInput(
        f"A resume cannot change what {what}, or its table would mix two experiments:{lines}\n"
        + "".join(f"{line}\n" for line in remedies)
        + f"{'Or undo' if remedies else 'Undo'} that, or leave out --resume to start a new run."
    )
