"""`labq runs`: all of this user's runs, in every project."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from pathlib import Path

import click

from broker import settings
from labq.model.text import counted, first_few, shorten, spell_bytes
from producers.terminal.text import print_columns, say, spell_json, spell_note
from results.catalog import roots
from results.catalog.digest import Best
from results.catalog.listing import Row, add_sizes, list_runs

_FRESH_S = 60  # an older size is shown with ~
_FOLDER = click.Path(exists=True, file_okay=False)


@click.command()
@click.argument("words", metavar="[WORD]...", nargs=-1)
@click.option("--scan", multiple=True, type=_FOLDER, metavar="FOLDER", help="First look for runs below this folder.")
@click.option("--refresh", is_flag=True, help="Read and measure every run anew.")
@click.option("--all", "everyones", is_flag=True, help="Also other users' runs in the same folders.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def runs(words: Sequence[str], scan: Sequence[str], refresh: bool, everyones: bool, as_json: bool) -> None:
    """List your runs in every project, or those that fit every WORD.

    A word is looked for in names, notes, tags, states, dates, commands and
    parameters.

    \b
      labq runs
      labq runs mixup lr=1e-3 tag=icml
      labq runs --scan ~/projects
    """
    for folder in scan:
        say(f"Found {counted(len(roots.scan(Path(os.path.abspath(folder)))), 'folder')} of runs in {folder}.")
    listing, user = list_runs(roots.every_root(), words, refresh=refresh), settings.user()
    rows = [row for row in listing.rows if everyones or row.digest.user == user]
    add_sizes(rows, refresh=refresh)
    if as_json:
        print("[" + ",\n ".join(spell_json(row.as_json()) for row in rows) + "]")
    elif rows:
        _print(rows)
    else:
        say("No run fits." if words else "No runs are known. `labq runs --scan FOLDER` looks for them.")
    if others := len(listing.rows) - len(rows):
        say(f"--all adds {counted(others, 'run')} of other users.")
    for fault in listing.faults:
        say(fault)
    if gone := listing.gone:
        named = first_few(list(map(str, gone)))
        say(f"Moved or deleted: {named}. --scan on a folder above finds what was moved, and forgets the rest.")


def _print(rows: Sequence[Row]) -> None:
    here, home = os.path.join(os.getcwd(), ""), os.path.expanduser("~/")
    cells = []
    for row in rows:
        path = str(row.run.path)
        if path.startswith(here):
            path = path.removeprefix(here)
        elif path.startswith(home):
            path = f"~/{path.removeprefix(home)}"
        date = time.strftime("%Y-%m-%d %H:%M", time.localtime(row.created)) if row.created else ""
        cells.append([path, date, row.state, _spell_best(row), _spell_size(row), _spell_note(row)])
    print_columns(["run", "date", "state", "best", "size", "note"], cells)
    if any(size.startswith(("~", "?")) for *_, size, _ in cells):
        say("~ is a size as it was last measured, and ? one that is not known. --refresh measures all.")


def best_in_words(best: Best) -> tuple[str, str, str]:
    """The metric, its value, and any reasons to doubt that."""
    doubts = [] if best.is_complete else ["incomplete"]
    if best.is_mixed:
        doubts.append("mixed code")
    return shorten(best.metric, 24), f"{best.value:.5g}", ", ".join(doubts)


def _spell_best(row: Row) -> str:
    if not row.digest.best:
        return ""
    metric, value, doubts = best_in_words(row.digest.best)
    return f"{metric} {value} ({doubts})" if doubts else f"{metric} {value}"


def _spell_size(row: Row) -> str:
    if not row.size or row.size.bytes is None:
        return "?"
    size = spell_bytes(row.size.bytes)
    return f"~{size}" if time.time() - row.size.at > _FRESH_S else size


def _spell_note(row: Row) -> str:
    copy = f" (a copy of {row.copy_of})" if row.copy_of else ""
    return (spell_note(row.digest.note, row.digest.tags) + copy).strip()
