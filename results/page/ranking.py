"""A run's points, in the order of `Summary.ranked`."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from labq.model.outcome import Outcome
from labq.model.spec import Job, Plan
from labq.model.states import State
from labq.model.text import shorten
from labq.model.values import Value
from results.analysis.aggregate import AVERAGE, Cell, Point, summarize
from results.analysis.display import NumberStyle, main_metrics, split_summary
from results.counts import count_states
from results.page.labels import told_apart

MAX_METRICS = 20

_STYLED = 1000  # the points that decide how many decimals a metric has
_SORTED_INFINITY = 1e308  # JSON has no infinity. assets/model.js knows this stand-in


@dataclass(frozen=True)
class Entry:
    point: Point
    rank: int | None  # None without a number for the goal
    cell: Cell | None  # of the ranking's metric
    is_complete: bool

    @property
    def id(self) -> str:
        """It stays while ranks change, and a search adds points."""
        return self.point.jobs[0].name


class Figure(NamedTuple):
    """A number as a table shows it."""

    key: float | None  # what it sorts by
    text: str
    aside: str = ""


class Ranking:
    """`metric` is the goal or, in a run that has none, its first metric."""

    def __init__(self, plan: Plan, jobs: Sequence[Job], outcomes: Mapping[str, Outcome]) -> None:
        self.plan, self.outcomes = plan, outcomes
        self.summary = summary = summarize(plan, jobs, outcomes)
        self.goal, labels = summary.goal, main_metrics(summary)
        self.metric = self.goal.metric if self.goal else next(iter(labels), "")
        self.labels = sorted(labels, key=lambda label: label != self.metric)[:MAX_METRICS]
        self.varied, self.shared = split_summary(summary)
        self.entries = []
        for rank, point in enumerate(summary.ranked(), 1):
            cell = point.cell(self.metric)
            is_ranked = self.goal and cell and cell.number is not None
            self.entries.append(Entry(point, rank if is_ranked else None, cell, point.is_complete(self.metric)))

    @property
    def best(self) -> Entry | None:
        return self.entries[0] if len(self.entries) > 1 and self.entries[0].rank else None

    @cached_property
    def styles(self) -> dict[str, NumberStyle]:
        rows = [row for entry in self.entries[:_STYLED] for row in entry.point.rows]
        return {label: NumberStyle(row.cells.get(label) for row in rows) for label in self.labels}

    def name(self, entry: Entry, limit: int = 90) -> str:
        def label(name: str) -> str:
            others = (str(each.point.params.get(name, "")) for each in self.entries[:_STYLED])
            return told_apart([text := str(entry.point.params[name]), *others])[text]

        return shorten(", ".join(f"{name}={label(name)}" for name in self.varied if name in entry.point.params), limit)

    def states(self, entry: Entry) -> Counter[State]:
        return count_states(entry.point.jobs, self.outcomes)

    def figure(self, label: str, cell: Cell | None) -> Figure:
        if cell is None or cell.mean is None:
            return Figure(None, "\u2013" if cell else "")
        return self.spelt(label, cell.mean, cell.std)

    def spelt(self, label: str, number: float, std: float | None = None) -> Figure:
        if math.isnan(number):
            return Figure(None, "NaN")
        text, *spread = self.styles[label].spell(number, std)
        return Figure(max(-_SORTED_INFINITY, min(_SORTED_INFINITY, number)), text, f"± {spread[0]}" if spread else "")

    @property
    def is_averaged(self) -> bool:
        return bool(self.entries) and self.entries[0].point.rows[-1].dataset is AVERAGE


def spell(value: Value | None, limit: int = 60) -> str:
    return "" if value is None else shorten(str(value), limit)
