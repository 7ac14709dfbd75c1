"""Deciding at each rung whether a point goes on. A point is pruned as a whole, since only its mean can win."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from labq.model.outcome import Outcome
from labq.model.paths import AttemptDir
from labq.model.search import Pruning
from labq.model.spec import Metric, Plan, Stage
from labq.model.states import State
from labq.reading.reductions import Irreducible, anchor_of, keep, keep_at
from labq.reading.reports import Reports
from labq.reading.sources import FAULTS, Sources, metric_named, source_id
from labq.reading.stored import read_stored
from results.analysis.aggregate import mean
from results.rundir import RunDir
from results.search.library import load_optuna
from results.search.trials import Trial

FORMAT_VERSION = 1  # of .labq/rungs.jsonl, which keeps each `RungResult` for the next consumer
_PATIENCE_S = 2.0  # with a regex, since all runs of the consumer wait meanwhile


class RungResult(NamedTuple):
    """A point's value at a rung, and whether it was pruned there."""

    step: int
    value: float
    pruned: bool

    def loss(self, pruning: Pruning) -> float:
        return -self.value if pruning.maximize else self.value


class Curve:
    """Follows a metric while an attempt writes it."""

    def __init__(
        self, stage: Stage, attempt: AttemptDir, folders: Sequence[Path], metric: Metric, pruning: Pruning
    ) -> None:
        self.attempt = attempt
        self.at_rungs: list[float] = []  # at each rung reached, the value that the metric would have had
        self._metric, self._anchor, self._pruning = metric, anchor_of(metric, stage.metrics), pruning
        self._sources = Sources(stage, attempt, folders, is_complete=False, patience_s=_PATIENCE_S)
        self._seen: list[tuple[int, bytes]] = []

    def catch_up(self) -> None:
        """What cannot be read, or is too slow to, leaves the curve as it is. The job's end will tell of it."""
        with suppress(*FAULTS):
            both = [self._reports(each) for each in (self._metric, self._anchor) if each]
            seen = [(each.count, each.values[-1:].tobytes()) for each in both]
            if seen != self._seen:
                self._seen, self.at_rungs = seen, []
                with suppress(Irreducible):  # `at` waits for a value that is still to come
                    self._reduce(both)

    def _reports(self, source: Metric) -> Reports:
        key = source_id(source)
        return read_stored(self.attempt, key).reports.get(key) or self._sources.reports(source)

    def _reduce(self, both: list[Reports]) -> None:
        for ends in zip(*map(self._ends, both), strict=False):
            own, *others = (each.first(end) for each, end in zip(both, ends, strict=True))
            kept = keep_at(own, others[0], self._anchor) if self._anchor else keep(own, self._metric)
            self.at_rungs.append(kept.value)

    def _ends(self, reports: Reports) -> list[int]:
        """For each rung reached, how many of the values there were when the first came at or after it."""
        steps = reports.steps if reports.steps and not self._pruning.counts_reports else reports.numbering()
        has_gaps = bool(self._metric.step) and not self._pruning.counts_reports  # a value before the first step
        if has_gaps and not reports.steps:
            return []
        ends: list[int] = []
        rungs = [*self._pruning.rungs, math.nan]
        for end, (step, place) in enumerate(zip(steps, reports.numbering(), strict=True), 1):
            while rungs[len(ends)] <= (step if step == step or has_gaps else place):
                ends.append(end)
        return ends


class Pruner:
    def __init__(self, run: RunDir, plan: Plan, pruning: Pruning) -> None:
        self._run, self._pruning, self._stage = run, pruning, plan.stages[pruning.stage]
        self._metric = metric_named(self._stage, pruning.metric)
        self._curves: dict[str, dict[str, Curve]] = {}  # by point and job
        optuna = load_optuna()
        halving = optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=pruning.factor)
        self._study = optuna.create_study(sampler=optuna.samplers.RandomSampler(), pruner=halving)
        self._told: dict[str, Any] = {}  # Optuna's trials, by point
        self.results = read_rung_results(run, pruning)
        for point, results in self.results.items():
            for rung, result in enumerate(results):
                self._is_behind(point, rung, result)

    def judge(self, trial: Trial, outcomes: Mapping[str, Outcome]) -> str | None:
        """Take in what a point's jobs have written. Returns why it is to be pruned, if it is."""
        results, has_ended = self.results.setdefault(trial.id, []), trial.has_ended(outcomes)
        values = self._values(trial, outcomes)
        while (rung := len(results)) < len(values) and not (results and results[-1].pruned):
            result = RungResult(self._pruning.rungs[rung], values[rung], pruned=False)
            results.append(result._replace(pruned=self._is_behind(trial.id, rung, result) and not has_ended))
            self._save(trial.id, results[-1])
        if has_ended:
            self._curves.pop(trial.id, None)
        if not results or not results[-1].pruned:
            return None
        last = results[-1]
        rank = "" if math.isnan(last.value) else f", not in the best 1/{self._pruning.factor}"
        return f"its point had {self._pruning.metric} {last.value:.6g} at step {last.step}{rank}"

    def _values(self, trial: Trial, outcomes: Mapping[str, Outcome]) -> list[float]:
        """At each rung, the mean over the seeds that are under way or done, once all of those have reached it.

        Only the first dataset counts: which others have started is chance, and their numbers do not compare.
        """
        curves, found = self._curves.setdefault(trial.id, {}), []
        jobs = [job for job in trial.jobs if job.stage == self._pruning.stage]
        for job in jobs:
            outcome = outcomes.get(job.name)
            if job.dataset == jobs[0].dataset and outcome and outcome.state in (State.RUNNING, State.SUCCEEDED):
                attempt = self._run.job(job.name).attempt(outcome.attempts)
                if job.name not in curves or curves[job.name].attempt != attempt:
                    folders = self._run.folders_of(job)
                    curves[job.name] = Curve(self._stage, attempt, folders, self._metric, self._pruning)
                curves[job.name].catch_up()
                found.append(curves[job.name].at_rungs)
        return [mean(values) for values in zip(*found, strict=False)]

    def _is_behind(self, point: str, rung: int, result: RungResult) -> bool:
        """Report a result to Optuna. Its rungs are the powers of the factor, whatever steps they stand for here."""
        if point not in self._told:
            self._told[point] = self._study.ask()
        self._told[point].report(result.loss(self._pruning), self._pruning.factor**rung)
        return bool(self._told[point].should_prune())

    def _save(self, point: str, result: RungResult) -> None:
        record = {"format": FORMAT_VERSION, "point": point, "metric": _metric_id(self._pruning), **result._asdict()}
        with open(self._run.rungs, "a", encoding="ascii") as file:
            file.write("\n" + json.dumps(record))  # the break comes first, so that it also ends a line cut short


def read_rung_results(run: RunDir, pruning: Pruning) -> dict[str, list[RungResult]]:
    """By `Trial.id`, from the first rung on. Those that a resume's new metric or rungs have outdated are left out."""
    results: dict[str, list[RungResult]] = {}
    for line in run.rungs.read_bytes().splitlines() if run.rungs.exists() else ():
        with suppress(ValueError):  # a line that a kill cut short
            record = json.loads(line)
            own = results.setdefault(record["point"], [])
            if record["metric"] == _metric_id(pruning) and [record["step"]] == pruning.rungs[len(own) : len(own) + 1]:
                own.append(RungResult(record["step"], record["value"], record["pruned"]))
    return results


def _metric_id(pruning: Pruning) -> str:
    return f"{'max' if pruning.maximize else 'min'} {pruning.stage}.{pruning.metric}"
