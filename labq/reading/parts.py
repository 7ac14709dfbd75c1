"""The part of a file that one attempt wrote."""

from __future__ import annotations

import codecs
import io
import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TextIO

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_LINE_BYTES = 1 << 13
_MAY_BE_TORN = re.compile(r"[0-9.](?:[eE][-+]?)?\Z")


@dataclass(frozen=True)
class Part:
    path: Path
    start: int = 0  # in bytes
    end: int | None = None
    encoding: str | None = None  # if the file's first bytes are not to decide it

    def marked_encoding(self) -> str | None:
        """The one that the file's byte order mark names, in a form that can decode from the middle of the file."""
        if self.encoding:
            return self.encoding
        with open(self.path, "rb") as file:
            head = file.read(4)
        return next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)

    def open(self) -> TextIO:
        encoding = self.marked_encoding()
        file = open(self.path, "rb")  # noqa: SIM115 (the wrapper closes it)
        encoding = encoding or json.detect_encoding(file.read(4))
        mark = "\ufeff".encode(encoding)
        file.seek(self.start)
        if file.read(len(mark)) != mark:  # some programs write another each time that they append
            file.seek(self.start)
        bounded = file if self.end is None else io.BufferedReader(_Bounded(file, self.end))
        return io.TextIOWrapper(bounded, encoding, errors="replace")

    def without_torn_line(self) -> Part:
        """For an attempt that was interrupted: an unfinished last line that ends in a number may hold half of it."""
        encoding = self.marked_encoding() or "utf-8"
        end = self.path.stat().st_size if self.end is None else self.end
        with open(self.path, "rb") as file:
            start = file.seek(max(0, end - _LINE_BYTES))
            tail = file.read(end - start).decode(encoding, errors="replace")
        line = tail[max(tail.rfind("\n"), tail.rfind("\r")) + 1 :]
        if line == tail or not _MAY_BE_TORN.search(line):
            return self
        return replace(self, end=max(self.start, end - len(line.encode(encoding))))

    def whole_lines(self, budget_bytes: int | None = None) -> Part:
        """For a file that still grows: as far as its last line break, or the last one within a budget."""
        assert self.end is not None
        if self.end <= self.start:
            return self
        breaks = [each.encode(self.marked_encoding() or "utf-8") for each in "\n\r"]
        goal = min(self.end, self.start + budget_bytes // 4 * 4) if budget_bytes else self.end
        with open(self.path, "rb") as file:
            for end in range(goal, self.start, -_LINE_BYTES):
                start = file.seek(max(self.start, end - _LINE_BYTES))
                if (found := max(map(file.read(end - start).rfind, breaks))) >= 0:
                    return replace(self, end=start + found + len(breaks[0]))
        return self.whole_lines() if goal < self.end else replace(self, end=self.start)


class _Bounded(io.RawIOBase):
    def __init__(self, file: io.BufferedReader, end: int) -> None:
        self._file, self._end = file, end

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._file.readinto(memoryview(buffer)[: max(0, self._end - self._file.tell())])

    def close(self) -> None:
        self._file.close()
        super().close()
