"""The options that `report`, `compare`, `plot` and `best` share, and the runs that they are asked about."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import click

from labq.errors import BadInput
from labq.model.codec import Json
from producers import locate
from producers.paths import short_path
from producers.terminal.text import say
from results.analysis.aggregate import Cell
from results.analysis.query import SELECT_ON, Condition, Query
from results.notices import warnings_of
from results.view import RunView

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = {
    "metric": click.option("-m", "--metric", metavar="NAME", multiple=True, help="Only this metric. Repeatable."),
    "where": click.option(
        "--where", metavar="NAME=A,B", multiple=True, help="Only jobs with these values; != for all others. Repeatable."
    ),
    "select": click.option("--select", metavar="METRIC", help="Choose each cell's point by its mean of this metric."),
    "select_on": click.option(
        "--select-on", type=click.Choice(SELECT_ON), help="With average, choose one point for all the datasets."
    ),
    "maximize": click.option(
        "--maximize", metavar="NAME", multiple=True, help="A higher value of this metric is better."
    ),
    "minimize": click.option(
        "--minimize", metavar="NAME", multiple=True, help="A lower value of this metric is better."
    ),
    "rename": click.option(
        "--rename", metavar="OLD=NEW", multiple=True, help="Show a value, parameter or metric so. Repeatable."
    ),
    "order": click.option("--order", metavar="A,B", multiple=True, help="Put these values first, in this order."),
}


def query_options(*, without: Sequence[str] = ()) -> Callable[[F], F]:
    """The command takes them as `**options`, for `query_of`."""

    def decorate(command: F) -> F:
        for name, option in reversed(_OPTIONS.items()):
            command = command if name in without else option(command)
        return command

    return decorate


def query_of(options: Mapping[str, Any], **more: Any) -> Query:
    """`more` are further fields of the query."""
    maximize, minimize = options.get("maximize", ()), options.get("minimize", ())
    if both := set(maximize) & set(minimize):
        raise BadInput(f"{both.pop()} is given to both --maximize and --minimize. Choose one.")
    if options.get("select_on") and not options.get("select"):
        raise BadInput("--select-on goes with --select METRIC.")
    if stray := [text for text in options.get("rename", ()) if "=" not in text]:
        raise BadInput(f"--rename takes OLD=NEW, and {stray[0]} has no =.")
    fields = {
        "metrics": options.get("metric", ()),
        "where": list(map(Condition.parse, options.get("where", ()))),
        "select": options.get("select"),
        "select_on": options.get("select_on") or "cell",
        "maximize": dict.fromkeys(maximize, True) | dict.fromkeys(minimize, False),
        "rename": dict(text.split("=", 1) for text in options.get("rename", ())),
        "order": listed(options.get("order", ())),
    }
    return Query(**fields | more)


def listed(texts: Iterable[str]) -> list[str]:
    """Of an option that is repeated, or takes names with commas between them."""
    return [name.strip() for text in texts for name in text.split(",") if name.strip()]


def views_of(texts: Iterable[str]) -> dict[str, RunView]:
    """Refreshed, by the names to show."""
    views = [locate.view_of(run) for run in dict.fromkeys(map(locate.find_run, texts))]
    for view in views:
        view.refresh()
    return by_shown_name(views)


def by_shown_name(views: Sequence[RunView]) -> dict[str, RunView]:
    """A run is shown by its folder's name, or by its path if another has that name too."""
    names = Counter(view.run.path.name for view in views)
    return {it.run.path.name if names[it.run.path.name] == 1 else short_path(it.run.path): it for it in views}


def cell_as_json(cell: Cell) -> Json:
    """With null for NaN and infinity, which JSON lacks."""
    mean, std = (number if number is None or math.isfinite(number) else None for number in (cell.mean, cell.std))
    return {"mean": mean, "std": std, "n": cell.n, "n_planned": cell.n_planned}


def say_warnings(views: Mapping[str, RunView], more: Iterable[str] = ()) -> None:
    for name, view in views.items():
        for warning in warnings_of(view):
            say(f"{name}: {warning}" if len(views) > 1 else warning)
    for line in dict.fromkeys(more):
        say(line)
