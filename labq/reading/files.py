"""Reading the numbers under one key from a JSON, JSON Lines or CSV file that a job wrote."""

from __future__ import annotations

import ast
import csv
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from labq.model.text import shorten
from labq.reading.numbers import Unread, whole_number
from labq.reading.parts import Part

MAX_DOCUMENT_CHARS = 1 << 25  # a JSON document is parsed whole; JSON Lines and CSV have this limit for each line

_HEAD_LINES = 200  # where a header, and the keys to suggest, are sought
_MAX_LITERAL_CHARS = 1 << 20
_SCALAR = re.compile(r"(?<=: )(?:(?:np\.\w+|tensor)\(([^(),\[]+)[^()]*\)|(-?inf|nan))(?=[,}])")  # as `repr` has them
_DELIMITERS = ",;\t|"
_BLANKS = {"", "-", "--", "na", "n/a", "#n/a", "<na>", "null", "none"}
_DECIMAL_COMMA = re.compile(r"[-+]?[0-9]+,[0-9]+(?:[eE][-+]?[0-9]+)?\s*%?")
_AMBIGUOUS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}\s*%?")
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder(parse_int=float, strict=False)


class Unreadable(Exception):
    """`problem` continues a sentence about the file and is the same for alike files; `detail` is this file's."""

    def __init__(self, problem: str, detail: str) -> None:
        super().__init__(problem, detail)
        self.problem, self.detail = problem, shorten(detail, 200)


class Keyed:
    """Reads the values under `key` from one file, part after part, each with what its record has under `step`."""

    def __init__(self, key: str, step: str | None = None) -> None:
        self.key, self.step = key, step
        self._delimiter = self._heading = ""
        self._header: list[str] = []
        self._is_pairs = False  # a CSV file of `name,value` rows

    def read(self, part: Part) -> Iterator[tuple[float | None, float | Unread]]:
        """In the file's order. Empty cells and nulls are passed over."""
        key = self.key
        items: Iterator[tuple[Any, Any]]
        if _is_json(part.path):
            items = (item for record in json_records(part, key) for item in _lookup(record, key, self.step))
        else:
            items = self._cells(part)
        for step, item in items:
            if (number := as_number(item)) is not None:
                yield as_number(step), number
            elif isinstance(item, Unread):
                yield None, item
            elif item is not None and not (isinstance(item, str) and item.strip().lower() in _BLANKS):
                shown = json.dumps(item, ensure_ascii=False)
                raise Unreadable(f"has something other than a number under {key}", f"{key}: {shown}")

    def _cells(self, part: Part) -> Iterator[tuple[str | None, str | Unread]]:
        """Those under the heading `key`; or, in a file of `name,value` rows, those beside it."""
        if (skipped := 0 if self._header else self._find_header(part)) is None:
            return
        rows, heading = islice(_rows(part, self._delimiter), skipped, None), self._heading
        if self._is_pairs:
            pairs = (row for row in rows if len(row) > 1 and row[0] == heading)
            yield from ((None, _cell(row, self._header, 1, self.key)) for row in pairs)
            return
        column, steps = self._header.index(heading), _position(self._header, self.step)
        for row in rows:
            if _is_header(row, heading):  # a restarted script wrote it again, perhaps with other columns
                self._header, column, steps = row, row.index(heading), _position(row, self.step)
            elif len(row) > column and row[column] != heading and not row[0].startswith("#"):
                step = _with_decimal_point(row[steps], self.step or "") if steps is not None and row[steps:] else None
                yield step, _cell(row, self._header, column, self.key)

    def _find_header(self, part: Part) -> int | None:
        """Returns how many of the part's rows stand before its values."""
        for delimiter in _DELIMITERS:
            for position, header in enumerate(islice(_rows(Part(part.path), delimiter), _HEAD_LINES)):
                if (column := _position(header, self.key)) is None:
                    continue
                self._delimiter, self._header, self._heading = delimiter, header, header[column]
                self._is_pairs = column == 0 and len(header) == 2 and whole_number(header[1]) is not None
                if self._is_pairs:
                    return 0
                for row in _rows(Part(part.path, 0, part.start), delimiter):
                    self._header = row if _is_header(row, self._heading) else self._header
                return 0 if part.start else position + 1
        return None


def is_document(part: Part) -> bool:
    """Whether it is JSON that must be read whole, and not line by line."""
    if not _is_json(part.path) or part.path.suffix == ".jsonl":
        return False
    with Part(part.path).open() as file:
        line = file.readline(_MAX_LITERAL_CHARS)
    return not (line.startswith("{") and line.endswith("}\n"))


def keys_in(path: Path) -> list[str]:
    """The keys that the beginning of a file offers."""
    if _is_json(path):
        keys = (key for record in islice(json_records(Part(path)), _HEAD_LINES) for key in _dotted_keys(record))
        return list(dict.fromkeys(islice(keys, 10_000)))
    rows = (row for delimiter in _DELIMITERS for row in islice(_rows(Part(path), delimiter), 10))
    return [cell for cell in max(rows, key=len, default=[]) if cell]


def as_number(item: Any) -> float | None:
    if isinstance(item, str):
        return whole_number(item)
    return item if isinstance(item, float) else None


def json_records(part: Part, key: str | None = None) -> Iterator[Any]:
    """The documents of a JSON file, or the lines of a JSON Lines file. Every number in them is a float.

    A line that is whole but invalid is refused if it names `key`: passing over it would give an older number.
    """
    has_records, is_lines = False, part.path.suffix == ".jsonl"
    with part.open() as file:
        for line in _lines(file):
            # A record begins its line. Whatever else there is was torn by a kill, or printed in between.
            if line.startswith(("{", "[")) or (has_records and line.lstrip().startswith("{")):
                try:
                    yield from _documents(line)
                    has_records = True
                except (ValueError, RecursionError):
                    if not has_records and (not is_lines or len(line.strip()) == 1):
                        break  # one document over several lines
                    if key and line.rstrip().endswith(("}", "},")) and key.rpartition(".")[2] in line:
                        raise Unreadable("has a line that is not valid JSON", line) from None
    if not has_records:
        yield from _whole_file(part)


def logged_calls(part: Part) -> Iterator[tuple[float | None, float | None, dict[str, float]]]:
    """The step, time and numbers of each line in a metrics.jsonl, or of a return.json. Damage is passed over."""
    with suppress(OSError, Unreadable):
        for record in json_records(part):
            if isinstance(record, dict) and isinstance(metrics := record.get("metrics"), dict):
                numbers = {name: number for name, item in metrics.items() if (number := as_number(item)) is not None}
                yield as_number(record.get("step")), as_number(record.get("time")), numbers


def _whole_file(part: Part) -> Iterator[Any]:
    with part.open() as file:
        text = file.read(MAX_DOCUMENT_CHARS + 1)
    if len(text) > MAX_DOCUMENT_CHARS:
        raise Unreadable("is too large to read as one JSON document", "Write the metrics to a file of their own.")
    try:
        yield from _documents(text)
    except json.JSONDecodeError as error:
        raise Unreadable("is not valid JSON", f"line {error.lineno}, column {error.colno}: {error.msg}") from None
    except RecursionError:
        raise Unreadable("is nested too deeply", "Write the metrics to a file of their own.") from None


def _documents(text: str) -> list[Any]:
    """Several, since `json.dump` to a file opened for appending puts one straight after another."""
    documents, position = [], 0
    try:
        while (space := _SPACE.match(text, position)) and space.end() < len(text):
            document, position = _DECODER.raw_decode(text, space.end())
            documents.append(document)
    except json.JSONDecodeError:
        # What `print(metrics, file=file)` writes, or a loop that leaves a last comma.
        if len(text) <= _MAX_LITERAL_CHARS and text.rstrip().endswith(("}", "]")):
            with suppress(ValueError, TypeError, SyntaxError, MemoryError):
                return [_DECODER.decode(json.dumps(ast.literal_eval(_SCALAR.sub(r'"\1\2"', text.strip()))))]
        raise
    return documents


def _lookup(node: Any, key: str | None, step: str | None = None) -> Iterator[tuple[Any, Any]]:
    """What a dotted key leads to. A name may hold dots itself, and a list is a series unless the key indexes it.

    Each comes after its step: what the nearest mapping around it has under `step`, or its match in a list there.
    """
    if isinstance(node, list):
        index, _, rest = (key or "").partition(".")
        if re.fullmatch(r"-?[0-9]{1,9}", index) and -len(node) <= int(index) < len(node):
            yield from _lookup(node[int(index)], rest or None, step)
        else:
            for item in node:
                yield from _lookup(item, key, step)
    elif key is None:
        yield None, node
    elif isinstance(node, dict):
        ends = [len(key)] if key in node else [dot.start() for dot in re.finditer(r"\.", key)]
        for name in (key[:end] for end in ends if key[:end] in node):
            inner = None if name == key else key[len(name) + 1 :]
            found = _lookup(node[name], inner, step and step.removeprefix(f"{name}."))
            yield from _with_steps(list(found), [each for _, each in _lookup(node, step)]) if step else found


def _with_steps(found: list[tuple[Any, Any]], steps: list[Any]) -> list[tuple[Any, Any]]:
    if len(steps) != len(found) or any(own is not None for own, _ in found):
        return found
    return [(step, item) for step, (_, item) in zip(steps, found, strict=True)]


def _dotted_keys(node: Any, prefix: str = "", depth: int = 8) -> Iterator[str]:
    if isinstance(node, dict) and depth:
        for name, item in node.items():
            yield from _dotted_keys(item, f"{prefix}{name}.", depth - 1)
    elif isinstance(node, list) and depth:
        for item in node[:3] + node[3:][-1:]:
            yield from _dotted_keys(item, prefix, depth - 1)
    elif prefix:
        yield prefix[:-1]


def _position(header: list[str], key: str | None) -> int | None:
    if key is None:
        return None
    names, wanted = (
        (header, key) if key in header else ([name.lstrip("# ").casefold() for name in header], key.casefold())
    )
    return names.index(wanted) if wanted in names else None


def _is_header(row: list[str], heading: str) -> bool:
    return heading in row and all(whole_number(cell) is None for cell in row)


def _cell(row: list[str], header: list[str], column: int, key: str) -> str | Unread:
    last = len(header) - 1
    # Text in the last column may hold the delimiter, and moves nothing before it.
    if any(row[last + 1 :]) and (column == last or not row[last] or whole_number(row[last]) is not None):
        return Unread(
            f"has a row with more cells than its header, so the one under {key} may be another column's. "
            "Write a header that names every column",
            f"{len(row)} cells under {len(header)} headings: {', '.join(row)}",
        )
    return _with_decimal_point(row[column], key)


def _with_decimal_point(cell: str, key: str) -> str:
    if _AMBIGUOUS.fullmatch(cell):
        raise Unreadable(
            f"has a number under {key} that can be read in two ways",
            f"{key}: {cell}. Write it with a decimal point and no thousands separator.",
        )
    return cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell


def _rows(part: Part, delimiter: str) -> Iterator[list[str]]:
    with part.open() as file:
        reader = csv.reader(_lines(file), delimiter=delimiter, skipinitialspace=True)
        try:
            for row in reader:
                yield [cell.strip() for cell in row]
        except csv.Error as error:
            raise Unreadable("is not valid CSV", f"line {reader.line_num}: {error}") from None


def _is_json(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix in (".json", ".jsonl", ".ndjson", ".csv", ".tsv"):
        return "json" in suffix
    with Part(path).open() as file:
        return file.read(1000).lstrip().startswith(("{", "["))


def _lines(file: TextIO) -> Iterator[str]:
    return iter(lambda: file.readline(MAX_DOCUMENT_CHARS), "")
