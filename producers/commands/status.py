"""`labq status`: the runs, or one run's jobs."""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

import click

from broker import cluster
from broker.ledger import Ledger
from broker.records import Silence
from broker.remote import waking
from labq.errors import BadInput, LabqError, NoBroker
from labq.model.codec import Json
from labq.model.outcome import UNSTARTED
from labq.model.spec import Job, Plan
from labq.model.states import State
from labq.model.text import counted, spell_seconds
from labq.reading.logs import printed_at
from producers import locate
from producers.commands.completion import run_argument
from producers.following import glance, silences_of, spell_silences, spell_state, status_of, why_unattended, why_waiting
from producers.paths import short_path
from producers.terminal.people import shares_lines
from producers.terminal.text import print_columns, say, screen_width, spell_json, spell_note
from results.catalog.digest import Digest, load
from results.counts import spell_counts
from results.notices import mixed_code, spell_mixed, warnings_of
from results.rundir import RunDir
from results.view import RunView

_MANY = 200
_SILENT_S = 60  # a shorter silence is not worth a note
_STATES = click.Choice([state.value for state in State])


@click.command()
@run_argument(required=False)
@click.option("--all", "every", is_flag=True, help=f"List every job, even of a run with over {_MANY}.")
@click.option("--state", "states", multiple=True, type=_STATES, metavar="STATE", help="Only jobs in this state.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def status(run: str | None, every: bool, states: Sequence[str], as_json: bool) -> None:
    """List the runs, or the jobs of RUN and why each waits.

    RUN is a run directory, or its number or name under the output root.

    \b
      labq status
      labq status 3 --state failed
    """
    found = locate.find_run(run) if run else None
    if not found and states:
        raise BadInput("--state picks among the jobs of one run. Name it: labq status RUN --state STATE.")
    try:
        if ledger := cluster.connect_if_used():
            ledger.consumers()  # so that a ledger of another release refuses here, and not once for each run
    except NoBroker:
        if not found and locate.known_runs():
            _show_runs(None, as_json)  # as their directories have them
        if not found or not found.finished.exists():
            raise
        ledger = None
    if not found:
        _show_runs(ledger, as_json)
        return
    view = RunView(found, ledger)
    if every or states or as_json or not _show_outline(view):
        _show_jobs(view, states, as_json)
    if ledger and (why := why_unattended(view, ledger)):
        say(why)


def _show_runs(ledger: Ledger | None, as_json: bool) -> None:
    runs = locate.known_runs()
    entries = ledger.open_entries() if ledger else []
    runs += [run for entry in entries if (run := RunDir(entry.dir)) not in runs and run.is_run()]
    priorities = {entry.dir: entry.plan.policy.priority for entry in entries}
    rows, cells = [], []
    for run in runs:
        try:
            row, shown = _run_row(RunView(run, ledger), priorities.get(run.path))
        except LabqError as error:
            say(str(error))
            continue
        rows.append(row)
        note = spell_note(row["note"], row["tags"])
        cells.append([short_path(run.path), row["user"], shown, spell_counts(row["counts"]), note])
    if as_json:
        print(spell_json(rows, indent=1))
    elif not rows:
        say("No runs here. Start one with `labq grid CONFIG`, or name a run directory.")
    else:
        header = ["run", "user", "state", "jobs", "note"]
        if not any(note for *_, note in cells):
            header, cells = header[:-1], [each[:-1] for each in cells]
        print_columns(header, cells)
        for line in shares_lines(ledger.people() if ledger else [], screen_width()):
            print(line)
        if any(row["state"] == "running" for row in rows):
            _tell_of_hosts(None, [it for each in entries if ledger for it in ledger.silences(each.id).values()])


def _state_and_counts(view: RunView) -> tuple[str, Mapping[State, int]]:
    """From a count that is at hand, where there is one: a run may have a million jobs."""
    if conclusion := view.run.read_conclusion():
        return conclusion.state, conclusion.counts
    if (progress := view.ledger and view.ledger.progress(view.id)) and not progress.phase.is_over:
        return "running", progress.counts
    view.refresh()
    return status_of(view).state, view.counts()


def _run_row(view: RunView, priority: str | None) -> tuple[Json, str]:
    """Also its state for people. Only an open run has a `priority`."""
    state, counts = _state_and_counts(view)
    live = view.ledger.progress(view.id) if view.ledger and state == "running" else None
    row = {
        "dir": str(view.run.path),
        "number": view.run.number,
        "name": view.info.name,
        "user": view.info.user,
        "created": view.info.created,
        "state": state,
        **_note_and_tags(view.run.read_plan(with_jobs=False)[0]),
        "counts": {each.value: counts.get(each, 0) for each in State},
        "paused": bool(live and live.paused_by),
        "limit": live.limit if live else None,
        "priority": priority if live else None,
    }
    return row, spell_state(state, live, priority)


def _show_outline(whole: RunView) -> bool:
    """For a large run: its counts, and only the jobs that matter now. False if it is small, or was interrupted."""
    run, ledger, (state, counts) = whole.run, whole.ledger, _state_and_counts(whole)
    if sum(counts.values()) <= _MANY or state == "interrupted":
        return False
    finished = state != "running"
    progress = ledger.progress(whole.id) if ledger and not finished else None
    view = glance(run, ledger, progress) if ledger and progress else None
    shown = spell_state(state, progress, view.plan.policy.priority if view else None)
    print(f"{short_path(run.path)}: {shown} ({spell_counts(counts)})", flush=True)
    if view and view.jobs:
        _print_jobs(_job_rows(view, view.jobs))
        _tell_of_hosts(view.plan.policy.hosts, silences_of(view).values())
    elif finished and counts.get(State.FAILED):
        print(f"Causes: {short_path(run.error_file)}", flush=True)
    _say_note(run.read_plan(with_jobs=False)[0])
    for warning in spell_mixed(run, digest.mixed) if (digest := load(run, Digest)) else ():
        say(f"Warning: {warning}")
    say("For its other jobs, add --all or --state STATE.")
    return True


def _show_jobs(view: RunView, states: Sequence[str], as_json: bool) -> None:
    view.refresh()
    rows = _job_rows(view, [job for job in view.jobs if not states or view.outcome(job).state.value in states])
    summed = status_of(view)
    if as_json:
        about = {"dir": str(view.run.path), **vars(summed), **_note_and_tags(view.plan)}
        print(spell_json({**about, "mixed_code": mixed_code(view).files, "jobs": rows}, indent=1))
        return
    _print_jobs(rows)
    shown = spell_state(summed.state, view.progress, view.plan.policy.priority)
    say(f"{short_path(view.run.path)}: {shown} ({spell_counts(view.counts())})")
    _say_note(view.plan)
    for warning in warnings_of(view):
        say(warning)
    if summed.state == "running":
        _tell_of_hosts(view.plan.policy.hosts, silences_of(view).values())
    if summed.paused:
        say(f"To go on: labq resume {short_path(view.run.path, quoted=True)}")
    if summed.state == "interrupted":
        say(f"No broker has it. To go on: labq resume {short_path(view.run.path, quoted=True)}")


def _note_and_tags(plan: Plan) -> Json:
    return {"note": plan.note or "", "tags": plan.tags or []}


def _say_note(plan: Plan) -> None:
    if text := spell_note(**_note_and_tags(plan)):
        say(f"Note: {text}")


def _tell_of_hosts(allowed: list[str] | None, silences: Collection[Silence]) -> None:
    for absence in waking.absences(allowed).values():
        say(f"{absence}.")
    for line in spell_silences(silences).values():
        say(line)


def _print_jobs(rows: Sequence[Json]) -> None:
    cells = [
        [
            row["job"],
            row["state"],
            str(row["attempts"] or ""),
            (row["host"] or "") + "".join(f":{gpu}" for gpu in row["gpus"]),
            "" if row["seconds"] is None else spell_seconds(row["seconds"]),
            row["reason"] or _spell_quiet(row["silent_seconds"]),
        ]
        for row in rows
    ]
    print_columns(["job", "state", "try", "where", "time", "note"], cells)


def _job_rows(view: RunView, jobs: Sequence[Job]) -> list[Json]:
    reasons, silences = why_waiting(view), silences_of(view)
    rows = [_job_row(view, job, reasons) for job in jobs]
    for row in rows:
        if silence := silences.get(row["job"]):
            row["reason"] = f"{silence.host} is silent; it moves in {spell_seconds(silence.left_s)}"
    return rows


def _job_row(view: RunView, job: Job, reasons: dict[str, str]) -> Json:
    outcome = view.outcome(job)
    has_run = outcome.state not in (State.WAITING, State.QUEUED)
    running = outcome.state is State.RUNNING and outcome.started
    return {
        "job": job.name,
        "stage": job.stage,
        "params": view.plan.work(job).data(),
        "state": outcome.state.value,
        "attempts": outcome.attempts,
        "host": outcome.host if has_run else None,
        "gpus": outcome.gpus if has_run else [],
        "seconds": max(0, round(time.time() - running, 3)) if running else outcome.seconds if has_run else None,
        "silent_seconds": _silent_seconds(view, job) if running else None,
        "metrics": {name: number if math.isfinite(number) else str(number) for name, number in outcome.metrics.items()},
        "reason": outcome.cause if has_run else _why_it_waits(view, job, reasons),
    }


def _silent_seconds(view: RunView, job: Job) -> float | None:
    with suppress(OSError):
        if at := printed_at(view.run.job(job.name).attempt(view.outcome(job).attempts)):
            return max(0, round(time.time() - at, 3))
    return None


def _spell_quiet(seconds: float | None) -> str:
    return f"silent for {spell_seconds(seconds)}" if seconds and seconds >= _SILENT_S else ""


def _why_it_waits(view: RunView, job: Job, reasons: dict[str, str]) -> str | None:
    if not (progress := view.progress):
        return None
    for parent in filter(None, (job.after, job.behind)):
        if view.outcome(job).state is State.WAITING and not view.outcomes.get(parent, UNSTARTED).state.is_final:
            return f"after {parent}"
    if progress.paused_by:
        return "the run is paused"
    if progress.limit and progress.counts[State.RUNNING] >= progress.limit:
        return f"the run is limited to {counted(progress.limit, 'job')} at once"
    return reasons.get(job.stage, "for a free slot")
