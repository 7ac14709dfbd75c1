"""Loading a config, and changing it from the command line with `dotted.key=value`."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from labq.errors import BadInput
from labq.model.values import Value, type_scalar
from producers.config.document import Document, Node, check_text, clip, problem
from producers.config.plain import is_namespace, read_plain
from producers.config.reader import MAX_FILE_BYTES, MAX_STORED_BYTES, read_text, read_yaml

_DOTTED_NAMES = ("grid", "zip", "params", "env")  # `grid.optim.lr` is the parameter `optim.lr`
_STRUCTURED = re.compile(r"""\[.*|\{\s*\}|\{[^{}]*:.*|"(\\.|[^"\\])*"|'(''|[^'])*'""", re.DOTALL)


def load(
    config: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = (), *, is_stored: bool = False
) -> Document:
    """Read a YAML or JSON file, or take a mapping from Python, and apply the overrides in order."""
    if isinstance(config, Mapping):
        path, saved = None, Node.of(config)
    elif isinstance(config, (str, os.PathLike)):
        label = os.fspath(config)
        path = Path(os.path.abspath(os.path.expanduser(label)))
        text = read_text(path, label, MAX_STORED_BYTES if is_stored else MAX_FILE_BYTES)
        saved = read_plain(text, label) if is_namespace(text) else read_yaml(text, label)
    else:
        raise BadInput(f"A config is the path of a file, or a dict, and not a value of type {type(config).__name__}.")
    if not isinstance(saved.content, dict):
        raise problem(saved.origin, "a config is made of `key: value` lines, such as `command: python train.py`.")
    return Document(override(saved, overrides), path, saved if path else None)


def override(root: Node, overrides: Sequence[str]) -> Node:
    for each in overrides:
        root = _apply(root, each)
    return root


def parse_value(text: str) -> Value:
    """A value from the command line: a `[list]`, a `{key: value}` mapping, 'quoted' text, or else one scalar."""
    return _parse(text, f"`{clip(text)}`").value()


def _parse(text: str, origin: str) -> Node:
    # The shell has taken the quotes away, so `a: b` and `#1` must stay text without them.
    if not _STRUCTURED.fullmatch(check_text(text, origin)):
        return Node(Value(text, type_scalar(text)), origin)
    return read_yaml(text, origin, numbered=False)


def _apply(root: Node, override: str) -> Node:
    dotted, equals, text = override.partition("=")
    steps = check_text(dotted.strip(), "--set").split(".")
    if not equals or not all(steps):
        raise BadInput(f"--set {clip(dotted)}: write dotted.key=value, such as --set 'grid.lr=[1e-3, 1e-2]'.")
    key: list[str | int] = []
    node: Node | None = root
    while steps:
        content = node.content if node else None
        step: str | int
        if isinstance(content, list):
            if steps[0] not in map(str, range(len(content))):
                raise BadInput(
                    f"--set {clip(dotted)}: `{clip(key[-1])}` is a list of {len(content)}. "
                    "Set the whole list, or one item by its number from 0."
                )
            step, used = int(steps[0]), 1
        else:
            used = _steps_in_name(steps, content if isinstance(content, dict) else {}, key)
            step = ".".join(steps[:used])
        key.append(step)
        node, steps = node and node.child(step), steps[used:]
    return root.put(key, _parse(text, "--set"))


def _steps_in_name(steps: list[str], entries: dict[str, Node], key: list[str | int]) -> int:
    """How many of the dotted steps make up the next key: names may hold dots themselves."""
    for count in range(len(steps), 0, -1):
        entry = entries.get(".".join(steps[:count]))
        if entry and (count == len(steps) or not isinstance(entry.content, Value)):
            return count
    is_listed_grid = len(key) == 2 and key[0] == "grid" and isinstance(key[1], int)
    return len(steps) if is_listed_grid or (len(key) == 1 and key[0] in _DOTTED_NAMES) else 1
