"""A search: the consumer asks for points as slots come free, prunes, and in the end names the best.

All that it holds follows from the run directory and the ledger, so another consumer can take over at any moment.
"""

from __future__ import annotations

import math
import socket
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from labq.errors import BadInput
from labq.model import wandb_agent
from labq.model.outcome import UNSTARTED, Cause, CauseCode, Outcome
from labq.model.paths import Places
from labq.model.spec import MAIN_STAGE, Job
from labq.model.states import Phase, State
from labq.model.sweep import Sweep
from labq.model.values import Value
from results.analysis.aggregate import Summary, as_loss
from results.kinds.base import RunKind
from results.narrowing import Config, fixed_params, points_of, replacing_keys
from results.search.closing import closing_lines
from results.search.library import REMEDY, has_optuna
from results.search.pruning import Pruner
from results.search.sampling import Observation, next_points
from results.search.trials import Trial, trials_of
from results.tables.text import TextTable
from results.view import RunView

_PRUNE_EVERY_S = 0.1


class SearchRun(RunKind):
    def __init__(self, view: RunView) -> None:
        super().__init__(view)
        assert view.plan.search
        self._search = view.plan.search
        self._jobs: list[Job] = []
        self._trials: list[Trial] = []
        self._trial_of: dict[str, Trial] = {}  # by job
        self._open: dict[str, Trial] = {}  # by id: those that have started, until their end has been taken in
        self._losses: dict[str, float] = {}  # of the points whose every job succeeded
        self._may_have_unsent = True  # jobs that are saved in the plan, but that a crash kept from the ledger
        self._has_met_target = False

    @property
    def pause_s(self) -> float:
        return _PRUNE_EVERY_S if self._search.prune and self._open else super().pause_s

    def planned(self) -> int:
        if not self._search.grows or not (self.view.progress and self.view.progress.growing):
            return len(self.view.jobs)
        return max(len(self.view.jobs), self._search.points * len(self._sweep.jobs({})))

    def table(self, limit: int = 20) -> TextTable | None:
        return super().table(min(limit, 10))

    def closing_lines(self, summary: Summary) -> list[str]:
        return closing_lines(self.view, summary, self.command_prefix)

    def command_prefix(self, places: Places) -> list[str]:
        """What a job's command needs before it, to be run by hand."""
        return []

    def advance(self, moved: Mapping[str, Outcome]) -> None:
        view, progress = self.view, self.view.progress
        assert view.ledger and progress
        self._index()
        self._open |= {trial.id: trial for name in moved if (trial := self._trial_of.get(name))}
        if progress.phase is not Phase.LIVE or progress.cancelled or progress.done:
            return
        if (self._search.prune or progress.growing) and not self._has_optuna:
            view.ledger.cancel_run(view.id, f"the consumer on {socket.gethostname()} has no Optuna. {REMEDY} there")
            return
        for trial in list(self._open.values()):
            self._review(trial)
        if self._has_met_target:
            self._wind_down()
        elif progress.growing and (self._may_have_unsent or self._should_grow()):
            self._grow(progress.generation)

    @cached_property
    def _has_optuna(self) -> bool:
        return has_optuna()

    @cached_property
    def _pruner(self) -> Pruner | None:
        return Pruner(self.view.run, self.plan, self._search.prune) if self._search.prune else None

    @cached_property
    def _sweep(self) -> Sweep:
        return Sweep(self.plan, self._search.datasets, self._search.seeds)

    def _index(self) -> None:
        if self._jobs is not self.view.jobs:
            is_first, self._jobs = not self._jobs, self.view.jobs
            self._trials = trials_of(self._jobs)
            self._trial_of = {job.name: trial for trial in self._trials for job in trial.jobs}
            if is_first:
                self._open = {trial.id: trial for trial in self._trials}

    def _review(self, trial: Trial) -> None:
        outcomes, target = self.view.outcomes, self._search.target
        states, cause = trial.states(outcomes), self._pruner and self._pruner.judge(trial, outcomes)
        if cause or State.PRUNED in states:  # the latter when a resume has given a pruned point more jobs
            self._prune(trial, Cause(CauseCode.PRUNED, cause or "its point had been pruned"))
        if (loss := trial.loss(self.plan, outcomes)) is not None:
            self._losses[trial.id] = loss
            self._has_met_target |= target is not None and loss <= as_loss(self.plan.goal, target)
        if State.RUNNING not in states:  # its next move opens it again
            del self._open[trial.id]

    def _prune(self, trial: Trial, cause: Cause) -> None:
        assert self.view.ledger
        if names := [job.name for job in trial.jobs if not self.view.outcome(job).state.is_final]:
            self.view.ledger.prune_jobs(self.view.id, names, cause)

    def _wind_down(self) -> None:
        """The target is met: start no more points, and let those that have begun finish."""
        view, progress = self.view, self.view.progress
        assert view.ledger and progress
        if progress.counts[State.WAITING] or progress.counts[State.QUEUED]:
            for trial in self._trials:
                if not trial.has_started(view.outcomes):
                    self._prune(trial, Cause(CauseCode.TARGET_MET, "another point had reached the target"))
        if progress.growing:
            view.ledger.stop_growing(view.id, progress.generation)

    def _should_grow(self) -> bool:
        """Also true once all points are drawn, since `_grow` then tells the ledger that no more will come."""
        return len(self._trials) >= self._search.points or self._shortfall() > 0

    def _shortfall(self) -> int:
        """How many more jobs should stand ready. Few, since a point that is asked for later knows more."""
        view = self.view
        assert view.progress
        waiting = (job for job in view.jobs if view.outcome(job).state in (State.WAITING, State.QUEUED))
        ready = sum(not job.after or view.outcomes.get(job.after, UNSTARTED).state.is_good for job in waiting)
        return 1 + view.progress.counts[State.RUNNING] // 4 - ready

    def _grow(self, generation: str) -> None:
        view, ledger = self.view, self.view.ledger
        assert ledger
        with view.run.lock():  # against a resume, and a consumer that was given up for dead
            now = ledger.progress(view.id)
            if not now or (now.generation, now.phase) != (generation, Phase.LIVE):
                return
            view.read_additions()
            self._index()
            if self._may_have_unsent:
                known = ledger.changes(view.id, 0)[1]
                ledger.put_jobs(view.id, (self._with_stored_outcome(job) for job in view.jobs if job.name not in known))
            jobs, has_more = self._draw()
            self._may_have_unsent = True
            if jobs:
                view.add_jobs(jobs)
                ledger.put_jobs(view.id, map(self._with_stored_outcome, jobs))
            self._may_have_unsent = False
            if not has_more:
                ledger.stop_growing(view.id, generation)

    def _with_stored_outcome(self, job: Job) -> tuple[Job, Outcome]:
        """A job that is new to the ledger may have a past on disk, if a resume once took it out."""
        stored = self.view.run.job(job.name).stored_outcome()
        return job, stored if stored.state.is_good else Outcome(attempts=stored.attempts)

    def _draw(self) -> tuple[list[Job], bool]:
        """The jobs of the next points, and whether there may be more."""
        jobs: list[Job] = []
        left, wanted = self._search.points - len(self._trials), self._shortfall()
        points = next_points(self._search, [trial.point for trial in self._trials], self._observations())
        while left > 0 and wanted > 0:
            if (point := next(points, None)) is None:
                return jobs, False
            own = self._sweep.jobs(point)
            jobs += own
            left, wanted = left - 1, wanted - sum(not job.after for job in own)
        return jobs, left > 0

    def _observations(self) -> Iterator[Observation]:
        """A point that failed is left out: that may have been the host's fault."""
        for trial in self._trials:
            states, loss = trial.states(self.view.outcomes), self._losses.get(trial.id)
            rungs = self._pruner.results.get(trial.id) if self._pruner else None
            step = None
            if State.PRUNED in states and rungs and self._search.prune:
                loss, step = rungs[-1].loss(self._search.prune), rungs[-1].step
            if State.PRUNED in states or not states & {State.FAILED, State.CANCELLED, State.SKIPPED}:
                yield Observation(trial.point, None if loss is None or math.isnan(loss) else loss, step)


class WandbSearchRun(SearchRun):
    """A search from a W&B sweep file. Its best.yaml is a sweep file too."""

    def narrowed(self, config: Config, jobs: Sequence[Job], seeds: Sequence[Value] = ()) -> Config:
        point, *others = points_of(jobs, seeds)
        if others:
            raise BadInput(
                f"A W&B sweep file cannot list {len(others) + 1:,} separate points. "
                "Write a file for each, choosing it with --where NAME=VALUE in place of --by."
            )
        tree = wandb_agent.nest(self.plan.stages[MAIN_STAGE], point | fixed_params(self.plan, seeds))
        own = {"method": Value.of("grid"), **_as_wandb_parameter(tree)} | ({"seeds": list(seeds)} if seeds else {})
        return replacing_keys(config, own, ("search", "run_cap", "early_terminate"))

    def command_prefix(self, places: Places) -> list[str]:
        return ["env", f"{wandb_agent.CONFIG_VARIABLE}={places.config}", "WANDB_MODE=offline"]


def _as_wandb_parameter(tree: Value | dict[str, Any]) -> dict[str, Any]:
    if isinstance(tree, Value):
        return {"value": tree}
    return {"parameters": {name: _as_wandb_parameter(item) for name, item in tree.items()}}
