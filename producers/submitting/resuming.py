"""Opening a run again, to run what has not succeeded. The run directory is enough: Redis may have been wiped."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

from msgspec import structs

from broker import cluster, settings
from broker.remote import waking
from labq.errors import BadInput, MachineFault
from labq.files import sharing
from labq.model.spec import Job, Plan
from producers.config import load
from producers.slurm.attached import attach
from producers.source.edits import edited_since, written_beside
from producers.source.provenance import with_provenance
from producers.source.snapshot import Snapshot, freeze
from producers.submission import Say, Submission
from producers.submitting.access import check_reach, other_accounts
from producers.submitting.moving import adopt
from producers.submitting.restarting import carry_out, pending
from producers.submitting.reuse.finding import Findings
from producers.submitting.reuse.steps import Reuse
from producers.submitting.revision import Revision, is_live
from producers.submitting.start import check_source, enter, reach_cluster, store
from producers.submitting.upstream import check_upstream
from producers.submitting.wishes import Wishes
from results.code.mixing import spell_files
from results.rundir import RunDir
from results.view import RunView


def preview(run: RunDir, submission: Submission, say: Say, wishes: Wishes) -> tuple[Plan, list[Job], dict[str, str]]:
    """The jobs that a resume would run, and why they are not reused if it is to reuse."""
    view = RunView(run, None)
    view.refresh()
    snapshot = check_source(submission, say) if wishes.resnapshot and (wishes.rerun or submission.reuse) else None
    revision = Revision(view, submission, wishes, snapshot, is_preview=True)
    for remark in revision.remarks():
        say(remark)
    revision.leftovers(say)
    if wishes.rerun and not wishes.resnapshot:
        _tell_of_edits(view, revision.submission, say)
    if destination := submission.destination:
        destination.check(run, try_code=False)
        revision.decide_outcomes(destination.survey(say))
    check_upstream(run, revision.submission, revision.to_run())
    found = Findings()
    if submission.reuse:
        reuse = Reuse(revision.submission, snapshot, run, is_dry=True)
        found = reuse.preview(revision.reusable(), revision.outcomes, say)
    return revision.submission.plan, [job for job in revision.to_run() if job.name not in found.matches], found.reasons


def resume(run: RunDir, submission: Submission, say: Say, wishes: Wishes) -> RunView:
    resnapshot = wishes.resnapshot
    snapshot = check_source(submission, say) if resnapshot else None
    if destination := submission.destination:
        destination.check(run, try_code=resnapshot)
    stages = submission.plan.stages  # as a dry run sees them, before they are fitted to the cluster
    ledger, submission = reach_cluster(submission, say)
    try:
        with sharing(run.path), run.lock():
            check_reach(submission, snapshot, other_accounts(ledger, submission), say)
            adopt(run, ledger, say)
            view = RunView(run, ledger)
            view.refresh()
            _check_ownership(view, resnapshot)
            if unfinished := pending(run):
                carry_out(view, unfinished, say)
                view = RunView(run, ledger)
                view.refresh()
            revision = Revision(view, submission, wishes, snapshot)
            _check_renaming(view, revision.matched.stages)
            if destination:
                revision.decide_outcomes(destination.claim(run, say, is_new=False))
            check_upstream(run, revision.submission, revision.to_run())
            assumed = {name: str(value) for name, value in revision.assumed.items()}
            view.info = structs.replace(view.info, assumed=view.info.assumed | assumed)
            run.amend_info(view.info)  # in today's format, like all that follows, so that an older labq refuses it
            if resnapshot:
                _freeze_again(view, snapshot, submission.plan)
            for remark in revision.remarks():
                say(remark)
                run.note(remark)
            revision.clear_the_way(say)
            project = revision.submission.plan.source
            run.write_retired([*revision.retired, *view.jobs], project)  # so that a kill in `store` loses no name
            before = _python_and_env(run)
            store(run, revision.submission)
            if before and (changed := sorted({key for key, _ in before ^ _python_and_env(run)})):
                warning = f"Changed for the jobs still to run, and not for those that ended: {', '.join(changed)}."
                say(warning)
                run.note(warning)
            run.write_retired(revision.retired, project)
            as_given = replace(revision.submission, plan=replace(revision.submission.plan, stages=stages))
            reuse = Reuse(as_given, snapshot, run)
            revision.outcomes |= reuse.take(revision.reusable(), revision.outcomes, say)
            for mark in (run.finished, run.abort):
                mark.unlink(missing_ok=True)
            news = f"{len(revision.to_run()):,} of {len(revision.submission.jobs):,} jobs to run"
            if (search := submission.plan.search) and search.grows:
                news += f", and new points until there are {search.points:,}"
            run.note(f"resumed in {cluster.name()} by {settings.user()}: {news}")
            resumed = enter(ledger, run, revision.submission, revision.entries, reuse.generation)
            attach(run, submission.slurm, was_live=bool(view.progress and not view.progress.phase.is_over))
    except OSError as error:
        raise MachineFault(f"Cannot write {run.path}: {error}. Mend that and resume again.") from None
    say(f"Resuming: {news}.")
    if (progress := ledger.progress(view.id)) and progress.limit != submission.plan.policy.max_parallel:
        say(f"What `labq limit` has set ({progress.limit or 'none'}) stands, until max_parallel changes.")
    if not resnapshot and (wishes.rerun or revision.to_run()):
        _tell_of_edits(view, revision.submission, say)
    waking.renew_logins(submission.plan.policy.hosts, say)
    return resumed


def _tell_of_edits(view: RunView, submission: Submission, say: Say) -> None:
    """Whoever has just mended the script expects the mended one to run."""
    if edited := edited_since(view.run.src, Path(submission.plan.source), (submission.config_path, view.info.config)):
        named = spell_files(edited)
        say(f"Jobs keep the frozen source, without your edits to {named}. To use them, resume with --resnapshot.")


def _python_and_env(run: RunDir) -> set[tuple[str, str]]:
    """`python` and `env` as the run stores them. A resume may mend them, though they can change a result too."""
    with suppress(BadInput):
        stored = load(run.config, is_stored=True)
        keys = [["python"], *(["env", name] for name in stored.names("env"))]
        return {(".".join(key), str(node.value())) for key in keys if (node := stored.find(key))}
    return set()


def _check_ownership(view: RunView, resnapshot: bool) -> None:
    if not is_live(view) and (other := view.run.living_in(settings.lease_s())) not in (None, cluster.name()):
        raise BadInput(
            f"{view.run.path} is running in {other}. Resume it there, or wait {settings.lease_s():g} s after it stops."
        )
    if is_live(view) and resnapshot:
        raise BadInput(f"Jobs are still using the frozen source. `labq cancel {view.run.number}`, then resume again.")


def _check_renaming(view: RunView, stages: Mapping[str, str]) -> None:
    """The ledger knows a job that is under way by its stage."""
    renamed = [f"{before} to {after}" for before, after in stages.items() if before != after]
    if renamed and is_live(view):
        raise BadInput(
            f"A live run's stage cannot be renamed ({renamed[0]}). Wait for its end or "
            f"`labq cancel {view.run.number}`, then resume again."
        )


def _freeze_again(view: RunView, snapshot: Snapshot | None, plan: Plan) -> None:
    """Put a new src/ in place. The old one stays beside it, as results.csv names the source that each job ran."""
    run, digest, carried = view.run, None, []
    if snapshot:
        fresh = run.path / ".src.partial"
        shutil.rmtree(fresh, ignore_errors=True)
        digest = freeze(snapshot, fresh, run)
        if run.src.exists():
            for place in (carried := written_beside(run, fresh, view.info.carried)):  # later jobs may read it
                (run.src / place).rename(fresh / place)
            names = (run.path / f"src-{view.info.source_digest}{f'-{n}' if n else ''}" for n in count())
            run.src.rename(next(name for name in names if not name.exists()))
        fresh.rename(run.src)
    info = structs.replace(view.info, source=plan.source, source_digest=digest, carried=carried)
    run.write_info(with_provenance(info, plan.python))
    run.note(f"froze the source again, as {digest}")
