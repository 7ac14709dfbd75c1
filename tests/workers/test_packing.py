"""`per_gpu: auto`: what is measured of a card, and how many jobs then share it."""

import os
import subprocess
import sys

import pytest

from broker.hosts import Host
from broker.records import OpenRun
from labq.model.outcome import CauseCode, GpuUse
from labq.model.spec import AUTO, Resources
from labq.model.states import Phase
from tests.nvml.machine import GIB
from tests.waiting import wait_until
from workers import machine as host_machine
from workers import packing, verdict
from workers.admission import Admission, Declined
from workers.gpus import Gpus
from workers.policy import Candidate, JobKind

SWEEP, OTHER = JobKind("r1", "g", "main"), JobKind("r2", "g", "main")


class Desk:
    """A worker's bookings on the first of the stand-in's cards, which has 16 GiB."""

    def __init__(self, machine, cores=64):
        self.machine = machine
        self.admission = Admission(Host("id", "ada", ["gpu"], cores=cores, slots=cores), Gpus(), lambda: None)
        self.packer = self.admission.packer

    def book(self, kind=SWEEP, alone=False, timeout_s=None, **request):
        request = Resources(**{"gpus": 1, "per_gpu": AUTO, "gpu_ids": ["0"], **request})
        try:
            return self.admission.book(0, Candidate(request, 0, kind, alone, timeout_s=timeout_s), lambda: False)
        except Declined:
            return None

    def fill(self, **request):
        return list(iter(lambda: self.book(**request), None))

    def sample(self, gib, busy):
        """Under a pid of the host, as a container sees it."""
        process = {"pid": 2**22 + 1, "memory": int(gib * GIB), "kind": "compute"}
        self.machine.set_card(0, busy=busy, processes=[process] if gib else [])
        self.packer.sample()

    def run_one(self, gib=1, busy=5, succeeded=True, **request):
        booking = self.book(**request)
        self.sample(gib, busy)
        self.machine.set_card(0, busy=0, processes=[])
        self.admission.release(booking, succeeded=succeeded)


@pytest.fixture
def desk(machine, monkeypatch):
    monkeypatch.setattr("workers.admission._HOLD_CHECK_S", 0)
    monkeypatch.setattr(packing, "_LINGER_S", 0)
    return Desk(machine)


def test_a_job_has_its_card_to_itself_until_one_is_measured(desk):
    assert len(desk.fill()) == 1


@pytest.mark.parametrize(
    ("gib", "busy", "expected"), [(4, 5, 3), (7, 5, 1), (1, 60, 13), (1, 90, 4), (1, 99, 1), (0.1, 1, 16)]
)
def test_as_many_share_a_card_as_fit_in_its_memory_and_find_it_idle(desk, gib, busy, expected):
    desk.run_one(gib, busy)
    assert len(desk.fill()) == expected


def test_the_hosts_cores_bound_the_packing_of_all_its_cards(desk):
    few = Desk(desk.machine, cores=6)
    few.run_one(gpu_ids=None)
    assert len(few.fill(gpu_ids=None)) == 6


def test_the_hosts_memory_bounds_the_packing(desk, monkeypatch):
    monkeypatch.setattr(host_machine, "free_memory", lambda: 350 << 20)
    hog = "import subprocess, sys; subprocess.run([sys.executable, '-c', 'held = b\"x\" * (100 << 20); input()'])"
    with subprocess.Popen([sys.executable, "-c", hog], stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as job:
        wait_until(lambda: host_machine.used_by([job.pid])[1] > 100 << 20, "the job's child to fill its memory")
        booking = desk.book()
        desk.packer.watched(booking).pids = lambda: [job.pid]
        desk.sample(1, 5)
    desk.admission.release(booking, succeeded=True)
    assert len(desk.fill()) == 2


def test_a_job_that_keeps_a_core_busy_counts_for_more_than_one_that_waits(desk, monkeypatch):
    clock = iter(range(0, 10_000, 1000))
    monkeypatch.setattr(host_machine, "used_by", lambda pids: (next(clock), 1))
    booking = desk.book()
    desk.sample(1, 5)
    desk.sample(1, 5)
    desk.admission.release(booking, succeeded=True)
    assert len(desk.fill()) == 1


def test_a_long_job_counts_as_measured_once_its_memory_is_steady_and_is_joined_by_others(desk, monkeypatch):
    desk.book()
    monkeypatch.setattr(packing, "STEADY_S", 0)
    desk.sample(0, 0)
    assert not desk.fill()  # it has not touched the card yet
    desk.sample(4, 5)
    assert len(desk.fill()) == 2


@pytest.mark.parametrize(
    ("samples", "joining"),
    [
        ([(1, 30)] * 5, 4),
        ([(1, 30)] * 4, 0),
        ([(1, 0)] * 9, 0),  # it has put its model on the card, and reads its data
        ([(gib, 30) for gib in (0.5, 0.6, 0.7, 0.8, 0.9, 1)], 0),
        ([(0.5, 0)] * 9 + [(1, 100)] * 5, 0),
        ([(3, 30)] * 5, 0),
    ],
)
def test_a_job_that_computes_for_a_second_without_growing_is_joined_by_as_many_as_could_treble(desk, samples, joining):
    desk.book()
    for gib, busy in samples:
        desk.sample(gib, busy)
    assert len(desk.fill()) == joining


def test_an_early_crowd_leaves_room_in_the_hosts_memory_too(desk, monkeypatch):
    monkeypatch.setattr(host_machine, "free_memory", lambda: 10 * GIB)
    monkeypatch.setattr(host_machine, "used_by", lambda pids: (0, GIB))
    desk.book()
    for _ in range(5):
        desk.sample(0.5, 30)
    assert len(desk.fill()) == 2


def test_the_whole_card_is_used_once_the_early_crowd_has_succeeded(desk):
    first = desk.book()
    for _ in range(5):
        desk.sample(2, 30)
    (second,) = desk.fill()
    desk.admission.release(first, succeeded=True)
    assert len(desk.fill()) == 1
    desk.admission.release(second, succeeded=True)
    assert len(desk.fill()) == 5


@pytest.mark.parametrize(("timeout_s", "expected"), [(1500, 2), (10_500, 5), (10**6, 13)])
def test_jobs_are_not_slowed_into_their_timeout(desk, timeout_s, expected):
    booking = desk.book(timeout_s=timeout_s)
    desk.packer.watched(booking).came_at -= 1000
    desk.sample(1, 50)
    desk.admission.release(booking, succeeded=True)
    assert len(desk.fill(timeout_s=timeout_s)) == expected


def test_the_time_before_a_job_touches_its_card_does_not_make_it_look_idle(desk):
    booking = desk.book()
    for gib, busy in [(0, 0)] * 9 + [(1, 90), (1, 70)]:
        desk.sample(gib, busy)
    assert desk.packer.watched(booking).use() == GpuUse(GIB, 16 * GIB, jobs=1, busy=0.8)


def test_jobs_that_grow_while_they_share_let_no_more_in(desk):
    desk.run_one(1, 5)
    desk.book(), desk.book()
    desk.sample(10, 10)
    assert not desk.fill()


def test_a_failed_job_teaches_nothing(desk):
    desk.run_one(15, 100, succeeded=False)
    desk.run_one(4, 5)
    assert len(desk.fill()) == 3


def test_a_desktops_memory_is_neither_the_jobs_nor_free(desk):
    desk.machine.set_card(0, unlisted=GIB // 2)
    booking = desk.book()
    desk.sample(2, 5)
    use = desk.packer.watched(booking).use()
    assert (use.memory, use.capacity) == (2 * GIB, 15.5 * GIB)


def test_two_runs_share_a_card_and_neither_is_charged_for_the_other(desk):
    desk.run_one(1, 5)
    desk.run_one(4, 5, kind=OTHER)
    small, _ = desk.book(), desk.book(OTHER)
    desk.sample(5, 10)
    assert desk.packer.watched(small).use().memory == 0
    assert len(desk.fill()) == 7  # a third of the card is the other run's


def test_a_job_that_was_crowded_waits_for_an_empty_card_and_keeps_it(desk):
    desk.run_one()
    other = desk.book()
    assert not desk.book(alone=True)
    desk.admission.release(other)
    assert desk.book(alone=True)
    assert not desk.fill()


def test_another_workers_crowded_job_lowers_the_packing_here(desk):
    desk.run_one()
    desk.packer.follow({"r1": OpenRun("gpu", ["main"], Phase.LIVE, "g", crowded={"main": 2})})
    assert len(desk.fill()) == 2


def test_a_card_that_admits_one_process_is_never_shared(desk):
    desk.machine.set_card(0, mode=3)
    desk.run_one()
    assert len(desk.fill()) == 1


def test_such_a_card_is_not_shared_on_the_strength_of_what_another_card_showed(desk):
    desk.machine.set_card(1, mode=3)
    started = Desk(desk.machine)
    started.run_one()
    assert len(started.fill(gpu_ids=["1"])) == 1


def test_a_card_that_does_not_say_how_busy_it_is_is_packed_by_memory(desk):
    desk.machine.set_card(0, faults={"nvmlDeviceGetUtilizationRates": "NOT_SUPPORTED"})
    desk.run_one(4, 100)
    assert len(desk.fill()) == 3


def test_a_packed_job_has_the_same_threads_as_the_first(desk):
    first = desk.book()
    desk.admission.release(first, succeeded=True)
    assert {booking.threads for booking in desk.fill()} == {first.threads}


def test_what_is_free_of_the_hosts_memory_is_some_of_it():
    assert 0 < host_machine.free_memory() <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize(
    "said",
    [
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.",
        "torch.AcceleratorError: CUDA error: out of memory",
        "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "jaxlib.xla_extension.XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes.",
    ],
)
def test_a_full_card_is_known_in_each_librarys_words(said):
    assert verdict._cause(1, said).code is CauseCode.OUT_OF_GPU_MEMORY


@pytest.mark.parametrize(
    ("gibs", "codes"), [([0] * 15, ["card_unused"]), ([0] * 5, []), ([0] * 7 + [0.3] + [0] * 15, [])]
)
def test_a_job_that_was_watched_long_enough_and_never_used_its_card_is_remarked_on(desk, gibs, codes):
    desk.machine.set_card(0, unlisted=GIB // 2)  # a desktop, which keeps the card a little busy
    booking = desk.book()
    for gib in gibs:
        desk.sample(gib, busy=3)
    assert [notice.code for notice in desk.packer.watched(booking).notices()] == codes
