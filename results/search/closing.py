"""The end of a search: its best point, as lines for the terminal and the mail."""

from __future__ import annotations

import json
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace

from labq.model.commands import placeholders, render_argv, shown_env
from labq.model.paths import Places
from labq.model.spec import Job
from labq.model.states import State
from labq.model.text import counted
from results.analysis.aggregate import Summary, as_loss
from results.best import headline, noise_remark, outdone_remark
from results.view import RunView


def closing_lines(view: RunView, summary: Summary, command_prefix: Callable[[Places], list[str]]) -> list[str]:
    plan = view.plan
    assert plan.search
    points, ranked, lines = summary.points, summary.contenders(), []
    pruned = sum(any(view.outcome(job).state is State.PRUNED for job in point.jobs) for point in points)
    count = counted(len(points), "point") + (f", {pruned:,} pruned" if pruned else "")
    target = plan.search.target
    was_cancelled = view.progress.cancelled if view.progress else view.counts()[State.CANCELLED]
    if ranked and target is not None and as_loss(plan.goal, ranked[0].mean) <= as_loss(plan.goal, target):
        lines.append(f"The target of {target:g} was reached.")
    elif len(points) < plan.search.points and not was_cancelled:
        lines.append(f"The space is used up: it has {len(points):,} of the {plan.search.points:,} points asked for.")
    if not plan.goal:
        return lines
    if not ranked:
        return [*lines, f"No best point: of {count}, none ran to its end and gave a number."]
    lines.append(f"Best of {count}: {headline(plan, ranked[0])}")
    lines += [f"  {command}" for command in _commands(view, ranked[0].point.jobs, command_prefix)]
    lines.append(f"To run it again in full: labq {plan.kind} {shlex.quote(str(view.run.best))}")
    return [*lines, *filter(None, [outdone_remark(plan, summary, ranked), noise_remark(plan, ranked)])]


def _commands(view: RunView, jobs: Sequence[Job], prefix: Callable[[Places], list[str]]) -> list[str]:
    """One for each stage, to paste in the project's folder. They write to `best/`, not over the run's own outputs."""
    plan, commands = view.plan, {}
    folders = {name: f"best/{name}" if len(plan.stages) > 1 else "best" for name in plan.stages}
    for job in jobs:
        if job.stage in commands:
            continue
        stage, out = plan.stages[job.stage], folders[job.stage]
        places = replace(view.run.places_of(plan, job), out=out, upstream_out=folders)
        variables = "".join(f"{name}={shlex.quote(text)} " for name, text in shown_env(plan.work(job), places).items())
        if stage.command:
            command = variables + shlex.join([*prefix(places), *render_argv(plan.work(job), places)])
            has_out = any("out" in placeholders(argument) for argument in stage.command)
            commands[job.stage] = f"mkdir -p {out} && {command}" if has_out else command
        elif stage.function and not stage.is_trainer:
            keywords = (f"{name}={json.dumps(data)}" for name, data in plan.work(job).data().items())
            commands[job.stage] = variables + shlex.join(["labq", "call", stage.function, *keywords])
    return list(commands.values())
