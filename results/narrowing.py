"""A run's config, narrowed to some of its points: best.yaml, and what `labq best -o` writes."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

from labq.model.spec import Job, Plan
from labq.model.values import Value
from results.analysis.aggregate import identity
from results.yaml_writer import write_yaml

FORMAT_VERSION = 1  # of both files

Config = dict[str, Any]  # dicts and lists of `Value`s


def point_key(point: Mapping[str, Value]) -> Hashable:
    """Equal for points that differ at most in a parameter named `seed`."""
    return frozenset((name, identity(value)) for name, value in point.items() if name != "seed")


def points_of(jobs: Iterable[Job], seeds: Sequence[Value]) -> list[dict[str, Value]]:
    """Each once. New `seeds` take the place of a parameter named `seed`."""
    return [_unseeded(point, seeds) for point in {point_key(job.point): job.point for job in jobs}.values()]


def fixed_params(plan: Plan, seeds: Sequence[Value]) -> dict[str, Value]:
    return _unseeded(plan.params, seeds)


def narrow_grid(plan: Plan, config: Config, jobs: Sequence[Job], seeds: Sequence[Value]) -> Config:
    """One point goes in `params`, and several in a list of grids. `exclude` keeps each from the others' datasets."""
    points, fixed = points_of(jobs, seeds), fixed_params(plan, seeds)
    own: Config = {"params": points[0] | fixed}
    if len(points) > 1:
        own = {"grid": [{name: [value] for name, value in point.items()} for point in points], "params": fixed}
    wanted = {(point_key(job.point), write_yaml(job.dataset)) for job in jobs if job.dataset}
    rules = []
    for text, dataset in _datasets(config).items():
        idle = [point for point in points if (point_key(point), text) not in wanted]
        rules += [{**point, "dataset": dataset} for point in ([{}] if len(idle) == len(points) else idle)]
    own |= {"exclude": rules, "seeds": list(seeds)}
    return replacing_keys(
        config, {key: item for key, item in own.items() if item}, ("search", "grid", "zip", "exclude", "params")
    )


def replacing_keys(config: Config, own: Config, dropped: Collection[str]) -> Config:
    return own | {key: item for key, item in config.items() if key not in own and key not in dropped}


def config_text(plan: Plan, config: Config, suffix: str, notes: Sequence[str]) -> str:
    """With the notes as comments, and named after the run with a suffix."""
    notes = [*notes, f"A config for `labq {plan.kind}`, format {FORMAT_VERSION}."]
    head = "".join(f"# {note if note.isprintable() else ascii(note)[1:-1]}\n" for note in notes)
    return head + write_yaml(replacing_keys(config, {"name": Value.of(f"{plan.name[:54]}-{suffix}")}, ()))


def _unseeded(params: Mapping[str, Value], seeds: Sequence[Value]) -> dict[str, Value]:
    return {name: value for name, value in params.items() if not (seeds and name == "seed")}


def _datasets(config: Config) -> dict[str, Any]:
    """All that the config lists, by their YAML. The run may have no job for some."""
    stages = config.get("stages")
    sections = [config, *(stages.values() if isinstance(stages, dict) else ())]
    written = [section["datasets"] for section in sections if isinstance(section, dict) and "datasets" in section]
    lists = [each if isinstance(each, list) else [each] for each in written if getattr(each, "data", each) is not None]
    return {write_yaml(dataset): dataset for each in lists for dataset in each}
