"""What the tables that people read have in common: which metrics and parameters to show, and how many digits."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

from labq.model.values import Value
from results.analysis.aggregate import Cell, Summary, identity

MAX_METRICS = 6


def main_metrics(summary: Summary) -> list[str]:
    """The labels of the declared metrics and the goal, then of other numbers while there is room."""
    goal = summary.goal and summary.goal.metric
    named = [column.label for column in summary.columns if column.is_declared or column.label == goal]
    others = [column.label for column in summary.columns if not column.is_declared and column.label != goal]
    return named + others[: max(0, MAX_METRICS - len(named))]


def split_params(points: Sequence[Mapping[str, Value]]) -> tuple[list[str], dict[str, Value]]:
    """The names of the parameters that differ between points, and the values of those that do not."""
    names = dict.fromkeys(name for point in points for name in point)
    differing = [name for name in names if any(identity(p.get(name)) != identity(points[0].get(name)) for p in points)]
    return differing, {name: points[0][name] for name in names if name not in differing}


def split_summary(summary: Summary) -> tuple[list[str], dict[str, Value]]:
    """`split_params` for a run's points. If it has but one dataset, they share that too."""
    differing, shared = split_params([point.params for point in summary.points])
    if summary.points and len(rows := summary.points[0].rows) == 1 and rows[0].dataset:
        shared["dataset"] = rows[0].dataset
    return differing, shared


class NumberStyle:
    """One number of decimals for all the cells of a metric, so that they line up."""

    def __init__(self, cells: Iterable[Cell | None], digits: int | None = None) -> None:
        numbers = [(cell.mean, cell.std) for cell in cells if cell and cell.mean and math.isfinite(cell.mean)]
        sizes = sorted(abs(mean) for mean, _ in numbers)
        typical = sizes[len(sizes) // 2] if sizes else 0.0
        self.is_fixed = digits is not None
        if digits is not None:
            self.decimals = digits
        elif typical > 1 and all(mean == int(mean) and not std for mean, std in numbers):
            self.decimals = 0
        else:
            self.decimals = 1 if typical >= 1000 else 2 if typical >= 10 else 4

    def spell(self, mean: float, std: float | None = None) -> list[str]:
        """The mean, and the deviation if there is one to show."""
        is_extreme = abs(mean) >= 1e9 or (self.decimals > 0 and 0 < abs(mean) < 10 ** (1 - self.decimals))
        style = ".2e" if is_extreme and not self.is_fixed else f".{self.decimals}f"
        return [format(number, style) for number in ([mean] if std is None or math.isnan(std) else [mean, std])]
