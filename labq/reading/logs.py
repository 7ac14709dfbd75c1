"""Reading a job's log: what is new in it, its end as a terminal would show it, and why the job died."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from labq.files import exists_now
from labq.model.paths import AttemptDir
from labq.model.text import shorten, without_controls, without_escapes

MAX_LINE_CHARS = 500

_BLOCK_BYTES = 1 << 16
_END_BYTES = 1 << 12  # how much of each end of a line is looked at
_SEARCH_BYTES = 1 << 26  # how far back line breaks are sought
_READ_BYTES = 1 << 20  # at a time, when following

_CURSOR_UP = re.compile(rb"\x1b\[[0-9]*[AF]")

_RANK = re.compile(r"^\[rank[0-9]+\]: ?")
_FRAME = re.compile(r'\s+File ".*", line [0-9]+|╰─+╯')  # the second closes a traceback drawn by rich
_EXCEPTION = re.compile(r"[A-Za-z_][\w.<>]*(?::|$)")
_USAGE_ERROR = re.compile(r"[^\s:][^:]*: error: ")
# Hydra explains a bad override with no traceback, and then signs off.
_HYDRA_ERROR = re.compile(
    r"Could not (override|append|delete|find)|In '[^']*': |Error (parsing|merging|locating|in call)|You must specify"
    r"|Cannot find primary|LexerNoViableAlt|(mismatched|extraneous) input|no viable alternative|missing \w+ at"
)
_HYDRA_END = "Set the environment variable HYDRA_FULL_ERROR=1"


class Tailer:
    """Follows a growing file. One that does not exist yet counts as empty, and so does a pipe, which would block."""

    def __init__(self, path: Path, start: int = 0) -> None:
        self.path = path
        self._offset = start

    def skip_to_end(self) -> None:
        self._offset = size_now(self.path)

    def new_bytes(self) -> Iterator[bytes]:
        end = size_now(self.path)
        while data := self._read(end):
            self._offset += len(data)
            yield data

    def _read(self, end: int) -> bytes:
        if end <= self._offset:
            return b""
        with open(self.path, "rb", buffering=0) as file:
            return os.pread(file.fileno(), min(_READ_BYTES, end - self._offset), self._offset)


def size_now(path: Path) -> int:
    """Of a file that another host may be writing. 0 if there is none yet, or a pipe."""
    with suppress(FileNotFoundError):
        if exists_now(path) and path.is_file():
            with open(path, "rb", buffering=0) as file:  # on NFS, only opening it refreshes a cached size
                return file.seek(0, os.SEEK_END)
    return 0


def printed_at(attempt: AttemptDir) -> float | None:
    """When any rank last printed or called `labq.log`, by the file server's clock. Raises OSError."""
    times = []
    for path in (*map(attempt.rank_log, attempt.ranks()), attempt.logged):
        if exists_now(path) and path.is_file():
            with open(path, "rb", buffering=0) as file:  # on NFS, only opening it refreshes a cached time
                times.append(os.fstat(file.fileno()).st_mtime)
    return max(times, default=None)


def last_lines(path: Path, count: int) -> list[str]:
    """Up to `count` lines from the end of a file, oldest first; none if it cannot be read."""
    try:
        if not exists_now(path) or not path.is_file():  # opening a pipe would block
            return []
        with open(path, "rb") as file:
            return last_lines_of(file, count)
    except OSError:
        return []


def last_lines_of(file: BinaryIO, count: int) -> list[str]:
    return list(islice(_shown_backwards(file), count))[::-1]


def tail(path: Path, lines: int = 20) -> str:
    """The end of a log, without colours, and with only the last drawing of each progress bar."""
    return "\n".join(last_lines(path, lines))


def last_error(path: Path) -> str | None:
    """The exception line of the log's last traceback, or the complaint of an argument parser or of Hydra."""
    found = by_hydra = None
    in_traceback = is_ignored = has_usage = False
    for line in last_lines(path, 400):
        line = _RANK.sub("", line)
        if line.startswith("Exception ignored"):  # noise from an interpreter that is already going down
            is_ignored = True
        elif _FRAME.match(line):
            in_traceback = True
        elif in_traceback and _EXCEPTION.match(line):
            # torchrun adds an exception of its own, which only says that a rank had one.
            if not is_ignored and not (found and "ChildFailedError" in line):
                found = line
            in_traceback = is_ignored = False
        elif _USAGE_ERROR.match(line) or line.startswith("labq.errors."):  # a Trainer's comes without a traceback
            found = line
        elif line.startswith("usage: "):
            has_usage, in_traceback = True, False
        elif has_usage and line.startswith("error: "):  # LightningCLI's parser names no program
            found, has_usage = line, False
        elif _HYDRA_ERROR.match(line):
            by_hydra, in_traceback = line, False
        elif line.startswith(_HYDRA_END):
            found = found or by_hydra
        elif line[:1].strip():
            in_traceback = False
    return found and shorten(found, 300)


def _shown_backwards(file: BinaryIO) -> Iterator[str]:
    has_text = was_redraw = False
    for raw in _lines_backwards(file):
        # Nested bars redraw with a line break and a move up, not with a carriage return alone.
        is_redraw = bool(_CURSOR_UP.search(raw))
        if not (is_redraw and was_redraw):
            drawings = without_escapes(raw.decode(errors="replace")).split("\r")
            line = next(filter(None, (without_controls(drawing).rstrip() for drawing in reversed(drawings))), "")
            has_text = has_text or bool(line)
            if has_text:
                yield shorten(line, MAX_LINE_CHARS)
        was_redraw = is_redraw


def _lines_backwards(file: BinaryIO) -> Iterator[bytes]:
    """The lines from the last to the first, long ones without their middle."""
    position = file.seek(0, os.SEEK_END)
    floor = max(0, position - _SEARCH_BYTES)
    rest = b""
    while position > floor:
        size = min(_BLOCK_BYTES, position - floor)
        position = file.seek(position - size)
        rest, *lines = (file.read(size) + rest).split(b"\n")
        rest = _ends(rest)
        yield from map(_ends, reversed(lines))
    yield rest


def _ends(line: bytes) -> bytes:
    return line if len(line) <= 2 * _END_BYTES else line[:_END_BYTES] + line[-_END_BYTES:]
