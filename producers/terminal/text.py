"""Small things that commands print."""

from __future__ import annotations

import json
import os
import re
import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence

from labq.model.text import shorten

_GAP = "  "
# Python writes these two, which JSON lacks. A number too large to hold is valid, and parsers read it as infinity.
_IN_JSON = {"Infinity": "1e999", "NaN": "null"}
_STRING_OR_CONSTANT = re.compile(r'"(?:[^"\\]|\\.)*"|Infinity|NaN')


def say(text: str) -> None:
    """Commentary. Results go to stdout."""
    print(text, file=sys.stderr, flush=True)


def spell_json(data: object, indent: int | None = None) -> str:
    """For output that holds users' values, such as a parameter of `.inf`."""
    text = json.dumps(data, indent=indent)
    if not any(constant in text for constant in _IN_JSON):
        return text
    return _STRING_OR_CONSTANT.sub(lambda found: _IN_JSON.get(found[0], found[0]), text)


def screen_width() -> int | None:
    """None in a pipe, where a row stays whole and on one line, unless COLUMNS is set."""
    return max(20, shutil.get_terminal_size().columns) if sys.stdout.isatty() or "COLUMNS" in os.environ else None


def wrapped(text: str, width: int | None, first: str = "", rest: str = "") -> list[str]:
    """A path or a command is never broken at a hyphen."""
    text = shorten(text, 2000)
    if not width:
        return [first + text]
    return textwrap.wrap(text, width, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False)


def columns(header: Sequence[str], rows: Sequence[Sequence[str]], width: int | None) -> Iterator[str]:
    """A table's lines. To fit, a long last cell moves below its row, and other cells lose their middle.

    rich's tables can do neither, and take half a millisecond for each row, where a run may have a million jobs.
    """
    table = [[shorten(cell, 2000) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)][:-1]
    while width and sum(widths) + len(_GAP) * len(widths) + len(header[-1]) > width and max(widths, default=0) > 4:
        widths[widths.index(max(widths))] -= 1
    for *cells, last in table:
        start = "".join(shorten(cell, room).ljust(room) + _GAP for cell, room in zip(cells, widths, strict=True))
        if not width or len(start) + len(last) <= width:
            yield (start + last).rstrip()
        else:
            yield start.rstrip()
            yield from wrapped(last, width, "    ", "    ")


def print_columns(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print(*columns(header, rows, screen_width()), sep="\n", flush=True)


def spell_note(note: str, tags: Sequence[str]) -> str:
    return shorten(" ".join([*(f"#{tag}" for tag in tags), note]).strip(), 300)
