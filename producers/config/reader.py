"""YAML or JSON text to a tree. PyYAML parses; scalars are typed here, as YAML 1.2 does, and keep their spelling."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from labq.errors import BadInput
from labq.model.values import Value, type_scalar
from producers.config.document import MAX_DEPTH, Node, check_limits, check_text, clip, problem

MAX_FILE_BYTES = 4_000_000
MAX_STORED_BYTES = 400_000_000  # a run's config.yaml, where aliases, ranges and templates are written out
TAG = "tag:yaml.org,2002:"
CURLY_QUOTES = "\u2018\u2019\u201c\u201d\u201e"

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_COLLECTION_TAGS = (None, "!", f"{TAG}seq", f"{TAG}map", f"{TAG}python/tuple")
_ODD_SPACE = re.compile("(?:^|[:,-]) *[\xa0\u2000-\u200b\u202f\u3000]")


def read_text(path: Path, label: str, max_bytes: int = MAX_FILE_BYTES) -> str:
    try:
        with open(path, "rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise problem(label, f"cannot be read ({error.strerror}). Give the path of a YAML or JSON file.") from None
    if len(raw) > max_bytes:
        raise problem(label, f"is over the limit of {max_bytes // 10**6} MB. Keep data in a file of its own.")
    return decode(raw, label)


def decode(raw: bytes, label: str) -> str:
    """From UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise problem(f"{label}, line {line}", "this is not UTF-8 text. Save the file as UTF-8.") from None


def read_yaml(text: str, label: str, *, numbered: bool = True) -> Node:
    """The tree of the one document in `text`. Origins begin with `label`."""
    try:
        return _Builder(yaml.parse(_respell_json(text), _LOADER), label, numbered).document()
    except yaml.YAMLError as error:
        raise syntax_error(error, text, label, numbered=numbered) from None


def _respell_json(text: str) -> str:
    """JSON with its strings escaped as YAML has them, which takes neither surrogate pairs nor control characters."""
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return text

    def respell(match: re.Match[str]) -> str:
        return '"{}"'.format(json.loads(match[0]).encode("unicode_escape").decode().replace('"', r"\""))

    return re.sub(r'"[^"\\]*(?:\\.[^"\\]*)*"', respell, text)


def syntax_error(error: yaml.YAMLError, text: str, label: str, *, numbered: bool = True) -> BadInput:
    """Explain a parser's error. It never quotes the line, which might hold a password."""
    lines = [*text.splitlines(), ""]
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        last = min(error.problem_mark.line, len(lines) - 1)
        first = min(error.context_mark.line, last) if error.context_mark else last
        cause = error.problem
        if "nesting depth" in (cause or ""):  # the scanner looks ahead, and has a limit of its own
            check_limits(f"{label}, line {last + 1}" if numbered else label, depth=MAX_DEPTH + 1)
        if first < last:
            cause = f"{cause}, {error.context} that begins on line {first + 1}"
        is_block = "block" in (error.context or "")
        suspects = [last, *([] if is_block else range(first, last)), max(last - 1, 0)]
    else:
        found = yaml.reader.Reader.NON_PRINTABLE.search(text)
        last = text.count("\n", 0, found.start()) if found else 0
        cause, suspects = f"it holds the control character {found[0]!a}" if found else "it is not text", []
    hints = ((number, hint) for number in suspects if (hint := _hint(lines[number])))
    number, hint = next(hints, (last, "Check the indentation, quotes and brackets." if suspects else "Remove it."))
    return problem(f"{label}, line {number + 1}" if numbered else label, f"not valid YAML: {cause}. {hint}")


def _hint(line: str) -> str | None:
    if line.lstrip().startswith("```"):
        return "This line is a Markdown code fence: remove it."
    if re.match(r" *\t\s*\S", line):
        return "This line is indented with a tab: use spaces."
    if re.search(f"(^|[\\s\\[{{,])[{CURLY_QUOTES}]", line):
        return "This line has curly quotes: use straight ones (\" or ')."
    if _ODD_SPACE.search(line):
        return "This line has a non-breaking or invisible space: use ordinary ones."
    if re.search(r'"[^"]*\\[^"\\nt]', line):
        return "A backslash is an escape between double quotes: use single quotes."
    if re.search(r":\s+[^\s\"'\[{][^#]*: |\{[\w./-]*\}[^\s,\]}\"']|:\s+[%@`*]", line):
        return "Text that holds `: ` or braces, or begins with a symbol, needs quotes around it."
    return None


class _Builder:
    """Builds from events, so that limits hold before anything is expanded, and no tag can call anything."""

    def __init__(self, events: Iterator[Any], label: str, numbered: bool) -> None:
        self._events, self._label, self._numbered = events, label, numbered
        self._anchors: dict[str, Node] = {}

    def document(self) -> Node:
        starts = (event for event in self._events if isinstance(event, yaml.DocumentStartEvent))
        root = None
        for start in starts:
            event = next(self._events)
            if isinstance(event, yaml.ScalarEvent) and not (event.value or event.style):
                continue  # a stray `---`
            if root is not None:
                raise problem(self._origin(start), "a second YAML document begins here. Give each a file of its own.")
            root = self._node(event, 0)
        return root or Node(Value.of(None), self._label)

    def _origin(self, event: Any) -> str:
        return f"{self._label}, line {event.start_mark.line + 1}" if self._numbered else self._label

    def _node(self, event: Any, depth: int, origin: str | None = None) -> Node:
        origin = origin or self._origin(event)
        check_limits(origin, depth=depth)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise problem(
                    origin, "this alias has no finished anchor above it. Text that begins with * needs quotes."
                )
            return self._alias(self._anchors[event.anchor], origin)
        content: Value | list[Node] | dict[str, Node]
        if isinstance(event, yaml.ScalarEvent):
            content = self._scalar(event, origin)
        elif event.tag not in _COLLECTION_TAGS:
            raise self._bad_tag(origin)
        elif isinstance(event, yaml.SequenceStartEvent):
            content = [self._node(item, depth + 1) for item in self._until(yaml.SequenceEndEvent)]
        else:
            content = self._mapping(depth + 1)
        node = Node(content, origin, has_anchor=bool(event.anchor))
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    @staticmethod
    def _alias(node: Node, origin: str) -> Node:
        return replace(node, origin=origin, has_anchor=False) if isinstance(node.content, Value) else node

    def _until(self, end: type[yaml.Event]) -> Iterator[Any]:
        while not isinstance(event := next(self._events), end):
            yield event

    def _mapping(self, depth: int) -> dict[str, Node]:
        entries: dict[str, Node] = {}
        own: dict[str, int] = {}
        merged = 0
        for event in self._until(yaml.MappingEndEvent):
            origin = self._origin(event)
            key = self._node(event, depth).content
            if not isinstance(key, Value):
                raise problem(origin, "a key must be a plain name. Text with braces or brackets needs quotes.")
            name = check_text(key.text, origin)
            node = self._node(next(self._events), depth, origin)
            if name == "<<" and not getattr(event, "style", None):
                merged += node.values
                check_limits(origin, values=merged)
                for source in node.content if isinstance(node.content, list) else [node]:
                    if not isinstance(source.content, dict):
                        raise problem(origin, "`<<` merges mappings only. Give it the alias of one.")
                    entries |= {name: item for name, item in source.content.items() if name not in entries}
            elif name in own:
                raise problem(origin, f"duplicate key `{clip(name)}`: it is also on line {own[name]}. Keep one.")
            else:
                own[name], entries[name] = event.start_mark.line + 1, node
        return entries

    def _scalar(self, event: Any, origin: str) -> Value:
        text = event.value
        if event.tag is None and not event.style:
            if text and text[0] in CURLY_QUOTES:
                raise problem(origin, "YAML does not take curly quotes for quotes. Use straight ones (\" or ').")
            if _ODD_SPACE.match(text):
                raise problem(origin, "this line has a non-breaking or invisible space. Use ordinary ones.")
            return Value(text, type_scalar(text)) if text else Value.of(None)
        if event.tag in (None, "!", f"{TAG}str"):
            return Value(text, text)
        if event.tag == f"{TAG}float":
            try:
                return Value(text, float(type_scalar(text)))
            except (TypeError, ValueError, OverflowError):
                raise problem(origin, "this is tagged as a float but is no number. Remove the tag.") from None
        if event.tag in (f"{TAG}int", f"{TAG}bool", f"{TAG}null"):
            return Value(text, type_scalar(text)) if text else Value.of(None)
        raise self._bad_tag(origin)

    @staticmethod
    def _bad_tag(origin: str) -> BadInput:
        return problem(origin, "a config holds plain data, so remove this tag. Text that begins with ! needs quotes.")
