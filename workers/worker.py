"""The worker's life, apart from Celery: handling a message, the heartbeat, and stopping."""

from __future__ import annotations

import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

from broker import settings
from broker.hosts import Booking, Host, settle
from broker.ledger import PRIORITIES, Ledger, Replanned, RunEntry, Ticket, Verdict, list_name
from labq.errors import NoBroker
from labq.spec import Outcome, Resources
from labq.states import State
from workers.admission import DELAY_S, Admission, Declined
from workers.allocation import allocate
from workers.attempt import Attempt, refusal
from workers.gpus import Gpus
from workers.launch import Exit

logger = logging.getLogger("labq.worker")

T = TypeVar("T")

_MIN_TICK_S = 0.2


class Intake(Protocol):
    """What the worker needs from Celery."""

    def queues(self) -> list[str]: ...
    def add_queue(self, queue: str) -> None: ...
    def wake(self) -> None: ...
    def exit(self) -> None: ...


@dataclass(frozen=True)
class Handled:
    verdict: Verdict
    outcome: Outcome
    state: State | None  # the job's, or None if the attempt no longer counted


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # a container's quota; "max" means none
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, max(1, quota // period))
    return cores


class Worker:
    def __init__(self, ledger: Ledger, intake: Intake) -> None:
        self._ledger = ledger
        self._intake = intake
        self.gpus = Gpus()
        cores, self.name = usable_cores(), socket.gethostname()
        self.id = f"{self.name}:{os.getpid()}:{secrets.token_hex(3)}"
        self.slots = settings.slots(cores)
        host = Host(self.id, self.name, intake.queues(), cores, self.slots, on_demand=settings.is_on_demand())
        self._tick_s, self._idle_s = settings.tick_s(), settings.idle_s()
        self._beat = threading.Event()
        self.admission = Admission(host, self.gpus, intake.wake)
        self._lock = threading.Lock()
        self._attempts: dict[int, Attempt] = {}
        self._deliveries: set[int] = set()
        self._entries: dict[str, RunEntry] = {}
        self._refused: dict[str, str] = {}
        self._peers: tuple[float, list[Host]] = (0.0, [])
        self._busy_at = time.monotonic()
        self._draining = False
        self._requeueing = False

    # A message

    def expect(self, delivery: int) -> None:
        self._deliveries.add(delivery)
        self.admission.expect(delivery)

    def done_with(self, delivery: int) -> None:
        self._deliveries.discard(delivery)
        self.admission.judged(delivery)

    def handle(self, delivery: int, ticket: Ticket) -> Handled | None:
        """Run the attempt that a message asks for. None if it does not start here."""
        try:
            started = self._start(delivery, ticket)
        except Declined as declined:
            self._patiently(partial(self._ledger.give_back, ticket, self.id, declined.delay_s, declined.refusal))
            return None
        if not started:
            return None
        attempt, booking = started
        about = f"{attempt.entry.label} {ticket.job} attempt {ticket.attempt}"
        logger.info("started %s%s", about, f" on {','.join(booking.cards)}" if booking.cards else "")
        try:
            try:
                ended = attempt.run(booking)
            finally:
                self.admission.release(booking)
                self._beat.set()
            handled = self._report(attempt, ended)
        finally:
            with self._lock:
                del self._attempts[delivery]
        cause = f": {handled.outcome.cause}" if handled.outcome.cause else ""
        logger.info("%s %s%s", handled.verdict.value if handled.state else "stale", about, cause)
        return handled

    def _report(self, attempt: Attempt, ended: Exit) -> Handled:
        ticket = attempt.ticket
        while True:
            verdict, outcome = attempt.judge(ended, shutting_down=self._draining)
            try:
                finish = partial(self._ledger.finish, ticket, attempt.entry.generation, verdict, outcome)
                return Handled(verdict, outcome, self._patiently(finish))
            except Replanned:  # a resume may have mended its metrics
                entry = self._patiently(partial(self._ledger.entry, ticket.run))
                attempt.entry = entry or attempt.entry

    def _start(self, delivery: int, ticket: Ticket) -> tuple[Attempt, Booking] | None:
        entry = self._entry(ticket.run)
        if not entry or ticket.stage not in entry.plan.stages:
            self._entries.pop(ticket.run, None)
            raise Declined
        priority = PRIORITIES[entry.plan.policy.priority]
        request = self._request(entry, ticket)
        booking = self.admission.book(delivery, request, priority, lambda: self._keep_holding(ticket, entry, request))
        begun = Outcome(
            State.RUNNING,
            ticket.attempt,
            host=self.name,
            gpus=[card.index for card in self.gpus.cards if card.uuid in booking.cards],
            started=round(time.time(), 3),
            source=entry.source_digest,
        )
        job = None
        try:
            job = self._patiently(lambda: self._ledger.claim(ticket, self.id, entry.generation, begun))
        except Replanned:
            self._entries.pop(ticket.run, None)
            raise Declined from None
        finally:
            if not job:
                self.admission.release(booking)
        if not job:
            return None
        attempt = Attempt(ticket, entry, job, begun, self._ledger.lease_s)
        with self._lock:
            self._attempts[delivery] = attempt
            if self._requeueing:
                attempt.stop()
        self._beat.set()
        return attempt, booking

    def _entry(self, run: str) -> RunEntry | None:
        if entry := self._entries.get(run):
            return entry
        if entry := self._patiently(lambda: self._ledger.entry(run)):
            if why := refusal(entry, self.name):
                if self._refused.get(run) != why:
                    logger.warning("leaving %s to other workers: %s", entry.label, why)
                    self._refused[run] = why
                raise Declined(DELAY_S, why)
            self._entries[run] = entry
        return entry

    def _request(self, entry: RunEntry, ticket: Ticket) -> Resources:
        request = entry.plan.stages[ticket.stage].resources
        hosts = [self.admission.host()]
        if request.gpus is None and not self.gpus.cards:
            hosts += self._others(entry.plan.policy.queue)
        return settle(request, hosts)

    def _others(self, queue: str) -> list[Host]:
        read_at, hosts = self._peers
        if time.monotonic() - read_at > _MIN_TICK_S:
            hosts = self._patiently(self._ledger.hosts) or []
            self._peers = (time.monotonic(), hosts)
        return [host for host in hosts if host.id != self.id and host.serves(queue)]

    def _keep_holding(self, ticket: Ticket, entry: RunEntry, request: Resources) -> bool:
        policy = entry.plan.policy
        above = [level for level in PRIORITIES.values() if level < PRIORITIES[policy.priority]]
        urgent = [list_name(queue, level) for queue in self._intake.queues() for level in above]
        try:
            if not self._ledger.hold(ticket, entry.generation, urgent):
                self._entries.pop(ticket.run, None)
                return False
            able = [h.id for h in self._others(policy.queue) if h.taking and not h.stopping and allocate(h, request)]
            return not (able and set(able).difference(self._ledger.refusals(ticket.run)))
        except NoBroker:
            return True

    def _patiently(self, call: Callable[[], T]) -> T | None:
        """Wait out a broker's outage, unless this worker is in a hurry to leave. The lease then mends the ledger."""
        while True:
            try:
                return call()
            except NoBroker:
                if self._requeueing:
                    return None
                time.sleep(self._tick_s / 2)

    def cancel(self, delivery: int) -> None:
        """Celery's terminate, as Flower's button sends it."""
        if attempt := self._attempts.get(delivery):
            run, job = attempt.ticket.run, attempt.ticket.job
            self._patiently(lambda: self._ledger.cancel_job(run, job, "it was terminated through Celery"))
            attempt.stop()

    # The heartbeat

    def start(self) -> None:
        if self.gpus.cards:
            logger.info("offering GPU %s", ", ".join(f"{card.index} ({card.name})" for card in self.gpus.cards))
        else:
            logger.info("%s, so offering %d CPU slots", self.gpus.absence, self.slots)
        # A thread of its own, since Celery's loop stands still while it reconnects.
        threading.Thread(target=self._keep_beating, name="heartbeat", daemon=True).start()

    def _keep_beating(self) -> None:
        reachable = True
        while not (self._draining and not self._deliveries):
            self._beat.clear()
            try:
                self._tick()
                if not reachable:
                    logger.warning("the broker is back")
                reachable = True
            except NoBroker as error:
                if reachable:
                    logger.warning("%s Running jobs go on.", error)
                reachable = False
            except Exception:
                logger.exception("the heartbeat failed")
            if settings.is_on_demand() and not self._deliveries and time.monotonic() - self._busy_at > self._idle_s:
                self.drain()
            time.sleep(min(_MIN_TICK_S, self._tick_s))
            if not self._draining:
                self._beat.wait(self._tick_s - _MIN_TICK_S)
        with suppress(NoBroker):
            self._ledger.leave(self.id)
        self._intake.exit()

    def _tick(self) -> None:
        with self._lock:
            attempts = list(self._attempts.values())
        tick = self._ledger.tick(self.id, self.admission.host(), [attempt.ticket for attempt in attempts])
        for attempt in attempts:
            if tick.orders[attempt.ticket.token] != "go":
                attempt.stop()
        for run, entry in list(self._entries.items()):
            if run not in tick.runs or tick.runs[run]["generation"] != entry.generation:
                self._entries.pop(run, None)
        self._refused = {run: why for run, why in self._refused.copy().items() if run in tick.runs}
        live = [run for run in tick.runs.values() if run["phase"] != "finished"]
        if live or attempts:
            self._busy_at = time.monotonic()
        if settings.is_on_demand():
            for queue in {run["queue"] for run in live}.difference(self._intake.queues()):
                self._intake.add_queue(queue)
            if not self._draining and any(not host.on_demand and not host.stopping for host in self._ledger.hosts()):
                logger.info("making way for a worker that was started by hand")
                self.drain()
        queues = self._intake.queues()
        self.admission.refresh(queues=queues, cardless_work=any(r["cardless"] and r["queue"] in queues for r in live))

    # Stopping

    def drain(self) -> None:
        """Take no more work, and exit when the running jobs have ended."""
        self._draining = True
        self.admission.close()
        self._beat.set()

    def requeue(self) -> None:
        """Ask the running jobs to stop, send them back to the queue, and exit."""
        with self._lock:
            self._requeueing = True
            for attempt in self._attempts.values():
                attempt.stop()
        self.drain()

    def asked_to_stop(self, *, at_once: bool) -> None:
        if at_once or self._draining:
            logger.warning("stopping; %d running jobs go back to the queue", len(self._attempts))
            self.requeue()
        else:
            logger.warning("stopping after %d running jobs; signal again to requeue them", len(self._attempts))
            self.drain()
