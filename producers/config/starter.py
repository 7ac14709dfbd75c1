"""A first config for a script, from its syntax tree. The script is never run."""

from __future__ import annotations

import ast
import json
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from labq.commands import BUILT_IN, escape
from producers.config.reader import type_scalar

_SEED = re.compile(r"(random_|manual_)?seed")
_OUT = re.compile(r"out|(out|output|save|log|work|exp|run|results?|checkpoint|ckpt)_?(dir|root|folder)|output")
_RATE = re.compile(r"(base_)?lr|learning_rate")
_SCORES, _LOSSES = r"acc|accuracy|f1|auc|score|map|iou|reward", r"loss|error|mse|rmse|mae|ppl|perplexity"
_LABEL = re.compile(
    rf"\b(?:(?:val|valid|validation|test|eval|best|final)[ _/])?({_SCORES}|{_LOSSES})\b *[:=]? *$", re.I
)
_PERCENT_FORMAT = re.compile(r"%[-+ 0-9.]*[fgeds]|\{[^{}]*\}")
_FILL_IN = "FILL_IN"


@dataclass(frozen=True)
class Option:
    flag: str  # as it is typed: `--batch-size`, or a positional argument's name
    default: Any  # None if it has none, or one that is computed
    choices: Sequence[Any]
    is_required: bool
    is_switch: bool

    @property
    def name(self) -> str:
        return re.sub(r"\W", "_", self.flag.lstrip("-"))

    def word(self, placeholder: str) -> str:
        return f"{self.flag} {{{placeholder}}}" if self.flag.startswith("-") else f"{{{placeholder}}}"


def starter(tree: ast.AST, script: str) -> tuple[str, list[str]]:
    """The config's text, and what its user has still to do."""
    options = list({option.name: option for option in _options(tree)}.values())
    words, grid, params, unused, todo = ["python", shlex.quote(escape(script))], [], [], [], []
    has_seed = has_out = False
    for option in options:
        key = f"{option.name}_value" if option.name in BUILT_IN else option.name
        if option.is_switch:
            unused.append(option.flag)
        elif _SEED.fullmatch(option.name) and not has_seed:
            words.append(option.word("seed"))
            has_seed = True
        elif _OUT.fullmatch(option.name) and not has_out:
            words.append(option.word("out"))
            has_out = True
        elif _RATE.fullmatch(option.name) and isinstance(option.default, float) and option.default > 0:
            words.append(option.word(key))
            grid.append(f"  {key}: [{', '.join(f'{option.default * by:.3g}' for by in (0.3, 1, 3))}]")
        elif option.is_required or isinstance(option.default, (int, float, str)):
            value = option.default if option.default is not None else next(iter(option.choices), _FILL_IN)
            hint = f"  # or {', '.join(_spell(each) for each in option.choices if each != value)}"
            words.append(option.word(key))
            params.append(f"  {key}: {_spell(value)}{hint * (1 < len(option.choices) < 10)}")
            todo += [f"Give `params.{key}` a value: the script needs one."] * (value == _FILL_IN)
        else:
            unused.append(option.flag)
    lines = [f"command: {_spell(' '.join(words))}"]
    lines += [f"# The script also takes {' '.join(unused)}"] if unused else []
    lines += ["", "grid:  # every combination is run", *grid] if grid else ["", "# grid:", "#   lr: [1e-3, 1e-2]"]
    lines += ["params:  # fixed; to sweep one, move it to `grid` and list its values", *params] if params else []
    lines += ["seeds: [1, 2, 3]"] * has_seed
    if not options:
        todo.append("It has no argparse flags. Add its arguments to `command`, as in --lr {lr}.")
    if label := _printed_metric(tree):
        name = re.sub(r"\W+", "_", label[0].lower()).strip("_")
        goal = "minimize" if re.fullmatch(_LOSSES, label[1], re.I) else "maximize"
        lines += ["", "metrics:  # text around a number in the output", f"  {name}: {json.dumps(label[0] + '{}')}"]
        lines.append(f"{goal}: {name}")
    else:
        lines += ["", "# metrics:  # text around a number in the output", '#   accuracy: "accuracy: {}"']
        lines.append("# maximize: accuracy")
        todo.append("Under `metrics`, say which printed numbers to collect. Those given to labq.log need no entry.")
    return "\n".join([*lines, "", "# resources: {gpus: 1}", "# timeout: 2h", ""]), todo


def _calls(tree: ast.AST, *names: str) -> list[ast.Call]:
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    named = (call for call in calls if getattr(call.func, "attr", getattr(call.func, "id", None)) in names)
    return sorted(named, key=lambda call: (call.lineno, call.col_offset))


def _literal(node: ast.AST) -> Any:
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return None


def _options(tree: ast.AST) -> Iterator[Option]:
    for call in _calls(tree, "add_argument"):
        flags = [flag for flag in map(_literal, call.args) if isinstance(flag, str) and re.fullmatch(r"[\w.-]+", flag)]
        if not flags or not flags[0].strip("-"):
            continue
        given = {keyword.arg: _literal(keyword.value) for keyword in call.keywords}
        is_positional = not flags[0].startswith("-")
        is_required = given.get("nargs") not in ("?", "*") and "default" not in given if is_positional else False
        is_plain = given.get("action", "store") == "store" and given.get("nargs", "?") in ("?", "+", 1)
        default, choices = given.get("default"), given.get("choices")
        yield Option(
            flag=max(flags, key=len),
            # argparse's type=bool reads the word "False" as true, and a leading dash as another flag.
            default=None if isinstance(default, bool) or default == "" or _looks_like_flag(default) else default,
            choices=choices if isinstance(choices, (list, tuple)) else (),
            is_required=is_required or bool(given.get("required")),
            is_switch=not is_plain and not (is_required or given.get("required")),
        )


def _looks_like_flag(default: Any) -> bool:
    return str(default).startswith("-") and not re.fullmatch(r"-[0-9.]+", str(default))


def _printed_metric(tree: ast.AST) -> re.Match[str] | None:
    """The text before the likeliest metric that the script prints: a score before a loss, and the last one."""
    before: list[str] = []
    for call in _calls(tree, "print", "info"):
        for argument in call.args:
            for node in ast.walk(argument):
                if isinstance(node, ast.Constant) and isinstance(node.value, str):
                    parts = _PERCENT_FORMAT.split(node.value)
                    is_followed = isinstance(argument, ast.JoinedStr) and node in argument.values[:-1]
                    before += parts[:-1] + [parts[-1]] * is_followed
                    before += [f"{node.value} "] * (node in call.args[:-1] and len(parts) == 1)
    labels = list(filter(None, map(_LABEL.search, before)))
    scores = [label for label in labels if re.fullmatch(_SCORES, label[1], re.I)]
    return next(reversed(scores or labels), None)


def _spell(value: Any) -> str:
    if not isinstance(value, str):
        return json.dumps(value, default=str)
    is_plain = re.fullmatch(r"[\w./][\w./{} -]*(?<! )", value) and isinstance(type_scalar(value), str)
    return value if is_plain else json.dumps(value, ensure_ascii=False)
