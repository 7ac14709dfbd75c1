"""What to show for a metric that is missing: the lines and names that come nearest to what was sought."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from labq.model.text import shorten
from labq.reading.logs import last_lines
from labq.reading.patterns import WORD

_MAX_NAMES = 20


def nearest_lines(path: Path, wanted: str, count: int = 3) -> list[str]:
    """The lines near the end of a log whose words are most like those of `wanted`; failing that, its last lines."""
    targets = set(WORD.findall(wanted.lower()))
    # Lines that differ only in their numbers count as one.
    lines = list({re.sub(r"[0-9]+", "0", line): line for line in last_lines(path, 2000) if line.strip()}.values())

    @cache
    def likeness(target: str, word: str) -> float:
        if len(word) > 2 and (word.startswith(target) or target.startswith(word)):
            return 1.0 if word == target else 0.8
        matcher = difflib.SequenceMatcher(None, target, word)
        return matcher.ratio() if matcher.quick_ratio() > 0.7 and matcher.ratio() > 0.7 else 0.0

    def score(line: str) -> float:
        words = WORD.findall(line.lower())
        total = sum(max((likeness(target, word) for word in words), default=0.0) for target in targets)
        return total * (1.0 if re.search("[0-9]", line) else 0.5)

    best = sorted((points, index) for index, line in enumerate(lines) if (points := score(line)))[-count:]
    return [lines[index] for _, index in reversed(best)] or lines[-count:]


def nearest_names(wanted: str, names: Iterable[str]) -> list[str]:
    return [shorten(name, 200) for name in difflib.get_close_matches(wanted, list(names), _MAX_NAMES, cutoff=0)]
