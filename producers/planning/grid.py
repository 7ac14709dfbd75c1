"""From a grid config, a command or a function to a `Submission`. Nothing is created, and no user code is imported."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from labq.commands import escape
from labq.spec import Job
from producers.config import Document, load, validate
from producers.config.common import Project, run_name
from producers.config.files import check_stage
from producers.config.points import check_parameters, expand
from producers.config.schema import Grid
from producers.config.stages import Stages
from producers.planning.dept import is_dept, plan_dept
from producers.planning.search import check_optuna, first_jobs, plan_search
from producers.planning.wandb import is_wandb, plan_wandb
from producers.submission import Submission


def plan_grid(
    config: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = (), *, check_files: bool = True
) -> Submission:
    """Plan the config in a file, or one given from Python, after overrides of the form `dotted.key=value`.

    Without `check_files`, scripts and modules need not exist any more, as when a run resumes from its frozen source.
    """
    return plan_document(load(config, overrides, is_stored=not check_files), check_files=check_files)


def plan_train(
    config: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = (), *, check_files: bool = True
) -> Submission:
    """As `plan_grid`, but a job is a group even when it has one rank."""
    return plan_document(load(config, overrides, is_stored=not check_files), check_files=check_files, kind="train")


def plan_command(
    argv: Sequence[str], *, name: str | None = None, settings: Mapping[str, Any], overrides: Sequence[str] = ()
) -> Submission:
    """Plan one job. `{out}` and `{source}` are filled in, and other braces are literal."""
    scripts = (argument for argument in argv if argument.endswith((".py", ".sh")) and " " not in argument)
    default = PurePath(next(scripts, argv[0] if argv else "")).stem
    command = [escape(argument, keep=("out", "source")) for argument in argv]
    return _plan_one({"command": command}, name, default, settings, overrides)


def plan_function(
    function: str,
    kwargs: Mapping[str, Any],
    *,
    name: str | None = None,
    settings: Mapping[str, Any],
    overrides: Sequence[str] = (),
) -> Submission:
    """Plan one call. A keyword argument is a `Value` or plain data, and may have any name."""
    default = function.replace(":", ".").rpartition(".")[2]
    return _plan_one({"function": function, "params": kwargs}, name, default, settings, overrides)


def _plan_one(
    work: dict[str, Any], name: str | None, default: str, settings: Mapping[str, Any], overrides: Sequence[str]
) -> Submission:
    return plan_grid({**settings, "name": name or settings.get("name") or run_name(default), **work}, overrides)


def plan_document(document: Document, *, check_files: bool = True, kind: str = "grid") -> Submission:
    """Plan a grid config that is already loaded."""
    if is_dept(document):
        return plan_dept(document, check_files=check_files)
    if is_wandb(document):
        return plan_wandb(document, check_files=check_files)
    config = validate(document, Grid)
    check_parameters(document, config)
    project = Project(document, config, check_files=check_files)
    stages = Stages(project, config, is_training=kind == "train")
    plan = project.plan(stages.planned, kind=kind, params=config.params, goal=stages.goal(), harmonic=stages.harmonic())
    plan = replace(plan, search=plan_search(project, config, stages, plan))
    check_optuna(project, plan.search, ["search"])
    if plan.search and plan.search.space:
        jobs = first_jobs(project, plan, ["search", "points"])
    else:
        jobs = expand(project, config, plan, stages.datasets)
    if check_files:
        by_stage: dict[str, list[Job]] = {}
        for job in jobs:
            by_stage.setdefault(job.stage, []).append(job)
        for name, own in by_stage.items():
            check_stage(project, plan, own, stages.key(name))
    return project.submission(plan, jobs)
