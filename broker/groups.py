"""The ledger's operations for a group across hosts (see lua/groups.lua), and what its workers tell each other."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass

from broker.ledger import Ledger
from broker.records import JoinRequest, Ticket
from labq.model import codec
from labq.model.attempt import Prepared
from labq.model.codec import Json
from labq.model.outcome import Share
from labq.model.spec import Resources


@dataclass(frozen=True)
class Door:
    """Where a leader waits for its members to find out how they reach it. See workers/greeting.py."""

    host: str
    addresses: list[str]
    port: int
    word: str  # tells a member from a stranger


@dataclass(frozen=True)
class Meeting:
    """Where the ranks find each other."""

    address: str
    port: int
    ranks: dict[str, int]  # by worker, in the order of their ranks
    prepared: Prepared
    door: Door | None = None  # with hosts by SSH. What a member finds there replaces `address`


@dataclass(frozen=True)
class GroupReports:
    halted: str | None  # the worker that first saw a rank fail
    reports: dict[str, list[Json] | None]  # by member; None while its ranks run


class GroupLedger:
    """One worker's view of one delivery of a group's message."""

    def __init__(self, ledger: Ledger, ticket: Ticket, worker: str) -> None:
        self._ledger = ledger
        self._ticket = ticket
        self._about = {**vars(ticket), "worker": worker}

    def gather(self, generation: str, workers: Sequence[str], request: Resources) -> dict[str, Share] | None:
        """Call `workers`, the leader among them. None if the message is stale, or an older group has one of them."""
        text = codec.dumps(JoinRequest(self._ticket, request))
        reply = self._ledger.call("gather", **self._about, generation=generation, workers=workers, request=text)
        return {worker: codec.loads(Share, text) for worker, text in reply["offers"].items()} if reply else None

    def disband(self) -> None:
        self._ledger.call("disband", **self._about)

    def since(self) -> float | None:
        """Unix time."""
        milliseconds = self._ledger.call("group_since", **self._about)
        return milliseconds / 1000 if milliseconds else None

    def answer(self, offer: Share | None, *, withdraw: bool = False) -> Meeting | bool:
        """The meeting once there is one; before that, whether to keep waiting."""
        reply = self._ledger.call("answer", **self._about, offer=offer and codec.dumps(offer), withdraw=withdraw)
        return codec.loads(Meeting, reply["meeting"]) if reply["answer"] == "go" else bool(reply["answer"] == "wait")

    def confer(
        self, *, meeting: Meeting | None = None, halt: bool = False, report: list[Json] | None = None
    ) -> GroupReports | None:
        """None if the attempt no longer counts."""
        reply = self._ledger.call(
            "confer",
            **self._about,
            meeting=meeting and codec.dumps(meeting),
            halt=halt,
            report=None if report is None else json.dumps(report),
        )
        if not reply:
            return None
        reports = {worker: None if text is True else json.loads(text) for worker, text in reply["members"].items()}
        return GroupReports(reply.get("halted"), reports)
