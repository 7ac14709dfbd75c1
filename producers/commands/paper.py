"""`labq paper`: every table, figure and quoted number of a paper, from one file."""

from __future__ import annotations

import os
from pathlib import Path

import click

from labq.errors import ExitCode
from labq.model.text import counted
from producers.commands.querying import say_warnings
from producers.paper.building import Paper
from producers.paper.config import read_paper
from producers.terminal.text import say
from results.paper.folder import Changes, changes

_FOR_UNSOUND_CELLS = (
    "`labq resume RUN` runs missing jobs, and with `--rerun stale` those on older code. A pruned point needs a run "
    "without pruning. `where` leaves a cell out."
)


@click.command()
@click.argument("config", default="paper.yaml")
@click.option("--check", is_flag=True, help="Write nothing. Fail if a file is out of date, or a cell is unsound.")
def paper(config: str, check: bool) -> int:
    """Rebuild a paper's tables, figures and numbers.

    CONFIG is by default paper.yaml. Its entries take the options of `labq
    report` and `labq plot`. A cell is unsound if it is incomplete or mixes code.

    \b
      labq paper paper.yaml
      labq paper paper.yaml --check
    """
    document, keys = read_paper(config)
    assert document.path
    start, home = Path.cwd(), document.path.parent
    os.chdir(home)  # runs are then found as by a command that is typed beside the file
    built = Paper(document, keys)
    os.chdir(start)
    folder = Path(os.path.relpath((home / keys.output).resolve()))
    needed = changes(folder, document.path, built.files, built.provenance.as_json())
    say_warnings(built.views, built.remarks)
    if check:
        return _check(needed, built.faults, config)
    needed.apply()
    for name in needed.new:
        print(f"wrote {folder / name}")
    for name in needed.obsolete:
        print(f"removed {folder / name}")
    for name in needed.kept:
        say(f"{folder / name} has no entry any more. It stays, since it was edited.")
    for fault in built.faults:
        say(f"Warning: {fault}")
    if not needed.new:
        print(f"{folder} is up to date.")
    return ExitCode.OK


def _check(needed: Changes, faults: list[str], config: str) -> int:
    def state(name: str) -> str:
        return needed.in_the_way.get(name) or ("is out of date" if (needed.folder / name).exists() else "is missing")

    stale = [f"{needed.folder / name} {state(name)}." for name in needed.new]
    stale += [f"{needed.folder / name} is out of date: it has no entry any more." for name in needed.obsolete]
    if not stale and not faults:
        print(f"{needed.folder} is up to date. Every cell is complete, and none mixes code.")
        return ExitCode.OK
    print(*stale, *faults, sep="\n")
    remedies = [_FOR_UNSOUND_CELLS] if faults else []
    remedies += ["Move or delete the files that are not as labq wrote them."] if needed.in_the_way else []
    remedies += [f"Run `labq paper {config}` to write the files."] if stale else []
    say(" ".join([f"The check found {counted(len(stale) + len(faults), 'fault')}.", *remedies]))
    return ExitCode.FAILED
