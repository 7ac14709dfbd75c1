"""The keys of a W&B sweep file, `parameters` aside."""

from __future__ import annotations

from typing import Annotated

from producers.config.fields import Text, choice, whole
from producers.config.messages import Section
from producers.config.metrics import Metrics
from producers.config.search import Number


class GoalKeys(Section):
    name: Text
    goal: Annotated[str, choice("minimize", "maximize")] = "minimize"
    target: Number | None = None


class HyperbandKeys(Section):
    type: Annotated[str, choice("hyperband")]
    min_iter: Annotated[int, whole(1)] | None = None
    max_iter: Annotated[int, whole(1)] | None = None
    s: Annotated[int, whole(1, 100)] | None = None
    eta: Number = 3


class SeedKeys(Section):
    seed: Annotated[int, whole(0)] = 0


class SweepFile(Section):
    method: Annotated[str, choice("grid", "random", "bayes")]
    program: Text | None = None
    command: list[Text] = []
    project: Text | None = None
    entity: Text | None = None
    metric: GoalKeys | None = None
    run_cap: Annotated[int, whole(1)] | None = None
    early_terminate: HyperbandKeys | None = None

    # labq's own, beside the keys that all configs have
    metrics: Metrics = {}
    seeds: list[Annotated[int, whole(0, 2**32)]] = []
    search: SeedKeys | None = None
