"""For reports: how a search got better over time, and which parameters mattered."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from labq.model.outcome import UNSTARTED, Outcome
from labq.model.search import Dimension
from labq.model.spec import Job, Plan
from labq.model.states import State
from labq.model.sweep import fingerprint
from results.analysis.aggregate import Summary, as_loss
from results.rundir import RunDir
from results.search.library import has_optuna, load_optuna
from results.search.pruning import read_rung_results
from results.search.sampling import Observation, as_trial
from results.search.space import Space
from results.search.trials import Trial, trials_of

MIN_POINTS = 8  # for importances to mean anything


class Progress(NamedTuple):
    """How the search stood when a point ended."""

    elapsed_s: float  # since the run's first job started
    score: float | None  # None for a point that was pruned, failed or gave NaN
    best: float | None  # so far


def progress(summary: Summary, outcomes: Mapping[str, Outcome]) -> list[Progress]:
    """The points that have run and ended, in the order of their ends."""
    scores = {score.point.jobs[0].name: score.mean for score in summary.contenders()}
    began = min((outcome.started for outcome in outcomes.values() if outcome.started), default=0.0)
    ended = []
    for point in summary.points:
        own = [outcomes.get(job.name, UNSTARTED) for job in point.jobs]
        ends = [outcome.started + (outcome.seconds or 0) for outcome in own if outcome.started]
        if ends and all(outcome.state.is_final for outcome in own):
            ended.append((max(ends) - began, scores.get(point.jobs[0].name)))
    series, best = [], None
    for elapsed_s, score in sorted(ended, key=lambda each: each[0]):
        if score is not None and (best is None or as_loss(summary.goal, score) < as_loss(summary.goal, best)):
            best = score
        series.append(Progress(elapsed_s, score, best))
    return series


def importances(run: RunDir, plan: Plan, jobs: Sequence[Job], outcomes: Mapping[str, Outcome]) -> dict[str, float]:
    """Each parameter's share in telling the best quarter of the points from the rest, largest first.

    This is Optuna's PED-ANOVA, on ranks, so that pruned points count. Empty with too few points, or no Optuna.
    """
    trials = trials_of(jobs)
    keyed = _sort_keys(run, plan, trials, outcomes)
    dimensions = plan.search.space if plan.search and plan.search.space else _axes(trials)
    varied = [name for name in dimensions if len({fingerprint(trial.point[name]) for trial, _ in keyed}) > 1]
    ranks = {key: rank for rank, key in enumerate(sorted({key for _, key in keyed}))}
    if len(keyed) < MIN_POINTS or len(ranks) < 2 or not varied or not has_optuna():
        return {}
    optuna, space = load_optuna(), Space({name: replace(dimensions[name], weights=[]) for name in varied})
    observations = (Observation({name: trial.point[name] for name in varied}, ranks[key]) for trial, key in keyed)
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler())
    study.add_trials(told for observation in observations if (told := as_trial(space, observation)))
    if len(study.trials) < MIN_POINTS:
        return {}
    evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.25)
    shares = optuna.importance.get_param_importances(study, evaluator=evaluator)
    return {name: float(share) for name, share in shares.items() if math.isfinite(share)}


def _sort_keys(
    run: RunDir, plan: Plan, trials: Sequence[Trial], outcomes: Mapping[str, Outcome]
) -> list[tuple[Trial, tuple[float, float]]]:
    """Orders the points: first those that ran to their end, then the pruned by how far they came, then NaN."""
    pruning = plan.search.prune if plan.search else None
    results, keys = read_rung_results(run, pruning) if pruning else {}, []
    for trial in trials:
        reach, loss = math.inf, trial.loss(plan, outcomes)
        if pruning and (own := results.get(trial.id)) and State.PRUNED in trial.states(outcomes):
            reach, loss = own[-1].step, own[-1].loss(pruning)
        if loss is not None:
            keys.append((trial, (0.0, 0.0) if math.isnan(loss) else (-reach, loss)))
    return keys


def _axes(trials: Sequence[Trial]) -> dict[str, Dimension]:
    """A grid, as a space: of the parameters that all its points have."""
    names = [name for name in trials[0].point if all(name in trial.point for trial in trials)] if trials else []
    columns = {name: {fingerprint(trial.point[name]): trial.point[name] for trial in trials} for name in names}
    return {name: Dimension("choice", values=list(column.values())) for name, column in columns.items()}
