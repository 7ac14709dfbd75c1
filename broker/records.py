"""What goes into the ledger and what comes out of it, as Python values."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from pathlib import Path
from secrets import token_hex

from broker import settings
from labq.model.attempt import AttemptSpec, Origin, Secrets
from labq.model.paths import portable
from labq.model.spec import Job, Plan, Resources
from labq.model.states import Phase, State


@dataclass(frozen=True)
class Ticket:
    """One delivery of one attempt's message."""

    run: str
    job: str
    stage: str
    attempt: int
    token: str = field(default_factory=lambda: token_hex(4))
    alone: bool = False  # an earlier attempt was crowded


@dataclass(frozen=True)
class RunEntry:
    """A run as its producer entered it."""

    id: str
    owner: str
    dir: Path
    plan: Plan
    source_digest: str | None = None
    secrets: Secrets = field(default_factory=Secrets)
    generation: str = field(default_factory=lambda: token_hex(4))  # new each time that it is opened
    opened_by: str = field(default_factory=settings.person)  # who submitted it, or last resumed it

    @property
    def label(self) -> str:
        """For people. Runs of two projects may have the same one."""
        return f"{self.owner}-{self.dir.name}"

    @property
    def is_mine(self) -> bool:
        """Whether a consumer that this process's user started may serve it."""
        return not settings.broker_url() or self.opened_by in (settings.person(), f":{settings.user()}")

    @property
    def origin(self) -> Origin:
        plan, python = self.plan, portable(self.plan.python, self.plan.source)
        return Origin(
            self.id,
            str(self.dir),
            plan.source,
            python,
            plan.frozen,
            plan.former_sources,
            plan.own_workdir,
            plan.shared,
            self.source_digest,
            generation=self.generation,
        )

    def attempt(self, job: Job, number: int) -> AttemptSpec:
        plan = self.plan
        work = plan.work(job.with_paths(partial(portable, project=plan.source)))
        may_be_pruned = bool(plan.search and plan.search.prune)
        return AttemptSpec(
            self.origin,
            work,
            number,
            self.generation,
            plan.policy,
            self.secrets,
            plan.track,
            may_be_pruned,
            plan.python_on_path,
        )


@dataclass(frozen=True)
class RunProgress:
    """How far a run is."""

    phase: Phase
    generation: str
    counts: dict[State, int]
    done: bool  # every job is in a final state
    age_s: float
    held: bool  # by a consumer
    cancelled: str | None  # why
    cancelling: bool  # it is cancelled, and some jobs do not show it yet
    remarks: str  # what the consumer has to tell the producer
    bars: dict[str, str]  # workers that get no more of this run, and why
    growing: bool = False  # its search may ask for more points, so it is not done
    paused_by: str | None = None
    limit: int | None = None  # the most jobs that may run at once
    notes: dict[int, str] = field(default_factory=dict)  # numbered lines that its log still lacks

    @property
    def needs_worker(self) -> bool:
        return not self.done and not (self.paused_by and not self.counts[State.RUNNING])


@dataclass(frozen=True)
class Silence:
    """Of a running job's host by SSH. The hub's own absence is not counted."""

    host: str
    silent_s: float
    left_s: float  # until the job moves


@dataclass(frozen=True)
class Holding:
    """What an attempt has booked on all its hosts. Slots count only for a job without a card."""

    cards: float = 0.0
    slots: float = 0.0


@dataclass(frozen=True)
class Share:
    """What somebody holds on this broker, and has used lately."""

    name: str
    cards: float
    slots: float
    card_use_s: float  # card-seconds, of which each half-life has left half
    slot_use_s: float
    waiting: int  # jobs of runs that are not paused
    priorities: dict[str, int]  # how many open runs have each


@dataclass(frozen=True)
class OpenRun:
    """What every daemon hears, with each heartbeat, of a run that is not closed."""

    queue: str
    stages: list[str]
    phase: Phase
    generation: str
    cardless: bool = False  # some of its jobs take no card
    crowded: dict[str, int] = field(default_factory=dict)  # by stage: the most jobs that may share a card
    owner: str = ""
    is_paused: bool = False
    hosts: list[str] | None = None  # its `hosts` key

    @property
    def may_start_jobs(self) -> bool:
        return not (self.phase.is_over or self.is_paused)


class Order(str, Enum):
    """What a heartbeat tells a worker about one of its attempts."""

    GO = "go"
    CANCEL = "cancel"
    STOP = "stop"  # its run was paused, and the job will run again
    HALT = "halt"  # another host of its group has failed
    STALE = "stale"  # its lease ran out, so it no longer counts


@dataclass(frozen=True)
class JoinRequest:
    """What the leader of a group across hosts asks of another worker."""

    ticket: Ticket
    request: Resources


@dataclass(frozen=True)
class Tick:
    """The reply to a heartbeat."""

    orders: dict[str, Order]  # by the token of each attempt
    runs: dict[str, OpenRun]
    join_request: JoinRequest | None = None


class Replanned(Exception):
    """The run's plan, its bars or the members of a group changed since the caller read them."""
