"""`labq debug`: one job of a run, in the terminal. This settles what to run, and workers/terminal/ runs it."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import click

from broker.records import RunEntry
from labq.errors import BadInput
from labq.model.attempt import AttemptSpec, Scratch, Secrets
from labq.model.commands import escape
from labq.model.left import read_left
from labq.model.session import Session
from labq.model.spec import Job, Plan, Work
from labq.model.values import Value
from labq.recording.layout import DatasetDir
from producers import locate
from producers.commands.completion import job_argument, run_argument
from producers.commands.shell import time_option
from producers.paths import short_path
from producers.planning.stored import plan_stored
from producers.source.edits import edited_since, written_beside
from producers.source.snapshot import freeze, survey
from producers.submission import Submission
from producers.submitting.reuse.inputs import stored_inputs
from producers.terminal.handover import hand_over
from producers.terminal.text import say
from results.code.mixing import spell_files
from results.rundir import RunDir


class _WithCommand(click.Command):
    """What follows `--` is the command, so that its first word is never taken for JOB."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        at = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:at])
        ctx.params["command"] = args[at + 1 :]
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND]"]


@click.command(cls=_WithCommand)
@run_argument()
@job_argument
@click.option("--present", is_flag=True, help="Run the project's code as it is now.")
@click.option("--continue", "continues", is_flag=True, help="Begin with a copy of the job's files, as a retry would.")
@click.option("--keep", is_flag=True, help="Keep the scratch folder.")
@click.option("--gpus", type=click.IntRange(min=0), metavar="N", help="How many cards. Default: as the job.")
@time_option
def debug(
    run: str,
    job: str | None,
    present: bool,
    continues: bool,
    keep: bool,
    gpus: int | None,
    time_s: float | None,
    command: Sequence[str],
) -> None:
    """Run one job in this terminal, and land in pdb if it crashes.

    It gets the source that it ran, its environment, a card of this host, and a
    scratch {out}. The run is not changed. COMMAND runs in the job's place.

    \b
      labq debug 3 lr-1e-2_seed-1
      labq debug 3 lr-1e-2_seed-1 --present
      labq debug 3 lr-1e-2_seed-1 -- bash
    """
    run_dir = locate.find_run(run)
    (plan, jobs), info = run_dir.read_plan(), run_dir.read_info()
    if job is None and len(jobs) != 1:
        raise BadInput(f"Name one of the run's {len(jobs):,} jobs. `labq status {run_dir.number}` lists them.")
    chosen = locate.find_job(run_dir, job) if job else jobs[0]
    for name in chosen.upstream.values():
        if not run_dir.job(name).stored_outcome().state.is_good:
            say(f"It comes after {name}, which has not succeeded, so its input may be missing.")
    needed = [*chosen.upstream.values(), chosen.name] if continues else chosen.upstream.values()
    for name in needed:
        if run_dir.job(name).cleaned.exists():
            say(f"`labq clean` has removed the outputs of {name}, so it starts without them.")
        if left := read_left(run_dir.job(name)):
            say(f"It starts without the outputs of {name} that are on {left.host}. See `labq fetch {run_dir.number}`.")
    stored = plan_stored(run_dir, ["mail=null"], check_files=False)
    folder = Path(tempfile.mkdtemp(prefix="labq-debug-"))
    try:
        source = _source(run_dir, plan, chosen, stored, folder if present else None)
        carried = written_beside(run_dir, source, info.carried) if plan.frozen and source != run_dir.src else []
        if plan.dataset:
            plan = _with_scratch_dataset(plan, folder, run_dir)
        number = max(1, run_dir.job(chosen.name).last_attempt()) + 1 if continues else 1
        spec = _spec(run_dir, plan, chosen, stored, number, Scratch(str(folder), str(source), carried, continues))
        words = [escape(word, keep=_placeholders(spec.work)) for word in command]
        what = f"labq debug {run_dir.path.name} {chosen.name}"
        hand_over(Session(what, words, os.getcwd(), gpus, time_s, spec, keep))
    finally:  # not reached once the session has the folder
        shutil.rmtree(folder, ignore_errors=True)


def _spec(run: RunDir, plan: Plan, job: Job, stored: Submission, number: int, scratch: Scratch) -> AttemptSpec:
    """No tracker hears of it, since a session would pass there for the job."""
    info = run.read_info()
    former = plan.former_sources if info.source == plan.source else [*plan.former_sources, info.source]
    hidden = Secrets(stored.env | {"WANDB_MODE": "offline"}, dict(os.environ), None, stored.job_env)
    plan = replace(plan, track=None, former_sources=former)
    spec = RunEntry(info.id, info.user, run.path, plan, None, hidden).attempt(job, number)
    return replace(spec, origin=replace(spec.origin, scratch=scratch))


def _source(run: RunDir, plan: Plan, job: Job, stored: Submission, freeze_in: Path | None) -> Path:
    project = Path(plan.source)
    if not plan.frozen:
        say("The run has no frozen source, so the job works in the project itself, as it is now.")
        return project
    if freeze_in:
        options = replace(stored.snapshot, own_workdir=plan.own_workdir, shared=plan.shared)
        freeze(survey(project, options, run.path.parent), source := freeze_in / "present" / run.src.name)
        return source
    info, outcome = run.read_info(), run.job(job.name).stored_outcome()
    ran = outcome.source
    if outcome.reused_from and outcome.inputs:  # it ran another run's source, which this run's was found to equal
        ran = given.source if (given := stored_inputs(run).get(outcome.inputs[-1])) else None
    frozen = run.src if ran in (None, info.source_digest) else min(run.path.glob(f"src-{ran}*"), default=None)
    if not frozen or not frozen.is_dir():
        raise BadInput(f"The source that {job.name} ran is gone from {short_path(run.path)}. Use --present.")
    if edited := edited_since(frozen, project, [info.config]):
        say(f"It runs {frozen.name}/, without your edits to {spell_files(edited)}. To use them, add --present.")
    return frozen


def _with_scratch_dataset(plan: Plan, folder: Path, run: RunDir) -> Plan:
    """A chunk is recorded into an empty dataset, which belongs to the run's scratch copy."""
    dataset = DatasetDir(folder / "dataset")
    dataset.private.mkdir(parents=True)
    dataset.write_owner(folder / run.path.name)
    return replace(plan, params=plan.params | {"ds_dir": Value.of(str(dataset.path))})


def _placeholders(work: Work) -> set[str]:
    names = {"out", "source", "args", *work.values(), *work.job.variables, *(f"{it}.out" for it in work.job.upstream)}
    return names | {"config"} if work.stage.template else names
