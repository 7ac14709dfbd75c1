"""A first config for a command that already works. The command is never run.

Each value gives way to a placeholder where it stands, so the one job is that very command, however its words were
understood. Only the places for output differ.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from labq.errors import BadInput
from labq.model.commands import escape, placeholders, starts_own_ranks
from labq.model.values import type_scalar
from producers.config.fields import unexpand
from producers.config.starter.draft import OUT, RATE, SEED, Draft, parameter_name, spell

_KEY = r"[A-Za-z_][\w./-]*"
_FLAG = re.compile(rf"--?({_KEY})")
_PAIR = re.compile(rf"((?:--?|\+\+?)?({_KEY})=)(.*)", re.DOTALL)  # --lr=1, and Hydra's lr=1 and +lr=1
_VARIABLE = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_SCRIPT = re.compile(r"[^-=][^=]*\.(py|sh|R|jl)")
_OUT_FILE = re.compile(r"(out|output|save|log|results?)_?(path|file)")
_PROCESSES = re.compile(r"--(?:nproc[-_]per[-_]node|num_processes|num_gpus)[= ]([0-9]{1,4})\b")


@dataclass(frozen=True)
class _Setting:
    index: int  # of the word that holds its value
    head: str  # what that word has before the value
    key: str
    value: str

    @property
    def name(self) -> str:
        """`optim.learning-rate` is a `learning_rate`."""
        return self.key.rpartition(".")[2].replace("-", "_").lower()


def script_of(argv: Sequence[str]) -> tuple[int, str | None]:
    """Where the script's own arguments begin, after any launcher's, and the Python file that it may be."""
    for index, word in enumerate(argv):
        if _SCRIPT.fullmatch(word):
            return index + 1, word if word.endswith(".py") else None
        if re.fullmatch(r"-[a-z]?c", word) and re.search(r"(sh|python[0-9.]*)$", argv[index - 1]):
            return index + 2, None
        if argv[index - 1 : index] == ["-m"] and not starts_own_ranks([word]):
            path = word.replace(".", "/")
            return index + 1, f"{path}/__main__.py" if os.path.isdir(path) else f"{path}.py"
    return 1, None


def draft_command(typed: Sequence[str]) -> Draft:
    draft = Draft([])
    argv = _take_variables(draft, list(typed))
    words = [_from_source(word) + escape(word, keep=("out", "source")) for word in argv]
    parameters: dict[str, _Setting] = {}
    seed = None
    for setting in _settings(argv, script_of(argv)[0]):
        value = setting.value
        if SEED.fullmatch(setting.name) and re.fullmatch(r"-?[0-9]+", value) and seed in (None, value):
            seed, filled = value, "{seed}"
            draft.seeds = f"[{seed}]  # for a mean over several, as in [1, 2, 3]"
        elif setting.key == "dataset" and value and not draft.datasets:
            draft.run_on(value)
            filled = f"{_from_source(value)}{{dataset}}"
        elif _is_output(setting):
            is_file = PurePath(value).suffix[1:2].isalpha() or _OUT_FILE.fullmatch(setting.name)
            has_own_name = is_file or any(word.endswith("{out}") for word in words)
            filled = f"{{out}}/{escape(PurePath(value).name)}" if has_own_name else "{out}"
            draft.remarks.append(f"{setting.key} was {spell(value)}. If the script reads from there, put that back.")
        else:
            key = parameter_name(setting.key.replace("-", "_"))
            while key in parameters:
                key += "_again"
            parameters[key], filled = setting, f"{_from_source(value)}{{{key}}}"
        words[setting.index] = setting.head + filled
    draft.words = [_quote(word) for word in words]
    _list_parameters(draft, parameters)
    if (asked := _PROCESSES.search(" ".join(argv))) and int(asked[1]) > 1:
        draft.gpus = int(asked[1])
    if draft.gpus > 1:
        draft.todo.append(f"A job gets one GPU. If the command needs {draft.gpus}, uncomment `resources`.")
    return draft


def _take_variables(draft: Draft, argv: list[str]) -> list[str]:
    """Move a leading `NAME=value` to `env`, since no shell runs the command."""
    if argv[0] == "env" and argv[1:] and _VARIABLE.fullmatch(argv[1]):
        del argv[0]
    variables = {}
    while argv and (variable := _VARIABLE.fullmatch(argv[0])):
        variables[variable[1]] = variable[2]
        del argv[0]
    if not argv or not argv[0] or argv[0].startswith("-"):
        raise BadInput("The command names no program. Give it whole, as in: labq init -- python train.py --lr 3e-4")
    if (cards := variables.pop("CUDA_VISIBLE_DEVICES", None)) is not None:
        draft.gpus = 0 if cards in ("", "-1") else len(cards.split(","))
        draft.todo.append("CUDA_VISIBLE_DEVICES is left out, since labq chooses a job's cards. See `resources`.")
    draft.env = [f"  {name}: {spell(unexpand(value))}" for name, value in variables.items()]
    if argv[0].endswith(".py") and not ("/" in argv[0] and os.access(argv[0], os.X_OK)) and os.path.isfile(argv[0]):
        return ["python", *argv]
    return argv


def _settings(argv: Sequence[str], start: int) -> Iterator[_Setting]:
    """The values that have a name. Switches, positionals and a flag's several numbers stay in the command."""
    for index in range(start, len(argv)):
        word, flag = argv[index], _FLAG.fullmatch(argv[index - 1]) if index > start else None
        if {"out", "source"} & {*placeholders(word)}:
            continue
        if pair := _PAIR.fullmatch(word):
            yield _Setting(index, pair[1], pair[2], pair[3])
        elif flag and _is_number(word):
            if not any(map(_is_number, argv[index + 1 : index + 2])):
                yield _Setting(index, "", flag[1], word)
        elif flag and not word.startswith("-"):
            yield _Setting(index, "", flag[1], word)


def _is_number(word: str) -> bool:
    return type(type_scalar(word)) in (int, float)


def _is_output(setting: _Setting) -> bool:
    names = (setting.name, "_".join(setting.key.split(".")[-2:]))  # hydra.run.dir
    is_path = isinstance(type_scalar(setting.value), str) and setting.value.lower() not in ("", "-", "none")
    return is_path and any(OUT.fullmatch(name) or _OUT_FILE.fullmatch(name) for name in names)


def _from_source(path: str) -> str:
    """Jobs work in a copy of the project, so a path that leaves it has to start from the original."""
    return "{source}/" if path.startswith("../") and os.path.exists(path) else ""


def _quote(word: str) -> str:
    return word if re.fullmatch(r"[\w@%+=:,./{}-]+", word) else shlex.quote(word)


def _list_parameters(draft: Draft, parameters: dict[str, _Setting]) -> None:
    """The likeliest one to sweep stands in `grid`, with its one value."""
    numbers = [key for key, setting in parameters.items() if _is_number(setting.value)]
    rates = [key for key in numbers if RATE.fullmatch(parameters[key].name)]
    swept = next(iter([*rates, *numbers, *parameters]), None)
    for key, setting in parameters.items():
        value = setting.value
        # A job gets a value as it is spelt in the config, so a number needs no quotes to stay as typed.
        spelt = value if re.fullmatch(r"-?[\w./][\w./+-]*", value) else spell(value)
        if key != swept:
            draft.params.append(f"  {key}: {spelt}")
            continue
        spelt = spelt if "{" not in spelt or spelt.startswith('"') else f'"{spelt}"'
        rate = type_scalar(value) if rates and len(value) < 20 else 0
        example = f"{rate / 3:.1g}, {value}, {rate * 3:.1g}" if rate else f"{spelt}, ..."
        draft.grid.append(f"  {key}: [{spelt}]  # to sweep, list more values: [{example}]")
