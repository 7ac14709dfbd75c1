"""Writing a run's config.yaml and best.yaml, so that the config reader finds the same values and spellings."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import yaml

from labq.errors import BadInput
from labq.model.values import Value, type_scalar

_TAG = "tag:yaml.org,2002:"
_DUMPER = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_RESOLVER = yaml.resolver.Resolver()


def write_yaml(tree: Any) -> str:
    """`tree` is dicts and lists of `Value`s."""
    return str(yaml.serialize(_node(tree), Dumper=_DUMPER, allow_unicode=True, width=2**30))


def read_written(text: bytes) -> dict[str, Any]:
    """The mapping that `write_yaml` made a text from."""
    with suppress(yaml.YAMLError):
        if isinstance(root := yaml.compose(text, _LOADER), yaml.MappingNode):
            return dict(_tree(root))
    raise BadInput("The run's config.yaml is damaged.")


def _tree(node: Any) -> Any:
    if isinstance(node, yaml.MappingNode):
        return {key.value: _tree(item) for key, item in node.value}
    if isinstance(node, yaml.SequenceNode):
        return list(map(_tree, node.value))
    data = node.value if node.style and node.tag == f"{_TAG}str" else type_scalar(node.value)
    return Value(node.value, float(data) if node.value in ("inf", "-inf", "nan") and "float" in node.tag else data)


def _node(tree: Any) -> yaml.Node:
    if isinstance(tree, dict):
        return yaml.MappingNode(f"{_TAG}map", [(_text(name), _node(item)) for name, item in tree.items()])
    if isinstance(tree, list):
        items = list(map(_node, tree))
        is_flat = all(isinstance(item, yaml.ScalarNode) for item in items)
        return yaml.SequenceNode(f"{_TAG}seq", items, flow_style=is_flat)
    text, data = tree.text, tree.data
    if isinstance(text, dict):
        return _node({name: Value(item, data[name]) for name, item in text.items()})
    if isinstance(text, list):
        return _node(list(map(Value, text, data)))
    if isinstance(data, str):
        return _text(text)
    if isinstance(data, float) and not isinstance(type_scalar(text), float):  # Python's `inf`
        return yaml.ScalarNode(f"{_TAG}float", text)
    # PyYAML leaves out the tag that it would infer itself, and then writes the spelling bare.
    return yaml.ScalarNode(_RESOLVER.resolve(yaml.ScalarNode, text, (True, False)), text)  # type: ignore[no-untyped-call]


def _text(text: str) -> yaml.Node:
    """PyYAML quotes what YAML 1.1 would misread. This adds what 1.2 would, and a curly quote, which labq refuses."""
    if not text.isprintable():
        style: str | None = "|" if text.replace("\n", "").isprintable() else '"'
    else:
        starts_plainly = text[:1].isascii() or text[:1].isalnum()
        style = None if starts_plainly and isinstance(type_scalar(text), str) else "'"
    return yaml.ScalarNode(f"{_TAG}str", text, style=style)
