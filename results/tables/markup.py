"""A finished table as Markdown or LaTeX, in which whatever text it holds stays text."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Generic, TypeVar

# What fits on a page. A larger table is cut into several.
LATEX_COLUMNS = 4
LATEX_ROWS = 40

# The marks that may follow a number.
DIFFERS, QUOTED, MIXED = "*", "†", "‡"

_MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]|~$&]|(?<![^\W_])_|_(?![^\W_])")  # oxford_pets is no emphasis
_LATEX = {
    **{char: f"\\{char}" for char in "#$%&_{}"},
    **{char: f"{{{char}}}" for char in "[]*"},  # at the start of a row, they would be options of the last line break
    **{char: f"${char}$" for char in "<>|"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "`": r"\`{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "\u00d7": r"$\times$",
    "\u2212": "$-$",
    "\u2013": r"\textendash{}",
    "\u2014": r"\textemdash{}",
    "\u2019": "'",
    "ß": r"\ss{}",
    QUOTED: r"$\dagger$",
    MIXED: r"$\ddagger$",
    **{
        char: f"\\{name}{{}}"
        for char, name in zip("æÆœŒøØłŁ", ("ae", "AE", "oe", "OE", "o", "O", "l", "L"), strict=True)
    },
}
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)
_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"  # those that have a command of their name

C = TypeVar("C")  # a cell


@dataclass(frozen=True)
class Figure:
    """One cell of numbers, spelt already."""

    numbers: list[str]  # the mean and its deviation, the mean alone, or nothing
    is_best: bool = False
    count: str = ""  # 2/3, if it is incomplete
    marks: str = ""
    is_text: bool = False  # a hyphen in it is no minus


@dataclass(frozen=True)
class Sheet(Generic[C]):
    stub: list[str]  # the headings of the columns that name a row
    columns: list[tuple[str, str]]  # a point, which may be "", and a metric
    rows: list[tuple[list[str], list[C]]]
    notes: Sequence[str] = ()
    ends_in_average: bool = False
    is_one_piece: bool = False  # its columns were chosen, so LaTeX keeps them together

    def titles(self) -> list[str]:
        return [": ".join(filter(None, column)) for column in self.columns]


def as_markdown(sheet: Sheet[Figure | None]) -> str:
    lines = [list(map(escape_markdown, [*sheet.stub, *sheet.titles()]))]
    lines += [[*map(escape_markdown, names), *map(_markdown_figure, figures)] for names, figures in sheet.rows]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    aligns = [str.ljust] * len(sheet.stub) + [str.rjust] * len(sheet.columns)
    lines.insert(1, [align(":", width, "-") for align, width in zip(aligns, widths, strict=True)])
    padded = ([align(cell, width) for align, cell, width in zip(aligns, line, widths, strict=True)] for line in lines)
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in padded)
    return table + (f"\n{escape_markdown(' '.join(sheet.notes))}\n" if sheet.notes else "")


def escape_markdown(text: str) -> str:
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", text).replace("<", "&lt;")


def _markdown_figure(figure: Figure | None) -> str:
    if figure is None:
        return ""
    text = " ± ".join(map(escape_markdown, figure.numbers)) or "-"
    # After a space, since `**1.0**†` would not be bold.
    after = [escape_markdown(figure.marks), figure.count and f"({figure.count})"]
    return " ".join(filter(None, [f"**{text}**" if figure.is_best else text, *after]))


def as_latex(sheet: Sheet[Figure | None]) -> str:
    """Tabulars with no float around them, so that the paper supplies the caption."""
    parts = [
        _tabular(sheet, columns, range(first, min(first + LATEX_ROWS, len(sheet.rows))))
        for columns in _column_pages(sheet)
        for first in range(0, len(sheet.rows), LATEX_ROWS)
    ]
    if sheet.notes:
        parts.append(f"{{\\footnotesize {escape_latex(' '.join(sheet.notes))}\\par}}")
    return "% Needs \\usepackage{booktabs}\n" + "\n\n\\medskip\n".join(f"\\noindent{part}" for part in parts) + "\n"


def latex_document(body: str) -> str:
    preamble = "\\documentclass{article}\n\\usepackage[margin=1.5cm]{geometry}\n\\usepackage{booktabs}\n"
    return f"{preamble}\\begin{{document}}\n{body}\\end{{document}}\n"


def escape_latex(text: str) -> str:
    """ASCII that pdflatex sets with no package. A character that it has no glyph for is given by its number."""
    escaped = "".join(map(_latex_character, unicodedata.normalize("NFKC", text)))
    return re.sub(r"([-'])(?=\1)", r"\1{}", escaped)  # or --flag would be set with a dash


def _latex_character(char: str) -> str:
    if char in _LATEX:
        return _LATEX[char]
    if " " <= char <= "~":
        return char
    if char in _GREEK:
        name = unicodedata.name(char).split()[-1].replace("LAMDA", "LAMBDA")
        return f"$\\{name.lower() if char.islower() else name.title()}$"
    parts = unicodedata.normalize("NFD", char)
    if len(parts) == 2 and parts[0].isascii() and parts[1] in _ACCENTS:
        return f"\\{_ACCENTS[parts[1]]}{{{parts[0]}}}"
    return f"{{[}}U+{ord(char):04X}{{]}}"


def _column_pages(sheet: Sheet[Figure | None]) -> Iterator[list[int]]:
    """The columns of each tabular. A point's metrics stay together."""
    limit = LATEX_COLUMNS if len({metric for _, metric in sheet.columns}) == 1 else LATEX_COLUMNS + 2
    page: list[int] = []
    for _, group in groupby(range(len(sheet.columns)), lambda index: sheet.columns[index][0]):
        indexes = list(group)
        if page and not sheet.is_one_piece and len(page) + len(indexes) > limit:
            yield page
            page = []
        page += indexes
    yield page


def _tabular(sheet: Sheet[Figure | None], columns: Sequence[int], rows: range) -> str:
    gaps = [_gap_after([sheet.rows[row][1][index] for row in rows]) for index in columns[:-1]]
    layout = "l" * len(sheet.stub) + "".join(f"r{gap}" for gap in [*gaps, ""][: len(columns)])
    lines = [f"\\begin{{tabular}}{{{layout}}}", r"\toprule"]
    points = [(point, len(list(group))) for point, group in groupby(sheet.columns[index][0] for index in columns)]
    if any(point for point, _ in points):
        spans = [f"\\multicolumn{{{width}}}{{c}}{{{escape_latex(point)}}}" for point, width in points]
        lines.append(_latex_row([""] * len(sheet.stub) + spans))
        last, rules = len(sheet.stub), []
        for _, width in points:
            rules.append(f"\\cmidrule(lr){{{last + 1}-{last + width}}}")
            last += width
        lines.append(" ".join(rules))
    header = [*sheet.stub, *(sheet.columns[index][1] for index in columns)]
    lines += [_latex_row(list(map(escape_latex, header))), r"\midrule"]
    for row in rows:
        names, figures = sheet.rows[row]
        if sheet.ends_in_average and row == len(sheet.rows) - 1:
            lines.append(r"\midrule")
        lines.append(_latex_row([*map(escape_latex, names), *(_latex_figure(figures[index]) for index in columns)]))
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])


def _gap_after(column: Sequence[Figure | None]) -> str:
    """Room for its marks, which have no width of their own."""
    most = max((len(each.marks) for each in column if each and not each.count), default=0)
    return f"@{{\\hspace{{2\\tabcolsep}}\\hspace{{{0.4 * most:g}em}}}}" if most else ""


def _latex_row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _latex_figure(figure: Figure | None) -> str:
    if figure is None:
        return ""
    text = escape_latex(figure.numbers[0]) if figure.is_text else latex_numbers(figure.numbers) or "--"
    marks = "".join(_LATEX[mark].strip("$") for mark in figure.marks)
    # With no width where it ends the cell, so that the digits of a column stay in line.
    raised = marks and (f"$^{{{marks}}}$" if figure.count else f"\\rlap{{$^{{{marks}}}$}}")
    return (f"\\textbf{{{text}}}" if figure.is_best else text) + raised + (figure.count and f" ({figure.count})")


def latex_numbers(numbers: Sequence[str]) -> str:
    """A mean with its spread, as `NumberStyle` spells them."""
    return r" $\pm$ ".join(escape_latex(number).replace("-", "$-$") for number in numbers)


MARKUPS = {"markdown": as_markdown, "latex": as_latex}
FORMATS = ("markdown", "csv", "latex")
