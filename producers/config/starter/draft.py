"""A first config in the making, and its text."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from typing import Any

from labq.model.commands import BUILT_IN
from labq.model.values import type_scalar
from producers.config.fields import unexpand
from producers.config.starter.labels import Label

# The names of flags, with `_` for `-`.
SEED = re.compile(r"(random_|manual_)?seed|seed_everything")
OUT = re.compile(
    r"out|(out|output|save|log|work|exp|run|results?|checkpoint|ckpt|default_root)_?(dir|root|folder)|output"
)
RATE = re.compile(r"(base_)?lr|learning_rate")
FILL_IN = "FILL_IN"


@dataclass
class Draft:
    """`grid`, `params` and `env` hold lines. `todo` is what the user has still to do."""

    words: list[str]  # of the command, quoted
    args_style: str | None = None
    grid: list[str] = field(default_factory=list)
    params: list[str] = field(default_factory=list)
    env: list[str] = field(default_factory=list)
    datasets: str | None = None
    seeds: str | None = None
    metrics: list[Label] = field(default_factory=list)  # the first is the goal
    gpus: int = 1
    remarks: list[str] = field(default_factory=list)  # on the command
    todo: list[str] = field(default_factory=list)

    def fix(self, key: str, value: Any, remark: str = "") -> None:
        self.params.append(f"  {key}: {spell(value)}{remark}")
        if value == FILL_IN:
            self.todo.append(f"Give `params.{key}` a value: the script needs one.")

    def run_on(self, dataset: Any) -> None:
        self.datasets = f"[{spell(dataset)}]  # with several, tables also average over them"

    def text(self, python: str | None = None) -> str:
        lines = [f"command: {spell(' '.join(self.words))}", *(f"# {remark}" for remark in self.remarks)]
        lines += [f"args_style: {self.args_style}"] if self.args_style else []
        lines += [f"python: {spell(unexpand(python))}"] if python else []
        lines += ["env:", *self.env] if self.env else []
        lines += ["workdir: own  # each job works in a copy of the project; what it saves is kept in jobs/<job>/work/"]
        lines += ["# shared: [data]  # folders that jobs use together, as for a download", ""]
        if self.grid:
            lines += ["grid:  # every combination is run", *self.grid]
        else:
            lines += ["# grid:  # every combination is run; put {lr} in the command", "#   lr: [1e-3, 1e-2]"]
        if self.params:
            lines += ["params:  # fixed; to sweep one, move it to `grid` and list its values", *self.params]
        lines += [f"datasets: {self.datasets}"] if self.datasets else []
        lines += [f"seeds: {self.seeds}"] if self.seeds else []
        lines += ["", *self._metric_lines(), "", f"# resources: {{gpus: {self.gpus}}}", "# timeout: 2h", ""]
        return "\n".join(lines)

    def advice(self) -> list[str]:
        if not self.metrics:
            return [*self.todo, "It has no `metrics` yet. Its first run ends by showing the numbers to choose from."]
        if self.metrics[0].is_test:
            return [*self.todo, "It ranks by a test score, having found no validation score. Prefer one for tuning."]
        return self.todo

    def _metric_lines(self) -> list[str]:
        head = "metrics:  # text around a number in the output"
        if not self.metrics:
            return [f"# {head}", '#   accuracy: "accuracy: {}"', "# maximize: accuracy"]
        entries = (f"  {label.metric.name}: {label.source()}" for label in self.metrics)
        return [head, *entries, self.metrics[0].as_goal()]


def parameter_name(name: str) -> str:
    return f"{name}_value" if name in BUILT_IN else name


def spell(value: Any) -> str:
    """As YAML that is read as this value."""
    if not isinstance(value, str):
        return json.dumps(value, default=str)
    is_plain = re.fullmatch(r"[\w./][\w./{}=+ -]*(?<! )", value) and isinstance(type_scalar(value), str)
    return value if is_plain else json.dumps(value, ensure_ascii=not value.isprintable())
