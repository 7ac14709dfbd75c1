"""What --dry-run prints: the jobs that would run on stdout, and what else would happen on stderr."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence

from labq.model.codec import Json
from labq.model.commands import render_argv, shown_env
from labq.model.spec import Job, Plan
from labq.model.text import counted
from producers.slurm import attached
from producers.submission import Submission
from producers.submitting.reuse.finding import Findings
from producers.submitting.reuse.steps import Reuse
from producers.submitting.start import check_source
from producers.terminal.text import say, spell_json
from results.rundir import RunDir


def show_plan(submission: Submission, as_json: bool) -> None:
    snapshot = check_source(submission, say)
    for note in (*submission.notes, *submission.faults):
        say(note)
    jobs = submission.jobs
    if destination := submission.destination:
        destination.check(None, try_code=False)
        done = destination.survey(say)
        jobs = [job for job in jobs if job.name not in done]
    found = Findings()
    if submission.reuse:
        found = Reuse(submission, snapshot, None, is_dry=True).preview(jobs, {}, say)
        jobs = [job for job in jobs if job.name not in found.matches]
    list_jobs(RunDir.next(submission.output, submission.plan.name), submission.plan, jobs, as_json, found.reasons)
    if batch := submission.slurm:
        say(f"Would hold {batch.workers} Slurm jobs of this script:\n{batch.script(attached.IDLE_S)}")
    if snapshot:
        say(f"Would freeze {snapshot.files:,} files ({snapshot.bytes / 1e6:.1f} MB) of {snapshot.source}")
        for place, reason in snapshot.links:
            say(f"  linked, not frozen: {place} ({reason})")


def list_jobs(run: RunDir, plan: Plan, jobs: Sequence[Job], as_json: bool, reasons: Mapping[str, str]) -> None:
    """`reasons` say why jobs are not reused."""
    listed = (_describe(run, plan, job, reasons.get(job.name)) for job in jobs)
    if as_json:
        print("[" + ",\n ".join(map(spell_json, listed)) + "]")
        return
    print(counted(len(jobs), "job"))
    for job in listed:
        arguments = ", ".join(f"{name}={value!r}" for name, value in job.get("kwargs", {}).items())
        variables = (f"{name}={shlex.quote(text)}" for name, text in job.get("env", {}).items())
        print(*variables, f"{job['function']}({arguments})" if "function" in job else shlex.join(job["argv"]))


def _describe(run: RunDir, plan: Plan, job: Job, not_reused: str | None) -> Json:
    work, stage = plan.work(job), plan.stages[job.stage]
    described: Json = {"job": job.name, "stage": job.stage, "after": job.after, "params": work.data()}
    if not_reused:
        described["not_reused"] = not_reused
    if stage.env:
        described["env"] = shown_env(work, run.places_of(plan, job))
    if stage.command:
        return {**described, "argv": render_argv(work, run.places_of(plan, job))}
    return {**described, "argv": [], "function": stage.function, "kwargs": work.data()}
