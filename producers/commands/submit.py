"""The verbs that take a config, or a run's own."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TextIO, TypeVar

import click

from broker import cluster, settings
from broker.settings import has_terminal
from labq.errors import BadInput, ExitCode
from producers import locate
from producers.commands.completion import run_argument
from producers.paths import short_path
from producers.planning.kinds import plan_config
from producers.planning.stored import plan_resumed, plan_stored
from producers.submission import Submission
from producers.submitting import resuming
from producers.submitting.start import start
from producers.submitting.wishes import Wishes
from producers.terminal.dry_run import list_jobs, show_plan
from producers.terminal.found_numbers import suggest_metrics
from producers.terminal.people import confirm_if_anothers
from producers.terminal.progress import Watcher, print_summary
from producers.terminal.text import say
from results.catalog.roots import remember
from results.rundir import RunDir
from results.view import RunView

F = TypeVar("F", bound=Callable[..., Any])

LATEST = "\0"  # --resume with no RUN
ASK_ABOVE = 100_000  # new jobs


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
    click.option("--note", metavar="TEXT", help="What the run is for. `labq runs` shows and searches it."),
    click.option("--tag", "tags", multiple=True, metavar="WORD", help="A word to find the run by. Repeatable."),
    click.option("--fail-fast", is_flag=True, help="Cancel the run when a job fails."),
    click.option("--reuse", is_flag=True, help="Take earlier runs' results for jobs that are unchanged."),
    click.option("--yes", is_flag=True, help=f"Do not ask before over {ASK_ABOVE:,} jobs, or another's run."),
)
_resume_options = _options(
    click.option("--resnapshot", is_flag=True, help="On a resume, freeze the source again."),
    click.option(
        "--rerun",
        multiple=True,
        metavar="JOBS",
        help="On a resume, start these afresh, with the jobs after them: NAME=VALUE, a job's name, stale or all.",
    ),
    click.option(
        "--assume",
        multiple=True,
        metavar="NAME=VALUE",
        help="On a resume that adds a parameter, what the earlier jobs used.",
    ),
)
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
    _resume_options,
)


@dataclass
class Request:
    """What was given for `config_options`, or for `submit_options` alone."""

    dry_run: bool
    as_json: bool
    detach: bool
    overrides: Sequence[str]
    fail_fast: bool
    note: str | None = None
    tags: Sequence[str] = ()
    yes: bool = False
    reuse: bool = False
    config: str | None = None
    resume: str | None = None
    resnapshot: bool = False
    rerun: Sequence[str] = ()
    assume: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not self.config and self.resume and os.path.isfile(self.resume):  # `--resume sweep.yaml`
            self.config, self.resume = self.resume, LATEST
        if self.resnapshot and not self.resume:
            raise BadInput("--resnapshot goes with --resume. A new run always freezes the source.")
        if (self.rerun or self.assume) and not self.resume:
            raise BadInput(f"--{'rerun' if self.rerun else 'assume'} goes with --resume. A new run has no old jobs.")
        if self.as_json and not self.dry_run:
            raise BadInput("--json goes with --dry-run. For a run's jobs, use `labq status RUN --json`.")
        if self.fail_fast:
            self.overrides = [*self.overrides, "fail_fast=true"]
        for key, given in (("note", self.note), ("tags", self.tags or None)):
            if given is not None:
                self.overrides = [*self.overrides, f"{key}={given and json.dumps(given, ensure_ascii=False)}"]
        if self.reuse:
            self.overrides = [*self.overrides, "reuse=true"]


@click.command()
@config_options
def grid(**given: Any) -> ExitCode:
    """Run a sweep, and print its table.

    \b
      labq grid sweep.yaml --dry-run
      labq grid sweep.yaml --set 'seeds=[1, 2, 3]' --resume
    """
    return submit_config(Request(**given), "grid")


@click.command()
@config_options
def train(**given: Any) -> ExitCode:
    """Run one training, as a DDP group if the config says so.

    \b
      labq train train.yaml --set ddp.ranks=4
    """
    return submit_config(Request(**given), "train")


@click.command()
@run_argument()
@submit_options
@_resume_options
def resume(run: str, **given: Any) -> ExitCode:
    """Run the jobs of a run that have not succeeded.

    A paused run just goes on, unless an option changes it.

    \b
      labq resume 3
      labq resume 3 --resnapshot      after mending the script
      labq resume 3 --set timeout=4h
      labq resume 3 --resnapshot --rerun method=ours
      labq resume 3 --set 'grid.dropout=[0, 0.1]' --assume dropout=0
    """
    asked = Request(resume=run, **given)
    has_changes = any(value or value == "" for option, value in given.items() if option not in ("detach", "yes"))
    if not has_changes and (view := _unpause(locate.find_run(run), asked)):
        return _wait_or_detach(view, asked)
    return submit_config(asked)


def _unpause(run: RunDir, asked: Request) -> RunView | None:
    """None unless the run was paused."""
    view = RunView(run, cluster.connect_if_used())
    if not (view.ledger and (progress := view.ledger.progress(view.id)) and progress.paused_by):
        return None
    confirm_if_anothers(run, "Resume it", yes=asked.yes)
    view.ledger.unpause(view.id, settings.user())
    say(f"Going on with {short_path(run.path)}, which {progress.paused_by} had paused.")
    return view


def submit_config(asked: Request, kind: str | None = None) -> ExitCode:
    """Start the config that was named, or resume a run under that config or its own."""

    def find(submission: Submission) -> RunDir:
        assert asked.resume
        name, roots = submission.plan.name, [submission.output]
        return locate.find_named(name, roots) if asked.resume == LATEST else locate.find_run(asked.resume, roots)

    if asked.config:
        if not asked.resume:
            return submit_new(plan_config(asked.config, asked.overrides, kind=kind), asked)
        run, submission = plan_resumed(asked.config, asked.overrides, find, kind=kind, check_files=asked.resnapshot)
    elif asked.resume and asked.resume != LATEST:
        run = locate.find_run(asked.resume)
        submission = plan_stored(run, asked.overrides, check_files=asked.resnapshot)
    else:
        raise click.UsageError("Name a config file.")
    wishes = Wishes(asked.resnapshot, asked.rerun, asked.assume)
    if asked.dry_run:
        plan, jobs, reasons = resuming.preview(run, submission, say, wishes)
        list_jobs(run, plan, jobs, asked.as_json, reasons)
        return ExitCode.OK
    confirm_if_anothers(run, "Resume it", yes=asked.yes)
    if len(submission.jobs) > ASK_ABOVE and _may_ask(asked):
        _confirm(len({job.id for job in submission.jobs} - {job.id for job in run.read_plan()[1]}))
    return _wait_or_detach(resuming.resume(run, submission, say, wishes), asked)


def submit_new(submission: Submission, asked: Request, *, echo: TextIO | None = None) -> ExitCode:
    """With `echo`, the output of the run's only job goes there, and there is a table only if it has metrics."""
    if asked.dry_run:
        show_plan(submission, asked.as_json)
        return ExitCode.OK
    if _may_ask(asked) and not submission.faults:
        _confirm(len(submission.jobs))
    return _wait_or_detach(start(submission, say, offers_reuse=True), asked, echo)


def _may_ask(asked: Request) -> bool:
    return not asked.yes and has_terminal()


def _confirm(new_jobs: int) -> None:
    """A grid multiplies, so one list too many makes a million jobs."""
    if new_jobs > ASK_ABOVE and not click.confirm(f"Submit {new_jobs:,} jobs?", err=True):
        say("Nothing was submitted. --dry-run lists the jobs, and --yes submits them without asking.")
        raise click.Abort


def _wait_or_detach(view: RunView, asked: Request, echo: TextIO | None = None) -> ExitCode:
    remember(view.run.path.parent)
    if asked.detach:
        print(view.run.path)
        return ExitCode.OK
    code = Watcher(view, echo=echo).wait(f"Run directory: {short_path(view.run.path)}")
    print_summary(view, table=not echo or any(outcome.metrics for outcome in view.outcomes.values()))
    config = None if asked.overrides else asked.config  # without them, the file may give other jobs
    if not echo and code is not ExitCode.INTERRUPTED and (advice := suggest_metrics(view, config)):
        say(advice)
    return code
