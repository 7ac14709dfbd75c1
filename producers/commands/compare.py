"""`labq compare`: whether two methods differ by more than their seeds do."""

from __future__ import annotations

import re
import sys
from dataclasses import asdict, replace
from typing import Any

import click

from labq.errors import BadInput
from labq.model.values import Value
from producers.commands.querying import cell_as_json, query_of, query_options, say_warnings, views_of
from producers.terminal.text import spell_json
from results.analysis.differences import Contrast, head_to_head
from results.analysis.filtering import DATASET
from results.analysis.pivot import Entry, Pivot
from results.analysis.query import Condition
from results.code.mixing import spell_files
from results.tables.contrasts import contrast_sheet, notes_on_tests
from results.tables.markup import MARKUPS

_NEXT_CONDITION = re.compile(r",\s*(?=[\w.-]+!?=)")


@click.command()
@click.argument("words", metavar="RUN... ONE OTHER", nargs=-1, required=True)
@query_options(without=["rename", "order"])
@click.option("--paired", is_flag=True, help="Test seed against seed, and not by Welch's test.")
@click.option("-f", "--format", "form", type=click.Choice(list(MARKUPS)), default="markdown", show_default=True)
@click.option("--digits", metavar="N", type=click.IntRange(0, 15), help="Decimals. Default: to suit each metric.")
@click.option("--json", "as_json", is_flag=True, help="Print a list, with an object for each dataset and metric.")
def compare(words: tuple[str, ...], paired: bool, form: str, digits: int | None, as_json: bool, **options: Any) -> None:
    """Test whether two methods differ, on each dataset.

    ONE and OTHER are conditions. Two runs by themselves are compared with each
    other. The difference is ONE less OTHER.

    \b
      labq compare 3 method=ours method=erm -m test --select val
      labq compare 3 method=ours,lr=1e-3 method=erm,lr=1e-2 --paired
      labq compare 5 3
    """
    names = [word for word in words if "=" in word]
    views = views_of(word for word in words if word not in names)
    if len(names) == 2 and views:
        sides = [list(map(Condition.parse, _NEXT_CONDITION.split(name))) for name in names]
    elif not names and len(views) == 2:
        names, sides = list(views), [[Condition("run", [name])] for name in views]
    else:
        raise BadInput("Give runs and two conditions, as in `labq compare 3 method=ours method=erm`, or just two runs.")
    query = query_of(options, axis_options="both conditions, as in method=ours,lr=1e-3")
    tables, contrasts = head_to_head(views, query, sides, paired=paired)
    caveats = [f"{name}: {line}" for name, table in zip(names, tables, strict=True) for line in _caveats(table)]
    remarks = [line for table in tables for line in table.remarks()]
    if as_json:
        say_warnings(views, [*remarks, *caveats, *notes_on_tests(contrasts)])
        print(spell_json([_record(each, tables) for each in contrasts], indent=1))
        return
    first = 0 if any(each.dataset for each in contrasts) else 1

    def stub_of(each: Contrast) -> list[str]:
        return [str(each.dataset or ""), each.metric][first:]

    stub = ["dataset", "metric"][first:]
    sheet = contrast_sheet(contrasts, stub_of, stub, (names[0], names[1]), digits, shows_means=True)
    say_warnings(views, remarks)
    notes = [*sheet.notes, *dict.fromkeys(line for table in tables for line in table.notes())]
    notes += [*(line for pair in zip(names, tables, strict=True) for line in _choices(*pair)), *caveats]
    sys.stdout.write(MARKUPS[form](replace(sheet, notes=notes)))


def _chosen(entry: Entry, table: Pivot) -> dict[str, Value]:
    return {axis.name: value for axis in table.selection.free if (value := entry.value(axis))}


def _choices(name: str, table: Pivot) -> list[str]:
    """What was selected for one side, as a sentence."""
    datasets: dict[str, list[str]] = {}
    for entry in table.entries.values():
        if point := ", ".join(f"{key}={value}" for key, value in _chosen(entry, table).items()):
            datasets.setdefault(point, []).append(str(entry.value(DATASET)))
    spelt = [f"{point} on {', '.join(own)}" for point, own in datasets.items()] if len(datasets) > 1 else list(datasets)
    return [f"{name} has {'; '.join(spelt)}."] if spelt else []


def _caveats(table: Pivot) -> list[str]:
    entries, caveats = table.entries.values(), table.caveats()
    if missing := sum(max((cell.n_planned - cell.n for cell in each.cells.values()), default=0) for each in entries):
        caveats.append(f"It is incomplete: {missing:,} of its jobs gave no number.")
    if files := sorted({name for entry in entries for name in entry.mixed}):
        caveats.append(f"Its jobs ran different versions of {spell_files(files)}.")
    return caveats


def _record(contrast: Contrast, tables: list[Pivot]) -> dict[str, Any]:
    def side(entry: Entry | None, table: Pivot) -> dict[str, Any] | None:
        if not entry or not (cell := entry.cells.get(contrast.metric)):
            return None
        chosen = {name: value.data for name, value in _chosen(entry, table).items()}
        return {**cell_as_json(cell), "chosen": chosen}

    sides = {"one": side(contrast.entry, tables[0]), "other": side(contrast.baseline, tables[1])}
    dataset = contrast.dataset and contrast.dataset.data
    return {"dataset": dataset, "metric": contrast.metric, **asdict(contrast.result), **sides}
