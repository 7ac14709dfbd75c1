"""Who runs next on a worker: whether it takes a message, and whether that job starts, is held, or goes back.

Everything here is a pure function of what it is given. admission.py keeps the facts, and carries the decisions out.
The order in which messages arrive is broker/lua/turns.lua: by priority, then by person, then each run in turn.

A job that fits the worker but not at this moment is *held*. What it could use is then kept for it as it comes free, so
that small jobs do not starve a large one. A worker holds one job at a time, and gives it back when the ledger says that
it is another person's turn.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from broker.hosts import Booking, Host, obstacle, route
from broker.ledger import PRIORITIES, list_name
from broker.records import Holding, OpenRun
from labq.model.spec import Resources
from workers.allocation import allocate, has_room, spare


class JobKind(NamedTuple):
    """Jobs that are taken to be alike."""

    run: str = ""
    generation: str = ""
    stage: str = ""


@dataclass(frozen=True, eq=False)
class Candidate:
    """A job that asks for room here."""

    request: Resources  # settled
    priority: float  # the lower, the more urgent
    kind: JobKind = field(default_factory=JobKind)
    alone: bool = False  # it shares no card
    owner: str = ""
    run: str = ""  # the name of its directory
    job: str = ""
    group_since: float | None = None  # of a group across hosts: when it first asked for them
    timeout_s: float | None = None


@dataclass(frozen=True)
class Situation:
    host: Host  # with its cards and bookings as they are now
    held: Candidate | None = None
    is_judging: bool = False  # a message was taken, and nothing is decided about it yet
    runs: Mapping[str, OpenRun] = field(default_factory=dict)
    unable: Collection[JobKind] = ()  # what this worker has lately found that it cannot run


class Decision(Enum):
    """What becomes of a job that does not start now."""

    HOLD = auto()  # in place of the one that is held, if there is one
    BACK = auto()  # to the front of the queue
    LATER = auto()  # back after a delay, so that this worker does not pop it again at once
    UNABLE = auto()  # as LATER, and no job of its kind could run here


def priority_of(name: str, *, is_joining: bool = False) -> float:
    """A part in a group that another worker leads goes before its equals, since other hosts stand idle for it."""
    return PRIORITIES[name] - (0.5 if is_joining else 0)


def takes_messages(now: Situation) -> bool:
    """One at a time, and only with room for some job: a message that lies here is hidden from the other workers."""
    if now.host.stopping or now.is_judging:
        return False
    queues = (*now.host.queues, *now.host.routes)
    runs = {id: run for id, run in now.runs.items() if route(run.queue, run.hosts) in queues and run.may_start_jobs}
    kinds = (JobKind(id, run.generation, stage) for id, run in runs.items() for stage in run.stages)
    if runs and all(kind in now.unable for kind in kinds):
        return False
    free = spare(now.host, now.held.request) if now.held else now.host
    return has_room(free, cardless_work=any(run.cardless for run in runs.values()))


def decide(now: Situation, job: Candidate, fitted: Resources) -> Booking | Decision:
    """What to book for a job, or else what to do with it. `fitted` is its request as packing has sized it."""
    if now.host.stopping:
        return Decision.BACK
    if obstacle(now.host, job.request):
        return Decision.UNABLE
    if now.held and now.held is not job and job.priority >= now.held.priority:
        return allocate(spare(now.host, now.held.request), fitted) or Decision.LATER
    return allocate(now.host, fitted) or Decision.HOLD


def holding(host: Host, booking: Booking, nodes: int) -> Holding:
    """What counts towards its owner's share. Each of a group's hosts is taken to book the same."""
    if not booking.cards:
        return Holding(slots=nodes * booking.cores * host.slots / host.cores)
    parts = (booking.share or booking.memory / card.memory for card in host.cards if card.uuid in booking.cards)
    return Holding(cards=nodes * sum(parts))


def more_urgent_lists(host: Host, job: Candidate) -> list[str]:
    """A held job goes back when one of these has a message."""
    queues = (*host.queues, *host.routes)
    return [list_name(queue, level) for queue in queues for level in PRIORITIES.values() if level < job.priority]


def ready_for(job: Candidate, others: Iterable[Host]) -> set[str]:
    """The workers that could start a held job now. It goes back when they are enough, and do not refuse its run."""
    return {host.id for host in others if host.taking and not host.stopping and allocate(host, job.request)}
