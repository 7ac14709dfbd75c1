"""One attempt on disk and in processes: prepare its directory, run it, and judge what came of it."""

from __future__ import annotations

import json
import os
import signal
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from broker.hosts import Booking
from broker.ledger import RunEntry, Ticket, Verdict
from labq.commands import render_argv, render_config, render_kwargs
from labq.files import write_text
from labq.spec import Job, Outcome
from labq.states import State
from results.logs import last_error
from results.rundir import RunDir, write_outcome
from results.scoring import note_files_before, score
from workers.environment import job_environment
from workers.launch import Ending, Exit, Launch, Runner


def refusal(entry: RunEntry, host_name: str) -> str | None:
    """Why this host cannot run a run's jobs, if it cannot."""
    run = RunDir(entry.dir)
    try:
        seen = json.loads(run.info.read_bytes())["id"] == entry.id and run.workdir(entry.plan).is_dir()
    except (OSError, ValueError, KeyError):
        seen = False
    if not seen:
        return f"{host_name} cannot see {run.workdir(entry.plan)}; all hosts must share it and the run directory"
    if not os.access(run.jobs, os.W_OK | os.X_OK):
        return f"the worker on {host_name} may not write in {run.jobs}; give its user write access"
    if not os.access(entry.plan.python, os.X_OK):
        return f"{host_name} has no {entry.plan.python}; share the environment, or set `python`"
    return None


class Attempt:
    def __init__(self, ticket: Ticket, entry: RunEntry, job: Job, begun: Outcome, lease_s: float) -> None:
        self.ticket = ticket
        self.entry = entry
        self.job = job
        self._begun = begun
        self._lease_s = lease_s
        self._run = RunDir(entry.dir)
        self._dir = self._run.job(job.name)
        self._lock = threading.Lock()
        self._runner: Runner | None = None
        self._stopped = False

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            if self._runner:
                self._runner.stop()

    def run(self, booking: Booking) -> Exit:
        """Returns when the job's last process is gone."""
        try:
            launch = self._prepare(booking)
            with self._lock:
                if self._stopped:
                    return Exit(Ending.STOPPED, None, None, 0.0)
                self._runner = Runner(launch)
        except FileExistsError:  # Redis lost its last moments, and gave out this attempt's number again
            return Exit(Ending.STOPPED, None, None, 0.0)
        except OSError as error:
            return Exit(Ending.NOT_STARTED, None, f"{self._begun.host} could not set it up: {error.strerror}", 0.0)
        return self._runner.wait()

    def judge(self, ended: Exit, *, shutting_down: bool) -> tuple[Verdict, Outcome]:
        """Say how it went, and leave that in the attempt's directory, in case the ledger is lost."""
        verdict, outcome = self._judge(ended, shutting_down)
        with suppress(OSError):  # the ledger carries it to the consumer all the same
            write_outcome(self._dir.attempt(self.ticket.attempt).result, self.job.name, outcome)
        return verdict, outcome

    def _prepare(self, booking: Booking) -> Launch:
        plan, job, run = self.entry.plan, self.job, self._run
        stage = plan.stages[job.stage]
        attempt = self._dir.begin_attempt(self.ticket.attempt)
        out, workdir = run.out_of(job), run.workdir(plan)
        places = run.places(plan, job)
        if config := render_config(plan, job, places):
            write_text(Path(places.config), config[1])
        note_files_before(stage, attempt, out)
        return Launch(
            python=plan.python,
            argv=render_argv(plan, job, places) if stage.command else None,
            function=stage.function,
            kwargs=render_kwargs(plan, job, places) if stage.function else {},
            params=plan.data_of(job),
            cwd=workdir,
            env=job_environment(self.entry.secrets, booking, str(workdir)),
            run_dir=run.path,
            job=self._dir,
            attempt=self.ticket.attempt,
            out=out,
            source=Path(plan.source) if plan.frozen else None,
            timeout_s=plan.policy.timeout_s,
            grace_s=plan.policy.grace_s,
            lease_s=self._lease_s,
        )

    def _judge(self, ended: Exit, shutting_down: bool) -> tuple[Verdict, Outcome]:
        outcome = replace(self._begun, state=State.FAILED, seconds=round(ended.seconds, 3))
        # A shutdown or a preemption sends SIGTERM to the worker and its jobs at once.
        swept_up = shutting_down and ended.code in (-signal.SIGTERM, 128 + signal.SIGTERM)
        if ended.ending in (Ending.STOPPED, Ending.SIGNALLED) or (ended.ending is Ending.EXITED and swept_up):
            return Verdict.STOPPED, replace(outcome, state=State.CANCELLED, cause="it was asked to stop")
        if ended.ending is Ending.RUNNER_DIED:
            return Verdict.LOST, replace(outcome, cause="its runner was killed")
        if ended.ending is Ending.SUPERSEDED:
            return Verdict.LOST, replace(outcome, cause="its directory became unreadable, or a later attempt began")
        if ended.ending is Ending.NOT_STARTED:
            return Verdict.FAILED, replace(outcome, cause=f"it could not start: {ended.error}")
        if ended.ending is Ending.TIMED_OUT:
            cause = f"timeout: it ran for more than {self.entry.plan.policy.timeout_s:g} s"
            return Verdict.FAILED, replace(outcome, cause=cause)
        outcome = replace(outcome, exit_code=ended.code)
        if ended.code:
            return Verdict.FAILED, replace(outcome, cause=self._cause_of(ended.code))
        if self.job.stage not in self.entry.plan.stages:
            return Verdict.STOPPED, replace(outcome, state=State.CANCELLED, cause="it was taken out of the run")
        outcome = score(self._run, self.entry.plan, self.job, outcome)
        return Verdict.SUCCEEDED if outcome.state is State.SUCCEEDED else Verdict.FAILED, outcome

    def _cause_of(self, code: int) -> str:
        if code < 0:
            names = {number.value: number.name for number in signal.Signals}
            hint = ", which the kernel sends when the host is out of memory" if code == -signal.SIGKILL else ""
            return f"killed by {names.get(-code, f'signal {-code}')}{hint}"
        said = last_error(self._dir.attempt(self.ticket.attempt).log)
        if said and "out of memory" in said and ("CUDA" in said or "OutOfMemoryError" in said):
            return "out of GPU memory"  # the rest of torch's message differs from job to job
        return f"exit code {code}: {said}" if said else f"exit code {code}"
