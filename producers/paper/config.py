"""The keys of paper.yaml. An entry's are the options of its command, with `_` for `-`."""

from __future__ import annotations

import dataclasses
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainValidator, model_validator

from labq.errors import BadInput
from producers.config import fields, overrides
from producers.config.document import Document, clip
from producers.config.fields import Flag, OneOrMore, PathText, Text, choice, matching, whole
from producers.config.messages import BadKey, Section, validate
from results.analysis.query import SELECT_ON, Condition, Query
from results.analysis.statistics import SPREADS
from results.figures.options import MAX_SMOOTH, FigureOptions
from results.paper.numbers import OF_A_CELL, OF_A_TEST, check_macro_name
from results.tables.pivoted import TableOptions


def _conditions(raw: Any) -> list[Condition]:
    """`{lr: [1e-3, 1e-2]}`, or texts as on the command line: `method!=erm`."""
    if not isinstance(raw, dict):
        try:
            return [Condition.parse(fields.text(each)) for each in fields.listed(raw)]
        except BadInput as error:
            raise ValueError(str(error)) from None
    return [
        Condition(name, list(map(fields.text, given)) if isinstance(given, list) else fields.text(given))
        for name, given in raw.items()
    ]


def _as_typed(raw: Any) -> Any:
    """With text for each number, so that 95.10 keeps its last digit."""
    return {name: _as_typed(item) for name, item in raw.items()} if isinstance(raw, dict) else fields.text(raw)


def _macro_name(raw: Any) -> str:
    try:
        check_macro_name(raw)
    except BadInput as error:
        raise ValueError(str(error)) from None
    return str(raw)


def _limits(raw: Any) -> str:
    """`[0, 100]` or `[null, 100]`, as the option spells it."""
    return ",".join("" if fields.is_null(each) else fields.text(each) for each in fields.listed(raw))


Inches = Annotated[float, PlainValidator(fields.to_float)]  # `FigureOptions` knows the bounds
Limits = Annotated[str, PlainValidator(_limits)]
Names = Annotated[list[Text], BeforeValidator(fields.separated(","))]
FileName = Annotated[str, matching(r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}", "a file's name of letters, digits, _ and -")]
MacroName = Annotated[str, PlainValidator(_macro_name)]


class _Shared(Section):
    """Given at the top for all entries, or in one for itself."""

    runs: OneOrMore[PathText] = []
    rename: dict[str, Text] = {}
    order: Names = []


class EntryKeys(_Shared):
    synonyms = {"metrics": "metric", "run": "runs", "filter": "where", "baseline": "against"}

    metric: OneOrMore[Text] = []
    where: Annotated[list[Condition], PlainValidator(_conditions)] = []
    select: Text | None = None
    select_on: Annotated[str, choice(*SELECT_ON)] | None = None
    maximize: OneOrMore[Text] = []
    minimize: OneOrMore[Text] = []
    spread: Annotated[str, choice(*SPREADS)] | None = None

    @classmethod
    def spelt_out(cls, raw: Any) -> Any:
        """`select-on`, as the option has it, is `select_on`."""
        if not isinstance(raw, dict):
            return raw
        return {name if (key := name.replace("-", "_")) in raw else key: item for name, item in raw.items()}

    @model_validator(mode="after")
    def _check_query(self) -> EntryKeys:
        if both := [name for name in self.maximize if name in self.minimize]:
            raise BadKey(["minimize"], f"`{clip(both[0])}` is under `maximize` too. Choose one.")
        if self.select_on and not self.select:
            raise BadKey(["select_on"], "this goes with `select`. Name the metric to select on.")
        return self

    def query(self, paper: PaperKeys) -> Query:
        return Query(
            metrics=self.metric,
            where=self.where,
            select=self.select,
            select_on=self.select_on or "cell",
            maximize=dict.fromkeys(self.maximize, True) | dict.fromkeys(self.minimize, False),
            rename=paper.rename | self.rename,
            order=self.order or paper.order,
        )


class _Tested(EntryKeys):
    against: Text | None = None
    paired: Flag = False
    digits: Annotated[int, whole(0, 15)] | None = None

    @model_validator(mode="after")
    def _check_test(self) -> _Tested:
        if self.paired and self.against is None:
            raise BadKey(["paired"], "this goes with `against`. Name the baseline.")
        return self

    def options(self) -> TableOptions:
        return TableOptions(self.against, self.paired, self.spread or "std", self.digits)


class TableKeys(_Tested):
    rows: Names = []
    columns: Names = []
    no_average: Flag = False
    quoted: dict[str, Annotated[Any, PlainValidator(_as_typed)]] = {}

    def query(self, paper: PaperKeys) -> Query:
        return replace(super().query(paper), rows=self.rows, columns=self.columns, average=not self.no_average)

    def options(self) -> TableOptions:
        return replace(super().options(), quoted=self.quoted)


class NumberKeys(_Tested):
    table: Text | None = None
    show: Annotated[str, choice(*OF_A_CELL, *OF_A_TEST)] = "mean"
    chosen: Text | None = None

    @model_validator(mode="after")
    def _check_number(self) -> NumberKeys:
        given = self.model_fields_set
        if {"show", "chosen"} <= given:
            raise BadKey(["chosen"], "a number is either `chosen` or `show`. Make two numbers.")
        if self.table and (extra := sorted(given - {"table", "where", "metric", "show", "chosen", "digits", "spread"})):
            raise BadKey(extra[:1], "the table decides this. Remove it, or remove `table`.")
        if self.show == "p_adjusted" and not self.table:
            raise BadKey(["show"], "p is adjusted for all the tests of a table. Name one with `table`, or show `p`.")
        if self.against is not None and self.show not in OF_A_TEST:
            raise BadKey(["against"], f"add `show`, with one of {', '.join(OF_A_TEST)}.")
        return self

    def query(self, paper: PaperKeys) -> Query:
        return replace(super().query(paper), axis_options="--where")


class FigureKeys(EntryKeys):
    by: Names = []
    panels: Names = []
    format: Annotated[str, choice("pdf", "svg", "png")] = "pdf"
    x: Text | None = None
    smooth: Annotated[int, whole(1, MAX_SMOOTH)] = 1
    width: Inches | None = None
    height: Inches | None = None
    log_x: Flag | None = None
    log_y: Flag = False
    xlim: Limits | None = None
    ylim: Limits | None = None
    xlabel: Text | None = None
    ylabel: Text | None = None
    share_y: Flag = False

    def query(self, paper: PaperKeys) -> Query:
        return replace(super().query(paper), rows=self.by, columns=self.panels)

    def options(self) -> FigureOptions:
        given = self.model_fields_set.intersection(each.name for each in dataclasses.fields(FigureOptions))
        return FigureOptions(**{name: getattr(self, name) for name in given})


class PaperKeys(_Shared):
    synonyms = {"plots": "figures", "macros": "numbers", "out": "output", "run": "runs"}

    output: PathText = "generated"
    tables: dict[FileName, TableKeys] = {}
    figures: dict[FileName, FigureKeys] = {}
    numbers: dict[MacroName, NumberKeys] = {}


def read_paper(path: str) -> tuple[Document, PaperKeys]:
    document = overrides.load(path)
    keys = validate(document, PaperKeys)
    if not (keys.tables or keys.figures or keys.numbers):
        raise document.error([], "there is nothing to make. Add `tables`, `figures` or `numbers`.")
    return document, keys
