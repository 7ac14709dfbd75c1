"""A first config for a script, from its syntax tree. The script is never run."""

from __future__ import annotations

import ast
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from labq.model.commands import escape
from producers.config.frameworks import OWN_FOLDER, Framework, framework_of
from producers.config.starter.draft import FILL_IN, OUT, RATE, SEED, Draft, parameter_name, spell
from producers.config.starter.syntax import calls, keywords, likely_metrics, literal

_SEEDS = "[1, 2, 3]"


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


def draft_script(tree: ast.AST, script: str) -> Draft:
    framework = framework_of(ast.unparse(tree))
    draft = _DRAFTS[framework](tree)
    if not draft.words:
        draft.todo.append(
            "It has no argparse flags that a config can set. Start from a command that works instead: "
            f"labq init -- python {shlex.quote(script)} ARGUMENTS"
        )
    draft.words[:0] = ["python", shlex.quote(escape(script))]
    draft.metrics = likely_metrics(tree, framework)
    return draft


def _argparse(tree: ast.AST) -> Draft:
    options = list({option.name: option for option in _options(tree)}.values())
    draft, has_out, unused = Draft([]), False, []
    for option in options:
        key = parameter_name(option.name)
        if option.is_switch:
            unused.append(option.flag)
        elif SEED.fullmatch(option.name) and not draft.seeds:
            draft.words.append(option.word("seed"))
            draft.seeds = _SEEDS
        elif option.name == "dataset" and isinstance(option.default, str):
            draft.words.append(option.word("dataset"))
            draft.run_on(option.default)
        elif OUT.fullmatch(option.name) and not has_out:
            draft.words.append(option.word("out"))
            has_out = True
        elif RATE.fullmatch(option.name) and isinstance(option.default, float) and option.default > 0:
            draft.words.append(option.word(key))
            draft.grid.append(f"  {key}: [{', '.join(f'{option.default * by:.3g}' for by in (0.3, 1, 3))}]")
        elif option.is_required or isinstance(option.default, (int, float, str)):
            value = option.default if option.default is not None else next(iter(option.choices), FILL_IN)
            hint = f"  # or {', '.join(spell(each) for each in option.choices if each != value)}"
            draft.words.append(option.word(key))
            draft.fix(key, value, hint if 1 < len(option.choices) < 10 else "")
        else:
            unused.append(option.flag)
    if unused:
        draft.remarks.append(f"The script also takes {' '.join(unused)}")
    return draft


def _hydra(tree: ast.AST) -> Draft:
    draft = Draft(["{args}", OWN_FOLDER[Framework.HYDRA]], "hydra")
    draft.seeds = _SEEDS if re.search(r"(?<![\w.])(cfg|conf|config)\.seed\b", ast.unparse(tree)) else None
    draft.todo.append("Under `grid`, list Hydra's keys or groups, as in `optim.lr: [1e-3, 1e-2]`.")
    return draft


def _lightning_cli(tree: ast.AST) -> Draft:
    has_verbs = not any(keywords(call).get("run") is False for call in calls(tree, "LightningCLI"))
    words = ["--seed_everything {seed}", OWN_FOLDER[Framework.LIGHTNING_CLI]]
    todo = "Add the other arguments to `command`, as in --config base.yaml --model.lr {lr}."
    return Draft(["fit", *words] if has_verbs else words, seeds=_SEEDS, todo=[todo])


def _hugging_face(tree: ast.AST) -> Draft:
    # With `equals`, a parameter that is false is passed as such, and so overrides a default of true.
    draft = Draft(["{args}", "--output_dir {out}"], "equals", ["  learning_rate: [2e-5, 5e-5, 1e-4]"], seeds=_SEEDS)
    for name in _required_fields(tree):
        draft.fix(name, FILL_IN)
    for name, value in {"do_train": True, "do_eval": True, "eval_strategy": "epoch"}.items():
        draft.fix(name, value)
    return draft


_DRAFTS = {
    None: _argparse,
    Framework.HYDRA: _hydra,
    Framework.LIGHTNING_CLI: _lightning_cli,
    Framework.HUGGING_FACE: _hugging_face,
}


def _required_fields(tree: ast.AST) -> Iterator[str]:
    """Those without a default, of the dataclasses that the script gives to its HfArgumentParser."""
    parsed = {getattr(node, "id", None) for call in calls(tree, "HfArgumentParser") for node in ast.walk(call)}
    classes = (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef) and node.name in parsed)
    for line in (line for each in classes for line in each.body):
        if isinstance(line, ast.AnnAssign) and isinstance(line.target, ast.Name):
            made = calls(line, "field")
            if line.value is None or (made and not {"default", "default_factory"} & keywords(made[0]).keys()):
                yield line.target.id


def _options(tree: ast.AST) -> Iterator[Option]:
    for call in calls(tree, "add_argument"):
        flags = [flag for flag in map(literal, call.args) if isinstance(flag, str) and re.fullmatch(r"[\w.-]+", flag)]
        if not flags or not flags[0].strip("-"):
            continue
        given = keywords(call)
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
