"""Text for people to read: cut to length, free of a terminal's codes, and with numbers spelt out."""

from __future__ import annotations

import re
from collections.abc import Sequence

_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)|\([A-Z0-9]|[78=>M])")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def without_escapes(text: str) -> str:
    """The text less its colour codes and cursor moves."""
    return _ESCAPE.sub("", text) if "\x1b" in text else text


def without_controls(text: str) -> str:
    """The text less its control characters, but for tabs and line breaks."""
    return _CONTROL.sub("", text)


def shorten(text: str, limit: int) -> str:
    """One line of at most `limit` characters. The middle goes, since names and paths tend to differ at their ends."""
    text = without_controls(" ".join(without_escapes(text).splitlines()))
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[len(text) - (limit - 1) // 2 :]}"


def encodable(text: str) -> str:
    """With its surrogates escaped. They stand for bytes of a path or a name that were not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def first_few(names: Sequence[str], most: int = 3) -> str:
    """As `a, b, c and 4 more`."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def spell_seconds(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {rest} s" if minutes else f"{rest} s"
    return f"{minutes // 60} h {minutes % 60} min"


def spell_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
