"""Small things that commands print."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path


def say(text: str) -> None:
    """Commentary. Results go to stdout."""
    print(text, file=sys.stderr, flush=True)


def short_path(path: Path, *, quoted: bool = False) -> str:
    text = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
    return shlex.quote(text) if quoted else text


def print_columns(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
