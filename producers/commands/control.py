"""The verbs that stop things, or hold them back."""

from __future__ import annotations

import re

import click

from broker import cluster, settings, teardown
from broker.ledger import Ledger
from labq.errors import BadInput
from labq.model.states import State
from labq.model.text import counted
from producers import locate
from producers.commands.completion import job_argument, run_argument
from producers.paths import short_path
from producers.terminal.people import confirm_if_anothers, yes_option
from producers.terminal.text import say
from results.view import RunView


@click.command()
@run_argument()
@job_argument
@yes_option
def cancel(run: str, job: str | None, yes: bool) -> None:
    """Cancel a run, or one of its jobs. A resume runs them again.

    Running jobs get SIGTERM, and SIGKILL after their `grace`.

    \b
      labq cancel 3
      labq cancel 3 lr-1e-2_seed-1
    """
    view = RunView(locate.find_run(run), cluster.connect_if_used())
    where = short_path(view.run.path)
    name = job and locate.find_job(view.run, job).name
    if not (ledger := _ledger_of(view, f", or create {view.run.abort}")):
        original = view.run.original()
        say(f"{where} is not running." + (f" It is a copy of {original.path}." if original else ""))
        return
    confirm_if_anothers(view.run, f"Cancel {name or 'it'}", yes=yes)
    silent = {each.host for running, each in ledger.silences(view.id).items() if name in (None, running)}
    if name:
        cancelled = ledger.cancel_job(view.id, name, f"{settings.user()} cancelled it")
        say(f"Cancelled {name}." if cancelled else f"{name} had ended already.")
    else:
        cancelled = ledger.cancel_run(view.id, f"{settings.user()} cancelled the run")
        say(f"Cancelled {where}." if cancelled else f"{where} had ended already.")
    _tell_of_silent(silent)


@click.command()
@run_argument()
@click.option("--now", is_flag=True, help="Also stop the running jobs. They run again later, at no cost in retries.")
@yes_option
def pause(run: str, now: bool, yes: bool) -> None:
    """Start no more jobs of a run, until `labq resume`.

    Running jobs finish. With --now they get SIGTERM, and SIGKILL after their
    `grace`.

    \b
      labq pause 3
      labq pause 3 --now
    """
    view = RunView(locate.find_run(run), cluster.connect_if_used())
    where, quoted = short_path(view.run.path), short_path(view.run.path, quoted=True)
    if ledger := _ledger_of(view):
        confirm_if_anothers(view.run, "Pause it", yes=yes)
    silent = {each.host for each in ledger.silences(view.id).values()} if ledger and now else set()
    if not (ledger and ledger.pause(view.id, settings.user(), now=now)):
        say(f"{where} is not running.")
        return
    say(f"Paused {where}. To go on: labq resume {quoted}")
    if running := _count_running(ledger, view):
        jobs = counted(running, "running job")
        say(f"Stopping {jobs}, which will run again." if now else f"{jobs} will finish, unless you add --now.")
    _tell_of_silent(silent)


def _tell_of_silent(hosts: set[str]) -> None:
    for host in sorted(hosts):
        say(f"{host} is silent, and is not waited for. What runs there is stopped when it is reached again.")


@click.command()
@run_argument()
@click.argument("count", metavar="N")
@yes_option
def limit(run: str, count: str, yes: bool) -> None:
    """Let at most N jobs of a live run go at once. No job is stopped.

    \b
      labq limit 3 2
      labq limit 3 none
    """
    if count != "none" and not re.fullmatch(r"[1-9][0-9]{0,8}", count):
        raise BadInput(
            f"N is a number of jobs from 1 up, or `none`, and not {count!r}. To start none, use `labq pause`."
        )
    most = None if count == "none" else int(count)
    view = RunView(locate.find_run(run), cluster.connect_if_used())
    where = short_path(view.run.path)
    if ledger := _ledger_of(view):
        confirm_if_anothers(view.run, "Change its limit", yes=yes)
    if not (ledger and ledger.limit(view.id, settings.user(), most)):
        again = f"labq resume {short_path(view.run.path, quoted=True)} --set max_parallel={most or 'null'}"
        raise BadInput(f"{where} is not running. To run the rest of it with this limit: {again}")
    say(f"Limited {where} to {counted(most, 'job')} at once." if most else f"{where} has no limit now.")
    if most and (running := _count_running(ledger, view)) > most:
        say(f"Its {running:,} running jobs go on, and the next starts when fewer than {most:,} are left.")


def _ledger_of(view: RunView, other_remedy: str = "") -> Ledger | None:
    """None if no broker has the run."""
    if view.ledger and view.ledger.progress(view.id):
        return view.ledger
    if other := view.run.living_in(settings.lease_s()):
        raise BadInput(f"{short_path(view.run.path)} runs in {other}. Set LABQ_BROKER to that{other_remedy}.")
    return None


def _count_running(ledger: Ledger, view: RunView) -> int:
    progress = ledger.progress(view.id)
    return progress.counts[State.RUNNING] if progress else 0


@click.command()
def down() -> None:
    """Stop what was started on demand.

    Runs that need it are cancelled, and can be resumed. Redis stays while a
    worker or Flower that you started is attached.

    \b
      labq down
    """
    teardown.take_down(say)
