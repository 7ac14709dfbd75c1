"""A group across hosts, from its leader's side and from a member's. broker/lua/groups.lua has the rules."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Protocol, TypeVar

from broker.groups import GroupLedger, Meeting
from broker.hosts import Host, obstacle
from broker.ledger import Ledger
from broker.records import RunEntry, Ticket
from labq.errors import NoBroker
from labq.model import codec
from labq.model.outcome import Share
from labq.model.spec import Resources
from workers.admission import DELAY_S, Declined
from workers.allocation import allocate
from workers.endings import Ending, Exit

T = TypeVar("T")

_POLL_S = 0.05


class Patience(Protocol):
    """Repeats a call through a broker's outage, and gives None if the worker cannot wait."""

    def __call__(self, call: Callable[[], T]) -> T | None: ...


class Participant:
    """What the leader and the members do alike."""

    def __init__(self, ledger: Ledger, ticket: Ticket, worker: str, patiently: Patience) -> None:
        self._group = GroupLedger(ledger, ticket, worker)
        self._worker = worker
        self._patiently = patiently

    def since(self) -> float | None:
        return self._patiently(self._group.since)

    def halt(self) -> None:
        """Have the other hosts stop their ranks. Nothing here waits for that, as the broker may be away."""
        threading.Thread(target=self._patiently, args=[lambda: self._group.confer(halt=True)], daemon=True).start()


class Leader(Participant):
    def __init__(
        self, ledger: Ledger, ticket: Ticket, worker: str, patiently: Patience, entry: RunEntry, request: Resources
    ) -> None:
        super().__init__(ledger, ticket, worker, patiently)
        self._ledger = ledger
        self._entry = entry
        self._request = request
        self.called: list[Host] = []
        self._has_announced = False
        self.offers: dict[str, Share] = {}

    def call(self) -> None:
        """Choose the members afresh, and renew their call. Raises Declined if the group cannot be had now."""
        with suppress(NoBroker):
            refusals, policy = self._ledger.refusals(self._entry.id), self._entry.plan.policy
            others = (host for host in self._ledger.hosts() if host.id != self._worker and host.id not in refusals)
            able = [host for host in others if host.serves(policy.queue, policy.hosts) and not host.stopping]
            able = sorted((host for host in able if not obstacle(host, self._request)), key=self._reluctance)
            if len(called := able[: self._request.nodes - 1]) < self._request.nodes - 1:
                raise Declined(DELAY_S)
            workers = [self._worker, *(host.id for host in called)]
            offers = self._group.gather(self._entry.generation, workers, self._request)
            if offers is None:
                raise Declined(DELAY_S)
            self.called, self.offers = called, offers

    def _reluctance(self, host: Host) -> tuple[bool, bool, bool, int]:
        """Sorts first who has booked for this group, then who has room, who was called before, and who does least."""
        has_room = allocate(host, self._request) is not None
        load = len(host.bookings) + sum(bool(card.withheld) for card in host.cards)
        return host.id not in self.offers, not has_room, all(host.id != each.id for each in self.called), load

    def wait_for_members(self, keep_waiting: Callable[[], bool], must_make_way: Callable[[], bool]) -> None:
        while len(self.offers) < self._request.nodes - 1:
            if not keep_waiting():
                raise Declined
            if must_make_way():
                raise Declined(DELAY_S)  # so that the other has the cards before this group asks again
            time.sleep(_POLL_S)
            self.call()

    def disband(self) -> None:
        with suppress(NoBroker):  # or the calls lapse
            self._group.disband()

    def announce(self, meeting: Meeting) -> None:
        self._has_announced = True
        self._patiently(lambda: self._group.confer(meeting=meeting))

    def collect(self, own: Sequence[Exit]) -> list[Exit]:
        """Wait for the members' ranks to end too. The host that first saw a failure comes first."""
        if not self._has_announced:
            return list(own)
        if any(each.is_failure for each in own):
            self._patiently(lambda: self._group.confer(halt=True))
        while (progress := self._patiently(self._group.confer)) and None in progress.reports.values():
            time.sleep(_POLL_S)
        if not progress:
            return [replace(own[0], ending=Ending.STOPPED)]
        by_worker = {self._worker: list(own)}
        for worker, report in progress.reports.items():
            by_worker[worker] = codec.from_plain(list[Exit], report or [])
        order = sorted(by_worker, key=lambda worker: worker != progress.halted)
        return [each for worker in order for each in by_worker[worker]]


class Member(Participant):
    def is_wanted(self) -> bool:
        return bool(self._patiently(lambda: self._group.answer(None)))

    def wait_for_meeting(self, offer: Share, must_make_way: Callable[[], bool]) -> Meeting | None:
        while (answer := self._patiently(lambda: self._group.answer(offer, withdraw=must_make_way()))) is True:
            time.sleep(_POLL_S)
        return answer or None

    def report(self, exits: Sequence[Exit]) -> None:
        report = codec.to_plain(exits)
        self._patiently(lambda: self._group.confer(halt=any(each.is_failure for each in exits), report=report))
