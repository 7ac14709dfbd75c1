"""From a submission to a live run: check, create the run directory, and enter the jobs in the ledger."""

from __future__ import annotations

import os
import shutil
import socket
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import labq
from broker import cluster, ondemand, renewal, settings
from broker.health import redis_warnings
from broker.ledger import Ledger
from broker.records import RunEntry
from broker.remote import waking
from labq.errors import BadInput, MachineFault
from labq.files import sharing, write_text
from labq.model.attempt import Secrets
from labq.model.commands import render_argv
from labq.model.outcome import Outcome
from labq.model.spec import Job
from labq.model.states import State
from producers.slurm.attached import attach
from producers.source.notes import notes_on
from producers.source.provenance import with_provenance
from producers.source.snapshot import Snapshot, check_arguments, freeze, survey
from producers.submission import Say, Submission
from producers.submitting.access import admit_workers, check_reach, is_consumer_at_hand, other_accounts
from producers.submitting.placement import choose_hosts, fit, keep_home
from producers.submitting.removal import check_unowned, remove_dirs
from producers.submitting.reuse.steps import Reuse
from producers.submitting.reuse.variables import env_digest
from results.order.ordering import Ordering, entry_order
from results.rundir import RunDir, RunInfo, new_id
from results.view import RunView

_COMMANDS_CHECKED = 200


def check_source(submission: Submission, say: Say) -> Snapshot | None:
    """See what would be frozen, and that the jobs would find their files there."""
    plan = submission.plan
    if not plan.frozen:
        return None
    options = replace(submission.snapshot, own_workdir=plan.own_workdir, shared=plan.shared)
    snapshot = replace(survey(Path(plan.source), options, submission.output), config=submission.config_path)
    run = RunDir(submission.output / "run")
    commands = [job for job in submission.jobs if plan.stages[job.stage].command]
    # Evenly spread, as each check asks the file system, and a large grid's commands are much alike.
    sample = commands[:: max(1, len(commands) // _COMMANDS_CHECKED)] + commands[-1:]
    argvs = [render_argv(plan.work(job), run.places_of(plan, job)) for job in sample]
    check_arguments(snapshot, [word for argv in argvs for word in argv])
    for note in notes_on(snapshot, options, argvs):
        say(note)
    return snapshot


def reach_cluster(submission: Submission, say: Say) -> tuple[Ledger, Submission]:
    """Connect, start what is missing, and fit the plan to the local cluster."""
    if submission.faults:
        raise BadInput("\n".join(submission.faults))
    for note in submission.notes:
        say(note)
    if submission.slurm:
        submission.slurm.check(say)
    submission = replace(submission, plan=keep_home(submission.plan, say))
    remote = choose_hosts(submission.plan, say)
    ledger = cluster.connect()
    for warning in redis_warnings(ledger):
        say(warning)
    if cluster.is_local():
        for difference, remedy in renewal.renew(ledger).items():
            say(f"{difference} {remedy}")
    waking.wake(remote)  # their workers start while the source is frozen
    admit_workers(submission, ledger, say)
    if not is_consumer_at_hand(ledger, submission.output):
        ondemand.consumer().ensure()
    if cluster.is_local():
        submission = replace(submission, plan=fit(submission.plan, ledger, remote, say))
    return ledger, submission


def start(submission: Submission, say: Say, *, offers_reuse: bool = False) -> RunView:
    snapshot = check_source(submission, say)
    if destination := submission.destination:
        destination.check(None, try_code=True)
    ledger, fitted = reach_cluster(submission, say)
    check_unowned(fitted, ledger)
    with sharing(submission.output):
        check_reach(fitted, snapshot, other_accounts(ledger, fitted), say)
        view, reuse = _create(fitted, submission, snapshot, ledger, say)
    waking.renew_logins(fitted.plan.policy.hosts, say)
    if offers_reuse and not submission.reuse:  # only now, so that no job waits for it
        reuse.offer(say)
    return view


def _create(
    submission: Submission, as_given: Submission, snapshot: Snapshot | None, ledger: Ledger, say: Say
) -> tuple[RunView, Reuse]:
    """`as_given` is not yet fitted to the cluster, like the one that a dry run sees."""
    destination = submission.destination
    try:
        run = RunDir.create(submission.output, submission.plan.name)
    except OSError as error:
        raise BadInput(
            f"Cannot create a run directory in {submission.output}: {error.strerror}. Set `output` to another folder."
        ) from None
    try:
        info = RunInfo(
            id=new_id(),
            name=submission.plan.name,
            user=settings.user(),
            host=socket.gethostname(),
            created=time.strftime("%Y-%m-%dT%H:%M:%S%z"),
            labq=labq.__version__,
            config=str(submission.config_path) if submission.config_path else None,
            source=submission.plan.source,
            source_digest=freeze(snapshot, run.src, run) if snapshot else None,
        )
        store(run, submission)
        run.write_info(with_provenance(info, submission.plan.python))
        remove_dirs(submission, ledger, run)
        done = destination.claim(run, say, is_new=True) if destination else {}
        run.note(f"submitted {len(submission.jobs):,} jobs to {cluster.name()}")
        reuse = Reuse(as_given, snapshot, run)
        taken = reuse.take(submission.jobs, {}, say)
    except BaseException as error:
        shutil.rmtree(run.path, ignore_errors=True)
        if isinstance(error, OSError):
            raise MachineFault(f"Cannot write {run.path}: {error}. Mend that and submit again.") from None
        raise
    if done:
        say(f"Resuming: {len(submission.jobs) - len(done):,} of {len(submission.jobs):,} jobs to run.")
    past = {name: Outcome(State.SUCCEEDED, metrics=metrics) for name, metrics in done.items()} | taken
    with run.lock():
        entries = ((job, past.get(job.name, Outcome())) for job in submission.jobs)
        view = enter(ledger, run, submission, lambda: entries, reuse.generation)
    if not taken or len(taken) < len(submission.jobs) or submission.plan.search:
        attach(run, submission.slurm)
    return view, reuse


def store(run: RunDir, submission: Submission) -> None:
    write_text(run.config, submission.config_text)
    before = run.read_plan(with_jobs=False)[0].env_digests if run.is_run() else []
    run.write_plan(replace(submission.plan, env_digests=sorted({*before, env_digest(submission)})), submission.jobs)
    run.beat(cluster.name())


def enter(
    ledger: Ledger,
    run: RunDir,
    submission: Submission,
    jobs: Callable[[], Iterable[tuple[Job, Outcome]]],
    generation: str,
) -> RunView:
    """Open the run in the ledger, and then ask `jobs` what to put there. The view is not yet refreshed."""
    view = RunView(run, ledger)
    hidden = Secrets(
        submission.env, dict(os.environ) if cluster.is_local() else None, submission.mail, submission.job_env
    )
    entry = RunEntry(view.id, view.info.user, run.path, submission.plan, view.info.source_digest, hidden, generation)
    ledger.open(entry, run.limit_over(submission.plan.policy.max_parallel))
    try:
        ledger.put_jobs(view.id, entry_order(submission.plan, len(submission.jobs), jobs()))
        first = Ordering(ledger, run, view.id, generation, submission.plan, submission.jobs).apply({})
    except KeyboardInterrupt:
        ledger.cancel_run(view.id, "it was interrupted while being submitted")
        ledger.seal(view.id)
        raise
    ledger.seal(view.id, first)
    return view
