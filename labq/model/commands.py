"""Filling in a stage for one job: its command line, its variables and its `{config}` file.

A command is split into arguments before any value is put in, and what is put in is never looked at again, so a value
can neither become two arguments nor name a placeholder.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from labq.model import hydra, wandb_agent
from labq.model.paths import Places, resolved
from labq.model.spec import Stage, Work
from labq.model.values import Value

BUILT_IN = ("out", "source", "config", "args", "seed", "dataset")
ARGS = "{args}"

_LAUNCHER = re.compile(r"(^|[ /])(torchrun|torch\.distributed\.(run|launch)|accelerate launch|deepspeed|mpirun)( |$)")
PLACEHOLDER = re.compile(r"\{(?P<literal>\{[\w./-]+\})\}|(?<!\$)\{(?P<name>[\w./-]+)\}")
_BRACED = re.compile(r"(?<!\$)\{([\w./-]+)\}")
_HYDRA_SETTING = re.compile(r"\+*hydra[./][\w./]+=")
_YAML_UNPRINTABLE = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]*")


def placeholders(argument: str) -> list[str]:
    """The names that an argument asks for."""
    return [match["name"] for match in PLACEHOLDER.finditer(argument) if match["name"]]


def starts_own_ranks(argv: Sequence[str]) -> bool:
    return bool(_LAUNCHER.search(" ".join(argv)))


def escape(argument: str, keep: Collection[str] = ()) -> str:
    """The argument with all its braces made literal, except for the placeholders in `keep`."""
    return _BRACED.sub(lambda match: match[0] if match[1] in keep else "{" + match[0] + "}", argument)


def render_argv(work: Work, places: Places) -> list[str]:
    stage, values = work.stage, work.values()
    words, paths = _words(work, places), _paths(places)
    argv: list[str] = []
    own = stage.command or []
    resuming = stage.checkpoint.args if stage.checkpoint and places.checkpoint else []
    overrides_from = _first_override(stage, [*own, *resuming])
    for index, argument in enumerate([*own, *resuming]):
        if index == len(own):  # only here, since a parameter may have this name
            paths["checkpoint"] = str(places.checkpoint)
        if stage.args_style == wandb_agent.STYLE and argument in wandb_agent.MACROS:
            argv += wandb_agent.expand(argument, work, places.config)
        elif argument == ARGS:
            for name, value in values.items():
                argv += _STYLES[stage.args_style](name, value)
        elif index >= overrides_from:
            named = [paths[name] for name in placeholders(argument) if name in paths]
            argv.append(hydra.with_paths(_fill(argument, words | dict.fromkeys(paths, "\0")), named))
        else:
            argv.append(_fill(argument, words | paths))
    if argv and argv[0] in ("python", "python3"):
        argv[0] = places.python
    return argv


def _words(work: Work, places: Places) -> dict[str, object]:
    return {**work.values(), **{name: resolved(text, places.source) for name, text in work.job.variables.items()}}


def _paths(places: Places) -> dict[str, str]:
    upstream = {f"{name}.out": out for name, out in places.upstream_out.items()}
    return {**upstream, "out": places.out, "source": places.source} | (
        {"config": places.config} if places.config else {}
    )


def _fill(argument: str, words: Mapping[str, object]) -> str:
    return PLACEHOLDER.sub(lambda match: match["literal"] or str(words[match["name"]]), argument)


def _first_override(stage: Stage, arguments: Sequence[str]) -> int:
    """Where Hydra's arguments begin: after the script, since `env` and `bash -c` take `name=value` too."""
    if not (stage.args_style == "hydra" or stage.uses_hydra or any(map(_HYDRA_SETTING.match, arguments))):
        return len(arguments)
    for index, argument in enumerate(arguments):
        if re.fullmatch(r"-m|-[a-z]*c", argument):
            return index + 2
        if re.fullmatch(r"[^=]*\.(py|sh)", argument):
            return index + 1
    return 1


def render_env(work: Work, places: Places, cut: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """The variables that differ from job to job. `cut` has those of `env`, each as text, name, text, ..., text."""
    env = wandb_agent.variables(places) if work.stage.args_style == wandb_agent.STYLE else {}
    words = _words(work, places) | _paths(places)
    for name, parts in cut.items():
        if all(each in words for each in parts[1::2]):  # in this stage
            env[name] = "".join(str(words[part]) if index % 2 else part for index, part in enumerate(parts))
    return env


def shown_env(work: Work, places: Places) -> dict[str, str]:
    """The entries of `env` that pass a job its values, for people. Each `${VAR}` stays, as it may hold a secret."""
    words = _words(work, places) | _paths(places)
    return {
        name: PLACEHOLDER.sub(lambda match: str(words.get(match["name"], match[0])), written)
        for name, written in work.stage.env.items()
    }


def render_files(work: Work, places: Places) -> dict[str, str]:
    """The text of each file to write before the job starts, by its path: `{config}`, if its stage has a template."""
    if not (template := work.stage.template):
        return {}
    values, parts = work.values(), list(template.parts)
    spell = _json if template.suffix.lower() == ".json" else _yaml
    defaults = template.defaults or {}
    parts[1::2] = [spell(values[name].data) if name in values else defaults[name] for name in parts[1::2]]
    return {places.config: "".join(parts), **wandb_agent.files(work, places.config)}


def _flag(name: str) -> str:
    return name if name.startswith("-") else f"--{name}"


def _space_style(name: str, value: Value) -> list[str]:
    if value.data is None or isinstance(value.data, bool):
        return [_flag(name)] if value.data else []
    if isinstance(value.text, list):
        return [_flag(name), *(str(Value(*item)) for item in zip(value.text, value.data, strict=True))]
    return [_flag(name), str(value)]


def _equals_style(name: str, value: Value) -> list[str]:
    return [f"{_flag(name)}={value}"]


def _hydra_style(name: str, value: Value) -> list[str]:
    return [f"{name}={hydra.spell(value.text, value.data)}"]


_STYLES = {"space": _space_style, "equals": _equals_style, "hydra": _hydra_style}


def _json(data: Any) -> str:
    return json.dumps(data, ensure_ascii=False)


def _yaml(data: Any) -> str:
    """One line that YAML 1.1 and 1.2 read alike."""
    if isinstance(data, dict):
        keys = (key if _WHOLE_NUMBER.fullmatch(key) else _yaml(key) for key in data)
        return "{" + ", ".join(f"{key}: {_yaml(item)}" for key, item in zip(keys, data.values(), strict=True)) + "}"
    if isinstance(data, list):
        return "[" + ", ".join(map(_yaml, data)) + "]"
    if isinstance(data, float):
        text = repr(data)
        if not math.isfinite(data):
            return text.replace("inf", ".inf").replace("nan", ".nan")
        return text if "." in text else text.replace("e", ".0e")  # YAML 1.1 takes 1e-05 for text
    return _YAML_UNPRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", _json(data))
