"""From the names and values that a user types to those of her jobs, and keeping the jobs that she asks for."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from labq.errors import BadInput
from labq.model.text import counted
from labq.model.values import Value, type_scalar
from results.analysis.aggregate import identity
from results.analysis.merging import Batch, Source, is_number
from results.analysis.query import Condition, unknown

_OUTER_COMMA = re.compile(r",(?![^\[{]*[\]}])")


class Axis(NamedTuple):
    """Something that jobs differ in."""

    name: str
    is_param: bool = True

    def of(self, source: Source) -> Value | None:
        if self.is_param:
            return source.job.point.get(self.name)
        return Value(source.run, source.run) if self == RUN else source.job.seed if self == SEED else source.job.dataset


RUN, DATASET, SEED = (Axis(name, is_param=False) for name in ("run", "dataset", "seed"))


class Vocabulary:
    """The axes of some runs, and their values."""

    def __init__(self, batches: Sequence[Batch]) -> None:
        self._sources = [source for batch in batches for source in batch.sources]
        self._has_runs = len(batches) > 1
        self._values: dict[Axis, dict[Hashable, Value]] = {}

    @cached_property
    def params(self) -> list[Axis]:
        return list(map(Axis, dict.fromkeys(name for source in self._sources for name in source.job.point)))

    def axis(self, name: str) -> Axis:
        """A parameter that is named like one of labq's own axes is `param.<name>`."""
        own = [axis for axis in (DATASET, SEED) if any(map(axis.of, self._sources))]
        own += [RUN] if self._has_runs else []
        axes = {"run": RUN} | {f"param.{axis.name}": axis for axis in self.params}
        axes |= {axis.name: axis for axis in (*self.params, *own)}
        if name not in axes:
            raise unknown("parameter {}", name, (axis.name for axis in (*self.params, *own)))
        return axes[name]

    def name(self, axis: Axis) -> str:
        """What to type for it."""
        return axis.name if self.axis(axis.name) == axis or not axis.is_param else f"param.{axis.name}"

    def values(self, axis: Axis) -> dict[Hashable, Value]:
        """By identity, in the order of the runs and their configs."""
        if axis not in self._values:
            self._values[axis] = {identity(value): value for value in map(axis.of, self._sources) if value}
        return self._values[axis]

    def find(self, axis: Axis, text: str) -> list[Hashable]:
        """The values spelt so or, if there are none, equal to it. A run is also found by its number or its name."""
        values, data = self.values(axis).items(), type_scalar(text)
        if found := [key for key, value in values if str(value) == text]:
            return found
        if axis == RUN:
            named = [(key, *str(value).rpartition("/")[2].partition("-")[::2]) for key, value in values]
            return [key for key, number, name in named if text == name or type_scalar(number) == data]
        meant = Value(text, data)
        return [key for key, value in values if value.data == data and is_number(value) == is_number(meant)]

    def accepted(self, condition: Condition) -> tuple[Axis, set[Hashable]]:
        """The identities that pass. An empty value stands for the jobs that lack the parameter."""
        axis, texts = self.axis(condition.name), condition.values
        if isinstance(texts, str):
            texts = [texts] if self.find(axis, texts) else [text.strip() for text in _OUTER_COMMA.split(texts)]
        named: set[Hashable] = set()
        for text in texts:
            if not (found := self.find(axis, text)) and text:
                what = f"value {{}} of {axis.name.replace('{', '{{').replace('}', '}}')}"
                raise unknown(what, text, map(str, self.values(axis).values()))
            named.update(found if text else [*found, None])
        return axis, {*self.values(axis), None} - named if condition.is_negated else named


class Filter:
    """The conditions on datasets wait until seeds are averaged, since a stage may follow one on another dataset."""

    def __init__(self, vocabulary: Vocabulary, conditions: Sequence[Condition]) -> None:
        self._tests = [vocabulary.accepted(condition) for condition in conditions]
        self.remarks: list[str] = []

    def jobs(self, batches: Sequence[Batch]) -> list[Batch]:
        tests = [(axis, accepted) for axis, accepted in self._tests if axis != DATASET]
        lacking: dict[Axis, int] = {}

        def passes(source: Source) -> bool:
            failed = [axis for axis, accepted in tests if identity(axis.of(source)) not in accepted]
            if len(failed) == 1 and not failed[0].of(source):
                lacking[failed[0]] = lacking.get(failed[0], 0) + 1
            return not failed

        kept = [replace(batch, sources=list(filter(passes, batch.sources))) for batch in batches] if tests else batches
        self.remarks += [
            f"The condition on {axis.name} also leaves out {counted(count, 'job')} without that parameter. "
            "To keep those, end its values with a comma."
            for axis, count in lacking.items()
        ]
        if not any(self.has_dataset(source.job.dataset) for batch in kept for source in batch.sources):
            raise BadInput("No job meets all the conditions. For either of two values, write NAME=ONE,ANOTHER.")
        return list(kept)

    def has_dataset(self, dataset: Value | None) -> bool:
        return all(identity(dataset) in accepted for axis, accepted in self._tests if axis == DATASET)
