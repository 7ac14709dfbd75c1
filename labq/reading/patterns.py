"""Searching a log of any size for a metric's pattern."""

from __future__ import annotations

import math
import operator
import os
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import repeat

from labq.model.spec import Metric
from labq.model.text import without_escapes
from labq.reading.matcher import Found, find_all
from labq.reading.matching import UsersRegex
from labq.reading.numbers import DURATION, MAY_GO_ON, PRINTED, Unread, number_at, whole_number
from labq.reading.parts import Part
from labq.reading.wrapping import GUTTER, unwrapped

# A search for `text` holds the interpreter's lock, so a small window lets the worker's other threads go on.
WINDOW_BYTES = 1 << 18
OVERLAP_BYTES = 1 << 13  # the longest match that is sure to be found
_EDGE_CHARS = 64  # a match this near a cut may be part of something longer; the next window has it whole

WORD = re.compile(r"[^\W\d_]{2,}")
_CELL_WALL = r"[ \t]*[|│┃][ \t]*(?=[^\s|│┃]+[ \t]*[|│┃])"
_REGEX_LABEL = re.compile(r"(\^?)((?:[\w:=/@%,-]|\\[^\w]|(?: |\\s)[*+]?)+)\((?!\?[^P])")  # plain text, then a group
_STARTS_PRINTED = re.compile(PRINTED)
_NO_VALUE = re.compile(r"(?i:none|null|n/a|nan|-?inf)\b|[-+]?\.?[0-9]|\S*\u2026")
_SAMPLE_CHARS = 4096
_LINE_CHARS = 300  # looked at on each side of a label

_CUT = (
    "has a number that is cut short, or is part of something longer. If that part is what you want, end the pattern "
    'with what follows it, as in "{}/" or "{}M". If a narrow table cut it, set `env: {COLUMNS: "200"}`'
)
_NO_NUMBER = "has no readable number after the last occurrence of its label"


@dataclass(frozen=True)
class Mark:
    """A match of the pattern for steps."""

    step: float  # NaN if it cannot be read
    values_before: int  # on its line, since the mark before


Item = float | Unread | Mark
Located = tuple[list[float | Unread], list[int]]  # values, and where each begins


@dataclass(frozen=True)
class Pattern:
    find: Callable[[str], Found]
    needle: str = ""  # text that every match holds, which is much quicker to look for
    label: re.Pattern[str] | None = None  # what stands before the number, where that is plain text
    ends_with_number: bool = True
    spells_end: bool | None = None  # whether it says what follows the number. None: wherever a match goes on after it

    @classmethod
    def of(cls, metric: Metric, patience_s: float | None = None) -> Pattern | None:
        """None for a metric that is not sought in text."""
        if metric.text:
            return cls.of_text(metric.text)
        return cls.of_regex(metric.regex, patience_s) if metric.regex else None

    @classmethod
    def of_step(cls, metric: Metric, patience_s: float | None = None) -> Pattern | None:
        if not metric.step:
            return None
        return cls.of_text(metric.step) if "{}" in metric.step else cls.of_regex(metric.step, patience_s)

    @classmethod
    def of_regex(cls, regex: str, patience_s: float | None = None) -> Pattern:
        """The number is in the first group that took part, or else is the whole match. Searching may raise TooSlow."""
        label, needle = None, ""
        if (plain := _REGEX_LABEL.match(regex)) and WORD.search(plain[2]):
            words = re.sub(r"\\(.)", r"\1", re.sub(r"(?: |\\s)[*+]?", " ", plain[2]))
            label = re.compile(plain[1] + _label(words), re.MULTILINE)
            needle = "" if "|" in regex else max(words.split(), key=len)
        ends_with_number = bool(plain and re.fullmatch(r"[^()]*\)", regex[plain.end() :]))
        spells_end = True if ")(?=" in regex else False if re.search(r"\)\.[*+]", regex) else None
        return cls(UsersRegex(regex, patience_s).find, needle, label, ends_with_number, spells_end)

    @classmethod
    def of_text(cls, text: str) -> Pattern:
        """Literal text around `{}`. A space stands for any run of spaces and tabs, as columns are often padded.

        The one before the number also stands for the bar between a table's cells, if another bar closes the cell.
        """
        before, _, after = text.strip(" \t").partition("{}")
        words = before.split()
        if words:
            gap = rf"(?:{_CELL_WALL}|[ \t]+)" if before[-1] in " \t" else r"[ \t]*"
            opening, closing = _label(before) + gap, _literal(after)
        else:
            opening = r"(?<![A-Za-z0-9_.+-])(?<![0-9],)"
            closing = _literal(after) + (r"(?![A-Za-z0-9_])" if after[-1:].isalnum() else "")
        number = f"{DURATION}|{PRINTED}" if after else PRINTED  # with nothing after it, `number_at` reads on
        regex = re.compile(f"{opening}({number}){closing}")
        label = re.compile(_label(before)) if words else None
        return cls(partial(find_all, regex), max([*words, *after.split()], key=len, default=""), label, not after)

    def search(self, part: Part, *, backwards: bool = False, step: Pattern | None = None) -> Iterator[list[Item]]:
        """The values in a part of a file, and the steps between them, window by window.

        Backwards, one in an overlap comes twice.
        """
        encoding = part.marked_encoding() or "utf-8"
        before: list[Item] = []
        with open(part.path, "rb") as file:
            size = file.seek(0, os.SEEK_END) if part.end is None else part.end
            offsets = range(part.start, size, WINDOW_BYTES)
            for offset in reversed(offsets) if backwards else offsets:
                end = min(size, offset + WINDOW_BYTES + OVERLAP_BYTES)
                file.seek(offset)
                data = file.read(end - offset)
                text = data.decode(encoding, errors="replace").removeprefix("\ufeff")
                new = items = self._items(text, offset > part.start, end < size, step)
                if items and before and not backwards:
                    overlap = data[:OVERLAP_BYTES].decode(encoding, errors="replace")
                    shared = self._items(overlap, True, offset + OVERLAP_BYTES < size, step)
                    new = items[_repeated(before, items, len(_certain(shared))) :]
                before = items
                if new:
                    yield new

    def numbers_in(self, lines: str) -> list[float]:
        return _numbers(self._items(lines, False, False, None))

    def _may_match(self, text: str, is_cut_after: bool) -> bool:
        if self.needle in text:
            return True
        # In a log record, rich may have broken the needle itself. A long log shows its kind in any few lines.
        has_records, half = GUTTER in (text[:_SAMPLE_CHARS] if is_cut_after else text), len(self.needle) // 2
        return has_records and " \n" in text and (self.needle[:half] in text or self.needle[half:] in text)

    def _items(self, text: str, is_cut_before: bool, is_cut_after: bool, step: Pattern | None) -> list[Item]:
        text = without_escapes(text)
        if not (self._may_match(text, is_cut_after) or (step and step._may_match(text, is_cut_after))):
            return []
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        whole = unwrapped(text)
        found = self._read(whole, is_cut_before, is_cut_after)
        if whole != text:  # a regex may be written for the lines as they stand
            as_printed = self._read(text, is_cut_before, is_cut_after)
            if len(_numbers(as_printed[0])) > len(_certain(found[0])):
                whole, found = text, as_printed
        return _merged(whole, found, step._read(whole, is_cut_before, is_cut_after)) if step else [*found[0]]

    def _read(self, text: str, is_cut_before: bool, is_cut_after: bool) -> Located:
        first = _EDGE_CHARS if is_cut_before else 0
        last = len(text) - (_EDGE_CHARS if is_cut_after else 0)
        found = self.find(text)
        whole = slice(bisect_left(found[0], first), bisect_right(found[1], last))
        starts, ends, begins, stops = (column[whole] for column in found)
        values = _plain(text, begins, stops) if all(map(operator.lt, starts, begins)) else []
        # Where the last value begins, and where matches hold something else.
        latest, others = begins[-1] if values else None, []
        places = begins if values else []
        for start, end, begin, stop in () if values else zip(starts, ends, begins, stops, strict=True):
            is_spelled = stop < end if self.spells_end is None else self.spells_end
            number = number_at(text, begin, stop, is_open_before=start == begin, is_open_after=not is_spelled)
            if number is None:
                others.append(begin)
            else:
                values.append(Unread(_CUT, "".join(_line_at(text, begin))) if isinstance(number, str) else number)
                places.append(latest := begin)
        if self.label:
            others = [match.end() for match in self.label.finditer(text, latest or first, last)]
        for place in reversed(others):
            if place > (latest or 0) and self._lacks_value(text, place, latest):
                doubt = Unread(_NO_NUMBER, "".join(_line_at(text, place)), is_certain=False)
                return [*values, doubt], [*places, len(text)]
        return values, places

    def _lacks_value(self, text: str, place: int, latest: int | None) -> bool:
        """Whether a value belongs after the label that ends at `place`. Not so in a heading or a sentence."""
        before, rest = _line_at(text, place)
        if before[-1:].isalnum() and rest[:1].strip():
            return False  # the label is the beginning of a longer word
        following = text[place + len(rest) + 1 : place + _LINE_CHARS].partition("\n")[0]
        rest = rest.strip(" \t|│┃")
        if _STARTS_PRINTED.match(rest) and not self.ends_with_number:
            return False  # the end of the pattern is there to pass over such lines
        if _NO_VALUE.match(rest) or (not rest and whole_number(following) is not None):
            return True
        if latest is None or not before.rstrip().endswith((":", "=")):
            return False
        shape = _shape(before)
        is_alike = shape == _shape(_line_at(text, latest)[0])
        return is_alike and ("#" in shape or len(rest.split()) == 1 or not (rest or following))


def _plain(text: str, begins: list[int], stops: list[int]) -> list[float | Unread]:
    """The quick way, for when each of these is a bare number that plainly ends there. Otherwise none."""
    if not any(map(MAY_GO_ON.match, repeat(text), stops)):
        with suppress(ValueError):
            return [float(text[begin:stop]) for begin, stop in zip(begins, stops, strict=True)]
    return []


def _numbers(items: Sequence[Item]) -> list[float]:
    return [item for item in items if isinstance(item, float)]


def _certain(items: Sequence[Item]) -> Sequence[Item]:
    """Only a window's last item may be in doubt."""
    return items[:-1] if items and isinstance(items[-1], Unread) and not items[-1].is_certain else items


def _repeated(before: list[Item], items: list[Item], most: int) -> int:
    """How many of a window's first items were the last of the window before."""

    def spelt(some: Sequence[Item]) -> list[str]:
        return [
            f"step {each.step}" if isinstance(each, Mark) else str(isinstance(each, Unread) or each) for each in some
        ]

    old, new = spelt(_certain(before)[-most:] if most else []), spelt(items[:most])
    return next((count for count in range(len(old), 0, -1) if old[-count:] == new[:count]), 0)


def _merged(text: str, values: Located, steps: Located) -> list[Item]:
    items: list[Item] = []
    (found, places), done = values, 0
    for step, place in zip(_certain(steps[0]), steps[1], strict=False):
        until, on_line = bisect_left(places, place, done), 0
        if until > done:
            line = text.rfind("\n", places[done], place)
            on_line = len(_numbers(found[bisect_left(places, line, done) : until]))
        items += [*found[done:until], Mark(step if isinstance(step, float) else math.nan, on_line)]
        done = until
    return [*items, *found[done:]]


def _line_at(text: str, place: int) -> tuple[str, str]:
    """What stands before a place on its line, and what after it."""
    before, after = text[max(0, place - _LINE_CHARS) : place], text[place : place + _LINE_CHARS]
    return before.rpartition("\n")[2], after.partition("\n")[0]


def _shape(text: str) -> str:
    """Equal for lines that one statement printed."""
    return re.sub(r"\s+", "", re.sub(r"[-+]?\b[0-9][0-9.e+-]*", "#", text))


def _label(text: str) -> str:
    word = text.split()[0]
    head = re.escape(word)
    # `loss` is not the end of `val_loss` or `val/loss`. Looking behind after the word, not before it, lets the search
    # skip from one occurrence of the word to the next.
    alone = rf"(?<![A-Za-z0-9_]{head})(?<![A-Za-z0-9][-./]{head})" if word[0].isalnum() else ""
    return head + alone + _literal(text.strip()[len(word) :])


def _literal(text: str) -> str:
    return r"[ \t]+".join(map(re.escape, re.split(r"[ \t]+", text)))
