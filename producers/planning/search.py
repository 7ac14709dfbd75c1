"""Planning a search: its checks, its first points, and the points that a resume keeps."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from labq.errors import BadInput
from labq.model.search import Pruning, Search
from labq.model.spec import Goal, Job, Plan
from labq.model.sweep import Sweep
from labq.model.text import counted
from producers.config.document import Key, clip
from producers.config.schema import Grid
from producers.config.search import PruneKeys
from producers.planning.points import check_count
from producers.planning.project import Project
from producers.planning.stages import Stages
from producers.submission import Submission
from results.search.library import REMEDY, has_optuna
from results.search.sampling import RANDOM_START, first_points
from results.search.space import Point, Space
from results.search.trials import trials_of
from results.view import RunView

LAST_STEP = 2**40


def plan_search(project: Project, config: Grid, stages: Stages, plan: Plan) -> Search | None:
    if (keys := config.search) is None:
        return None
    error = project.document.error
    method = keys.method or ("tpe" if keys.space else "grid")
    if method == "grid" and keys.space:
        raise error(["search", "space"], "`method: grid` draws nothing. List values in `grid`, or use `random`.")
    if method == "grid" and keys.points:
        raise error(["search", "points"], "a grid has the points that it lists. Remove this, or add `search.space`.")
    if method != "grid" and not keys.space:
        raise error(["search", "space"], "there is nothing to draw from. Add it, as in {lr: {log: [1e-5, 1e-1]}}.")
    for name in ("grid", "zip", "exclude") if keys.space else ():
        if getattr(config, name):
            raise error([name], "this does not go with `search.space`. List the values to try there.")
    for name, what, is_used in (("method", "TPE", method == "tpe"), ("target", "a target", keys.target is not None)):
        if is_used and not plan.goal:
            raise error(["search", name], f"{what} needs a goal. Add `maximize` or `minimize`, with a metric's name.")
    prune = _pruning(project, stages, plan, keys.prune) if keys.prune and keys.prune.method != "none" else None
    if keys.space and not keys.points:
        project.fault(["search", "points"], "a search needs a cap. Add one, as in --set search.points=50.")
    points = keys.points or (RANDOM_START if keys.space else 0)
    return Search(method, points, keys.seed, keys.space, stages.datasets, config.seeds, prune, keys.target)


def _pruning(project: Project, stages: Stages, plan: Plan, keys: PruneKeys) -> Pruning:
    key, error = ["search", "prune"], project.document.error
    if plan.goal is None:
        raise error(key, "pruning needs a goal. Add `maximize` or `minimize`, with a metric's name.")
    goal: Goal = stages.goal(keys, key) or plan.goal
    own = "Name another curve to prune by, as in `prune: {minimize: loss}`"
    if goal.metric in plan.harmonic:
        raise error(key, f"`{clip(goal.metric)}` is computed at the end, and has no curve. {own}.")
    stage, _, name = goal.metric.partition(".")
    if stage not in plan.stages or not name:
        stage, name = list(plan.stages)[-1], goal.metric
    for each in plan.stages.values():
        for metric in each.metrics:
            if goal.metric in (metric.name, f"{each.name}.{metric.name}"):
                stage, name = each.name, metric.name
    return Pruning(stage, name, goal.maximize, rungs_from(keys.min_step, keys.factor), keys.factor)


def rungs_from(first: int, factor: float) -> list[int]:
    steps = (int(first * factor**power) for power in range(100))
    return list(dict.fromkeys(itertools.takewhile(lambda step: step < LAST_STEP, steps)))


def check_optuna(project: Project, search: Search | None, key: Key) -> None:
    if search and (search.space or search.prune) and not has_optuna():
        raise project.document.error(key, f"sampling and pruning need Optuna, which is not installed. {REMEDY}.")


def first_jobs(project: Project, plan: Plan, cap: Key) -> list[Job]:
    """Those of the points that can be drawn before any result. `cap` is the key that says how many there may be."""
    search = plan.search
    assert search
    check_count(project.document, cap, search.points * len(_jobs_of(plan, [{}])))
    points = first_points(search)
    if len(points) < (min(search.points, RANDOM_START) if search.grows else search.points):
        project.note(cap, f"the space has only {counted(len(points), 'point')}. Each runs once.")
    elif len(points) < search.points:
        project.notes.append(
            f"TPE draws its points as results come in. Only the first {len(points)} are planned ahead."
        )
    return _jobs_of(plan, points)


def carry_over(view: RunView, submission: Submission) -> Submission:
    """Give a resumed search the points that its run has, in place of those that a new run would start with."""
    search, before = submission.plan.search, view.plan.search
    if not search or not search.space:
        return submission
    trials = trials_of(view.jobs)
    if names := {name for trial in trials for name in trial.point.keys() ^ search.space.keys()}:
        changed = ", ".join(f"`{clip(name)}`" for name in sorted(names))
        raise BadInput(
            f"A resume cannot add a parameter to a search or take one out ({changed}), or its table would mix two "
            "experiments. Undo that, or leave out --resume to start a new run."
        )
    space, is_same = Space(search.space), before and (before.method, before.seed) == (search.method, search.seed)
    begun = {trial.id for trial in trials if trial.has_started(view.outcomes)}
    # Of the points that have cost nothing yet, those stay that the new config could have drawn.
    fitting = (trial.id for trial in trials if trial.id not in begun and is_same and space.drawn(trial.point))
    kept = begun | set(itertools.islice(fitting, max(0, search.points - len(begun))))
    points = [{name: trial.point[name] for name in search.space} for trial in trials if trial.id in kept]
    return replace(submission, jobs=_jobs_of(submission.plan, first_points(search, points)))


def _jobs_of(plan: Plan, points: Sequence[Point]) -> list[Job]:
    assert plan.search
    sweep = Sweep(plan, plan.search.datasets, plan.search.seeds)
    return [job for point in points for job in sweep.jobs(point)]
