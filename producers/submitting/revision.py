"""A run's past under a new plan: which outcomes stand, and which jobs start afresh."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from labq.model.outcome import UNSTARTED, CauseCode, Notice, Outcome
from labq.model.spec import Job, Plan
from labq.model.states import State
from labq.model.text import counted
from labq.reading.scoring import definitions_of, score_again
from producers.planning.search import carry_over
from producers.source.snapshot import Snapshot
from producers.submission import Done, Say, Submission
from producers.submitting.leftovers import Leftovers, find_leftovers
from producers.submitting.matching import match
from producers.submitting.restarting import Restart, carry_out, pending, withdraw
from producers.submitting.wishes import Wishes, assumptions, check_changes, jobs_to_rerun, past_of, with_followers
from results.code.mixing import spell_files
from results.earlier import being_replaced, read_earlier
from results.view import RunView

_LEFT_IN_SOURCE = "left_in_source"


def is_live(view: RunView) -> bool:
    """Whether the ledger has jobs of this run that have not ended."""
    return view.progress is not None and not view.progress.done


class Revision:
    def __init__(
        self,
        view: RunView,
        submission: Submission,
        wishes: Wishes,
        snapshot: Snapshot | None,
        *,
        is_preview: bool = False,
    ) -> None:
        self._is_preview, self._wishes, resnapshot = is_preview, wishes, wishes.resnapshot
        submission = carry_over(view, submission)
        self.view, old, plan = view, view.plan, submission.plan
        plan = replace(plan, former_sources=old.former_sources)
        plan = replace(plan, **{key: getattr(old, key) for key in ("note", "tags") if getattr(plan, key) is None})
        if plan.python == old.python:  # the run's config.yaml names it, whether or not the user did
            plan = replace(plan, python_on_path=old.python_on_path)
        if not resnapshot:
            plan = replace(plan, source=old.source, frozen=old.frozen, own_workdir=plan.own_workdir and old.frozen)
        self.assumed = assumptions(view, plan, submission.jobs, wishes.assume)
        self._is_live = is_live(view)
        retired = view.run.read_retired()
        self.matched = matched = match(
            old, view.jobs, retired, plan, submission.jobs, self.assumed, is_live=self._is_live
        )
        self._old_stages = {name: old.stages[former] for former, name in matched.stages.items()}
        self._asked = jobs_to_rerun(view, plan, matched.jobs, wishes.rerun, snapshot)
        again = with_followers(self._asked, (*matched.jobs, *matched.retired))
        unfinished = pending(view.run) or Restart()
        self._rerun = {*again, *unfinished.again, *being_replaced(view.run)}
        check_changes(matched.changes, plan, view, again)
        again |= with_followers(matched.taken_over, matched.retired)
        self.restart = Restart(sorted(again - matched.taken_over), sorted(matched.taken_over))
        afresh = {*self.restart.names, *unfinished.names}
        self.submission, self.retired = replace(submission, plan=plan, jobs=matched.jobs), matched.retired
        self._definitions = _definitions(plan)
        changed = any(self._definitions[name] != definitions_of(stage) for name, stage in self._old_stages.items())
        # With the same code and a new way to sum it up, a job that exited 0 would only say the same again.
        self._keeps_exit_0 = not resnapshot and (changed or (old.goal, old.harmonic) != (plan.goal, plan.harmonic))
        self._has_new_target = (old.search and old.search.target) != (plan.search and plan.search.target)
        self._past = {job.name: UNSTARTED if job.name in afresh else past_of(view, job.name) for job in matched.jobs}
        self.decide_outcomes(None)

    def decide_outcomes(self, done: Done | None) -> None:
        """By what a destination holds, or else by the run's own record."""
        self._done = done
        self.outcomes = {job.name: self._revise(job, self._past[job.name]) for job in self.submission.jobs}

    def remarks(self) -> Iterator[str]:
        """What the new plan and the flags do to the jobs that the run has."""
        view, matched = self.view, self.matched
        if self.assumed:
            spelt = ", ".join(f"{name}={value}" for name, value in self.assumed.items())
            yield f"Assuming that the earlier jobs used {spelt}."
        if matched.passed_over:
            yield f"Jobs whose command is not given {', '.join(sorted(matched.passed_over))} count as unchanged."
        if changed := [each for each in matched.changes if each.successor]:
            yield f"Changed: {counted(len(changed), 'job')}. Each starts anew, with empty folders."
        if self._asked:
            again = set(self.restart.names) & self._past.keys()
            followers = len(again - self._asked - matched.taken_over)
            jobs = counted(len(self._asked), "job") + (f", and {followers:,} after them" if followers else "")
            yield f"Rerun: {jobs}, with empty folders. Old results are kept until the new ones are in."
        elif self._wishes.rerun:
            yield "No job is stale: all ran on the same code as the run's source."
        retired = {job.name for job in matched.retired}
        if left := [job for job in view.jobs if job.name in retired and view.result(job).state is State.SUCCEEDED]:
            yield (
                f"Left out of the tables: {counted(len(left), 'finished job')} that the config no longer has. Their "
                "folders stay, and they count again, without running, after a resume with their values put back."
            )
            for name in ("seed", "dataset"):
                having = {job.stage for job in matched.jobs if getattr(job, name)}
                lacking = {matched.stages.get(job.stage) for job in left if not getattr(job, name)}
                if having & lacking and name not in self.assumed:
                    yield f"They were given no {name}. To count them under one, resume with --assume {name}=VALUE."

    def clear_the_way(self, say: Say) -> None:
        """Call before the new plan is stored, so that it never names a folder of another job's."""
        view, plan = self.view, self.submission.plan
        assert view.ledger
        if self.restart.names:
            found = self.leftovers(say)
            carry_out(view, replace(self.restart, written=found.theirs, held=found.doubtful), say)
            if plan.search and plan.search.prune and plan.search.prune.stage in self._changed_stages():
                view.run.rungs.unlink(missing_ok=True)
        if self._is_live:  # a worker must not fill in the new command from an old spec
            before = {job.name: job for job in view.jobs}
            restated = (job for job in self.submission.jobs if before.get(job.name, job) != job)
            unstarted = (job.name for job in restated if view.outcome(job).state in (State.WAITING, State.QUEUED))
            withdraw(view.ledger, view.id, list(unstarted), say)
        jobs = {job.name: job for job in self.submission.jobs}
        for name, earlier in read_earlier(view.run, jobs).items():  # it stands in the new tables too
            stage, folder = plan.stages[jobs[name].stage], view.run.earlier(name)
            if earlier.scored != self._definitions[stage.name]:
                attempt, former = folder.attempt(earlier.attempts), self._old_stages.get(stage.name)
                read = score_again(stage, former, attempt, [folder.out, folder.work], earlier, saves=True)
                folder.accept(replace(earlier, metrics=read.metrics, notices=read.notices, scored=read.scored))

    def _changed_stages(self) -> set[str]:
        return {each.job.stage for each in self.matched.changes}

    def leftovers(self, say: Say) -> Leftovers:
        """What the jobs that start afresh have left in the directory that all jobs work in."""
        needed = {name for job in self.to_run() for name in (job.name, *job.upstream.values())}
        found = find_leftovers(self.view, set(self.restart.names), needed)
        if found.theirs:
            say(f"What those jobs wrote into src/ moves to replaced/: {spell_files(list(found.theirs))}.")
        if found.doubtful:
            say(f"Out of src/ until they have succeeded, since it may be theirs: {spell_files(found.doubtful)}.")
        if found.needed:
            text = (
                f"{spell_files(found.needed)} stayed in src/ when jobs were started afresh, since other jobs may have "
                "written that and need it. If a job goes on from such a file, remove it and rerun the job."
            )
            say(f"Warning: {text}")
            if not self._is_preview:
                others = [each for each in self.view.run.read_notices() if each.code != _LEFT_IN_SOURCE]
                self.view.run.write_notices([*others, Notice(_LEFT_IN_SOURCE, text)])
        return found

    def _revise(self, job: Job, outcome: Outcome) -> Outcome:
        if self._done is not None:
            if (metrics := self._done.get(job.name)) is None:
                return Outcome(attempts=outcome.attempts)
            return outcome if outcome.state.is_good else Outcome(State.SUCCEEDED, outcome.attempts, metrics)
        if self._has_new_target and outcome.cause_code is CauseCode.TARGET_MET:
            return Outcome(attempts=outcome.attempts)
        exited_0 = outcome.state.is_final and outcome.exit_code == 0 and outcome.scored is not None
        if exited_0 and outcome.scored != self._definitions[job.stage]:
            run, stage = self.view.run, self.submission.plan.stages[job.stage]
            attempt, before = run.job(job.name).attempt(outcome.attempts), self._old_stages.get(job.stage)
            outcome = score_again(stage, before, attempt, run.folders_of(job), outcome, saves=not self._is_preview)
        stands = outcome.state.is_good or (exited_0 and self._keeps_exit_0)
        return outcome if stands else Outcome(attempts=outcome.attempts)

    def to_run(self) -> list[Job]:
        return [job for job in self.submission.jobs if not self.outcomes[job.name].state.is_final]

    def reusable(self) -> list[Job]:
        """Those to run, but for any that is under way, or that --rerun has named, now or in an earlier resume."""
        barred = {name for name, it in self.view.outcomes.items() if self._is_live and not it.state.is_final}
        barred |= self._rerun
        return [job for job in self.to_run() if job.name not in barred and not self._past[job.name].state.is_good]

    def entries(self) -> Iterator[tuple[Job, Outcome]]:
        """Call once the run is open again. Jobs of a live run may have ended meanwhile, under the old plan."""
        assert self.view.ledger
        self.view.ledger.drop_jobs(self.view.id, [job.name for job in self.retired])
        latest = self.view.ledger.changes(self.view.id, 0)[1]
        if self._done is not None:  # the ledger never runs a job again that it knows to have succeeded
            undone = [name for name, now in latest.items() if now.state.is_good and name not in self._done]
            self.view.ledger.drop_jobs(self.view.id, undone)
        if self._has_new_target:  # nor one that is pruned
            spared = [name for name, now in latest.items() if now.cause_code is CauseCode.TARGET_MET]
            self.view.ledger.drop_jobs(self.view.id, spared)
        for job in self.submission.jobs:
            now = latest.get(job.name, self._past[job.name])
            yield job, self.outcomes[job.name] if now == self._past[job.name] else self._revise(job, now)


def _definitions(plan: Plan) -> dict[str, str]:
    return {name: definitions_of(stage) for name, stage in plan.stages.items()}
