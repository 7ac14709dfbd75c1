"""`labq logs`: what jobs have printed."""

from __future__ import annotations

import json
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import click

from labq.errors import BadInput, NoBroker
from labq.files import refuse_newer
from labq.model import codec
from labq.model.attempt import COMMAND_FORMAT, Command
from labq.model.outcome import UNSTARTED, Outcome
from labq.model.spec import Job
from labq.model.states import State
from producers import locate
from producers.commands.completion import job_argument, run_argument
from producers.following import status_of
from producers.terminal.tailing import Echo
from producers.terminal.text import say
from results.view import RunView

_EVERY_S = 0.2


@click.command()
@run_argument()
@job_argument
@click.option("-f", "--follow", is_flag=True, help="Go on, through retries, until the job or the run ends.")
@click.option("-n", "--lines", type=click.IntRange(min=0), metavar="N", help="Only the last N lines of each log.")
@click.option("--rank", type=click.IntRange(min=0), metavar="N", help="Only this rank. Default: all.")
@click.option("--attempt", type=click.IntRange(min=1), metavar="N", help="This attempt. Default: the latest.")
@click.option("--command", is_flag=True, help="Print the command that it ran instead.")
def logs(
    run: str, job: str | None, follow: bool, lines: int | None, rank: int | None, attempt: int | None, command: bool
) -> None:
    """Print the output of a job, or of all jobs of a run.

    JOB is a job's name, or a part that only one name has. Where several jobs
    or ranks are shown, each line says whose it is.

    \b
      labq logs 3 lr-1e-2_seed-1 -f
      labq logs 3 -n 5
      labq logs 3 lr-1e-2_seed-1 --command
    """
    if follow and attempt:
        raise BadInput("--follow goes from one attempt to the next, and --attempt picks one. Give one of the two.")
    if follow and command:
        raise BadInput("--follow shows output, and --command what was run. Give one of the two.")
    view = locate.view_of(locate.find_run(run))
    view.plan, every = view.run.read_plan()
    jobs = [locate.find_job(view.run, job)] if job else every

    def echo(job: Job, lines: int | None = lines) -> Echo:
        request = view.plan.stages[job.stage].resources
        is_group = request.ranks not in (None, 1) or request.nodes > 1
        own_rank = rank if is_group else rank or 0
        label = job.name if len(jobs) > 1 else ""
        return Echo(view.run.job(job.name), sys.stdout, rank=own_rank, label=label, attempt=attempt, lines=lines)

    if len(jobs) == 1:
        _check(view, jobs[0], attempt, rank, follow)
    if command:
        _print_commands(view, jobs, attempt)
        return
    if follow:
        _follow(view, jobs, echo)
        return
    for each in map(echo, jobs):
        each.catch_up()
        each.end()


def _check(view: RunView, job: Job, attempt: int | None, rank: int | None, follow: bool) -> None:
    folder = view.run.job(job.name)
    last = folder.last_attempt()
    if attempt and attempt > last:
        raise BadInput(f"{job.name} has no attempt {attempt}: it has had {last}.")
    if not last:
        say(f"{job.name} has not started.")
    elif rank and not follow and rank not in (ranks := folder.attempt(attempt or last).ranks()):
        raise BadInput(f"{job.name} has no rank {rank}: its highest is {ranks[-1]}.")


def _print_commands(view: RunView, jobs: Sequence[Job], attempt: int | None) -> None:
    for job in jobs:
        folder = view.run.job(job.name)
        if not (number := attempt or folder.last_attempt()):
            continue
        if line := spell_command(folder.attempt(number).command):
            print(f"[{job.name}] {line}" if len(jobs) > 1 else line)
        else:
            say(f"Attempt {number} of {job.name} left no record of its command.")


def spell_command(path: Path) -> str | None:
    """An attempt's command.json as a line for a shell. None if it is missing or damaged."""
    try:
        stored = json.loads(path.read_bytes())
        refuse_newer(path, stored["format"], COMMAND_FORMAT)
        command = codec.from_plain(Command, stored)
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return None
    variables = "".join(f"{name}={shlex.quote(value)} " for name, value in command.env.items())
    arguments = f"  # with {json.dumps(command.arguments)}" if command.arguments else ""
    return f"cd {shlex.quote(command.cwd)} && {variables}{shlex.join(command.argv)}{arguments}"


def _follow(view: RunView, jobs: Sequence[Job], echo: Callable[..., Echo]) -> None:
    """Only the jobs that run are looked at, as a run may have very many."""
    wanted = {job.name: job for job in jobs}
    echoes: dict[str, Echo] = {}
    ended: dict[str, Outcome] = {}  # by job: how it stood when all its output was shown
    for number, moved in enumerate(_moves(view)):
        for name in moved:
            is_new = _has_run_since(view.outcomes[name], ended.get(name, UNSTARTED))
            if is_new and name in wanted and name not in echoes:
                echoes[name] = echo(wanted[name]) if number == 0 else echo(wanted[name], lines=None)
        for name, each in list(echoes.items()):
            each.catch_up()
            if (outcome := view.outcome(wanted[name])).state.is_final:
                echoes.pop(name).end()
                ended[name] = outcome
        if len(jobs) == 1 and (outcome := view.outcome(jobs[0])).state.is_final:
            if outcome.state is not State.SUCCEEDED:
                say(f"{jobs[0].name} {outcome.state}" + (f": {outcome.cause}" if outcome.cause else ""))
            return
    for each in echoes.values():
        each.end()


def _has_run_since(now: Outcome, before: Outcome) -> bool:
    """A rerun counts its attempts anew, so only its start tells it from the job that it replaces."""
    return now.attempts > before.attempts or now.started not in (None, before.started)


def _moves(view: RunView) -> Iterator[Sequence[str]]:
    """The jobs that have moved, until the run is over. Logs go on while the broker is away."""
    yield list(view.refresh())
    while not view.progress.done if view.progress else status_of(view).state == "running":
        time.sleep(_EVERY_S if view.progress else 1)
        moved = {}
        with suppress(NoBroker):
            moved = view.refresh()
        yield list(moved)
