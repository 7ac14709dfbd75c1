"""A run's points with their jobs, and how far each has come."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from labq.model.outcome import UNSTARTED, Outcome
from labq.model.spec import Job, Plan
from labq.model.states import State
from results.analysis.aggregate import as_loss, summarize
from results.search.space import Point, key_of


@dataclass
class Trial:
    """A point and its jobs."""

    id: str  # the same in every generation of the run
    point: Point
    jobs: list[Job] = field(default_factory=list)

    def states(self, outcomes: Mapping[str, Outcome]) -> set[State]:
        return {outcomes.get(job.name, UNSTARTED).state for job in self.jobs}

    def has_ended(self, outcomes: Mapping[str, Outcome]) -> bool:
        return all(state.is_final for state in self.states(outcomes))

    def has_started(self, outcomes: Mapping[str, Outcome]) -> bool:
        return any(outcomes.get(job.name, UNSTARTED).attempts for job in self.jobs)

    def loss(self, plan: Plan, outcomes: Mapping[str, Outcome]) -> float | None:
        """The goal over seeds and datasets, turned so that less is better. None unless every job has succeeded."""
        if plan.goal is None or self.states(outcomes) != {State.SUCCEEDED}:
            return None
        summary = summarize(plan, self.jobs, outcomes)
        assert summary.goal
        cell = summary.points[0].cell(summary.goal.metric)
        return as_loss(plan.goal, cell.mean) if cell and cell.is_complete and cell.mean is not None else None


def trials_of(jobs: Iterable[Job]) -> list[Trial]:
    """In the order of their first jobs."""
    trials: dict[str, Trial] = {}
    for job in jobs:
        if (key := key_of(job.point)) not in trials:
            trials[key] = Trial(hashlib.blake2b(ascii(key).encode(), digest_size=8).hexdigest(), job.point)
        trials[key].jobs.append(job)
    return list(trials.values())
