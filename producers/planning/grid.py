"""From a grid or train config to a `Submission`: a job for each point, stage, dataset and seed."""

from __future__ import annotations

from dataclasses import replace

from labq.model.spec import Job
from producers.config import Document, validate
from producers.config.schema import Grid
from producers.planning.files import check_stage, sample_commands
from producers.planning.interpreter import choose_python
from producers.planning.points import check_batch_sizes, check_parameters, expand
from producers.planning.project import Project
from producers.planning.search import check_optuna, first_jobs, plan_search
from producers.planning.stages import Stages
from producers.submission import Submission


def plan_grid(document: Document, *, kind: str, check_files: bool) -> Submission:
    """`kind` is grid or train. In a train run, a job gets torchrun's variables even when it has one rank."""
    config = validate(document, Grid)
    check_parameters(document, config)
    project = Project(document, config, check_files=check_files)
    stages = Stages(project, config, is_training=kind == "train")
    plan = project.plan(stages.planned)
    plan = replace(plan, kind=kind, params=config.params, goal=stages.goal(), harmonic=stages.harmonic())
    plan = replace(plan, search=plan_search(project, config, stages, plan))
    check_optuna(project, plan.search, ["search"])
    if plan.search and plan.search.space:
        jobs = first_jobs(project, plan, ["search", "points"])
    else:
        jobs = expand(project, config, plan, stages.datasets)
    check_batch_sizes(document, config, plan, jobs)
    if check_files:
        by_stage: dict[str, list[Job]] = {}
        for job in jobs:
            by_stage.setdefault(job.stage, []).append(job)
        commands = (argv for own in by_stage.values() for argv in sample_commands(plan, own, "python"))
        modules = [stage.function for stage in plan.stages.values() if stage.function]
        if any(stage.is_trainer or (stage.function and stage.resources.ranks) for stage in plan.stages.values()):
            modules.append("torch")
        choose_python(project, commands, modules)
        for name, own in by_stage.items():
            check_stage(project, plan, own, stages.key(name))
    return project.submission(plan, jobs)
