"""A `template` file, cut at the places where parameters go, in the form that `labq.model.commands` fills in.

The file belongs to the user's script and may hold tags that only it knows, so it is edited and never interpreted.
"""

from __future__ import annotations

import copy
import io
import json
import re
import secrets
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from labq.model.spec import Template
from producers.config.document import clip, problem
from producers.config.reader import TAG, syntax_error

_SUFFIXES = (".yaml", ".yml", ".json")


@dataclass(frozen=True)
class Cut:
    template: Template
    names: list[str]  # the parameters that it sets
    added: dict[str, list[str]]  # those that the file lacked, each with the names that it has there


def cut_template(
    text: str, suffix: str, label: str, names: Sequence[str], required: Collection[str], optional: Collection[str] = ()
) -> Cut:
    """Make a place for each of `names` that the file has, and for the `required` ones even if it has not.

    A job that lacks an `optional` one gets the file's own value.
    """
    if suffix.lower() not in _SUFFIXES:
        raise problem(label, f"a template is YAML or JSON, and its name ends in {', '.join(_SUFFIXES)}.")
    is_json = suffix.lower() == ".json"
    mark = f"labq{secrets.token_hex(8)}x"
    placed: list[str] = []
    added: dict[str, list[str]] = {}
    defaults: dict[str, str] = {}
    try:
        root = _compose(text, label, is_json)
        for name in sorted(names):  # so that the order in the config changes nothing
            slot = f"{mark}{len(placed)}x"
            found, siblings = _look_up(root, name)
            is_block = name in ("seed", "dataset") and not isinstance(found, yaml.ScalarNode)
            if name in required or (found is not None and not is_block):
                if outer := next((other for other in placed if name.startswith(f"{other}.")), None):
                    raise problem(label, f"`{clip(name)}` lies inside `{clip(outer)}`, and both are set. Keep one.")
                if name in optional:
                    if found is None:
                        remedy = "Give it a default in this file, or a value in every grid."
                        raise problem(label, f"there is no `{clip(name)}` for the grids that lack it. {remedy}")
                    defaults[name] = _to_json(found) if is_json else _to_flow(found)
                _set(root, name, slot, label)
                placed.append(name)
                if found is None:
                    added[name] = siblings
        edited = _to_json(root) + "\n" if is_json else yaml.serialize(root, allow_unicode=True, width=2**30)
    except RecursionError:
        raise problem(label, "this is nested too deeply. Flatten it.") from None
    parts = re.split(rf"{mark}([0-9]+)x", edited)
    parts[1::2] = [placed[int(number)] for number in parts[1::2]]
    return Cut(Template(suffix, parts, defaults=defaults or None), placed, added)


def _compose(text: str, label: str, is_json: bool) -> Any:
    if is_json:
        try:
            data = json.loads(text)
        except ValueError as error:
            raise problem(label, f"not valid JSON: {error}. Mend it there.") from None
        root = _from_json(data)
    else:
        try:
            root = yaml.compose(io.StringIO(text), yaml.SafeLoader) or _mapping()
        except yaml.YAMLError as error:
            raise syntax_error(error, text, label) from None
    if not isinstance(root, yaml.MappingNode):
        raise problem(label, "a template is made of keys and values, so that parameters can be set in it.")
    return root


def _mapping() -> yaml.MappingNode:
    return yaml.MappingNode(f"{TAG}map", [])


def _scalar(text: str) -> yaml.ScalarNode:
    return yaml.ScalarNode(f"{TAG}str", text)


def _from_json(data: Any) -> yaml.Node:
    if isinstance(data, dict):
        return yaml.MappingNode(f"{TAG}map", [(_scalar(name), _from_json(item)) for name, item in data.items()])
    if isinstance(data, list):
        return yaml.SequenceNode(f"{TAG}seq", [_from_json(item) for item in data])
    return _scalar(json.dumps(data))


def _to_json(node: yaml.Node, indent: str = "\n") -> str:
    if isinstance(node, yaml.MappingNode):
        inner = indent + "  "
        entries = (f"{inner}{json.dumps(key.value)}: {_to_json(item, inner)}" for key, item in node.value)
        return "{" + ",".join(entries) + indent + "}"
    if isinstance(node, yaml.SequenceNode):
        return "[" + ", ".join(_to_json(item, indent) for item in node.value) + "]"
    return str(node.value)


def _to_flow(node: yaml.Node) -> str:
    """YAML that may stand wherever a scalar may."""
    if node.tag == f"{TAG}null":
        return "null"
    listed = yaml.SequenceNode(f"{TAG}seq", [node], flow_style=True)
    return str(yaml.serialize(listed, allow_unicode=True, width=2**30)).strip()[1:-1]


def _entries(node: yaml.Node, seen: set[int]) -> Iterator[tuple[str, yaml.Node]]:
    """A node's children by name or number, with merged ones after its own."""
    if isinstance(node, yaml.SequenceNode):
        yield from ((str(index), item) for index, item in enumerate(node.value))
    elif isinstance(node, yaml.MappingNode) and id(node) not in seen:
        seen.add(id(node))
        yield from ((str(key.value), item) for key, item in reversed(node.value) if key.tag != f"{TAG}merge")
        for merged in (item for key, item in node.value if key.tag == f"{TAG}merge"):
            for source in merged.value if isinstance(merged, yaml.SequenceNode) else [merged]:
                yield from _entries(source, seen)


def _step(node: yaml.Node, name: str) -> tuple[str, str, yaml.Node | None]:
    """The first key in a dotted name, the rest of the name, and what the node has there. Keys may hold dots."""
    fitting = [entry for entry in _entries(node, set()) if f"{name}.".startswith(f"{entry[0]}.")]
    key, child = max(fitting, key=lambda entry: len(entry[0])) if fitting else (name.partition(".")[0], None)
    return key, name[len(key) + 1 :], child


def _look_up(node: yaml.Node, name: str) -> tuple[yaml.Node | None, list[str]]:
    rest = name
    while True:
        before = name.removesuffix(rest)
        _, rest, child = _step(node, rest)
        if child is None or not rest:
            return child, [before + key for key, _ in _entries(node, set())]
        node = child


def _set(node: yaml.Node, name: str, slot: str, label: str) -> None:
    """Edit as one would by hand: aliases follow a changed anchor, and a changed alias leaves its anchor alone."""
    rest = name
    is_shared = False
    while rest:
        key, rest, child = _step(node, rest)
        if isinstance(node, yaml.ScalarNode) and node.tag == f"{TAG}null":
            _become(node, _mapping())
        if isinstance(node, yaml.ScalarNode) or (isinstance(node, yaml.SequenceNode) and child is None):
            raise problem(label, f"`{clip(name)}` cannot be set, since what should hold `{clip(key)}` is no mapping.")
        if child is None or is_shared or not _is_written_in(node, key, child):
            is_shared = child is not None
            child = _mapping() if child is None else copy.copy(child)
            child.value = copy.copy(child.value)
            _attach(node, key, child)
        node = child
    _become(node, _scalar(slot))


def _is_written_in(node: Any, key: str, child: Any) -> bool:
    """Whether the child stands under this key in the file, and is not an alias or a merge of something earlier."""
    if child.start_mark is None or node.start_mark is None:
        return node.start_mark is None and child.start_mark is None
    if isinstance(node, yaml.SequenceNode):
        return bool(child.start_mark.index > node.start_mark.index and node.value.index(child) == int(key))
    own = [name for name, item in node.value if item is child and name.value == key and name.start_mark]
    return any(child.start_mark.index > name.start_mark.index for name in own)


def _attach(node: yaml.Node, key: str, child: yaml.Node) -> None:
    if isinstance(node, yaml.SequenceNode):
        node.value[int(key)] = child
    elif any(name.value == key for name, _ in node.value):
        node.value = [(name, child if name.value == key else item) for name, item in node.value]
    else:
        node.value.append((_scalar(key), child))


def _become(node: yaml.Node, other: yaml.Node) -> None:
    # In place, since every alias of a node is that same object.
    node.__class__, node.__dict__ = other.__class__, {**other.__dict__, "start_mark": node.start_mark}
