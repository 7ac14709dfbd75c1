"""What a user asks of her runs, in her own words. Nothing here is checked against the runs yet."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from labq.errors import BadInput
from labq.model.text import shorten

SELECT_ON = ("cell", "average")

_NAMES_LISTED = 30


class Condition(NamedTuple):
    """`lr=1e-3,1e-2` or `method!=erm`."""

    name: str
    values: str | Sequence[str]  # as one text, it is split at its commas unless the whole is a value
    is_negated: bool = False

    @classmethod
    def parse(cls, text: str) -> Condition:
        if not (match := re.fullmatch(r"\s*([^=]*?)\s*(!?)==?\s*(.*?)\s*", text, re.DOTALL)) or not match[1]:
            raise BadInput(f"{shorten(text, 80)} is no condition. Write NAME=VALUE, NAME=ONE,ANOTHER or NAME!=VALUE.")
        return cls(match[1], match[3], bool(match[2]))


@dataclass(frozen=True)
class Query:
    """`rows`, `columns` and `where` name parameters, `dataset` or `run`; `where` also `seed`."""

    metrics: Sequence[str] = ()  # the main ones, if there are none
    where: Sequence[Condition] = ()
    rows: Sequence[str] = ()
    columns: Sequence[str] = ()
    select: str | None = None  # the metric by which one of a cell's points is chosen
    select_on: str = "cell"
    maximize: Mapping[str, bool] = field(default_factory=dict)  # by metric, where the config does not say
    rename: Mapping[str, str] = field(default_factory=dict)  # of values, parameters and metrics
    order: Sequence[str] = ()  # values that come first, in this order
    average: bool = True  # datasets are followed by their average
    logged: Sequence[str] = ()  # series that `metrics` may name, though no job has them as a result
    axis_options: str = "--rows or --columns"  # how the asking command sets a parameter apart, for its errors

    def label(self, name: object) -> str:
        return self.rename.get(str(name), str(name))


def unknown(what: str, name: str, known: Iterable[str]) -> BadInput:
    """The error for a name that is none of `known`, with the nearest."""
    names = list(dict.fromkeys(known))
    by_case = [each for each in names if each.casefold() == name.casefold()]
    if near := by_case or difflib.get_close_matches(name, names[:10_000], n=3):
        advice = f"Did you mean {' or '.join(shorten(each, 80) for each in near)}?"
    else:
        listed = ", ".join(shorten(each, 80) for each in names[:_NAMES_LISTED]) or "none"
        advice = f"There are: {listed}{', ...' if names[_NAMES_LISTED:] else '.'}"
    return BadInput(f"There is no {what.format(shorten(name, 80))}. {advice}")
