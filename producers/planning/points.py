"""From `grid`, `zip`, `seeds`, `datasets` and `exclude` to the jobs of a run."""

from __future__ import annotations

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from labq.model.commands import BUILT_IN
from labq.model.spec import ALL, Job, Plan
from labq.model.sweep import Sweep, fingerprint
from labq.model.values import Value
from producers.config.document import Document, Key, clip, suggest
from producers.config.schema import Grid
from producers.planning.project import Project

MAX_JOBS = 1_000_000


def check_parameters(document: Document, config: Grid) -> None:
    """Refuse names that would be ambiguous, and values that would run twice."""
    has_command = any(stage.command for stage in (config, *config.stages.values()))
    reserved = {*BUILT_IN, *(f"{stage}.out" for stage in config.stages)}
    # A function has no placeholders, so its fixed arguments may have any name that is free.
    has_datasets = config.datasets or any(stage.datasets for stage in config.stages.values())
    taken = {name for name, given in (("seed", config.seeds), ("dataset", has_datasets)) if given}
    seen: dict[str, str] = {}
    for section, names in config.parameters().items():
        is_free = section == ("params",) and not has_command
        for name in names:
            if name in (taken if is_free else reserved):
                remedy = f"Use the `{name}s` key." if name in ("seed", "dataset") else "Rename the parameter."
                raise document.error([*section, name], f"{{{name}}} is a built-in placeholder. {remedy}")
            if not is_free and not re.fullmatch(r"[^\s=:{}]+", name):
                message = "a parameter's name holds no space, brace, `=` or `:`. Write `name: value`, with a space."
                raise document.error([*section, name], message)
            if seen.get(name, "grid") != "grid" or (name in seen and section[0] != "grid"):
                raise document.error([*section, name], f"this parameter is in `{seen[name]}` too. Keep one.")
            seen[name] = ".".join(step for step in section if isinstance(step, str))
    for name, values in config.zip.items():
        first, count = next((other, len(column)) for other, column in config.zip.items())
        if len(values) != count:
            message = f"has {len(values)} values and `{clip(first)}` has {count}. Zipped lists must be equally long."
            raise document.error(["zip", name], message)
    for key, grid in config.grids().items():
        for name, values in grid.items():
            check_distinct(document, [*key, name], values)
    rows = list(zip(*config.zip.values(), strict=True))
    check_distinct(document, ["zip"], [Value([v.text for v in row], [v.data for v in row]) for row in rows])
    check_distinct(document, ["seeds"], config.seeds)
    check_distinct(document, ["datasets"], config.datasets)
    for name, stage in config.stages.items():
        check_distinct(document, ["stages", name, "datasets"], stage.datasets or [])


def check_batch_sizes(document: Document, config: Grid, plan: Plan, jobs: Iterable[Job]) -> None:
    """Refuse what a Trainer would refuse in every such job, where the config gives both numbers."""
    section = next((key for key, names in config.parameters().items() if "batch_size" in names), None)
    trainers = {name: stage.resources for name, stage in plan.stages.items() if stage.is_trainer}
    worlds = {name: each.ranks * each.nodes for name, each in trainers.items() if each.ranks and each.ranks != ALL}
    if not section or not worlds:
        return
    for job in jobs:
        size, ranks = (value := plan.params_of(job).get("batch_size")) and value.data, worlds.get(job.stage, 1)
        if isinstance(size, int) and size % ranks:
            message = f"a Trainer divides its batch among the ranks, and {size} is no multiple of {ranks}."
            raise document.error([*section, "batch_size"], f"{message} Change it, or `ddp.ranks`.")


def check_distinct(document: Document, key: Key, values: Iterable[Value]) -> None:
    seen = set()
    for value in values:
        if (mark := fingerprint(value)) in seen:
            raise document.error(key, f"`{clip(value)}` is listed twice, so its jobs would be too. Remove one.")
        seen.add(mark)


def check_count(document: Document, key: Key, count: int) -> None:
    if count > MAX_JOBS:
        spelt = f"{count:,}" if count < 10**100 else f"over 10^{int(math.log10(count))}"
        raise document.error(
            key, f"this makes {spelt} jobs, and a run may have {MAX_JOBS:,}. Sweep fewer values, or split the run."
        )


def expand(project: Project, config: Grid, plan: Plan, datasets: Mapping[str, Sequence[Value]]) -> list[Job]:
    """Every job in config order: grid by grid, and in each the first parameter changes slowest."""
    zipped: list[Any] = [tuple(zip(config.zip, row, strict=True)) for row in zip(*config.zip.values(), strict=True)]
    is_zip_first = [name for name in project.document.names() if name in ("grid", "zip")][:1] == ["zip"]
    products = []
    for grid in config.grids().values():
        axes = [[((name, value),) for value in values] for name, values in grid.items()]
        if zipped:
            axes.insert(0 if is_zip_first else len(axes), zipped)
        products.append(axes)
    per_point = sum(len(datasets[stage]) or 1 for stage in plan.stages) * (len(config.seeds) or 1)
    key = ["grid" if config.grid else "zip" if config.zip else "seeds"]
    check_count(project.document, key, sum(math.prod(map(len, axes)) for axes in products) * per_point)
    exclusions = _Exclusions(project, config, datasets)
    sweep = Sweep(plan, datasets, config.seeds)
    jobs: list[Job] = []
    points = (dict(itertools.chain.from_iterable(choice)) for axes in products for choice in itertools.product(*axes))
    for point in _distinct(points) if len(products) > 1 else points:
        jobs += exclusions.kept(sweep.jobs(point)) if config.exclude else sweep.jobs(point)
    if not jobs:
        raise project.document.error(["exclude"], "this excludes every job. Remove a rule.")
    return jobs


def _distinct(points: Iterable[dict[str, Value]]) -> Iterator[dict[str, Value]]:
    """A point that several grids have runs once, whatever the order of its parameters."""
    marks: dict[int, str] = {}  # by id(), as points share their values with the config
    seen = set()
    for point in points:
        marks.update({id(value): fingerprint(value) for value in point.values() if id(value) not in marks})
        mark = tuple(part for name in sorted(point) for part in (name, marks[id(point[name])]))
        if mark not in seen:
            seen.add(mark)
            yield point


class _Exclusions:
    """The rules of `exclude`, indexed so that a job costs one look-up for each name that they use.

    A set of rules is an int with a bit for each. Values are known by their id(), as jobs share them with the config.
    """

    def __init__(self, project: Project, config: Grid, datasets: Mapping[str, Sequence[Value]]) -> None:
        self._fixed = config.params
        self._all = (1 << len(config.exclude)) - 1
        self._naming: dict[str, int] = defaultdict(int)  # the rules that name a parameter
        self._meaning: dict[tuple[str, int], int] = defaultdict(int)  # those that mean a certain value of it
        every_dataset = {id(value): value for values in datasets.values() for value in values}
        columns = {"seed": config.seeds, "dataset": list(every_dataset.values())}
        for grid in config.grid:
            for name, values in grid.items():
                columns.setdefault(name, []).extend(values)
        columns |= config.zip | {name: [value] for name, value in config.params.items()}
        columns = {name: values for name, values in columns.items() if values}
        for index, rule in enumerate(config.exclude):
            key: Key = ["exclude", index] if project.document.find(["exclude", index]) else ["exclude"]
            if not rule:
                raise project.document.error(key, "an empty rule would exclude every job. Name a parameter in it.")
            for name, wanted in rule.items():
                if name not in columns:
                    raise project.document.error([*key, name], f"no such parameter. {suggest(name, columns)}")
                # Matching nothing is no error, since --set may have narrowed the grid.
                if not (matches := _matching(wanted, columns[name])):
                    project.note([*key, name], f"no job has the value `{clip(wanted)}`, so this excludes nothing.")
                self._naming[name] |= 1 << index
                for value in matches:
                    self._meaning[name, id(value)] |= 1 << index

    def kept(self, jobs: list[Job]) -> Iterator[Job]:
        """Those of a point's jobs that no rule excludes, and that wait for no excluded job."""
        gone: set[str] = set()
        for job in jobs:
            values = {"seed": job.seed, "dataset": job.dataset, **job.point, **self._fixed}
            fitting = self._all
            for name, rules in self._naming.items():
                fitting &= ~rules | self._meaning.get((name, id(values.get(name))), 0)
            if fitting or job.after in gone:
                gone.add(job.name)
            else:
                yield job


def _matching(wanted: Value, values: Sequence[Value]) -> list[Value]:
    """The values that a rule means: spelt alike, else equal (0.01 and 1e-2), else any of a list."""
    found = [value for value in values if value == wanted]
    found = found or [value for value in values if value.text == wanted.text or is_equal(value.data, wanted.data)]
    if found or not isinstance(wanted.data, list):
        return found
    return [value for item in map(Value, wanted.text, wanted.data) for value in _matching(item, values)]


def is_equal(first: Any, second: Any) -> bool:
    """As Python compares them, except that `true` is not 1."""
    return bool(first == second) and isinstance(first, bool) == isinstance(second, bool)
