"""`labq watch`: a live view of one run."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import nullcontext

import click
from rich.console import Console
from rich.live import Live
from rich.text import Text

from broker import cluster
from broker.remote import waking
from labq.errors import ExitCode, NoBroker
from labq.model.states import State
from labq.model.text import spell_seconds
from producers import locate
from producers.commands import workers
from producers.commands.completion import run_argument
from producers.following import follow, silences_of, spell_silences, spell_state, status_of
from producers.paths import short_path
from producers.terminal.progress import PLAIN_EVERY_S, eta_s, spell_restraints, spell_waits
from producers.terminal.text import columns, say, screen_width, wrapped
from results.counts import count_ended, spell_counts
from results.kinds import kind_of
from results.notices import mixed_code, spell_mixed
from results.view import RunView

_EVERY_S = 0.5
_BEST_POINTS = 5
_BAR_CHARS = 24


@click.command()
@run_argument(required=False)
@click.option("--once", is_flag=True, help="Print the view once, and return.")
def watch(run: str | None, once: bool) -> ExitCode:
    """Show a run's progress, cards and best points until it ends.

    RUN is by default the latest. Ctrl-C leaves it running.

    \b
      labq watch
      labq watch 3 --once
    """
    view = locate.view_of(locate.find_run(run) if run else locate.latest_run())
    view.refresh()
    if view.ledger and view.progress and not once:
        if not view.has_ended:
            waking.renew_logins(view.plan.policy.hosts, say)
        console = Console(highlight=False)
        is_live = sys.stdout.isatty() and not console.is_dumb_terminal
        with Live(console=console, auto_refresh=False, transient=True) if is_live else nullcontext() as live:
            for frame in _frames(view, _EVERY_S if live else PLAIN_EVERY_S):
                if live:
                    live.update(Text("\n".join(frame), no_wrap=True), refresh=True)
                else:
                    print(*frame, "", sep="\n", flush=True)
    print(*_lines(view), sep="\n", flush=True)
    status = status_of(view)
    if status.state == "running" and not view.progress:
        say(f"It is not in {cluster.name()}, so this is only what its directory shows.")
    return ExitCode.OK if once or status.ok else ExitCode.FAILED


def _frames(view: RunView, every_s: float) -> Iterator[list[str]]:
    due = 0.0
    for news in follow(view):
        if (began := time.monotonic()) < due or status_of(view).state != "running":
            continue
        try:
            if isinstance(news, NoBroker):
                raise news
            yield list(_lines(view))
        except NoBroker as error:
            yield wrapped(f"{error} Still waiting.", screen_width())
        due = began + max(every_s, 10 * (time.monotonic() - began))  # a huge run's table takes a while


def _lines(view: RunView) -> Iterator[str]:
    kind, width = kind_of(view), screen_width()
    counts, status = view.counts(), status_of(view)
    state = status.state
    is_running, ended, planned = state == "running", count_ended(counts), kind.planned()
    shown = spell_state(state, view.progress, view.plan.policy.priority)
    if view.progress and is_running:
        shown += f"{'' if shown == state else ', open'} for {spell_seconds(view.progress.age_s)}"
    yield from wrapped(f"{short_path(view.run.path)} of {view.info.user}: {shown}", width)
    bar = ("#" * (_BAR_CHARS * ended // max(1, planned))).ljust(_BAR_CHARS, ".")
    left_s = eta_s(view, planned) if is_running and not status.paused else None
    done = kind.spell_progress(counts, (planned - ended) / left_s if left_s else 0)
    yield from wrapped(f"[{bar}] {done}" + (f", ETA {spell_seconds(left_s)}" if left_s else ""), width)
    yield from wrapped(spell_counts(counts), width)
    failures = dict.fromkeys(each.cause for each in view.outcomes.values() if each.state is State.FAILED)
    for cause in list(failures)[:3]:
        yield from wrapped(f"Failed: {cause}", width, rest="    ")
    silences = spell_silences(silences_of(view).values()).values()
    for wait in [*spell_restraints(view), *spell_waits(view), *silences] if is_running else ():
        yield from wrapped(wait, width, rest="    ")
    if table := kind.table(_BEST_POINTS):
        yield ""
        yield from columns(table.header, table.rows, width)
        yield from (line for note in table.notes() for line in wrapped(note, width))
    for mixed in spell_mixed(view.run, mixed_code(view)):
        yield from wrapped(mixed, width, rest="    ")
    if is_running and view.ledger:  # last, as a short screen loses its bottom
        yield ""
        serving = [each for each in workers.survey(view.ledger) if view.plan.policy.queue in each["queues"]]
        yield from workers.lines(serving, width)
