"""One series of all a run's jobs, as a long table."""

from __future__ import annotations

from typing import Any

from results.analysis.query import unknown
from results.series import series_names, series_of
from results.tables.stored import Table, param_columns
from results.view import RunView


def series_table(view: RunView, name: str) -> Table:
    """A row for each job and step, in the plan's order. `<stage>.<name>` keeps to one stage."""
    plan = view.plan
    titles = param_columns(plan, view.jobs, {"job", "stage", "dataset", "seed", "step", "value"})
    header = ["job", "stage", *titles.values(), "dataset", "seed", "step", "value"]
    rows: list[dict[str, Any]] = []
    known: dict[str, None] = {}
    is_known = False
    for job in view.jobs:
        own = series_names(view, job)
        known |= dict.fromkeys(own)
        if (meant := name if name in own else name.removeprefix(f"{job.stage}.")) not in own:
            continue
        is_known = True
        if series := series_of(view, job, meant):
            facts: dict[str, Any] = {"job": job.name, "stage": job.stage, "dataset": job.dataset, "seed": job.seed}
            facts |= {titles[each]: value for each, value in plan.params_of(job).items()}
            steps = (int(step) if step.is_integer() else step for step in series.steps)
            rows += ({**facts, "step": step, "value": value} for step, value in zip(steps, series.values, strict=True))
    if not is_known:
        raise unknown("series {}", name, known)
    return Table(header, rows)
