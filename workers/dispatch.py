"""A message's way through the worker: book, claim, run and report. A member of a group goes the same way."""

from __future__ import annotations

import itertools
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from broker import settings
from broker.hosts import Booking, Host, obstacle, settle
from broker.ledger import Ledger
from broker.records import JoinRequest, Order, Replanned, RunEntry, Tick, Ticket
from labq.errors import NoBroker
from labq.model.attempt import AttemptResult, Verdict
from labq.model.outcome import Outcome, Share
from labq.model.packing import limit_after
from labq.model.spec import Job, Policy, Resources
from labq.model.states import State
from workers import policy
from workers.admission import DELAY_S, Admission, Declined
from workers.attempt import Attempt
from workers.endings import Ending, Exit
from workers.groups import Leader, Member
from workers.policy import Candidate, JobKind
from workers.quiet import ending_if_quiet
from workers.remote.site import site
from workers.warm.starts import STARTS
from workers.workspaces import workspace_for
from workers.workspaces.own import forget_slots_except

logger = logging.getLogger("labq.worker")

T = TypeVar("T")

_PEERS_S = 0.2  # how long a list of the other workers is good for
_SHUTDOWN_S = 1.0  # between the first and the last signal of a shutdown


@dataclass(frozen=True)
class Handled:
    result: AttemptResult
    state: State | None  # the job's, or None if the attempt no longer counted


class Dispatcher:
    def __init__(self, ledger: Ledger, admission: Admission, on_change: Callable[[], None]) -> None:
        self._ledger = ledger
        self._admission = admission
        self._on_change = on_change
        host = admission.host()
        self._id, self._name, self._ssh_name = host.id, host.name, host.ssh_name
        self._lock = threading.Lock()
        self._attempts: dict[int, tuple[Ticket, Attempt]] = {}  # by delivery
        self._deliveries: set[int] = set()
        self._joining: set[str] = set()  # the tokens of the groups that this worker is a member of
        self._join_numbers = itertools.count(-1, -1)  # Celery's deliveries count up
        self._entries: dict[str, RunEntry] = {}  # of the runs that this host has been found able to work for
        self._refused: dict[str, str] = {}  # by run: the last reason that was logged for leaving it to others
        self._peers: tuple[float, list[Host]] = (0.0, [])  # when the workers were last listed, and that list
        self._put_off: dict[str, Ticket] = {}  # by owner: a message that went back only because another is held
        self._is_shared = False  # several people have work
        self._requeueing = False
        self.draining = False
        if here := site():
            here.on_ready = admission.can_run_again

    # What the pool and the heartbeat call

    @property
    def is_busy(self) -> bool:
        return bool(self._deliveries)

    def attempts(self) -> dict[Ticket, Attempt]:
        with self._lock:
            return dict(self._attempts.values())

    def expect(self, delivery: int) -> None:
        self._deliveries.add(delivery)
        self._admission.expect(delivery)

    def done_with(self, delivery: int) -> None:
        self._deliveries.discard(delivery)
        self._admission.decided(delivery)

    def obey(self, tick: Tick, attempts: Mapping[Ticket, Attempt], asked_at: float) -> None:
        for ticket, attempt in attempts.items():
            if (order := tick.orders[ticket.token]) is not Order.STALE:
                attempt.lease.renewed_at = asked_at
            if order is not Order.GO:
                attempt.stop(Ending.HALTED if order is Order.HALT else Ending.STOPPED)
        for run, entry in list(self._entries.items()):
            if run not in tick.runs or tick.runs[run].generation != entry.generation:
                self._entries.pop(run, None)
        self._refused = {run: why for run, why in self._refused.copy().items() if run in tick.runs}
        self._admission.packer.follow(tick.runs)
        by_key = {f"{id}/{run.generation}": run for id, run in tick.runs.items()}  # as `AttemptSpec.run_key`
        live = {key for key, run in by_key.items() if not run.phase.is_over}
        starting = {key: run for key, run in by_key.items() if run.may_start_jobs}
        self._is_shared = len({run.owner for run in starting.values()}) > 1
        STARTS.keep_only(starting)
        STARTS.prepare(self._has_more_jobs)
        forget_slots_except(live)
        if here := site():
            here.keep_only(live)
        if (asked := tick.join_request) and asked.ticket.token not in self._joining:
            self._joining.add(asked.ticket.token)
            self.expect(delivery := next(self._join_numbers))
            threading.Thread(target=self._take_part, args=[delivery, asked], name="member").start()

    def _has_more_jobs(self, run_key: str) -> bool:
        with suppress(NoBroker):
            if progress := self._ledger.progress(run_key.partition("/")[0]):
                return bool(progress.growing or progress.counts[State.QUEUED] or progress.counts[State.WAITING])
        return False

    def cancel(self, delivery: int) -> None:
        """Celery's terminate, as Flower's button sends it."""
        if running := self._attempts.get(delivery):
            ticket, attempt = running
            self._patiently(lambda: self._ledger.cancel_job(ticket.run, ticket.job, "it was terminated through Celery"))
            attempt.stop()

    def requeue(self) -> None:
        with self._lock:
            self._requeueing = True
            for _, attempt in self._attempts.values():
                attempt.stop()

    # A message

    def handle(self, delivery: int, ticket: Ticket) -> Handled | None:
        """Run the attempt that a message asks for. None if it does not start here."""
        candidate = None
        try:
            entry = self._entry(ticket)
            candidate = _candidate(entry, ticket, self._request(entry, ticket))
            leader = None
            if candidate.request.nodes > 1:
                leader = Leader(self._ledger, ticket, self._id, self._patiently, entry, candidate.request)
            booking, begun, job = self._start(delivery, ticket, entry, candidate, leader)
        except Declined as declined:
            self._give_back(ticket, declined, candidate)
            return None
        about = f"{entry.label} {ticket.job} attempt {ticket.attempt}"
        logger.info("started %s%s", about, f" on {','.join(booking.cards)}" if booking.cards else "")
        with self._running(delivery, ticket, entry, job, booking) as attempt:
            if watched := self._admission.packer.watched(booking):
                watched.pids = attempt.pids
            exits = attempt.lead(booking, leader)
            if self._is_shared:  # or its owner would seem to hold one more, just when the next turn is decided
                with suppress(NoBroker):
                    self._ledger.vacate(ticket)
            # A packed job's place stays taken until its failure is judged, or the next would be packed as tightly.
            if not (watched and watched.is_auto and any(each.is_failure for each in exits)):
                self._release(booking, exits)
            exits = [self._blame_host(each, booking) for each in exits]
            begun = replace(begun, gpu_use=watched.use(), notices=watched.notices()) if watched else begun
            handled = self._report(ticket, attempt, begun, leader.collect(exits) if leader else exits)
        verdict, cause = handled.result.verdict, handled.result.outcome.cause
        if verdict is Verdict.LOST:  # ask the workspace again before the next claim
            self._entries.pop(ticket.run, None)
        logger.info("%s %s%s", verdict.value if handled.state else "stale", about, f": {cause}" if cause else "")
        return handled

    def _start(
        self, delivery: int, ticket: Ticket, entry: RunEntry, candidate: Candidate, leader: Leader | None
    ) -> tuple[Booking, Outcome, Job]:
        def keep_holding() -> bool:
            if leader:
                leader.call()
            return self._is_awaited(ticket, candidate) and not self._could_start_elsewhere(entry, candidate)

        booking = job = None
        try:
            if leader:
                leader.call()
                candidate = replace(candidate, group_since=leader.since())
            booking = self._admission.book(delivery, candidate, keep_holding)
            if leader:
                make_way = partial(self._admission.must_make_way, booking, candidate, time.time())
                leader.wait_for_members(lambda: not self.draining and self._is_awaited(ticket, candidate), make_way)
            others = leader.offers if leader else {}
            shares = [self._share(booking), *others.values()]
            begun = Outcome(
                State.RUNNING,
                ticket.attempt,
                worker=self._id,
                host=" ".join(share.host for share in shares),
                gpus=[index for share in shares for index in share.gpus],
                shares=shares if others else None,
                started=round(time.time(), 3),
                source=entry.source_digest,
            )
            hosts = [self._admission.host(), *(leader.called if leader else ())]
            holding = policy.holding(hosts[0], booking, len(shares))
            ssh_names = {host.id: host.ssh_name for host in hosts if host.ssh_name}
            with suppress(Replanned):
                job = self._patiently(
                    lambda: self._ledger.claim(ticket, self._id, entry.generation, begun, [*others], holding, ssh_names)
                )
            if not job:  # giving back a message that is stale, or back already, does nothing
                self._entries.pop(ticket.run, None)
                raise Declined
            return booking, begun, job
        finally:
            if booking and not job:
                self._admission.release(booking)
            if leader and not job:
                leader.disband()

    def _report(self, ticket: Ticket, attempt: Attempt, begun: Outcome, exits: Sequence[Exit]) -> Handled:
        while True:
            result, spec = attempt.conclude(begun, exits), attempt.spec
            if result.verdict is Verdict.CROWDED:  # other workers hear of it with their next heartbeat
                self._admission.packer.limit(
                    JobKind(ticket.run, spec.generation, ticket.stage), limit_after(result.outcome)
                )
            try:
                return Handled(result, self._patiently(partial(self._ledger.finish, ticket, spec.generation, result)))
            except Replanned:  # a resume may have mended its metrics, or taken its whole stage out
                if entry := self._patiently(partial(self._ledger.entry, ticket.run)):
                    work = replace(spec.work, stage=entry.plan.stages.get(ticket.stage, spec.work.stage))
                    attempt.spec = replace(spec, work=work, generation=entry.generation)

    # A request to join a group

    def _take_part(self, delivery: int, asked: JoinRequest) -> None:
        ticket = asked.ticket
        member = Member(self._ledger, ticket, self._id, self._patiently)
        try:
            entry = self._entry(ticket)
            if not (job := self._patiently(lambda: self._ledger.job(ticket.run, ticket.job))):
                return
            part = replace(_candidate(entry, ticket, asked.request, is_joining=True), group_since=member.since())
            booking = self._admission.book(delivery, part, member.is_wanted)
            make_way = partial(self._admission.must_make_way, booking, part, time.time())
            if not (meeting := member.wait_for_meeting(self._share(booking), make_way)):
                self._admission.release(booking)
                return
            logger.info("joined %s %s attempt %d", entry.label, ticket.job, ticket.attempt)
            with self._running(delivery, ticket, entry, job, booking) as attempt:
                exits = attempt.join(booking, meeting, member)
                self._release(booking, exits)
                member.report([self._blame_host(each, booking) for each in exits])
        except Declined as declined:
            if declined.refusal:
                self._patiently(partial(self._ledger.refuse, ticket.run, self._id, declined.refusal))
        finally:
            self._joining.discard(ticket.token)
            self.done_with(delivery)

    # Both

    @contextmanager
    def _running(self, delivery: int, ticket: Ticket, entry: RunEntry, job: Job, booking: Booking) -> Iterator[Attempt]:
        """Within this block the heartbeat renews the attempt's lease. The booking ends with it, if not before."""
        attempt = Attempt(entry.attempt(job, ticket.attempt), self._id, self._ledger.lease_s, self._ssh_name)
        attempt.card_locks = self._admission.descriptors_of(booking)
        with self._lock:
            self._attempts[delivery] = ticket, attempt
            if self._requeueing:
                attempt.stop()
        self._on_change()
        try:
            with ending_if_quiet(attempt, partial(self._admission.packer.is_computing, booking)):
                yield attempt
        finally:
            with self._lock:
                del self._attempts[delivery]
            attempt.close()
            self._release(booking, [])

    def _release(self, booking: Booking, exits: Sequence[Exit]) -> None:
        if self._admission.release(booking, succeeded=bool(exits) and not any(each.is_failure for each in exits)):
            self._on_change()

    def _blame_host(self, ended: Exit, booking: Booking) -> Exit:
        """Change the ending of a job that failed only because its host was shut down, or its card was lost."""
        has_failed = ended.ending is Ending.EXITED and ended.code
        if ended.ending is Ending.SIGNALLED or (has_failed and ended.code in (-signal.SIGTERM, 128 + signal.SIGTERM)):
            # A shutdown or a preemption sends SIGTERM to the worker and its jobs at once.
            deadline = time.monotonic() + _SHUTDOWN_S
            while not self.draining and time.monotonic() < deadline:
                time.sleep(0.02)
            if self.draining:
                return replace(ended, ending=Ending.STOPPED)
        if has_failed and booking.cards and (fault := self._admission.fault_of(booking)):
            return replace(ended, ending=Ending.CARD_LOST, error=fault)
        return ended

    def _give_back(self, ticket: Ticket, declined: Declined, job: Candidate | None) -> None:
        if declined.refusal:
            self._patiently(partial(self._ledger.refuse, ticket.run, self._id, declined.refusal))
        unfit = not job or bool(obstacle(self._admission.host(), job.request))
        self._patiently(partial(self._ledger.give_back, ticket, declined.delay_s, unfit=unfit))
        if job and declined.delay_s and not unfit:
            with self._lock:
                self._put_off.setdefault(job.owner, ticket)

    def _entry(self, ticket: Ticket) -> RunEntry:
        """The ticket's run. Raises Declined unless this host can work for it."""
        run = ticket.run
        if not (entry := self._entries.get(run)):
            entry = self._patiently(lambda: self._ledger.entry(run))
            if entry and not self._admission.host().is_among(entry.plan.policy.hosts):  # popped before a resume
                raise Declined(DELAY_S)
            bars = self._patiently(lambda: self._ledger.bars(run)) or {}
            if entry and (why := bars.get(self._id) or workspace_for(entry.origin).refusal(self._name)):
                if self._refused.get(run) != why:
                    logger.warning("leaving %s to other workers: %s", entry.label, why)
                    self._refused[run] = why
                self._admission.cannot_run(JobKind(run, entry.generation, ticket.stage))
                raise Declined(DELAY_S, why)
            if self._refused.pop(run, None):  # or no leader of a group would call on this worker again
                self._patiently(lambda: self._ledger.refuse(run, self._id, None))
        if not entry or ticket.stage not in entry.plan.stages:
            self._entries.pop(run, None)
            raise Declined
        self._entries[run] = entry
        return entry

    def _request(self, entry: RunEntry, ticket: Ticket) -> Resources:
        request = entry.plan.stages[ticket.stage].resources
        hosts = [self._admission.host()]
        if request.gpus is None and not hosts[0].cards:
            hosts += self._others(entry.plan.policy)
        return settle(request, hosts)

    def _share(self, booking: Booking) -> Share:
        return Share(self._name, booking.ranks, booking.indexes)

    def _others(self, of_run: Policy) -> list[Host]:
        read_at, hosts = self._peers
        if time.monotonic() - read_at > _PEERS_S:
            hosts = self._patiently(self._ledger.hosts) or []
            self._peers = (time.monotonic(), hosts)
        return [host for host in hosts if host.id != self._id and host.serves(of_run.queue, of_run.hosts)]

    def _is_awaited(self, ticket: Ticket, held: Candidate) -> bool:
        """Renew the hold on a message. False if it is stale, more urgent work has come, or another person is due."""
        with self._lock:
            put_off, self._put_off = self._put_off, {}
        try:
            urgent = policy.more_urgent_lists(self._admission.host(), held)
            if not self._ledger.hold(ticket, held.kind.generation, urgent, put_off.values()):
                self._entries.pop(ticket.run, None)
                return False
        except NoBroker:  # a hub may sleep for hours, and cards that were booked for this job would stand idle
            return not settings.has_hub()
        return True

    def _could_start_elsewhere(self, entry: RunEntry, held: Candidate) -> bool:
        ready, nodes = policy.ready_for(held, self._others(entry.plan.policy)), held.request.nodes
        with suppress(NoBroker):
            return len(ready) >= nodes and len(ready - self._ledger.refusals(entry.id).keys()) >= nodes
        return False

    def _patiently(self, call: Callable[[], T]) -> T | None:
        """Wait out a broker's outage, unless this worker is in a hurry to leave. The lease then mends the ledger."""
        while True:
            try:
                return call()
            except NoBroker:
                if self._requeueing:
                    return None
                time.sleep(settings.tick_s() / 2)


def _candidate(entry: RunEntry, ticket: Ticket, request: Resources, *, is_joining: bool = False) -> Candidate:
    priority = policy.priority_of(entry.plan.policy.priority, is_joining=is_joining)
    kind, limit_s = JobKind(entry.id, entry.generation, ticket.stage), entry.plan.policy.timeout_s
    return Candidate(request, priority, kind, ticket.alone, entry.owner, entry.dir.name, ticket.job, timeout_s=limit_s)
