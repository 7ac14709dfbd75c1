"""The best point of a run, or of each group of its points, with the jobs and files behind it."""

from __future__ import annotations

import glob
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from labq.errors import BadInput
from labq.model.spec import Job
from labq.model.values import Value
from results.analysis.filtering import DATASET, Axis
from results.analysis.pivot import Pivot, pivot
from results.analysis.query import Query
from results.analysis.selection import Candidate
from results.view import RunView

# What counts as a checkpoint where the config has no `checkpoint`.
_USUAL_CHECKPOINTS = ("*.pt", "*.pth", "*.pth.tar*", "*.ckpt", "*.safetensors", "*.keras", "*.h5", "*.joblib")


@dataclass(frozen=True)
class Winner:
    group: dict[str, Value | None]  # what it is the best for
    chosen: Candidate
    outdone_by: Candidate | None
    jobs: list[Job]  # in the run's order, with those that they wait for


def find_winners(view: RunView, query: Query) -> tuple[Pivot, list[Winner]]:
    """One for each row of the query, by its `select` or else the run's goal."""
    if not (metric := query.select or (view.plan.goal and view.plan.goal.metric)):
        raise BadInput("This run has no `maximize` or `minimize`. Say which metric decides, with --select METRIC.")
    select_on = "cell" if DATASET.name in query.rows else "average"
    query = replace(query, metrics=[metric], select=metric, select_on=select_on, average=False)
    table = pivot({view.run.path.name: view}, query)
    axes = table.row_axes
    has_all_datasets = DATASET not in axes and all(each.name != DATASET.name for each in query.where)
    jobs = {job.name: job for job in view.jobs}
    order = {name: index for index, name in enumerate(jobs)}
    winners = []
    for choice in table.selection.choices:
        own = choice.chosen.measurements
        names = {source.job.name for each in own for source in each.sources}
        if has_all_datasets:  # also those of stages that do not give the metric
            names.update(job.name for job in own[0].point.jobs)
        names.update(*[jobs[name].upstream.values() for name in names])
        group = {axis.name: own[0].value(axis) for axis in axes}
        behind = [jobs[name] for name in sorted(names, key=order.__getitem__)]
        winners.append(Winner(group, choice.chosen, choice.outdone_by, behind))
    return table, winners


def chosen_params(candidate: Candidate, axes: Sequence[Axis]) -> dict[str, Value]:
    """Its values on those of the axes that it has."""
    return {axis.name: value for axis in axes if (value := candidate.measurements[0].value(axis))}


def checkpoints_of(view: RunView, job: Job) -> list[Path]:
    """Newest first: what its stage's `checkpoint.file` matches, or else the files that are named like checkpoints."""
    declared = view.plan.stages[job.stage].checkpoint
    patterns = (
        [declared.file, glob.escape(declared.file)] if declared else [f"**/{each}" for each in _USUAL_CHECKPOINTS]
    )
    found = {
        folder / name
        for folder in view.result_folders(job)
        for pattern in patterns
        for name in glob.glob(pattern, root_dir=folder, recursive=True)
    }
    return sorted(filter(Path.exists, found), key=lambda path: (path.stat().st_mtime_ns, path), reverse=True)
