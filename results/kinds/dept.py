"""A DePT run: a grid that also writes a CSV for each point, with DePT's names, rows and columns.

See docs/howto/dept.md.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from labq.errors import BadInput
from labq.model.spec import Job, Plan
from labq.model.states import State
from labq.model.values import Value
from results.analysis.aggregate import harmonic_mean, mean
from results.code.mixing import spell_files
from results.kinds.base import OutsideFolders, RunKind
from results.narrowing import Config
from results.tables.stored import Table
from results.tables.text import TextTable

IMAGENET = "imagenet"

_ORDER = (
    *(IMAGENET, "caltech101", "oxford_pets", "stanford_cars", "oxford_flowers", "food101", "fgvc_aircraft"),
    *("sun397", "dtd", "eurosat", "ucf101", "imagenetv2", "imagenet_sketch", "imagenet_a", "imagenet_r"),
)

_Numbers = dict[str, float | None]  # by column; None where a score is missing


class DeptRun(RunKind):
    @staticmethod
    def outside_folders(plan: Plan) -> OutsideFolders:
        assert plan.dept
        return OutsideFolders(of_jobs=[Path(plan.dept.root)], of_tables=[Path(plan.dept.result)])

    def narrowed(self, config: Config, jobs: Sequence[Job], seeds: Sequence[Value] = ()) -> Config:
        raise BadInput(
            "labq writes no config for a DePT run, since that would share the tuning's `output` folders. Copy yours, "
            "put the values that `labq best` prints in `grid_search`, and change `train.seeds` and `output`."
        )

    def table(self, limit: int = 20) -> TextTable | None:
        """DePT's own tables have no column for a mark, so those with mixed code are named here."""
        table, layout = super().table(limit), self.plan.dept
        if not (table and layout and (mixing := self.view.mixing())):
            return table
        points: dict[Path, list[Job]] = {}
        for job in self.view.jobs:
            points.setdefault(layout.csv(job.variables["point"]), []).append(job)
        names = [path.name for path, jobs in points.items() if mixing.among(jobs)]
        remark = f"Mixed code is not marked in {spell_files(names)}."
        return replace(table, closing=[*table.closing, remark]) if names else table

    def extra_tables(self) -> dict[Path, Table]:
        view, layout = self.view, self.plan.dept
        assert layout
        seeds = list(dict.fromkeys(str(job.seed) for job in view.jobs))
        scores: dict[str, dict[str, _Numbers]] = {}  # by point, then dataset
        for job in view.jobs:
            outcome, metric = view.outcome(job), self.plan.stages[job.stage].metrics[0].name
            row = scores.setdefault(job.variables["point"], {}).setdefault(str(job.dataset), {})
            row[f"{metric}_seed{job.seed}"] = outcome.metrics.get(metric) if outcome.state is State.SUCCEEDED else None
        rows = _base_to_new if layout.mode == "b2n" else _cross_dataset
        return {layout.csv(point): _rounded(rows(_in_order(own), seeds)) for point, own in scores.items()}


def _in_order(scores: dict[str, _Numbers]) -> dict[str, _Numbers]:
    return {**{name: scores[name] for name in _ORDER if name in scores}, **scores}


def _base_to_new(scores: dict[str, _Numbers], seeds: list[str]) -> list[tuple[str, _Numbers]]:
    rows = []
    for dataset, given in scores.items():
        row: _Numbers = {}
        for seed in seeds:
            pair = {column: given[column] for column in (f"base_acc_seed{seed}", f"new_acc_seed{seed}")}
            row |= {**pair, f"H_seed{seed}": _if_complete(harmonic_mean, list(pair.values()))}
        for name in ("base_acc", "new_acc"):
            row[name] = _if_complete(mean, [given[f"{name}_seed{seed}"] for seed in seeds])
        rows.append((dataset, row))
    rows.append(("average", _average(rows)))
    return [(name, {**row, "H": _if_complete(harmonic_mean, [row["base_acc"], row["new_acc"]])}) for name, row in rows]


def _cross_dataset(scores: dict[str, _Numbers], seeds: list[str]) -> list[tuple[str, _Numbers]]:
    source, *others = ((name, {**row, "acc": _if_complete(mean, list(row.values()))}) for name, row in scores.items())
    rows = [source]
    for title, is_variant in (("average_xd", False), ("average_dg", True)):
        if group := [(name, row) for name, row in others if (IMAGENET in name) == is_variant]:
            rows += [*group, (title, _average(group))]
    return rows


def _average(rows: list[tuple[str, _Numbers]]) -> _Numbers:
    return {column: _if_complete(mean, [row[column] for _, row in rows]) for column in rows[0][1]}


def _if_complete(combine: Callable[[list[float]], float], numbers: list[float | None]) -> float | None:
    """None if a number is missing, since these tables have no column that would mark a mean as incomplete."""
    known = [number for number in numbers if number is not None]
    return combine(known) if len(known) == len(numbers) else None


def _rounded(rows: list[tuple[str, _Numbers]]) -> Table:
    cells: list[dict[str, Any]] = [
        {"dataset": name, **{column: number and round(number, 2) for column, number in row.items()}}
        for name, row in rows
    ]
    return Table(list(cells[0]), cells)
