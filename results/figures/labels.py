"""Users' text as Matplotlib must be given it, so that it is shown as it was typed and fits."""

from __future__ import annotations

import textwrap
from functools import cache
from pathlib import Path

import matplotlib as mpl
from matplotlib.font_manager import FontProperties, get_font
from matplotlib.textpath import text_to_path

from labq.model.text import shorten

FONT = "DejaVu Sans"  # comes with Matplotlib

_FILE = Path(mpl.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
_MAX_CHARACTERS = 120


def wrapped(text: str, room: float, size: float) -> str:
    """In lines of at most `room` inches, in which `$` starts no formula."""
    text = _printable(text).strip()
    length = len(text)
    while inches(lines := textwrap.fill(text, max(length, 1)), size) > room and length > 4:
        length = int(length * 0.93)
    return lines.replace("$", r"\$")


def inches(text: str, size: float) -> float:
    """The width of its longest line."""
    font = FontProperties(fname=_FILE, size=size)
    widths = (text_to_path.get_text_width_height_descent(line, font, ismath=False)[0] for line in text.splitlines())
    return float(max(widths, default=0)) / 72


def lacking(text: str) -> str:
    """The characters that the font does not have, each once."""
    return "".join(each for each in dict.fromkeys(text) if each.isprintable() and ord(each) not in _characters())


def _printable(text: str) -> str:
    """A missing character becomes its code. As boxes, two names could look the same."""
    text = shorten(text.replace("\t", " "), _MAX_CHARACTERS)
    return "".join(each if ord(each) in _characters() else ascii(each)[1:-1] for each in text)


@cache
def _characters() -> frozenset[int]:
    return frozenset(get_font(str(_FILE)).get_charmap())
