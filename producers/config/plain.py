"""Files that PyYAML wrote, read as it reads them: a dataset's config.yaml, and CosyPose's with their Python tags."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import yaml

from producers.config.document import Node, problem
from producers.config.reader import TAG, syntax_error

NAMESPACE = "python/object:argparse.Namespace"

_PATH = re.compile(r"python/object/apply:pathlib\.(_local\.)?(Pure)?(Posix)?Path")


class _PlainLoader(yaml.SafeLoader):
    """Takes the tags that CosyPose writes for the data beneath them."""


def _untagged(loader: yaml.SafeLoader, tag: str, node: yaml.Node) -> Any:
    tag = f"python/{tag}"
    if tag == NAMESPACE and isinstance(node, yaml.MappingNode):
        return loader.construct_mapping(node, deep=True)
    if (tag == "python/tuple" or _PATH.fullmatch(tag)) and isinstance(node, yaml.SequenceNode):
        items = loader.construct_sequence(node, deep=True)
        return items if tag == "python/tuple" else str(Path(*map(str, items)))
    raise yaml.MarkedYAMLError(problem=f"only plain data is read, and not !!{tag}", problem_mark=node.start_mark)


_PlainLoader.add_multi_constructor(f"{TAG}python/", _untagged)


def is_namespace(text: str) -> bool:
    return bool(re.search(f"^(--- )?!!{NAMESPACE}", text, re.MULTILINE))


def read_plain(text: str, label: str) -> Node:
    try:
        data = yaml.load(text, _PlainLoader)
    except yaml.YAMLError as error:
        raise syntax_error(error, text, label) from None
    except (ValueError, RecursionError) as error:
        raise problem(label, f"not valid YAML: {error}.") from None
    if not isinstance(data, dict):
        raise problem(label, "this is no dataset's config. Restore it, or record anew with --overwrite.")
    return Node({str(name): Node(Node.of(item, [str(name)]).content, label) for name, item in data.items()}, label)
