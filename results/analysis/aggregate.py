"""From jobs to points: means over seeds, averages over datasets, harmonic means and the ranking."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from labq.model.outcome import UNSTARTED, Outcome
from labq.model.spec import Goal, Job, Plan
from labq.model.states import State
from labq.model.values import Value

AVERAGE = Value.of("average")  # the dataset of a point's average row; compare with `is`


@dataclass(frozen=True)
class Column:
    """One metric of one stage; or, with no stage, a harmonic mean."""

    label: str  # the metric's name, or <stage>.<metric> where several stages have that name
    name: str
    stage: str | None
    is_declared: bool  # the config names it, as against a number that a job merely logged or returned


@dataclass(frozen=True, slots=True)
class Cell:
    mean: float | None
    std: float | None
    n: int  # the jobs that gave a number
    n_planned: int
    by_seed: Mapping[Hashable, float] | None = None  # what `mean` is the mean of; None if it is no mean over seeds

    @property
    def is_complete(self) -> bool:
        return self.mean is not None and self.n == self.n_planned

    @property
    def number(self) -> float | None:
        """The mean if it can be compared, which NaN cannot."""
        return None if self.mean is None or math.isnan(self.mean) else self.mean


@dataclass(frozen=True, slots=True)
class Row:
    """One point on one dataset. It has no cell for a stage that does not run on that dataset."""

    dataset: Value | None
    cells: dict[str, Cell]  # by Column.label
    n: int  # the seeds whose every job succeeded
    n_planned: int


@dataclass(frozen=True, slots=True)
class Point:
    params: dict[str, Value]  # swept, then fixed
    rows: list[Row]  # the last one decides the ranking: the average, if there are several datasets
    jobs: list[Job]

    def cell(self, label: str) -> Cell | None:
        """Over all its datasets."""
        return self.rows[-1].cells.get(label)

    def jobs_of(self, row: Row) -> list[Job]:
        return [job for job in self.jobs if row.dataset is AVERAGE or identity(job.dataset) == identity(row.dataset)]

    def is_complete(self, label: str) -> bool:
        row, cell = self.rows[-1], self.cell(label)
        return row.n == row.n_planned and cell is not None and cell.is_complete


class Score(NamedTuple):
    """A point with its value of the goal."""

    point: Point
    mean: float
    cell: Cell


@dataclass(frozen=True)
class Summary:
    columns: list[Column]
    points: list[Point]  # in the config's order
    goal: Goal | None  # its metric is a Column.label

    def ranked(self) -> list[Point]:
        """Best first: complete points, incomplete ones, those with no number yet, and NaN."""
        goal = self.goal
        if goal is None:
            return self.points

        def rank(point: Point) -> tuple[int, float]:
            cell = point.cell(goal.metric)
            if cell is None or cell.mean is None:
                return 2, 0.0
            if math.isnan(cell.mean):
                return 3, 0.0
            return 0 if point.is_complete(goal.metric) else 1, as_loss(goal, cell.mean)

        return sorted(self.points, key=rank)

    def contenders(self) -> list[Score]:
        """The head of `ranked` that can win a search: points whose every job succeeded, and whose mean is a number."""
        metric = self.goal.metric if self.goal else ""
        cells = ((point, point.cell(metric)) for point in self.ranked() if point.is_complete(metric))
        return [Score(point, cell.number, cell) for point, cell in cells if cell and cell.number is not None]


@dataclass(slots=True)
class _Group:
    """The jobs of one point on one dataset."""

    is_done: dict[Hashable, bool] = field(default_factory=dict)  # by seed
    planned: dict[str, int] = field(default_factory=dict)  # by stage
    numbers: dict[tuple[str | None, str], dict[Hashable, float]] = field(default_factory=dict)  # by metric, then seed


def as_loss(goal: Goal | None, number: float) -> float:
    """A value of the goal, turned so that less is better."""
    return -number if goal and goal.maximize else number


def identity(value: Value | None) -> Hashable:
    """Equal for equal values. The text alone would confuse 1 with "1", and the data alone 1.1 with 1.10."""
    return value and (str(value), repr(value.data))


def point_key(job: Job) -> Hashable:
    return frozenset((name, identity(value)) for name, value in job.point.items())


def metric_columns(plan: Plan, jobs: Sequence[Job], outcomes: Mapping[str, Outcome]) -> list[Column]:
    """Every stage's declared metrics, then the other numbers that jobs gave."""
    declared = {(stage.name, metric.name): True for stage in plan.stages.values() for metric in stage.metrics}
    given: dict[str, dict[str, float]] = {stage: {} for stage in plan.stages}
    for job in jobs:
        given[job.stage].update(outcomes.get(job.name, UNSTARTED).metrics)
    others = {(stage, name): False for stage in given for name in given[stage] if (stage, name) not in declared}
    n_declared, n_others = Counter(name for _, name in declared), Counter(name for _, name in others)
    columns, taken = [], set(plan.harmonic)
    for (stage, name), is_declared in {**declared, **others}.items():
        # A declared metric keeps its name whatever other stages log, so that its column stays put during a run.
        rivals = n_declared[name] + (0 if is_declared else n_others[name])
        label = free_name(name if rivals == 1 else f"{stage}.{name}", stage, taken)
        columns.append(Column(label, name, stage, is_declared))
    return columns


def free_name(name: str, prefix: str, taken: set[str]) -> str:
    """Take `name`, or `<prefix>.<name>` if that is in use."""
    while name in taken:
        name = f"{prefix}.{name}"
    taken.add(name)
    return name


def find_column(columns: Sequence[Column], name: str) -> Column | None:
    """The column that a user means. A name that several stages have means the last one's."""
    exact = (column for column in columns if name in (column.label, f"{column.stage}.{column.name}"))
    return next(exact, None) or next((column for column in reversed(columns) if column.name == name), None)


def summarize(plan: Plan, jobs: Sequence[Job], outcomes: Mapping[str, Outcome]) -> Summary:
    metrics = metric_columns(plan, jobs, outcomes)
    harmonic = {
        name: [column.label if (column := find_column(metrics, part)) else part for part in parts]
        for name, parts in plan.harmonic.items()
    }
    datasets: dict[Hashable, Value | None] = {}
    datasets_of: dict[str | None, dict[Hashable, None]] = defaultdict(dict)
    jobs_of: dict[Hashable, list[Job]] = {}
    groups: dict[Hashable, dict[Hashable, _Group]] = {}
    for job in jobs:
        point = point_key(job)
        dataset = identity(job.dataset)
        datasets[dataset], datasets_of[job.stage][dataset] = job.dataset, None
        if point not in groups:
            jobs_of[point], groups[point] = [], defaultdict(_Group)
        jobs_of[point].append(job)
        _add(groups[point][dataset], job, outcomes.get(job.name, UNSTARTED))

    order = {dataset: index for index, dataset in enumerate(datasets)}
    points = []
    for key, by_dataset in groups.items():
        rows = [
            _row(datasets[dataset], by_dataset[dataset], metrics)
            for dataset in sorted(by_dataset, key=order.__getitem__)
        ]
        if len(datasets) > 1:
            found = {identity(row.dataset): row.cells for row in rows}
            # Over all the datasets of a stage, even one excluded for this point: or points would not compare.
            cells = {
                column.label: average([found.get(each, {}).get(column.label) for each in datasets_of[column.stage]])
                for column in metrics
            }
            rows.append(Row(AVERAGE, cells, sum(row.n for row in rows), sum(row.n_planned for row in rows)))
        for row in rows:
            for name, parts in harmonic.items():
                if all(part in row.cells for part in parts):
                    row.cells[name] = harmonic_cell([row.cells[part] for part in parts])
        points.append(Point(plan.params_of(jobs_of[key][0]), rows, jobs_of[key]))

    columns = [*metrics, *(Column(name, name, None, True) for name in harmonic)]
    columns.sort(key=lambda column: not column.is_declared)
    goal = plan.goal
    if goal and (column := find_column(columns, goal.metric)):
        goal = Goal(column.label, goal.maximize)
    return Summary(columns, points, goal)


def mean(numbers: Sequence[float]) -> float:
    if len(numbers) == 1:
        return numbers[0]
    try:
        # Rounded in the last place, so that the mean of equal numbers is that number.
        return float(f"{math.fsum(numbers) / len(numbers):.15g}")
    except (OverflowError, ValueError):  # a sum past the largest float, or inf - inf
        return sum(number / len(numbers) for number in numbers)


def harmonic_mean(numbers: Sequence[float]) -> float:
    """Zero if one is zero, and NaN if one is negative or NaN."""
    if not all(number >= 0 for number in numbers):
        return math.nan
    if 0 in numbers:
        return 0.0
    inverse = mean([1 / number for number in numbers])
    return float(f"{1 / inverse:.14g}") if inverse else math.inf


def deviation(numbers: Sequence[float]) -> float | None:
    if len(numbers) < 2:
        return None
    if not all(map(math.isfinite, numbers)):
        return math.nan
    offsets = [number - numbers[0] for number in numbers]  # exactly zero for equal numbers
    centre = mean(offsets)
    return float(f"{math.hypot(*(offset - centre for offset in offsets)) / math.sqrt(len(numbers) - 1):.12g}")


def _add(group: _Group, job: Job, outcome: Outcome) -> None:
    seed, has_succeeded = identity(job.seed), outcome.state is State.SUCCEEDED
    group.is_done[seed] = group.is_done.get(seed, True) and has_succeeded
    group.planned[job.stage] = group.planned.get(job.stage, 0) + 1
    if has_succeeded:
        for name, number in outcome.metrics.items():
            group.numbers.setdefault((job.stage, name), {})[seed] = number


def _row(dataset: Value | None, group: _Group, columns: Iterable[Column]) -> Row:
    cells = {}
    for column in columns:
        if column.stage in group.planned:
            by_seed = group.numbers.get((column.stage, column.name), {})
            numbers = list(by_seed.values())
            centre = mean(numbers) if numbers else None
            cells[column.label] = Cell(centre, deviation(numbers), len(numbers), group.planned[column.stage], by_seed)
    return Row(dataset, cells, sum(group.is_done.values()), len(group.is_done))


def average(cells: Sequence[Cell | None]) -> Cell:
    """The mean of the cells' means, if each has one. It has a deviation if they all have the same seeds."""
    present = [cell for cell in cells if cell]
    n, n_planned = sum(cell.n for cell in present), sum(cell.n_planned for cell in present)
    means = [cell.mean for cell in present if cell.mean is not None]
    if not means or len(means) < len(cells):
        return Cell(None, None, n, n_planned)
    seeds = [cell.by_seed or {} for cell in present]
    if not seeds[0] or any(each.keys() != seeds[0].keys() for each in seeds):
        return Cell(mean(means), None, n, n_planned)
    by_seed = {seed: mean([each[seed] for each in seeds]) for seed in seeds[0]}
    return Cell(mean(means), deviation(list(by_seed.values())), n, n_planned, by_seed)


def harmonic_cell(parts: Sequence[Cell]) -> Cell:
    means = [part.mean for part in parts if part.mean is not None]
    weakest = max(parts, key=lambda part: part.n_planned - part.n)
    return Cell(harmonic_mean(means) if len(means) == len(parts) else None, None, weakest.n, weakest.n_planned)
