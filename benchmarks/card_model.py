"""A model of one card and its host, on a clock of its own, that drives the worker's real packing.

A step of a job is time on the host and then time on the card, for which jobs queue. Mean value analysis gives each
crowd's speed. `CNN` and the set-up are fitted to `MEASURED`, from one H200 with 16 cores and no labq. What NVML showed
there was not recorded, so `shown_busy` is free to choose. The other jobs are made up.
"""

from __future__ import annotations

import random
from dataclasses import dataclass, replace
from threading import Event
from types import SimpleNamespace
from unittest.mock import patch

from broker.hosts import Booking, Card, Host
from labq.model.packing import limit_after
from labq.model.spec import AUTO, Resources
from workers import packing
from workers.allocation import allocate
from workers.gpus import Load
from workers.policy import Candidate, JobKind

GIB = 1 << 30
CORES = 16
FIXED = (1, 2, 4, 8, 16)
_KIND = JobKind("run", "generation", "main")
_TICKS = 2  # between two samples
_SETUP_S = 1.3  # alone, for a CUDA context, the first step and the exit
_SETUP_DRAG = 0.15  # how much each other job that sets up adds to that
# Steps, jobs and jobs at a time, and the seconds for all.
MEASURED = {(5000, 1, 1): 21.4, (5000, 4, 4): 27.5, (5000, 8, 8): 36.6} | {
    (500, 16, crowd): seconds for crowd, seconds in zip(FIXED, (53.8, 28.9, 17.4, 11.7, 11.1), strict=True)
}


@dataclass(frozen=True)
class Training:
    work_s: float  # alone, after its set-up
    card_share: float  # of that time, in which no other job can use the card
    shown_busy: float  # by NVML, while it is alone
    cores: float = 1.0
    memory: int = 924 << 20
    late_growth: float = 1.0  # of its memory, in its last tenth
    switching: float = 0.0  # the share of the card's time that is lost once jobs take turns
    spread: float = 0.03  # of the logarithm of jobs' lengths

    def speed(self, crowd: int) -> float:
        """Of each of so many jobs, where 1 is that of a job alone."""
        on_card, queue, rate = self.card_share / (1 - self.switching * (crowd > 1)), 0.0, 1.0
        for count in range(1, crowd + 1):
            wait = on_card * (1 + queue)
            rate = count / (1 - self.card_share + wait)
            queue = rate * wait
        return min(rate, CORES / self.cores) / max(1, crowd)


CNN = Training(work_s=8.0, card_share=0.205, shown_busy=0.4)  # 2,000 steps, as jobs/cnn.py
SATURATING = Training(work_s=30, card_share=0.98, shown_busy=0.99, memory=4 * GIB, switching=0.1)
HOST_BOUND = Training(work_s=20, card_share=0.05, shown_busy=0.1, cores=4)


@dataclass(eq=False)
class _Job:
    work_s: float
    is_alone: bool = False
    booking: Booking | None = None
    age_s: float = 0.0  # as fast as a set-up goes
    done_s: float = 0.0
    cpu_s: float = 0.0


@dataclass
class Result:
    seconds: float = 0.0
    most: int = 0  # jobs on the card
    last: int = 0  # jobs on the card when the last one started
    out_of_memory: int = 0


class _Machine:
    """Stands for the clock, for NVML and for the process table."""

    def __init__(self, training: Training, capacity: int, dice: random.Random) -> None:
        self.training, self.dice, self.now = training, dice, 0.0
        self.cards, self.running = [Card("GPU-0", 0, "Model", capacity)], []

    def monotonic(self) -> float:
        return self.now

    def free_memory(self) -> int:
        return 128 * GIB

    def used_by(self, jobs):
        return sum(job.cpu_s for job in jobs), GIB

    def memory_of(self, job: _Job) -> int:
        growth = self.training.late_growth if job.done_s > 0.9 * job.work_s else 1
        return int(self.training.memory * min(1, job.age_s / _SETUP_S) * growth)

    def working(self) -> list[_Job]:
        return [job for job in self.running if job.age_s >= _SETUP_S]

    def load(self, _uuid: str) -> Load:
        busy = (1 - (1 - self.training.shown_busy) ** len(self.working())) * self.dice.gauss(1, 0.02)
        return Load(sum(map(self.memory_of, self.running)), min(1, round(busy, 2)), False)

    def advance(self, seconds: float) -> None:
        working = self.working()
        speed = self.training.speed(len(working))
        for job in working:
            job.done_s += seconds * speed
        drag = 1 + _SETUP_DRAG * max(0, len(self.running) - len(working) - 1)
        for job in self.running:  # one that waits for the card spins
            job.age_s += seconds / drag
            job.cpu_s += seconds * min(self.training.cores, CORES / len(self.running))
        self.now += seconds


def sweep(training: Training, jobs: int, per_gpu: int, *, capacity: int = 140 * GIB, seed: int = 0) -> Result:
    dice = random.Random(seed)
    waiting = [_Job(training.work_s * dice.lognormvariate(0, training.spread)) for _ in range(jobs)]
    machine, result, request = _Machine(training, capacity, dice), Result(), Resources(gpus=1, per_gpu=per_gpu)
    changed, bare = Event(), Host("id", "model", ["gpu"], cores=CORES, slots=CORES)
    packer = packing.Packer(machine, CORES, changed.set)
    changed.set()

    def start_what_fits():
        changed.clear()
        while waiting:
            host = replace(bare, cards=machine.cards, bookings=[packer.current(job.booking) for job in machine.running])
            candidate = Candidate(request, 0, _KIND, waiting[0].is_alone)
            if not (booking := allocate(host, packer.fitted(host, candidate))):
                return
            machine.running.append(job := waiting.pop(0))
            job.booking = packer.admit(host, booking, candidate)
            packer.watched(job.booking).pids = lambda job=job: [job]
            result.most, result.last = max(result.most, len(machine.running)), len(machine.running)

    def end(job, succeeded):
        machine.running.remove(job)
        packer.dismiss(job.booking, succeeded=succeeded)
        changed.set()

    with patch.multiple(packing, time=machine, machine=machine):
        while waiting or machine.running:
            for _ in range(_TICKS):
                if changed.is_set():
                    start_what_fits()
                machine.advance(packing.SAMPLE_S / _TICKS)
                for job in [job for job in machine.running if job.done_s >= job.work_s]:
                    end(job, True)
                while per_gpu == AUTO and sum(map(machine.memory_of, machine.running)) > capacity:
                    job = max(machine.running, key=machine.memory_of)
                    packer.limit(_KIND, limit_after(SimpleNamespace(gpu_use=packer.watched(job.booking).use())))
                    end(job, False)
                    waiting.insert(0, _Job(job.work_s, is_alone=True))
                    result.out_of_memory += 1
            if per_gpu == AUTO:
                packer.sample()
    return replace(result, seconds=machine.now)
