"""The paper's table and figure, as `labq report` and `labq plot` make them, with the commands that do."""

from __future__ import annotations

import tempfile
from io import BytesIO
from pathlib import Path
from typing import Annotated, BinaryIO, Literal

import msgspec

from labq.errors import BadInput
from labq.model.codec import Json
from producers.commands.querying import by_shown_name, query_of
from producers.commands.ui.shelf import Shelf
from producers.commands.ui.terminal import run_labq, spell
from results.analysis.filtering import DATASET, Vocabulary
from results.analysis.merging import aligned, batches_of, is_number
from results.tables.pivoted import PaperTable, TableOptions
from results.view import RunView

MAX_CELLS = 5000


class Shape(msgspec.Struct):
    """Each field is named as its option of the two commands."""

    runs: list[str]
    rows: list[str] = []
    columns: list[str] = []
    metric: list[str] = []
    where: list[str] = []
    select: str = ""
    maximize: list[str] = []
    minimize: list[str] = []
    against: str = ""
    spread: Literal["std", "sem", "ci"] = "std"
    digits: Annotated[int, msgspec.Meta(ge=0, le=15)] | None = None
    x: str = ""
    width: float | None = None
    format: Literal["pdf", "png"] = "pdf"


def choices(shelf: Shelf, asked: Shape) -> Json:
    """The names that the options may take, and the rows and the selection that most tables of such runs have."""
    vocabulary = Vocabulary(aligned(batches_of(_views(shelf, asked))))
    varied = [axis for axis in (*vocabulary.params, DATASET) if len(vocabulary.values(axis)) > 1]
    words = [axis for axis in varied if axis.is_param and not all(map(is_number, vocabulary.values(axis).values()))]
    rankings = [shelf.current(key).ranking for key in asked.runs]
    goal = next((each.goal.metric for each in rankings if each.goal), "")
    return {
        "axes": [*map(vocabulary.name, varied), *(["run"] if asked.runs[1:] else [])],
        "values": {vocabulary.name(it): list(map(str, vocabulary.values(it).values()))[:50] for it in varied},
        "metrics": list(dict.fromkeys(column.label for each in rankings for column in each.summary.columns)),
        "rows": list(map(vocabulary.name, words)) if goal else [],
        "select": goal if words else "",
    }


def table(shelf: Shelf, asked: Shape) -> Json:
    views = _views(shelf, asked)
    query = query_of(
        msgspec.structs.asdict(asked) | {"select": asked.select or None}, rows=asked.rows, columns=asked.columns
    )
    made = PaperTable(views, query, TableOptions(asked.against or None, False, asked.spread, asked.digits))
    if (cells := len(made.pivot.rows) * len(made.pivot.columns) * len(made.pivot.metrics)) > MAX_CELLS:
        raise BadInput(f"That would be {cells:,} cells. Choose rows and a selecting metric, or keep fewer jobs.")
    own = _flags(rows=asked.rows, columns=asked.columns, against=asked.against, digits=asked.digits)
    return {
        "sheets": [made.sheet(part) for part in made.parts()],
        "remarks": made.pivot.remarks(),
        "latex": made.render("latex"),
        "markdown": made.render("markdown"),
        "command": spell(["report", *_shared(shelf, asked), *own, "--format", "latex"]),
        "figure_command": spell([*_plot(shelf, asked), "-o", "figure.pdf"]),
    }


def figure(shelf: Shelf, asked: Shape) -> BinaryIO:
    """In a process of its own, so that the server never holds Matplotlib."""
    with tempfile.TemporaryDirectory() as folder:
        run_labq([*_plot(shelf, asked), "-o", str(path := Path(folder, f"figure.{asked.format}"))])
        return BytesIO(path.read_bytes())


def _plot(shelf: Shelf, asked: Shape) -> list[str]:
    lines, panels = ([name for name in names if name != asked.x] for names in (asked.rows, asked.columns))
    return ["plot", *_shared(shelf, asked), *_flags(by=lines, panels=panels, x=asked.x, width=asked.width)]


def _shared(shelf: Shelf, asked: Shape) -> list[str]:
    """`--spread` is always given: with no option that shapes it, `labq report` prints another table."""
    names = ("metric", "where", "select", "maximize", "minimize", "spread")
    return [*(str(shelf.find(key).path) for key in asked.runs), *_flags(**{it: getattr(asked, it) for it in names})]


def _flags(**options: list[str] | str | float | None) -> list[str]:
    pairs = ((name, it) for name, given in options.items() for it in (given if isinstance(given, list) else [given]))
    return [word for name, value in pairs if value not in (None, "") for word in (f"--{name}", str(value))]


def _views(shelf: Shelf, asked: Shape) -> dict[str, RunView]:
    if not asked.runs:
        raise BadInput("Choose a run first.")
    return by_shown_name([shelf.current(key).view for key in dict.fromkeys(asked.runs)])
