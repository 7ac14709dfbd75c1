"""Watching what jobs use of their cards, and deciding from that how many share one under `per_gpu: auto`.

NVML is asked about whole cards and never about processes, as its pids are not ours in a container. So a figure is taken
only while all jobs on a card are of one kind, and how busy a job keeps a card only while it is alone there.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from broker.hosts import Booking, Host, obstacle, suitable_cards
from broker.records import OpenRun
from labq.model.outcome import GpuUse, Notice
from labq.model.packing import MOST, booked_memory, room_for
from labq.model.spec import AUTO, Resources
from workers import machine
from workers.crowds import Crowds
from workers.gpus import Gpus, Load
from workers.policy import Candidate, JobKind

logger = logging.getLogger("labq.worker")

SAMPLE_S = 0.2  # about NVML's own period
STEADY_S = 30.0  # a long job counts as measured once its memory has not grown for this long
_WORKING_SAMPLES = 5  # in which a job alone computes without growing, before others may join it early
_EARLY_SHARE = 0.4  # of the card's and the host's memory that an early crowd uses, so that its jobs may treble
_LINGER_S = 0.5  # a dead job's memory shows for a moment
_PROCESSES_S = 2.0  # between looks at the processes of a kind that is measured already
_TOUCHED_BYTES = 64 << 20  # with less, and no kernel running, a job has not begun to use its card
_GROWTH = 1.02  # a smaller rise in a job's memory is not taken for growth
_STIRRED_BYTES = 16 << 20  # less than any CUDA context, and more than an idle desktop's flicker
_IDLE_SAMPLES = 15  # a shorter job is not remarked on: it wastes little, and may use its card between two samples
_HOST_MEMORY_SHARE = 0.8  # of what was free before the jobs came, that they may fill
_CORES_LEEWAY = 0.25  # in jobs on a card, so that cores for 3.9 of them are not rounded down to 3
_UNUSED = Notice(
    "card_unused",
    "It booked a GPU and never used it. If it should have, `labq doctor CONFIG` checks that its torch fits the driver. "
    "If it needs none, set `resources: {gpus: 0}`.",
)


@dataclass
class Usage:
    """What one job was seen to use, or the most that any of several did."""

    capacity: int  # bytes of its smallest card
    side_by_side: float  # such jobs that the host runs with one on each card
    memory: int = 0  # on a card
    host_memory: int = 0
    cores: float = 0.0  # 0 until known
    busy_sum: float = 0.0
    busy_samples: int = 0

    @property
    def busy(self) -> float:
        return self.busy_sum / max(1, self.busy_samples)

    def join(self, other: Usage | None) -> Usage:
        if not other:
            return replace(self)  # a copy, since a running job's goes on changing
        return Usage(
            min(self.capacity, other.capacity),
            self.side_by_side,
            max(self.memory, other.memory),
            max(self.host_memory, other.host_memory),
            max(self.cores, other.cores),
            self.busy_sum + other.busy_sum,
            self.busy_samples + other.busy_samples,
        )


@dataclass(eq=False)
class WatchedJob:
    """One job's stay on its cards."""

    kind: JobKind
    booking: Booking
    usage: Usage
    is_auto: bool
    is_alone: bool  # by order, since an earlier attempt was crowded
    pids: Callable[[], Iterable[int]] = lambda: ()  # of its runners, once it has started
    crowd: int = 1  # the most jobs that one of its cards has held
    grew_at: float | None = None  # None until it has touched a card
    is_steady: bool = False  # it has once gone STEADY_S without growing
    working_samples: int = 0  # since it last grew, or until there were enough
    came_at: float = 0.0
    crowd_sum: int = 0  # over its samples, of the jobs on its fullest card
    had_other_kinds: bool = False  # of jobs, on its fullest card
    first_cpu: tuple[float, float] | None = None  # the clock, and its CPU seconds then
    left_at: float | None = None
    samples: int = 0
    may_have_used: bool = False  # one of its cards stirred, by whomever, or did not say

    @property
    def is_working(self) -> bool:
        return self.working_samples >= _WORKING_SAMPLES

    def notices(self) -> list[Notice]:
        return [_UNUSED] if self.samples >= _IDLE_SAMPLES and not self.may_have_used else []

    def use(self) -> GpuUse:
        busy = round(self.usage.busy, 2) if self.usage.busy_samples else None
        return GpuUse(self.usage.memory, self.usage.capacity, self.crowd, busy)


@dataclass
class _Profile:
    """What was learnt of one kind of job, and what was decided from it."""

    most: int = MOST  # on a card; lowered each time that one runs out of memory
    proven: Usage | None = None  # by the jobs that have succeeded
    # The peak is trusted once a whole crowd has succeeded, since one job's growth hardly shows in its crowd's mean.
    successes_to_trust: int = 1
    per_gpu: int = 1
    memory: int = 0  # that each job books
    looked_at: float = 0.0  # when the processes of one of its jobs were last measured
    timeout_s: float | None = None
    crowds: Crowds = field(default_factory=Crowds)


class Packer:
    """`on_change` is called, with no lock held, when a kind's jobs have come to book more or less."""

    def __init__(self, gpus: Gpus, cores: int, on_change: Callable[[], None]) -> None:
        self._gpus = gpus
        self._cores = cores
        self._on_change = on_change
        self._lock = threading.Lock()
        self._watched: dict[int, WatchedJob] = {}  # by the identity of their booking
        self._leaving: list[WatchedJob] = []
        self._profiles: dict[JobKind, _Profile] = {}
        self._used_before: dict[str, int] = {}  # by card: the bytes in use before our jobs came
        self._has_exclusive_card = any((load := gpus.load(card.uuid)) and load.is_exclusive for card in gpus.cards)
        self._free_host_memory = 0
        self._occupied = threading.Event()

    # Deciding

    def fitted(self, host: Host, candidate: Candidate) -> Resources:
        """The request with AUTO made a number: 1 until a job of its kind has been measured."""
        request, profile = candidate.request, self._profiles.get(candidate.kind)
        if request.per_gpu != AUTO:
            return request
        if profile and profile.per_gpu > 1 and not candidate.alone:
            packed = replace(request, per_gpu=profile.per_gpu, gpu_memory=max(profile.memory, request.gpu_memory or 0))
            # What was measured on a large card must not keep a job waiting for ever where only smaller ones are free.
            if not obstacle(host, packed):
                return packed
        return replace(request, per_gpu=1)

    def current(self, booking: Booking) -> Booking:
        """What a running job's booking has become with all that was learnt since."""
        job = self._watched.get(id(booking))
        profile = self._profiles.get(job.kind) if job and job.is_auto and not job.is_alone else None
        if not profile:
            return booking
        return replace(booking, share=1 / profile.per_gpu, memory=max(booking.memory, profile.memory))

    def limit(self, kind: JobKind, most: int) -> None:
        """Pack less, since a job of this kind ran out of memory, here or on another worker."""
        with self._lock:
            profile = self._profiles.setdefault(kind, _Profile())
            profile.most = min(profile.most, most)
            changed = self._decide(kind, profile)
        if changed:
            self._on_change()

    def follow(self, runs: Mapping[str, OpenRun]) -> None:
        """Take in a heartbeat's list of open runs."""
        with self._lock:
            staying = {job.kind for job in self._watched.values()}
            self._profiles = {
                kind: each for kind, each in self._profiles.items() if kind.run in runs or kind in staying
            }
        for id, run in runs.items() if self._gpus.cards else ():
            for stage, most in run.crowded.items():
                self.limit(JobKind(id, run.generation, stage), most)

    # Jobs

    def admit(self, host: Host, booking: Booking, candidate: Candidate) -> Booking:
        """Begin to watch a job's cards. Returns the booking that it is to run with."""
        if not booking.cards:
            return booking
        kind, request, alone = candidate.kind, candidate.request, candidate.alone
        is_auto = request.per_gpu == AUTO
        if is_auto and not request.cpus:  # so that a job's result does not depend on how many were beside it
            booking = replace(booking, threads=max(1, host.cores // (len(host.cards) * MOST)))
        cards = [card for card in host.cards if card.uuid in booking.cards]
        side_by_side = len(suitable_cards(host, request)) / len(cards)
        capacity = min(card.memory - card.taken for card in cards)
        with self._lock:
            for card in cards:
                if not self._on_card(card.uuid):
                    self._used_before[card.uuid] = card.taken
            usage = Usage(capacity, side_by_side)
            self._watched[id(booking)] = WatchedJob(kind, booking, usage, is_auto, alone, came_at=time.monotonic())
            for card in cards:
                here = [job for job in self._on_card(card.uuid) if job.left_at is None]
                for job in here:
                    job.crowd = max(job.crowd, len(here))
            if is_auto:
                self._profiles.setdefault(kind, _Profile()).timeout_s = candidate.timeout_s
                if len(self._watched) == 1 or not self._free_host_memory:
                    self._free_host_memory = machine.free_memory()
            self._occupied.set()
        return booking

    def watched(self, booking: Booking) -> WatchedJob | None:
        return self._watched.get(id(booking))

    def dismiss(self, booking: Booking, *, succeeded: bool) -> None:
        """What a failed job used is forgotten: it may have been one that fits on no card."""
        with self._lock:
            if not (job := self._watched.pop(id(booking), None)):
                return
            job.left_at = time.monotonic()
            self._leaving = [*self._lingering(), job]
            if job.is_auto and (profile := self._profiles.get(job.kind)):
                if succeeded:
                    left = profile.successes_to_trust if profile.proven else job.crowd
                    profile.successes_to_trust = 0 if job.is_steady else max(0, left - 1)
                    profile.proven = job.usage.join(profile.proven)
                    if job.samples and not job.had_other_kinds:
                        profile.crowds.note(profile.per_gpu, job.crowd_sum / job.samples, job.left_at - job.came_at)
                self._decide(job.kind, profile)

    # Measuring

    def is_computing(self, booking: Booking) -> bool:
        """Whether a kernel has just run on one of these cards, whoever's it was."""
        return any((load := self._gpus.load(uuid)) and load.busy for uuid in booking.cards)

    def keep_sampling(self) -> None:
        while self._occupied.wait():
            time.sleep(SAMPLE_S)
            try:
                self.sample()
            except Exception:
                logger.exception("could not sample the cards")

    def sample(self) -> None:
        with self._lock:
            jobs = list(self._watched.values())
            if not jobs:
                self._occupied.clear()
        loads = {uuid: self._gpus.load(uuid) for uuid in {uuid for each in jobs for uuid in each.booking.cards}}
        with self._lock:
            for uuid, load in loads.items():
                if load:
                    self._attribute(uuid, load, jobs)
            on_cards = {uuid: [job for job in jobs if uuid in job.booking.cards] for uuid in loads}
            for job in jobs:
                crowd = max((on_cards[uuid] for uuid in job.booking.cards), key=len)
                job.crowd_sum += len(crowd)
                job.had_other_kinds |= any(other.kind != job.kind for other in crowd)
                job.samples += 1
                job.may_have_used |= not all(self._is_still(uuid, loads[uuid]) for uuid in job.booking.cards)
        self._look_at_processes(jobs)
        with self._lock:
            for job in self._watched.values():
                job.is_steady |= job.grew_at is not None and time.monotonic() - job.grew_at >= STEADY_S
            changes = [self._decide(kind, profile) for kind, profile in self._profiles.items()]
        if any(changes):
            self._on_change()

    def _is_still(self, uuid: str, load: Load | None) -> bool:
        """Whether a card is as it was before our jobs came. A desktop keeps it a little busy all the time."""
        before = self._used_before.get(uuid, 0)
        if not load or not load.is_whole or abs(load.memory - before) >= _STIRRED_BYTES:
            return False
        return not load.busy or before >= _STIRRED_BYTES

    def _attribute(self, uuid: str, load: Load, seen: list[WatchedJob]) -> None:
        """Divide a card's load evenly among its jobs. Only those in `seen` were there before it was read."""
        self._has_exclusive_card |= load.is_exclusive
        here = self._on_card(uuid)
        used = load.memory - self._used_before.get(uuid, 0)
        if len({job.kind for job in here}) != 1 or (used < _TOUCHED_BYTES and not load.busy):
            return  # of a mixed crowd nothing is known, and a job that is still importing says nothing of its work
        for job in here:
            if job.left_at is None and job in seen:
                usage = job.usage
                if job.grew_at is None or used // len(here) > usage.memory * _GROWTH:
                    job.grew_at = time.monotonic()
                    if not job.is_working:  # it is still setting up, and that would make it look idle
                        job.working_samples, usage.busy_sum, usage.busy_samples = 0, 0.0, 0
                usage.memory = max(usage.memory, used // len(here))
                if len(here) == 1 and load.busy is not None:
                    usage.busy_sum += load.busy
                    usage.busy_samples += 1
                    job.working_samples += load.busy > 0

    def _look_at_processes(self, jobs: list[WatchedJob]) -> None:
        """At the oldest job of each kind only, since finding a process's children reads the whole process table."""
        for kind, job in {each.kind: each for each in reversed(jobs) if each.is_auto}.items():
            profile, now = self._profiles.get(kind), time.monotonic()
            if not profile or (profile.per_gpu > 1 and now - profile.looked_at < _PROCESSES_S):
                continue
            profile.looked_at = now
            cpu_s, memory = machine.used_by(job.pids())
            job.usage.host_memory = max(job.usage.host_memory, memory)
            if not job.first_cpu or job.grew_at is None:
                job.first_cpu = (now, cpu_s)
            elif cpu_s >= job.first_cpu[1] and memory:
                job.usage.cores = max(0.01, (cpu_s - job.first_cpu[1]) / (now - job.first_cpu[0]))

    def _decide(self, kind: JobKind, profile: _Profile) -> bool:
        """Returns whether the decision is a new one."""
        running, usage = [job for job in self._watched.values() if job.kind == kind], profile.proven
        for job in running:
            if job.is_steady or job.is_working:
                usage = job.usage.join(usage)
        is_trusted = not profile.successes_to_trust or any(job.is_steady for job in running)
        share = 1.0 if is_trusted else _EARLY_SHARE
        before, per_gpu, peak = (profile.per_gpu, profile.memory), 1, 0
        if usage and not self._has_exclusive_card:
            peak = max([usage.memory, *(job.usage.memory for job in running)])
            host_memory = share * self._free_host_memory * _HOST_MEMORY_SHARE
            by_cores = self._cores / usage.side_by_side / (usage.cores or 1) + _CORES_LEEWAY
            by_memory = host_memory / usage.side_by_side / (usage.host_memory or 1)
            by_card = room_for(peak, share * usage.capacity, usage.busy, profile.crowds.raised_to)
            by_timeout = profile.crowds.most_within(profile.timeout_s, usage.busy)
            per_gpu = max(1, int(min(profile.most, by_card, by_cores, by_memory, by_timeout)))
        profile.per_gpu, profile.memory = per_gpu, booked_memory(peak) if per_gpu > 1 else 0
        return (profile.per_gpu, profile.memory) != before

    def _on_card(self, uuid: str) -> list[WatchedJob]:
        return [job for job in (*self._watched.values(), *self._lingering()) if uuid in job.booking.cards]

    def _lingering(self) -> list[WatchedJob]:
        return [job for job in self._leaving if time.monotonic() - (job.left_at or 0) < _LINGER_S]
