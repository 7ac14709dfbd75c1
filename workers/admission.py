"""The worker's bookings. This keeps the facts that policy.py decides by, and makes threads wait for room."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

from broker.hosts import ROUTE_MARK, Booking, Host
from broker.meeting.notes import Want
from broker.records import OpenRun
from workers import policy
from workers.allocation import cards_wanted, has_free_slot
from workers.gpus import Gpus, count_amd_cards
from workers.packing import Packer
from workers.policy import Candidate, Decision, JobKind, Situation
from workers.turns.rule import must_make_way
from workers.turns.seat import POLL_S, Claim, Seat
from workers.turns.view import CardView

_HOLD_CHECK_S = 0.25
_REST_S = 3.0  # for which a kind of job that cannot run here is taken to stay so
DELAY_S = 0.5


class Declined(Exception):
    """This worker does not start the job. Its message goes back to the queue, at once or after a delay."""

    def __init__(self, delay_s: float = 0.0, refusal: str | None = None) -> None:
        self.delay_s = delay_s
        self.refusal = refusal  # a reason that its owner should hear


class Admission:
    def __init__(self, host: Host, gpus: Gpus, on_change: Callable[[], None]) -> None:
        self._bare_host = replace(host, cuda=gpus.cuda, amd_cards=count_amd_cards())
        self._gpus = gpus
        self._on_change = on_change
        self._changed = threading.Condition()
        self.packer = Packer(gpus, host.cores, self._repack)
        self.seat = Seat(gpus.cards)
        self._view = CardView(gpus, self.seat)
        self._bookings: list[Booking] = []
        self._is_in_line = threading.Event()
        self._claims: dict[int, Claim] = {}  # by the identity of their booking
        self._held: Candidate | None = None
        self._held_since = 0.0  # Unix time
        self._arriving: set[int] = set()  # messages taken and not yet judged
        self._runs: Mapping[str, OpenRun] = {}
        self._unable: dict[JobKind, float] = {}  # until when
        self._stopping = False
        self.is_open = False  # whether to take a message; read without the lock by Celery's loop
        with self._changed:
            self._read_cards()
            self._read_turns()
            self._update()

    def host(self) -> Host:
        with self._changed:
            host = replace(
                self._bare_host,
                cards=self._cards,
                bookings=list(map(self.packer.current, self._bookings)),
                taking=self._held is None,
                stopping=self._stopping,
            )
            if self._held and not self._held.request.gpus and not has_free_slot(host):
                return replace(host, awaits_slot=True)
            return host

    def refresh(self, queues: list[str], runs: Mapping[str, OpenRun]) -> None:
        """Take in what a heartbeat learnt, and look at the cards again."""
        with self._changed:
            routes = [name for name in queues if ROUTE_MARK in name]
            plain = [name for name in queues if name not in routes]
            self._bare_host = replace(self._bare_host, queues=plain, routes=routes)
            self._runs = runs
            self._unable = {kind: until for kind, until in self._unable.items() if until > time.monotonic()}
            self._read_cards()
            self._read_turns()
            self._update()

    def keep_taking_turns(self) -> None:
        """For a thread of its own: follow what the other parties on this host book and wait for."""
        while not self._stopping or self._bookings:
            with self._changed:
                if self._view.look():
                    self._read_cards()
                    self._read_turns()
                    self._update()
            self._is_in_line.wait(_HOLD_CHECK_S - POLL_S)
            time.sleep(POLL_S)
        with self._changed:
            self.seat.leave()

    def must_make_way(self, booking: Booking, group: Candidate, booked_at: float) -> bool:
        """For a group's part that is booked, while its other hosts are not."""
        return must_make_way(booking.cards, group.group_since or booked_at, booked_at, time.time(), self.seat.unserved)

    def descriptors_of(self, booking: Booking) -> list[int]:
        """For a job's processes to inherit, so that its cards stay booked even if this worker dies."""
        claim = self._claims.get(id(booking))
        return [] if claim is None or claim.fd is None else [claim.fd]

    def cannot_run(self, kind: JobKind) -> None:
        with self._changed:
            self._unable[kind] = time.monotonic() + _REST_S

    def can_run_again(self, run: str) -> None:
        with self._changed:
            self._unable = {kind: until for kind, until in self._unable.items() if kind.run != run}
            self._update()

    def close(self) -> None:
        with self._changed:
            self._stopping = True
            self._update()

    def expect(self, delivery: int) -> None:
        """A message was taken. Take no other until it is judged."""
        with self._changed:
            self._arriving.add(delivery)
            self._update()

    def decided(self, delivery: int) -> None:
        with self._changed:
            self._arriving.discard(delivery)
            self._update()

    def book(self, delivery: int, job: Candidate, keep_holding: Callable[[], bool]) -> Booking:
        """Book for a job, waiting for room while `keep_holding` agrees. Raises Declined otherwise."""
        try:
            while True:
                with self._changed:
                    booking = self._try(job)
                    self._arriving.discard(delivery)
                    self._update()
                    if booking:
                        return booking
                    check_at = time.monotonic() + _HOLD_CHECK_S
                    while self._held is job and self._changed.wait(check_at - time.monotonic()):
                        if self._decide(job) is not Decision.HOLD:
                            break
                    if self._held is not job:  # more urgent work took its place
                        raise Declined
                    if time.monotonic() < check_at:
                        continue
                if not keep_holding():
                    raise Declined
        finally:
            with self._changed:
                if self._held is job:
                    self._held = None
                    self._update()

    def release(self, booking: Booking, *, succeeded: bool = False) -> bool:
        """False if it was released already."""
        with self._changed:
            if not any(each is booking for each in self._bookings):
                return False
            self._bookings = [each for each in self._bookings if each is not booking]
            self.packer.dismiss(booking, succeeded=succeeded)
            if claim := self._claims.pop(id(booking), None):
                self._ask_for_cards()  # before they come free, or a colleague who is not next could take them
                self.seat.give_back(claim)
                self._view.was_booked(booking.cards)
                self._read_cards()
                self._read_turns()
            self._update()
            return True

    def fault_of(self, booking: Booking) -> str | None:
        """What NVML now says is wrong with a job's cards."""
        with self._changed:
            self._read_cards()
            faulty = (card for card in self._cards if card.uuid in booking.cards and card.unusable and not card.is_busy)
            return next((f"GPU {card.index} {card.unusable}" for card in faulty), None)

    def _try(self, job: Candidate) -> Booking | None:
        """Book, or else become the held job."""
        if job.request.gpus:
            self._read_cards()
        decision = self._decide(job)
        if isinstance(decision, Booking):
            if booking := self._take(decision, job):
                return booking
            decision = Decision.HOLD if self._held in (None, job) else Decision.LATER
        if decision is Decision.HOLD:
            if self._held is not job:
                self._held, self._held_since = job, time.time()
            return None
        if decision is Decision.UNABLE:
            self.cannot_run(job.kind)
        raise Declined(0 if decision is Decision.BACK else DELAY_S)

    def _take(self, booking: Booking, job: Candidate) -> Booking | None:
        """None if another party took one of the cards a moment ago."""
        claim = None
        if booking.cards:
            if not (claim := self.seat.take(booking.cards, f"{job.run}/{job.job}", keep_waiting=self._held is not job)):
                return None
            booking = replace(booking, in_bus_order=self._gpus.are_in_bus_order())
        booking = self.packer.admit(self.host(), replace(booking, owner=job.owner, run=job.run, job=job.job), job)
        self._bookings.append(booking)
        if claim:
            self._claims[id(booking)] = claim
            self._read_turns()  # or a listing would show this job on the card, and the last one as its holder
        if self._held is job:
            self._held = None
        return booking

    def _ask_for_cards(self) -> None:
        """Tell the other parties what the held job waits for."""
        want = None
        if (job := self._held) and job.request.gpus and not self._stopping:
            host = self.host()
            count, cards = cards_wanted(host, self.packer.fitted(host, job))
            if count:
                uuids = [card.uuid for card in cards]
                want = Want(count, uuids, self._held_since, f"{job.run}/{job.job}", group_since=job.group_since)
        self.seat.wait_for(want)
        if want:
            self._is_in_line.set()
        else:
            self._is_in_line.clear()

    def _decide(self, job: Candidate) -> Booking | Decision:
        now = self._situation()
        return policy.decide(now, job, self.packer.fitted(now.host, job))

    def _situation(self) -> Situation:
        return Situation(self.host(), self._held, bool(self._arriving), self._runs, self._unable)

    def _repack(self) -> None:
        with self._changed:
            self._update()

    def _read_cards(self) -> None:
        self._view.look()
        self._cards = self._view.read({uuid for booking in self._bookings for uuid in booking.cards})

    def _read_turns(self) -> None:
        if self._gpus.cards:
            self._bare_host = replace(self._bare_host, turns=self.seat.turns())

    def _update(self) -> None:
        self._ask_for_cards()
        was_open, self.is_open = self.is_open, policy.takes_messages(self._situation())
        self._changed.notify_all()
        if self.is_open and not was_open:
            self._on_change()
