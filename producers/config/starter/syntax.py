"""Looking into a script's syntax tree: its calls, and the measures that it prints."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import Any

from labq.model.spec import Metric
from producers.config.frameworks import Framework
from producers.config.starter.labels import SLOT, Label, goal_of, labels_in, name_of, regex_of

_FORMAT_FIELD = re.compile(r"%(?:\(\w+\))?[-+0-9.]*[fgeds]|\{[^{}]*\}")


def calls(tree: ast.AST, *names: str) -> list[ast.Call]:
    every = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    named = (call for call in every if getattr(call.func, "attr", getattr(call.func, "id", None)) in names)
    return sorted(named, key=lambda call: (call.lineno, call.col_offset))


def literal(node: ast.AST) -> Any:
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return None


def keywords(call: ast.Call) -> dict[str | None, Any]:
    return {keyword.arg: literal(keyword.value) for keyword in call.keywords}


def likely_metrics(tree: ast.AST, framework: Framework | None) -> list[Label]:
    """The measure to rank by, and then the test's. No more, since a job fails if it does not print one of them."""
    if framework is Framework.HUGGING_FACE:
        return [Label(Metric("eval_loss", text="'eval_loss': {}"), 0)]
    labels = list(_printed(tree))
    if not goal_of(labels):
        labels = list(_in_progress_bar(tree))
    if not (goal := goal_of(labels)):
        return []
    test = goal_of([label for label in labels if label.is_test])
    if not test or goal.is_test:
        return [goal]
    if goal.metric.text and goal.metric.text in (test.metric.text or test.metric.regex or ""):
        # `acc: {}` would read `test acc: 0.9` too.
        before = regex_of(goal.metric.text.removesuffix("{}"))
        goal = Label(Metric(goal.metric.name, regex=rf"(?m)^(?!.*(?i:test)).*?{before}(\S+)"), 0)
    return [goal, test]


def _printed(tree: ast.AST) -> Iterator[Label]:
    for call in calls(tree, "print", "info", "print0"):
        # The last that `f"{split} acc: {acc}"` prints may be the test's.
        is_for_any_split = any(getattr(node, "id", None) in ("split", "phase", "mode") for node in ast.walk(call))
        if keywords(call).get("sep", " ") == " " and not is_for_any_split:
            for line in " ".join(map(_text, call.args)).splitlines():
                # A bare `Error: {}` or `return {}` is seldom a measure.
                yield from (label for label in labels_in(line) if label.metric.name not in ("error", "err", "return"))


def _text(node: ast.AST) -> str:
    """What an expression prints, with a slot for each part that is computed."""
    match node:
        case ast.Constant(value=str(text)):
            return _FORMAT_FIELD.sub(SLOT, text)
        case ast.JoinedStr(values=parts):
            return "".join(map(_text, parts))
        case ast.BinOp(op=ast.Add()):
            return _text(node.left) + _text(node.right)
        case ast.BinOp(op=ast.Mod(), left=form) | ast.Call(func=ast.Attribute(attr="format", value=form)):
            return _text(form)
    return SLOT


def _in_progress_bar(tree: ast.AST) -> Iterator[Label]:
    """Lightning's bar is drawn by rich as `name: 0.5`, which may wrap, or by tqdm as `name=0.5`."""
    for call in calls(tree, "log"):
        name = literal(call.args[0]) if call.args and keywords(call).get("prog_bar") else None
        if isinstance(name, str):
            yield Label(Metric(name_of(name), regex=rf"\b{re.escape(name)}[:=]\s*(\S+)"), 0)
