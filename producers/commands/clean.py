"""`labq clean`: free disk by removing jobs' outputs."""

from __future__ import annotations

from collections.abc import Sequence

import click

from broker import settings
from broker.settings import has_terminal
from labq.errors import BadInput, ExitCode, LabqError, NoBroker
from labq.model.left import read_left
from labq.model.text import counted, spell_bytes
from labq.model.values import type_scalar
from producers import locate
from producers.config.fields import duration
from producers.paths import short_path
from producers.terminal.text import print_columns, say
from results.catalog.roots import every_root
from results.cleaning.choosing import OUTSIDE, Choice, Rules, choose, plans_of_unfinished
from results.cleaning.removing import Outputs, remove_outputs
from results.disk import Usage
from results.rundir import RunDir

_Agreed = set[tuple[str, float | None]]  # jobs, each with its start, since a rerun counts attempts anew


@click.command()
@click.argument("runs", metavar="[RUN]...", nargs=-1)
@click.option("--keep-best", type=click.IntRange(min=0), default=0, metavar="N", help="Spare each run's best N points.")
@click.option("--older-than", metavar="AGE", help="Only runs that ended this long ago, as in 30d.")
@click.option("--dry-run", is_flag=True, help="Show what would go, and remove nothing.")
@click.option("--yes", is_flag=True, help="Do not ask.")
def clean(runs: Sequence[str], keep_best: int, older_than: str | None, dry_run: bool, yes: bool) -> ExitCode:
    """Free disk: empty out/ and work/ of the jobs that have succeeded.

    Tables, curves and logs stay, and so does all that a resume needs. With no
    RUN, it takes all your runs of this project.

    \b
      labq clean 3 --keep-best 2
      labq clean --older-than 30d --dry-run
    """
    rules = Rules(keep_best, 0 if older_than is None else _age_s(older_than))
    found = [locate.find_run(text) for text in runs] or locate.known_runs()
    found = list({run.path.resolve(): run for run in found}.values())
    roots = {*every_root(), *(run.path.parent for run in found)}
    chosen, total = _show(found, rules, plans_of_unfinished(roots), is_named=bool(runs))
    if not chosen:
        say("There is nothing to remove.")
        return ExitCode.OK
    what = f"the outputs of {counted(sum(map(len, chosen.values())), 'job')}, which frees {spell_bytes(total.freed)}"
    if linked := total.taken - total.freed:
        say(f"Another {spell_bytes(linked)} will not be freed, since those files have hard links elsewhere.")
    if dry_run:
        say(f"Without --dry-run, this removes {what}.")
        return ExitCode.OK
    if not yes and not has_terminal():
        raise BadInput(f"Nothing was removed, as there is no terminal to ask. --yes removes {what}.")
    if not yes and not click.confirm(f"Remove {what}?", err=True):
        say("Nothing was removed.")
        return ExitCode.OK
    unfinished, removals = plans_of_unfinished({*roots, *every_root()}), []
    for run, agreed in chosen.items():
        removals.append(removal := remove_outputs(locate.view_of(run), rules, unfinished, agreed))
        for fault in removal.faults:
            say(f"{short_path(run.path)}: {fault}")
    jobs, freed = sum(each.jobs for each in removals), sum(each.freed for each in removals)
    say(f"Removed the outputs of {counted(jobs, 'job')}, which freed {spell_bytes(freed)}.")
    return ExitCode.FAILED if any(each.faults for each in removals) else ExitCode.OK


def _age_s(text: str) -> float:
    try:
        if isinstance(type_scalar(text), (int, float)):  # 30 would be seconds, and take every run
            raise ValueError(f"{text} has no unit. Write {text}d for days.")
        return duration(text)
    except ValueError as error:
        raise BadInput(f"--older-than: {error}") from None


def _show(
    runs: Sequence[RunDir], rules: Rules, unfinished: dict[RunDir, str], *, is_named: bool
) -> tuple[dict[RunDir, _Agreed], Usage]:
    """Print a row for each run, and return what may go."""
    chosen, total, rows = {}, Usage(), []
    for run in runs:
        try:
            user = run.read_info().user
            if not is_named and user != settings.user():
                rows.append([short_path(run.path), "", "", f"all: it is {user}'s"])
                continue
            choice = choose(view := locate.view_of(run), rules, unfinished)
        except NoBroker:
            rows.append([short_path(run.path), "", "", "all: it may be running, and the broker does not answer"])
            continue
        except LabqError as error:
            rows.append([short_path(run.path), "", "", f"all: {error}"])
            continue
        outputs, before = Outputs(run), total.freed
        if agreed := {(job.name, view.outcome(job).started) for job in choice.cleaned if outputs.count(job, total)}:
            chosen[run] = agreed
        if left := list(filter(None, (read_left(run.job(name)) for name, _ in agreed))):
            hosts, size = ", ".join(sorted({it.host for it in left})), sum(it.size for it in left)
            where = f"{spell_bytes(size)} on {hosts}"
            say(f"{short_path(run.path)} also has {where} that was never fetched, and that goes too.")
            total.taken += size
            total.freed += size
        figures = [f"{len(agreed):,}", spell_bytes(total.freed - before)] if agreed else ["", ""]
        rows.append([short_path(run.path), *figures, _spell_kept(choice, outputs)])
    if rows:
        print_columns(["run", "jobs", "frees", "keeps"], rows)
    return chosen, total


def _spell_kept(choice: Choice, outputs: Outputs) -> str:
    parts = []
    for reason, jobs in choice.kept.items():
        usage = Usage()
        if having := sum(outputs.count(job, usage) for job in jobs):
            parts.append(f"{counted(having, 'job')} {reason} ({spell_bytes(usage.taken)})")
        elif reason == OUTSIDE:
            parts.append(f"{counted(len(jobs), 'job')} {reason}")
    return f"all: {choice.why_not}" if choice.why_not else "; ".join(parts)
