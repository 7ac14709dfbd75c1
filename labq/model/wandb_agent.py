"""Handing a point to a script in the ways of W&B's agent: the macros of `command`, and `wandb.config`.

A stage from a W&B sweep file has the style `wandb`. Its template is the file that `wandb.init` reads, and its `paths`
say where each parameter stands in a nested config.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

from labq.model.codec import Json
from labq.model.paths import Places
from labq.model.spec import MAIN_STAGE, Plan, Stage, Work

STYLE = "wandb"
CONFIG_VARIABLE = "WANDB_SWEEP_PARAM_PATH"
JSON_FILE = "${args_json_file}"

_FOR_EACH: dict[str, Callable[[str, Any], list[str]]] = {
    "${args}": lambda name, value: [f"--{name}={value}"],
    "${args_no_equals}": lambda name, value: [f"--{name}", str(value)],
    "${args_no_hyphens}": lambda name, value: [f"{name}={value}"],
    "${args_no_boolean_flags}": lambda name, value: (
        [] if value is False else [f"--{name}" if value is True else f"--{name}={value}"]
    ),
    "${args_append_hydra}": lambda name, value: [f"+{name}={value}"],
    "${args_override_hydra}": lambda name, value: [f"++{name}={value}"],
}
MACROS = (*_FOR_EACH, "${args_json}", JSON_FILE)


def is_sweep(plan: Plan) -> bool:
    return MAIN_STAGE in plan.stages and plan.stages[MAIN_STAGE].args_style == STYLE


def nest(stage: Stage, items: Mapping[str, Any]) -> Json:
    """What stands under the parameters' dotted names, in the shape of the sweep file and sorted as W&B sorts it."""
    assert stage.template and stage.template.paths is not None
    return nested(stage.template.paths, items)


def nested(paths: Mapping[str, list[str]], items: Mapping[str, Any]) -> Json:
    root: Json = {}
    for name in sorted(items, key=paths.__getitem__):
        *parents, leaf = paths[name]
        branch = root
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[leaf] = items[name]
    return root


def config_of(work: Work) -> Json:
    """What the job finds in `wandb.config`."""
    return nest(work.stage, {name: as_sent(data) for name, data in work.data().items()})


def as_sent(data: Any) -> Any:
    """A value as it comes back from W&B's server, whose JSON makes 5.0 a 5."""
    if isinstance(data, dict):
        return {key: as_sent(item) for key, item in data.items()}
    if isinstance(data, list):
        return list(map(as_sent, data))
    return int(data) if isinstance(data, float) and data.is_integer() and abs(data) < 2**53 else data


def expand(macro: str, work: Work, config_file: str) -> list[str]:
    config = config_of(work)
    if macro in _FOR_EACH:
        return [argument for name, value in config.items() for argument in _FOR_EACH[macro](name, value)]
    return [_json_file(config_file) if macro == JSON_FILE else json.dumps(config)]


def files(work: Work, config_file: str) -> dict[str, str]:
    """What one job needs beside its `{config}`, by path."""
    is_named = work.stage.args_style == STYLE and JSON_FILE in (work.stage.command or ())
    return {_json_file(config_file): json.dumps(config_of(work))} if is_named else {}


def variables(places: Places) -> dict[str, str]:
    """What one job's environment gains."""
    return {CONFIG_VARIABLE: places.config, "WANDB_DIR": places.out}


def _json_file(config_file: str) -> str:
    return config_file.removesuffix(".yaml") + ".json"
