"""One attempt, from its spec to its result: prepare its workspace, run its ranks, and judge what came of it."""

from __future__ import annotations

import os
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from broker import settings
from broker.groups import Meeting
from broker.hosts import Booking
from labq.errors import BadInput
from labq.model.attempt import AttemptResult, AttemptSpec, Prepared, Verdict
from labq.model.commands import render_argv, render_env, shown_env, starts_own_ranks
from labq.model.outcome import Notice, Outcome
from labq.model.paths import AttemptDir, RunPaths
from workers.endings import Ending, Exit
from workers.environment import egl_device, job_environment, path_with
from workers.greeting import Apart, Reception, call_at
from workers.groups import Leader, Member, Participant
from workers.launch import Launch, Lease
from workers.launchers import has_launcher, strays, with_port
from workers.ranks import Ranks, decisive
from workers.reads import begin_notes, with_reads
from workers.rendezvous import Endpoint, advertised, loopback, network_defaults, rank_variables, reserve_port
from workers.verdict import judge
from workers.workspaces import HostFault, Superseded, workspace_for

_OUTAGE_POLL_S = 0.5
_STACKS_S = 1.0  # between the ranks' stacks and their timeout, so that no rank is stopped before all have written
_CANNOT_START = (Superseded, HostFault, Apart, BadInput, OSError)


class Attempt:
    """This host's part of one attempt."""

    def __init__(self, spec: AttemptSpec, worker: str, lease_s: float, ssh_name: str | None = None) -> None:
        self.spec = spec  # a resume may replace it, to have the metrics read in another way
        self._worker = worker
        self._host = ssh_name or socket.gethostname()  # as its user knows it
        self._lease_s = lease_s
        self.lease = Lease()
        self.card_locks: Sequence[int] = ()
        self._workspace = workspace_for(spec.origin)
        self._paths = self._workspace.locate(spec, Prepared())
        self._notices: list[Notice] = []
        self._unsaved: OSError | None = None
        self._lock = threading.Lock()
        self._ranks: Ranks | None = None
        self._stop: Ending | None = None

    def stop(self, why: Ending = Ending.STOPPED) -> None:
        with self._lock:
            if self._stop is None or why is Ending.STOPPED:
                self._stop = why
            if self._ranks:
                self._ranks.stop()

    @property
    def dir(self) -> AttemptDir:
        return self._paths.attempt

    def pids(self) -> list[int]:
        return ranks.pids() if (ranks := self._ranks) else []

    def lead(self, booking: Booking, leader: Leader | None) -> list[Exit]:
        """Prepare the workspace and run this host's ranks. Returns when their last process is gone."""
        exits = self._lead(booking, leader)
        if not leader:  # now, so that the job which takes over the booking can have the same working directory
            self._vacate()
        return exits

    def _lead(self, booking: Booking, leader: Leader | None) -> list[Exit]:
        try:
            if self._wait_out_outage() and self._stop:
                return [Exit(self._stop)]
            prepared = self._workspace.prepare(self.spec)
            launch = self._launch(booking, prepared)
            if launch.is_group:
                return self._run_group(launch, booking, prepared, leader)
            return self._run_alone(launch, booking)
        except _CANNOT_START as error:
            return [_not_started(error)]

    def _run_group(self, launch: Launch, booking: Booking, prepared: Prepared, leader: Leader | None) -> list[Exit]:
        """Without a `leader`, all of its ranks are on this host."""
        endpoint = advertised() if leader else loopback()
        with reserve_port() as holder:
            others = {worker: offer.ranks for worker, offer in leader.offers.items()} if leader else {}
            ranks = {self._worker: booking.ranks, **others}
            meeting = Meeting(endpoint.address, holder.getsockname()[1], ranks, prepared)
            if leader and (settings.has_hub() or any(host.ssh_name for host in leader.called)):
                with closing(Reception(self._host)) as reception:
                    leader.announce(replace(meeting, door=reception.door))
                    endpoint = reception.receive(len(others), lambda: not self._stop) or endpoint
                meeting = replace(meeting, address=endpoint.address)
            elif leader:
                leader.announce(meeting)
            return self._execute(self._as_ranks(launch, booking, meeting, endpoint), leader)

    def _run_alone(self, launch: Launch, booking: Booking) -> list[Exit]:
        """Run a job that is no group, with a port of its own if it may start ranks itself."""
        argv = launch.argv or []
        is_script = bool(booking.cards) and any(word.endswith(".sh") for word in argv[:2])
        if not (len(booking.cards) > 1 or is_script or starts_own_ranks(argv) or has_launcher(argv)):
            return self._execute([launch], None)
        self._notices += strays(argv, booking.indexes)
        with reserve_port() as holder:
            env = dict.fromkeys(("MASTER_PORT", "PET_MASTER_PORT"), str(holder.getsockname()[1])) | launch.env
            return self._execute([replace(launch, env=env, argv=with_port(argv, env["MASTER_PORT"]) or None)], None)

    def join(self, booking: Booking, meeting: Meeting, member: Member) -> list[Exit]:
        """Run this host's ranks of a group that another leads."""
        try:
            try:
                launch = self._launch(booking, self._workspace.join(self.spec, meeting.prepared))
                address, own = call_at(meeting.door, self._host) if meeting.door else (meeting.address, advertised())
                return self._execute(self._as_ranks(launch, booking, replace(meeting, address=address), own), member)
            finally:
                self._workspace.part(self.spec)
        except _CANNOT_START as error:
            return [_not_started(error)]

    def conclude(self, begun: Outcome, exits: Sequence[Exit]) -> AttemptResult:
        """Say how it went, and leave that in the run directory, in case the ledger is lost."""
        self._vacate()
        ended = decisive(exits, self._paths.attempt)
        if self._unsaved and not ended.is_failure:
            ended = replace(ended, ending=Ending.NOT_KEPT, error=self._unsaved.strerror)
        # A job that crashed may not have come as far as its card.
        of_cards = [] if ended.is_failure and ended.ending is not Ending.TIMED_OUT else begun.notices
        begun = with_reads(self.spec, self._paths, begun, has_failed=ended.is_failure)
        begun = replace(begun, notices=[*of_cards, *self._notices])
        result = judge(self.spec, self._paths, begun, ended)
        if result.verdict is Verdict.FAILED and (fault := self._workspace.fault()):
            result = judge(self.spec, self._paths, begun, replace(ended, ending=Ending.HOST_UNFIT, error=fault))
        try:
            self._workspace.collect(self.spec, result.outcome)
        except (Superseded, OSError) as error:
            if result.verdict is Verdict.SUCCEEDED:  # it counts only with its files
                return judge(self.spec, self._paths, begun, self._not_collected(ended, error))
        return result

    def _not_collected(self, ended: Exit, error: Superseded | OSError) -> Exit:
        if isinstance(error, Superseded):
            return replace(ended, ending=Ending.SUPERSEDED, error=None)
        if error.strerror and (fault := self._workspace.fault()):
            return replace(ended, ending=Ending.HOST_UNFIT, error=fault)
        return replace(ended, ending=Ending.NOT_RETURNED, error=error.strerror)

    def close(self) -> None:
        self._workspace.close()

    def _wait_out_outage(self) -> bool:
        """Wait for a file server that gives errors, as the kernel does for one that hangs. Says whether it had to."""
        has_waited = False
        while self._stop is not Ending.STOPPED and self._workspace.is_out_of_reach():
            has_waited = True
            time.sleep(_OUTAGE_POLL_S)
        return has_waited

    def _vacate(self) -> None:
        try:
            self._notices += self._workspace.vacate(self.spec)
        except OSError as error:
            self._unsaved = error

    def _launch(self, booking: Booking, prepared: Prepared) -> Launch:
        self._paths = self._workspace.locate(self.spec, prepared)
        spec, paths = self._workspace.localized(self.spec), self._paths
        work, stage, policy = spec.work, spec.work.stage, spec.policy
        own = render_env(work, paths.places, spec.secrets.job_env)
        env = job_environment(spec.secrets, booking, own, stage.resources.gpu_names)
        if spec.python_on_path:
            env["PATH"] = path_with(paths.places.python, env.get("PATH", os.defpath), paths.run_dir)
        return Launch(
            python=paths.places.python,
            argv=render_argv(work, paths.places) if stage.command else None,
            function=stage.function,
            params=work.data(),
            cwd=paths.cwd,
            env=env,
            run_dir=paths.run_dir,
            job=paths.job,
            attempt=spec.number,
            out=Path(paths.places.out),
            source=paths.original,
            src=RunPaths(paths.run_dir).src if prepared.workdir else None,
            former_sources=spec.origin.former_projects,
            timeout_s=policy.timeout_s,
            grace_s=policy.grace_s,
            lease_s=self._lease_s,
            lease=self.lease,
            card_locks=self.card_locks,
            is_group=stage.resources.ranks is not None,
            is_trainer=stage.is_trainer,
            track=spec.track,
            run_key=spec.run_key,
            warm=policy.warm,
            own_variables=frozenset(own),
            shown_env=shown_env(work, paths.places),
        )

    def _as_ranks(self, launch: Launch, booking: Booking, meeting: Meeting, endpoint: Endpoint) -> list[Launch]:
        wish = self.spec.work.stage.backend
        backend = wish if wish != "auto" else "nccl" if booking.cards else "gloo"
        defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", **network_defaults(endpoint)}
        env = {**defaults, **launch.env, "LABQ_BACKEND": backend}
        if launch.timeout_s is not None:
            env["LABQ_STACKS_AT"] = str(time.time() + launch.timeout_s)
            launch = replace(launch, timeout_s=launch.timeout_s + _STACKS_S)
        name = f"{self.spec.origin.run_id}-{self.spec.work.job.id[:8]}"
        variables = rank_variables(meeting, self._worker, name, self.spec.number)
        variables = [own | egl_device(self.spec.secrets, booking, local) for local, own in enumerate(variables)]
        is_alone = sum(meeting.ranks.values()) == 1
        return [replace(launch, env=env | own, rank=None if is_alone else int(own["RANK"])) for own in variables]

    def _execute(self, launches: Sequence[Launch], group: Participant | None) -> list[Exit]:
        def fail_as_one() -> None:
            if group and self._stop in (None, Ending.QUIET):
                group.halt()
            self.stop(Ending.HALTED)

        if self._stop:
            return [Exit(self._stop, rank=launches[0].rank)]
        for launch in launches:
            begin_notes(self.spec, self._paths, launch)
        ranks = Ranks(launches, fail_as_one)  # without the lock, for which the heartbeat may wait: a disk can stall
        with self._lock:
            self._ranks = ranks
            if self._stop:
                ranks.stop()
        exits = ranks.wait()
        if self._wait_out_outage():
            exits = [replace(each, ending=Ending.DISK_LOST) if _may_be_the_disk(each) else each for each in exits]
        with self._lock:
            self._ranks = None  # it refers back to this attempt, and the pair would wait for a full collection
        return [
            replace(each, ending=self._stop) if self._stop and each.ending is Ending.STOPPED else each for each in exits
        ]


def _may_be_the_disk(ended: Exit) -> bool:
    return ended.is_failure and ended.ending in (Ending.EXITED, Ending.NOT_STARTED)


def _not_started(error: Exception) -> Exit:
    if isinstance(error, Superseded):
        return Exit(Ending.STOPPED)
    if isinstance(error, HostFault):
        return Exit(Ending.HOST_UNFIT, error=str(error))
    if isinstance(error, Apart):
        return Exit(Ending.NOT_STARTED, error=str(error))
    why = error.strerror if isinstance(error, OSError) else error
    return Exit(Ending.NOT_STARTED, error=f"{socket.gethostname()} could not set it up: {why}")
