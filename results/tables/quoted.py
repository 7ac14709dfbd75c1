"""Published numbers that are typed into a table as a row of their own."""

from __future__ import annotations

import re
from collections.abc import Mapping

from labq.errors import BadInput
from labq.model.text import shorten
from results.analysis.aggregate import Cell, average
from results.analysis.filtering import DATASET
from results.analysis.pivot import Pivot
from results.analysis.query import unknown
from results.tables.cells import Place

# By column and then by metric. Either level is left out where the table has no columns, or only one metric.
Quoted = Mapping[str, "str | Mapping[str, str]"] | str

_NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_MEAN_AND_SPREAD = re.compile(rf"\s*({_NUMBER})(?:\s*(?:±|\+/?-)\s*({_NUMBER}))?\s*")


def quoted_places(table: Pivot, label: str, quoted: Quoted) -> list[Place | None]:
    """One for each column and metric. They keep the digits that they were published with, and compete for bold."""
    if DATASET in table.row_axes:
        raise BadInput(f"The quoted row {label} needs a table whose rows are methods, and not datasets.")
    titles = {", ".join(str(value) for value in column.values if value): column for column in table.columns}
    if len(titles) < len(table.columns):
        raise BadInput(f"The quoted row {label} needs columns whose values tell them apart. Use fewer parameters.")
    by_column = _level(quoted, list(titles), "column", label)
    places: dict[tuple[str, str], Place] = {}
    for title, by_metric in by_column.items():
        for name, text in _level(by_metric, table.metrics, "metric", label).items():
            if not (match := isinstance(text, str) and _MEAN_AND_SPREAD.fullmatch(text)):
                raise BadInput(f"The quoted row {label} has {shorten(str(text), 40)}. Write 82.3, or 82.3 ± 0.4.")
            spelt = list(filter(None, match.groups()))
            places[title, name] = Place(name, Cell(float(match[1]), None, 1, 1), titles[title].key, spelt=spelt)
    for title, column in titles.items():
        for name in table.metrics if column.is_average and len(table.column_axes) == 1 else ():
            parts = [places.get((other, name)) for other in titles if other != title]
            is_harmonic = any(run.parts(name) for run in table.experiment.runs)
            if all(parts) and not is_harmonic:
                places.setdefault(
                    (title, name), Place(name, average([each.cell for each in parts if each]), column.key)
                )
    return [places.get((title, name)) for title in titles for name in table.metrics]


def _level(given: Quoted, names: list[str], what: str, label: str) -> Mapping[str, Quoted]:
    if len(names) == 1 and (isinstance(given, str) or not names[0]):
        return {names[0]: given}
    if isinstance(given, str):
        raise BadInput(f"The quoted row {label} needs a number for each {what}, as in {{{names[0]}: {given}}}.")
    if stray := [name for name in given if name not in names]:
        raise unknown(what + " {} for a quoted row", stray[0], names)
    return given
