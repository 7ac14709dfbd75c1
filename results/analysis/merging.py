"""The jobs of several runs as one experiment, in which no job counts twice."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from labq.model.outcome import UNSTARTED, Outcome
from labq.model.spec import Job, Plan, Stage
from labq.model.states import State
from labq.model.values import Value
from results.analysis.aggregate import identity, point_key
from results.code import Code, differences


class Run(Protocol):
    plan: Plan
    jobs: list[Job]

    @property
    def results(self) -> Mapping[str, Outcome]: ...

    def code_of(self, outcome: Outcome) -> Code: ...


class Source(NamedTuple):
    """A job behind a number."""

    run: str
    job: Job  # its `point` holds the fixed parameters too
    outcome: Outcome
    code: Code

    @property
    def has_succeeded(self) -> bool:
        return self.outcome.state is State.SUCCEEDED


@dataclass
class Batch:
    """The jobs that are averaged under one run's name and plan. After `merge`, some may be a later run's."""

    name: str
    plan: Plan
    sources: list[Source]


def batches_of(runs: Mapping[str, Run]) -> list[Batch]:
    """Each run by itself."""
    batches = []
    for name, run in runs.items():
        sources, results = [], run.results
        for job in run.jobs:
            outcome = results.get(job.name, UNSTARTED)
            whole = replace(job, point=run.plan.params_of(job)) if run.plan.params else job
            sources.append(Source(name, whole, outcome, run.code_of(outcome)))
        batches.append(Batch(name, replace(run.plan, params={}), sources))
    return batches


def aligned(batches: Sequence[Batch]) -> list[Batch]:
    """With the same thing said in the same way.

    A parameter named `seed` or `dataset`, as a W&B sweep has them, becomes the job's own, so that nobody selects the
    best seed. A number that two runs spell differently, as `1e-3` and `0.001`, gets the first spelling.
    """
    spellings = _spellings(batches) if len(batches) > 1 else {}

    def align(source: Source) -> Source:
        job = source.job
        if not spellings and "seed" not in job.point and "dataset" not in job.point:
            return source
        point = {
            name: spellings.get((name, value.data), value) if is_number(value) else value
            for name, value in job.point.items()
        }
        seed, dataset = job.seed or point.pop("seed", None), job.dataset or point.pop("dataset", None)
        return source._replace(job=replace(job, point=point, seed=seed, dataset=dataset))

    return [replace(batch, sources=list(map(align, batch.sources))) for batch in batches]


def is_number(value: Value) -> bool:
    return type(value.data) in (int, float)


def merge(batches: Sequence[Batch]) -> tuple[list[Batch], int]:
    """Move each point to the first run that has it with the same command and code. Also counts the jobs left out.

    Of two jobs with the same stage, dataset and seed, the newest success stays.
    """
    if len(batches) < 2:
        return list(batches), 0
    homes: dict[Hashable, list[_MergedPoint]] = defaultdict(list)
    own: list[list[_MergedPoint]] = []
    for batch in batches:
        own.append([])
        for point, sources in _by_point(batch).items():
            codes = {each.code for each in sources if each.has_succeeded} or {each.code for each in sources}
            home = next((home for home in homes[point] if home.is_like(batch.plan, codes)), None)
            if home is None:
                homes[point].append(home := _MergedPoint(batch.plan, codes, {}))
                own[-1].append(home)
            for source in sources:
                home.take(source)
    merged = [
        Batch(batch.name, _with_harmonic(batch.plan, batches), [s for home in kept for s in home.sources.values()])
        for batch, kept in zip(batches, own, strict=True)
    ]
    return merged, sum(len(each.sources) for each in batches) - sum(len(each.sources) for each in merged)


def is_same_work(one: Plan, other: Plan) -> bool:
    """Whether jobs with the same parameters do the same, and a metric's name means the same."""
    return (
        (one.stages.keys(), one.env_digests) == (other.stages.keys(), other.env_digests)
        and all(_is_same_stage(stage, other.stages[name]) for name, stage in one.stages.items())
        and all(set(other.harmonic.get(name, parts)) == set(parts) for name, parts in one.harmonic.items())
    )


@dataclass
class _MergedPoint:
    """One point in the first run that has it, which takes in the same point's jobs from later runs."""

    plan: Plan
    codes: set[Code]
    sources: dict[Hashable, Source]

    def is_like(self, plan: Plan, codes: set[Code]) -> bool:
        return is_same_work(self.plan, plan) and (codes == self.codes or not differences(codes | self.codes))

    def take(self, source: Source) -> None:
        slot = source.job.stage, identity(source.job.dataset), identity(source.job.seed)
        rivals = source, self.sources.get(slot, source)
        self.sources[slot] = max(rivals, key=lambda each: (each.has_succeeded, each.outcome.started or 0))


def _with_harmonic(plan: Plan, batches: Sequence[Batch]) -> Plan:
    """With the harmonic means of the runs whose jobs it may have taken in."""
    alike = (batch.plan for batch in batches if is_same_work(plan, batch.plan))
    return replace(plan, harmonic={name: parts for each in (*alike, plan) for name, parts in each.harmonic.items()})


def _is_same_stage(one: Stage, other: Stage) -> bool:
    definitions = {metric.name: metric for metric in one.metrics}
    return _work(one) == _work(other) and all(definitions.get(each.name, each) == each for each in other.metrics)


def _work(stage: Stage) -> tuple[object, ...]:
    ranks = stage.resources.ranks, stage.resources.nodes
    return stage.command, stage.function, stage.args_style, stage.template, stage.after, stage.env, ranks


def _by_point(batch: Batch) -> dict[Hashable, list[Source]]:
    points: dict[Hashable, list[Source]] = defaultdict(list)
    for source in batch.sources:
        points[point_key(source.job)].append(source)
    return points


def _spellings(batches: Sequence[Batch]) -> dict[tuple[str, float], Value]:
    """The first spelling of each number that has several. Not where one run has two, as versions 1.1 and 1.10."""
    found: dict[tuple[str, float], dict[tuple[str, str], Value]] = defaultdict(dict)
    for batch in batches:
        for source in batch.sources:
            for name, value in source.job.point.items():
                if is_number(value):
                    found[name, value.data][batch.name, value.text] = value
    return {
        number: next(iter(uses.values()))
        for number, uses in found.items()
        if len({text for _, text in uses}) > 1 and len({run for run, _ in uses}) == len(uses)
    }
