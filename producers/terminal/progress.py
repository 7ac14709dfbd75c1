"""Waiting for a run in a terminal: progress and failures on stderr, and the closing table on stdout."""

from __future__ import annotations

import sys
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from statistics import fmean
from textwrap import indent
from typing import TextIO

from broker import settings
from broker.remote import waking
from broker.remote.files import news
from labq.errors import ExitCode, NoBroker
from labq.model.left import read_left
from labq.model.outcome import Outcome
from labq.model.spec import MAIN_STAGE
from labq.model.states import State
from labq.model.text import counted, spell_bytes, spell_seconds
from labq.reading.logs import tail
from producers.following import follow, silences_of, spell_silences, why_waiting
from producers.paths import short_path
from producers.terminal.tailing import Echo
from producers.terminal.text import say
from results import gpu_use
from results.counts import count_ended, spell_counts
from results.kinds import kind_of
from results.notices import warnings_of
from results.view import RunView

PLAIN_EVERY_S = 10  # between progress lines in a pipe
_EXPLAIN_EVERY_S = 2
_WARN_AFTER_S = 30  # a shorter run has its warnings only in the closing summary
_MAX_CAUSES = 10
_TURNS_EVERY_S = 60  # at the most, since who has which card changes with every job


class _Bar:
    def __init__(self) -> None:
        from rich.console import Console  # only a terminal waits for this import
        from rich.progress import BarColumn, Progress, TaskID, TextColumn

        columns = BarColumn(bar_width=20), TextColumn("{task.description}", markup=False)
        self._progress = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
        self._task = self._progress.add_task("", total=None)
        self._copies: dict[str, TaskID] = {}
        self.start, self.stop = self._progress.start, self._progress.stop

    def show(self, line: str, ended: int, total: int) -> None:
        self._progress.update(self._task, description=line, completed=ended, total=total)

    def show_copies(self, copies: Mapping[str, news.News]) -> None:
        """A bar for each host that is getting ready."""
        for host in self._copies.keys() - copies.keys():
            self._progress.remove_task(self._copies.pop(host))
        for host, each in copies.items():
            if host not in self._copies:
                self._copies[host] = self._progress.add_task("", total=1)
            self._progress.update(self._copies[host], description=f"{host} {each.text}", completed=each.share or 0)


class Watcher:
    def __init__(self, view: RunView, *, echo: TextIO | None = None) -> None:
        """With `echo`, the output of the run's only job goes there, in place of progress and failures."""
        self._view = view
        self._stream = echo
        self._echo: Echo | None = None
        self._began = self._shown_at = self._explained_at = self._copies_at = time.monotonic()
        self._redraw_s = self._turns_due = 0.0
        self._ran_before: int | None = None  # when the wait began, as a resumed run has some
        self._causes: set[str | None] = set()
        self._said: set[str] = set()
        self._warned: set[str] = set()
        self._absent: set[str] = set()  # the hosts that were said to be down
        self._silent: set[str] = set()  # and to be silent
        self._bar: _Bar | None = None
        self._copies: dict[str, news.News] = {}

    def wait(self, greeting: str | None = None) -> ExitCode:
        """Follow the run to its end. Ctrl-C cancels it, as soon as the user can have seen `greeting`."""
        try:
            if greeting:
                say(greeting)
            if sys.stderr.isatty() and not self._stream:
                self._bar = _Bar()
            self._follow()
        except KeyboardInterrupt:
            assert self._view.ledger
            self._view.ledger.cancel_run(self._view.id, f"{settings.user()} interrupted the run")
            say("Cancelling. Running jobs get their grace; Ctrl-C again stops waiting for them.")
            self._follow()
            return ExitCode.INTERRUPTED
        return ExitCode.OK if all(state.is_good for state in self._view.counts()) else ExitCode.FAILED

    def _follow(self) -> None:
        if self._bar:
            self._bar.start()
        try:
            for change in follow(self._view):
                if isinstance(change, NoBroker):
                    self._say_once({f"{change} Still waiting."})
                    continue
                if self._stream:
                    self._echo = self._echo or Echo(self._view.run.job(self._view.jobs[0].name), self._stream)
                    self._echo.catch_up()
                else:
                    self._show_failures(change)
                    self._show_progress()
                with suppress(NoBroker):
                    self._explain()
        finally:
            if self._bar:
                self._bar.stop()

    def _show_failures(self, moved: Mapping[str, Outcome]) -> None:
        for name, outcome in moved.items():
            if outcome.state is State.FAILED and outcome.cause not in self._causes and len(self._causes) < _MAX_CAUSES:
                self._causes.add(outcome.cause)
                log = self._view.run.job(name).telling_log(outcome)
                lines = f"nearest:\n{indent(outcome.hint, '  ')}" if outcome.hint else tail(log, 8)
                say(f"{name} failed: {outcome.cause}\n" + indent(f"{lines}\nlog: {short_path(log)}".lstrip(), "    "))

    def _show_progress(self) -> None:
        if not (progress := self._view.progress):
            return
        counts, now = progress.counts, time.monotonic()
        ran, elapsed = counts[State.SUCCEEDED] + counts[State.FAILED] + counts[State.PRUNED], now - self._began
        if self._ran_before is None:
            self._ran_before = ran
        # A log of a night's run gets a line each ten seconds at first, and fewer as it goes on.
        if now - self._shown_at < (self._redraw_s if self._bar else max(PLAIN_EVERY_S, elapsed / 20)):
            return
        kind = kind_of(self._view)
        parts = [
            "paused" if progress.paused_by else "",
            kind.spell_progress(counts, max(0, ran - self._ran_before) / elapsed),
            spell_counts({state: counts[state] for state in (State.RUNNING, State.FAILED)}),
            f"{spell_seconds(elapsed)} so far",
        ]
        if not progress.paused_by and (left_s := eta_s(self._view, kind.planned())):
            parts.append(f"ETA {spell_seconds(left_s)}")
        line = ", ".join(filter(None, parts))
        if self._bar:
            self._bar.show(line, count_ended(counts), kind.planned())
        else:
            say(line)
        # The ETA looks at every job, so a large run's bar is redrawn less often.
        self._shown_at, self._redraw_s = now, 20 * (time.monotonic() - now)

    def _explain(self) -> None:
        """Say what holds the run up, as far as that is news."""
        if time.monotonic() - self._explained_at <= _EXPLAIN_EVERY_S:
            return
        view = self._view
        waits = set(spell_waits(view, turns=False))
        heard = news.read(view.ledger, view.id) if view.ledger else {}
        copies = {host: each for host, each in heard.items() if not each.is_trouble}
        if copies or self._copies:  # the reasons for waiting would repeat a copy's progress, with each percent
            waits = set()
        waits |= {f"{host} {each.text}." for host, each in heard.items() if each.is_trouble}
        self._show_copies(copies)
        bars = view.progress.bars.values() if view.progress else ()
        self._say_once((waits or {f"{why}." for why in bars}) | set(spell_restraints(view)))
        self._tell_of_absences(waits)
        self._tell_of_silences()
        self._explained_at = now = time.monotonic()
        if not waits and now > self._turns_due and (lines := spell_waits(view)):
            say("\n".join(lines))
            self._turns_due = now + max(_TURNS_EVERY_S, (now - self._began) / 4)
        if now - self._began > _WARN_AFTER_S:
            self._tell_of_notices()

    def _show_copies(self, copies: dict[str, news.News]) -> None:
        """How far each host by SSH is with getting the run's environment and files."""
        if self._bar:
            self._bar.show_copies(copies)
        elif copies and (not self._copies or time.monotonic() - self._copies_at > PLAIN_EVERY_S):
            say("; ".join(f"{host} {each.text}" for host, each in copies.items()))
            self._copies_at = time.monotonic()
        self._copies = copies

    def _tell_of_absences(self, waits: set[str]) -> None:
        for name, absence in waking.absences(self._view.plan.policy.hosts).items():
            if name not in self._absent and not any(absence in wait for wait in waits):
                say(f"{absence}.")
            self._absent.add(name)

    def _tell_of_notices(self) -> None:
        for notice in self._view.run.read_notices():
            if notice.code not in self._warned:
                self._warned.add(notice.code)
                say(f"Warning: {notice.text}")

    def _tell_of_silences(self) -> None:
        lines = spell_silences(silences_of(self._view).values())
        for host in sorted(lines.keys() - self._silent):
            say(lines[host])
        if self._view.ledger and (ended := self._silent - lines.keys()):
            heard = {host.ssh_name for host in self._view.ledger.hosts()}
            for host in sorted(ended):
                say(f"{host} is back." if host in heard else f"{host} is still silent, and is no longer waited for.")
        self._silent = set(lines)

    def _say_once(self, lines: set[str]) -> None:
        for line in sorted(lines - self._said):
            say(line)
        self._said = lines


def eta_s(view: RunView, planned: int) -> float | None:
    """Seconds to go, if each job takes as long as its stage's have, and as many run at once as now.

    `planned` also counts the jobs that a search has yet to add.
    """
    took: dict[str, list[float]] = {}
    for job in view.jobs:
        if (outcome := view.outcome(job)).state.is_good and outcome.seconds is not None:
            took.setdefault(job.stage, []).append(outcome.seconds)
    if not took:
        return None
    means = {stage: fmean(seconds) for stage, seconds in took.items()}
    usual_s, now = fmean(means.values()), time.time()
    running, waiting_s = [], usual_s * (planned - len(view.jobs))
    for job in view.jobs:
        if (outcome := view.outcome(job)).state is State.RUNNING:
            running.append(max(0.0, means.get(job.stage, usual_s) - (now - (outcome.started or now))))
        elif not outcome.state.is_final:
            waiting_s += means.get(job.stage, usual_s)
    return max((sum(running) + waiting_s) / len(running), *running) if running else None


def spell_restraints(view: RunView) -> list[str]:
    """What people have done to hold a live run back, and how to undo it."""
    if not (progress := view.progress) or progress.done or progress.cancelled:
        return []
    where, lines = short_path(view.run.path, quoted=True), []
    if progress.paused_by:
        lines.append(f"Paused by {progress.paused_by}. To go on: labq resume {where}")
    if progress.limit:
        lines.append(f"Limited to {counted(progress.limit, 'job')} at once. To change that: labq limit {where} N")
    return lines


def spell_waits(view: RunView, *, turns: bool = True) -> list[str]:
    reasons = why_waiting(view, turns=turns).items()
    return [f"Waiting: {why}." if stage == MAIN_STAGE else f"Waiting ({stage}): {why}." for stage, why in reasons]


def print_summary(view: RunView, *, table: bool = True) -> None:
    counts, run = view.counts(), view.run
    if table and (shown := kind_of(view).table()):
        print(shown.as_text(), flush=True)
    causes = Counter(outcome.cause for outcome in view.outcomes.values() if outcome.state is State.FAILED)
    for cause, count in causes.most_common(_MAX_CAUSES):
        say(f"{count:,} failed: {cause}")
    for why in view.progress.bars.values() if view.progress else ():
        say(f"{why}.")
    if view.progress and view.progress.cancelled:
        say(f"Cancelled: {view.progress.cancelled}.")
    if view.progress and view.progress.remarks:
        say(view.progress.remarks[0].upper() + view.progress.remarks[1:])
    for remark in gpu_use.remarks(view):
        say(remark)
    for warning in warnings_of(view):
        say(warning)
    if view.plan.policy.leave and (left := list(filter(None, (read_left(run.job(job.name)) for job in view.jobs)))):
        hosts, size = ", ".join(sorted({each.host for each in left})), spell_bytes(sum(each.size for each in left))
        say(f"{size} of outputs stayed on {hosts}. To bring them home: labq fetch {short_path(run.path, quoted=True)}")
    took = f" in {spell_seconds(view.progress.age_s)}" if view.progress else ""
    say(f"{spell_counts(counts)}{took}. Table: {short_path(run.summary_csv)}")
    if causes:
        say(f"Errors: {short_path(run.error_file)}")
    if not all(state.is_good for state in counts):
        say(f"To run the rest: labq resume {short_path(run.path, quoted=True)}")
        if causes and view.plan.frozen:
            say("If you mend the code first, add --resnapshot.")
