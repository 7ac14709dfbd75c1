"""`labq best`: the winning parameters, where their files are, and a config that confirms them."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from labq.errors import BadInput
from labq.files import write_text
from labq.model.left import read_left
from labq.model.spec import Job
from labq.model.states import State
from labq.model.text import counted
from producers.commands.querying import cell_as_json, listed, query_of, query_options, say_warnings, views_of
from producers.paths import short_path
from producers.terminal.text import spell_json
from results.analysis.pivot import Pivot
from results.analysis.selection import Candidate
from results.best import spell_outdone, spell_score
from results.code.mixing import spell_files
from results.view import RunView
from results.winners import Winner, checkpoints_of, chosen_params, find_winners

_JOBS_SHOWN = 12
_CHECKPOINTS_SHOWN = 3


@click.command()
@click.argument("run")
@click.option("--by", metavar="NAME", multiple=True, help="One for each value of a parameter, or dataset. Repeatable.")
@query_options(without=["metric", "select_on", "rename", "order"])
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write a config that runs them on fresh seeds.",
)
@click.option("--seeds", metavar="N|A,B", help="How many fresh seeds, or which. Default: as in the run, at least 3.")
@click.option("--overwrite", is_flag=True, help="Replace FILE if it exists.")
@click.option("--json", "as_json", is_flag=True, help="Print a list, with an object for each best point.")
def best(
    run: str,
    by: tuple[str, ...],
    output: Path | None,
    seeds: str | None,
    overwrite: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Show the best parameters, with their job folders and checkpoints.

    Points are ranked by the run's goal, or by --select.

    \b
      labq best 3
      labq best 3 --by method --select val --json
      labq best 3 --by method -o final.yaml --seeds 5
    """
    if not output and (seeds or overwrite):
        raise BadInput("--seeds and --overwrite go with -o FILE.")
    views = views_of([run])
    (view,) = views.values()
    table, winners = find_winners(view, query_of(options, rows=listed(by), axis_options="--by"))
    if all(winner.chosen.score.number is None for winner in winners):
        raise BadInput(f"No point has a number for {table.query.select}. See `labq status {shlex.quote(run)}`.")
    remarks = [*table.remarks(), *table.caveats()]
    if files := sorted({name for entry in table.entries.values() for name in entry.mixed}):
        remarks.append(f"The jobs of a best point ran different versions of {spell_files(files)}.")
    if not view.has_ended:
        remarks.append("The run has not finished, so this may change.")
    if output:
        remarks += _write_config(view, table, winners, output, seeds, overwrite=overwrite)
    if as_json:
        print(spell_json([_record(view, table, winner) for winner in winners], indent=1))
    else:
        print("\n\n".join("\n".join([*_spell_winner(table, each), *_files(view, each.jobs)]) for each in winners))
    sys.stdout.flush()
    say_warnings(views, remarks)


def _write_config(
    view: RunView, table: Pivot, winners: Sequence[Winner], path: Path, asked: str | None, *, overwrite: bool
) -> list[str]:
    """Returns what to tell the user."""
    from producers.planning.confirming import confirming_config, fresh_seeds  # the config reader is slow to import

    if empty := next((winner for winner in winners if winner.chosen.score.number is None), None):
        raise BadInput(f"No point with {_group(empty)} gave a number. Resume the run, or leave those out with --where.")
    seeds = fresh_seeds(view, asked)
    notes = [f"The best of {view.run.path.name}:", *(line for each in winners for line in _spell_winner(table, each))]
    text = confirming_config(view, [job for winner in winners for job in winner.jobs], seeds, notes)
    if path.exists() and not overwrite and path.read_bytes() != text.encode():
        raise BadInput(f"{path} exists. Give another name, or add --overwrite.")
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path.resolve(), text)
    spelt = (
        f"with {counted(len(seeds), 'fresh seed')} from {seeds[0]} on"
        if seeds
        else "without seeds, as the run has none"
    )
    return [f"Wrote {path}, {spelt}. To run it: labq {view.plan.kind} {shlex.quote(str(path))}"]


def _group(winner: Winner) -> str:
    return ", ".join(f"{name}={value or '(none)'}" for name, value in winner.group.items())


def _spell_winner(table: Pivot, winner: Winner) -> Iterator[str]:
    def spell(candidate: Candidate) -> str:
        return spell_score(str(table.query.select), candidate.score, chosen_params(candidate, table.selection.free))

    state = "" if winner.chosen.is_complete else " (incomplete or NaN, as all its rivals are)"
    yield (f"{_group(winner)}: " if winner.group else "") + spell(winner.chosen) + state
    if rival := winner.outdone_by:
        sources = [source for each in rival.measurements for source in each.sources]
        yield "  " + spell_outdone(spell(rival), sum(source.has_succeeded for source in sources), len(sources))


def _files(view: RunView, jobs: Sequence[Job]) -> Iterator[str]:
    for job in jobs[:_JOBS_SHOWN]:
        state, checkpoints = view.outcome(job).state, checkpoints_of(view, job)
        yield f"  {short_path(view.result_dir(job).path)}" + ("" if state is State.SUCCEEDED else f" ({state.value})")
        yield from (f"    {short_path(path)}" for path in checkpoints[:_CHECKPOINTS_SHOWN])
        if more := len(checkpoints[_CHECKPOINTS_SHOWN:]):
            yield f"    ... and {counted(more, 'older checkpoint')}"
        if left := read_left(view.result_dir(job)):
            command = f"labq fetch {short_path(view.run.path, quoted=True)} {shlex.quote(job.name)}"
            yield f"    {counted(len(left.files), 'file')} still on {left.host}: {command}"
    if more := len(jobs[_JOBS_SHOWN:]):
        yield f"  ... and {more:,} more jobs, which --json lists"


def _record(view: RunView, table: Pivot, winner: Winner) -> dict[str, Any]:
    def scored(candidate: Candidate) -> dict[str, Any]:
        params = candidate.measurements[0].params
        return {"params": {name: value.data for name, value in params.items()}, **cell_as_json(candidate.score)}

    def located(job: Job) -> dict[str, Any]:
        return {
            "job": job.name,
            "stage": job.stage,
            "dataset": job.dataset and job.dataset.data,
            "seed": job.seed and job.seed.data,
            "state": view.outcome(job).state.value,
            "dir": str(view.result_dir(job).path),
            "out": str(view.result_folders(job)[0]),
            "checkpoints": list(map(str, checkpoints_of(view, job))),
            "unfetched": list(left.files) if (left := read_left(view.result_dir(job))) else [],
        }

    return {
        "by": {name: value and value.data for name, value in winner.group.items()},
        "metric": table.query.select,
        **scored(winner.chosen),
        "complete": winner.chosen.is_complete,
        "outdone_by": winner.outdone_by and scored(winner.outdone_by),
        "jobs": list(map(located, winner.jobs)),
    }
