"""Keeping the ledger's order of a run up to date: once at a submit or resume, and in the consumer as jobs end."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain

from broker.ledger import Ledger
from labq.model.outcome import UNSTARTED, Outcome
from labq.model.spec import Job, Plan
from labq.model.states import State
from results.order.durations import Durations
from results.order.rule import start_order
from results.rundir import RunDir
from results.throttle import Throttle

# A larger run only goes seed by seed: sorting it would cost more than its one late straggler does.
MOST_JOBS = 5_000


def _keeps_its_order(plan: Plan) -> bool:
    """A recording fills its dataset from the front, and these searches decide by the points that came first."""
    search = plan.search
    return bool(plan.dataset or (search and (search.prune or search.grows or search.target is not None)))


def entry_order(plan: Plan, count: int, entries: Iterable[tuple[Job, Outcome]]) -> Iterator[tuple[Job, Outcome]]:
    """The order in which to enter a run's jobs, which is the one that a run too large for `Ordering` starts in.

    Parents stay first, as they have their children's seed. Only DePT's jobs wait for another seed's.
    """
    if count <= MOST_JOBS or _keeps_its_order(plan) or plan.dept:
        yield from entries
        return
    later: dict[str, list[tuple[Job, Outcome]]] = defaultdict(list)
    first = None
    for entry in entries:
        seed = str(entry[0].seed)
        if seed == (first := first or seed):
            yield entry
        else:
            later[seed].append(entry)
    yield from chain.from_iterable(later.values())


class Ordering:
    """For one generation of a run."""

    def __init__(self, ledger: Ledger, run: RunDir, id: str, generation: str, plan: Plan, jobs: Sequence[Job]) -> None:
        self.generation = generation
        self._ledger, self._id, self._jobs = ledger, id, jobs
        self._durations = None if len(jobs) > MOST_JOBS or _keeps_its_order(plan) else Durations(run, plan, jobs)
        # With one stage and no alike jobs, a job's end tells nothing about another, so the submit's order stands.
        self._can_change = bool(self._durations and (self._durations.has_alike_jobs or len(plan.stages) > 1))
        self._is_stale = False
        self._throttle = Throttle(rest_per_cost=30)

    def apply(self, outcomes: Mapping[str, Outcome]) -> list[str]:
        """Order the jobs that have not started. Returns their stages, the one with the longest chain first."""
        if not self._durations:
            return []
        stages = defaultdict(list)
        for job in start_order(self._jobs, self._durations.expected_s(outcomes)):
            outcome = outcomes.get(job.name, UNSTARTED)
            if not outcome.state.is_final and outcome.started is None:  # one that is tried again keeps its place
                stages[job.stage].append(job.name)
        if stages:
            self._ledger.order(self._id, self.generation, stages)
        return list(stages)

    def follow(self, outcomes: Mapping[str, Outcome], moved: Mapping[str, Outcome]) -> None:
        self._is_stale |= self._can_change and any(each.state is State.SUCCEEDED for each in moved.values())
        if self._is_stale and self._throttle.is_due:
            with self._throttle.working():
                self.apply(outcomes)
            self._is_stale = False

    def save(self, outcomes: Mapping[str, Outcome]) -> None:
        if self._durations:
            self._durations.save(outcomes)
