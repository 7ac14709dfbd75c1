"""The verbs that take a config, or a run's own."""

from __future__ import annotations

import json
import os
import shlex
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

from labq.commands import render_argv, render_kwargs
from labq.errors import BadInput, ExitCode
from labq.spec import Job, Json, Plan
from producers import locate
from producers.commands.completion import run_argument
from producers.handle import Run
from producers.planning.grid import plan_grid, plan_train
from producers.slurm import attached
from producers.submission import Submission
from producers.submitting import resuming
from producers.submitting.start import check_source, start
from producers.terminal.progress import Watcher, sum_up
from producers.terminal.text import say, short_path
from results.rundir import RunDir

F = TypeVar("F", bound=Callable[..., Any])
Planner = Callable[..., Submission]

LATEST = "\0"  # --resume with no RUN


def _options(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply(function: F) -> F:
        for option in reversed(options):
            function = option(function)
        return function

    return apply


submit_options = _options(
    click.option("--dry-run", is_flag=True, help="List the jobs, and create nothing."),
    click.option("--json", "as_json", is_flag=True, help="With --dry-run: list them as JSON."),
    click.option("--detach", is_flag=True, help="Print the run directory and return."),
    click.option("--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Change a dotted key of the config."),
    click.option("--fail-fast", is_flag=True, help="Cancel the run when a job fails."),
)
_resnapshot = click.option("--resnapshot", is_flag=True, help="On a resume, freeze the source again.")
config_options = _options(
    click.argument("config", required=False, type=click.Path()),
    submit_options,
    click.option(
        "--resume",
        is_flag=False,
        flag_value=LATEST,
        metavar="[RUN]",
        help="Run what has not succeeded in RUN, by default the latest of this name.",
    ),
    _resnapshot,
)


@click.command()
@config_options
def grid(**given: Any) -> ExitCode:
    """Run a sweep, and print its table.

    \b
      labq grid sweep.yaml --dry-run
      labq grid sweep.yaml --set 'seeds=[1, 2, 3]' --resume
    """
    return submit_config(plan_grid, **given)


@click.command()
@config_options
def train(**given: Any) -> ExitCode:
    """Run one training, as a DDP group if the config says so.

    \b
      labq train train.yaml --set ddp.ranks=4
    """
    return submit_config(plan_train, **given)


@click.command()
@run_argument()
@submit_options
@_resnapshot
def resume(run: str, **given: Any) -> ExitCode:
    """Run the jobs of a run that have not succeeded.

    \b
      labq resume 3
      labq resume 3 --resnapshot      after mending the script
      labq resume 3 --set timeout=4h
    """
    return submit_config(plan_grid, config=None, resume=run, **given)


def submit_config(
    planner: Planner,
    *,
    config: str | None,
    resume: str | None,
    resnapshot: bool,
    overrides: Sequence[str],
    fail_fast: bool,
    dry_run: bool,
    as_json: bool,
    detach: bool,
) -> ExitCode:
    if not config and resume not in (None, LATEST) and os.path.isfile(resume or ""):  # `--resume sweep.yaml`
        config, resume = resume, LATEST
    if resnapshot and not resume:
        raise BadInput("--resnapshot goes with --resume. A new run always freezes the source.")
    if as_json and not dry_run:
        raise BadInput("--json goes with --dry-run. For a run's jobs, use `labq status RUN --json`.")
    overrides = [*overrides, *["fail_fast=true"] * fail_fast]
    if config:
        submission = planner(config, overrides, check_files=resnapshot or not resume)
        if not resume:
            return show_plan(submission, as_json) if dry_run else see_through(start(submission, say), detach)
        run = locate.find_run(submission.plan.name if resume == LATEST else resume, [submission.output])
    elif resume and resume != LATEST:
        run = locate.find_run(resume)
        submission = resuming.replan(run, overrides, check_files=resnapshot)
    else:
        raise click.UsageError("Name a config file.")
    if dry_run:
        _list_jobs(run, *resuming.preview(run, submission, say, resnapshot=resnapshot), as_json)
        return ExitCode.OK
    return see_through(resuming.resume(run, submission, say, resnapshot=resnapshot), detach)


def see_through(run: Run, detach: bool) -> ExitCode:
    locate.remember(run.dir.parent)
    if detach:
        print(run.dir)
        return ExitCode.OK
    view, ledger = run._view, run._ledger
    say(f"Run directory: {short_path(run.dir)}")
    code = Watcher(view, ledger).wait()
    sum_up(view)
    return code


def show_plan(submission: Submission, as_json: bool) -> ExitCode:
    snapshot = check_source(submission)
    for note in (*submission.notes, *submission.faults):
        say(note)
    jobs = submission.jobs
    if destination := submission.destination:
        destination.check(None, try_code=False)
        done = destination.survey(say)
        jobs = [job for job in jobs if job.name not in done]
    _list_jobs(RunDir.next(submission.output, submission.plan.name), submission.plan, jobs, as_json)
    if batch := submission.slurm:
        say(f"Would hold {batch.workers} Slurm jobs of this script:\n{batch.script(attached.IDLE_S)}")
    if snapshot:
        say(f"Would freeze {snapshot.files:,} files ({snapshot.bytes / 1e6:.1f} MB) of {snapshot.source}")
        for place, reason in snapshot.links:
            say(f"  linked, not frozen: {place} ({reason})")
    return ExitCode.OK


def _list_jobs(run: RunDir, plan: Plan, jobs: Sequence[Job], as_json: bool) -> None:
    listed = (_describe(run, plan, job) for job in jobs)
    if as_json:
        print("[" + ",\n ".join(map(json.dumps, listed)) + "]")
        return
    print(f"{len(jobs):,} job{'s' * (len(jobs) != 1)}")
    for job in listed:
        arguments = ", ".join(f"{name}={value!r}" for name, value in job.get("kwargs", {}).items())
        print(f"{job['function']}({arguments})" if "function" in job else shlex.join(job["argv"]))


def _describe(run: RunDir, plan: Plan, job: Job) -> Json:
    stage, places = plan.stages[job.stage], run.places(plan, job)
    described = {"job": job.name, "stage": job.stage, "after": job.after, "params": plan.data_of(job)}
    if stage.command:
        return {**described, "argv": render_argv(plan, job, places)}
    return {**described, "argv": [], "function": stage.function, "kwargs": render_kwargs(plan, job, places)}
