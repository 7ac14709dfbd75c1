"""What is said of a run's best point, in the terminal, the mail, the page and best.yaml.

`ranked` is always the summary's `contenders`, which a caller sorts once.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from labq.model.spec import Plan
from labq.model.text import counted
from labq.model.values import Value
from results.analysis.aggregate import Cell, Score, Summary, as_loss
from results.analysis.statistics import difference


def spell_score(metric: str, cell: Cell, params: Mapping[str, Value]) -> str:
    """As `val 90.13 ± 0.4 with lr=1e-3`."""
    number = "has no number" if cell.mean is None else f"{cell.mean:.6g}"
    spread = "" if cell.std is None else f" ± {cell.std:.2g}"
    values = ", ".join(f"{name}={value}" for name, value in params.items())
    return f"{metric} {number}{spread}" + (f" with {values}" if values else "")


def headline(plan: Plan, score: Score) -> str:
    assert plan.goal
    return spell_score(plan.goal.metric, score.cell, score.point.jobs[0].point)


def better_incomplete(summary: Summary, ranked: Sequence[Score]) -> Score | None:
    """The best of the incomplete points, if it is ahead of all the complete ones."""
    if not ranked or not (goal := summary.goal):
        return None
    cells = ((point, point.cell(goal.metric)) for point in summary.points if not point.is_complete(goal.metric))
    scores = (Score(point, cell.number, cell) for point, cell in cells if cell and cell.number is not None)
    rival = min(scores, key=lambda score: as_loss(goal, score.mean), default=None)
    return rival if rival and as_loss(goal, rival.mean) < as_loss(goal, ranked[0].mean) else None


def outdone_remark(plan: Plan, summary: Summary, ranked: Sequence[Score]) -> str | None:
    if not (rival := better_incomplete(summary, ranked)):
        return None
    row, cell = rival.point.rows[-1], rival.cell
    done, planned = (cell.n, cell.n_planned) if cell.n < cell.n_planned else (row.n, row.n_planned)
    return spell_outdone(headline(plan, rival), done, planned)


def spell_outdone(rival: str, done: int, planned: int) -> str:
    return f"An incomplete point is better so far: {rival}, with {done:,} of {counted(planned, 'job')} done."


def noise_remark(plan: Plan, ranked: Sequence[Score]) -> str | None:
    """What to say if the best two points cannot be told apart."""
    if len(ranked) < 2:
        return None
    first, second = ranked[:2]
    result = difference(first.cell, second.cell)
    if result.n == 1:
        return "With one seed, noise cannot be told from a real lead. Add `seeds`."
    if result.is_significant or result.n == 0:
        return None
    if result.p is not None:
        test = f"Welch's test gives p = {result.p:.2g}"
    else:
        test = "they tie" if result.difference == 0 else str(result.untested)
    return f"With {result.n} seeds the best two cannot be told apart: {test}. The second has {headline(plan, second)}"
