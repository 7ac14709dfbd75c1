"""Whether a worker takes a message, and whether its job starts, is held or goes back."""

import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from broker.hosts import Host
from broker.records import OpenRun
from labq.model.spec import Resources
from labq.model.states import Phase
from tests.waiting import wait_until
from workers import admission as module
from workers.admission import DELAY_S, Admission, Declined
from workers.gpus import Gpus
from workers.policy import Candidate, JobKind
from workers.turns import view

HIGH, NORMAL = 0, 1


class Desk:
    """An admission with three cards and four cores, and threads for the jobs that it may hold."""

    def __init__(self, pool):
        self.admission = Admission(Host("id", "ada", ["gpu"], cores=4, slots=4), Gpus(), lambda: None)
        self._pool = pool
        self._deliveries = itertools.count()

    def book(self, priority=NORMAL, keep_holding=lambda: True, **request):
        return self.admission.book(next(self._deliveries), Candidate(Resources(**request), priority), keep_holding)

    def hold(self, priority=NORMAL, **request):
        asked = threading.Event()
        future = self._pool.submit(self.book, priority, lambda: asked.set() or True, **request)
        wait_until(asked.is_set, "the job to be held")
        return future

    def refresh(self, cardless_work=False):
        self.admission.refresh(["gpu"], {"r": OpenRun("gpu", ["main"], Phase.LIVE, "g", cardless_work)})


@pytest.fixture
def desk(machine, monkeypatch):
    monkeypatch.setattr(module, "_HOLD_CHECK_S", 0.02)
    with ThreadPoolExecutor(8) as pool:
        desk = Desk(pool)
        yield desk
        desk.admission.close()


def delay_of(call):
    with pytest.raises(Declined) as declined:
        call()
    return declined.value.delay_s


def test_a_worker_takes_a_message_only_while_it_has_room(desk):
    desk.book(gpus=2)
    assert desk.admission.is_open
    last = desk.book(gpus=1)
    assert not desk.admission.is_open
    desk.admission.release(last)
    assert desk.admission.is_open


def test_the_turns_that_a_worker_reports_agree_with_its_bookings(desk):
    def held():
        return [card.uuid for person in desk.admission.host().turns.people for card in person.holds]

    booking = desk.book(gpus=2)
    assert held() == list(booking.cards)
    desk.admission.release(booking)
    assert held() == []


def test_no_second_message_is_taken_before_the_first_is_judged(desk):
    desk.admission.expect(7)
    assert not desk.admission.is_open
    desk.admission.decided(7)
    assert desk.admission.is_open


def test_a_stranger_who_came_since_the_last_heartbeat_is_seen(desk, machine):
    machine.add_process(0)
    assert desk.book(gpus=2).cards == machine.uuids[1:]
    assert not desk.admission.is_open
    machine.clear(0)
    desk.refresh()
    assert desk.admission.is_open


def test_a_job_that_just_ended_is_not_taken_for_a_stranger(desk, machine, monkeypatch):
    booking = desk.book(gpus=1)
    machine.add_process(0, pid=2**22 + 1)
    desk.admission.release(booking)
    desk.refresh()
    assert not desk.admission.host().cards[0].unusable
    monkeypatch.setattr(view, "_LINGER_S", 0.0)
    desk.refresh()
    assert desk.admission.host().cards[0].unusable


def test_a_job_that_cannot_run_here_goes_back_after_a_delay(desk, machine):
    assert delay_of(lambda: desk.book(gpus=4)) == DELAY_S
    machine.add_process(1)
    assert delay_of(lambda: desk.book(gpus=3)) == DELAY_S
    assert desk.admission.host().taking


def test_a_worker_takes_messages_as_soon_as_it_is_ready_for_a_run_that_it_had_left(desk):
    desk.admission.cannot_run(JobKind("r", "g", "main"))
    desk.refresh()
    desk.admission.can_run_again("other")
    assert not desk.admission.is_open
    desk.admission.can_run_again("r")
    assert desk.admission.is_open


def test_a_large_job_is_held_and_small_ones_do_not_take_its_cards(desk, machine):
    small = desk.book(gpus=1)
    large = desk.hold(gpus=3)
    assert not desk.admission.is_open and not desk.admission.host().taking
    assert delay_of(lambda: desk.book(gpus=1)) == DELAY_S
    desk.admission.release(small)
    assert large.result(30).cards == machine.uuids
    assert desk.admission.host().taking


def test_a_worker_whose_slots_are_merely_all_full_is_not_making_room(desk):
    first, *_ = [desk.book(gpus=0) for _ in range(4)]
    assert desk.admission.is_open  # for a job that wants a card, so it may well pop one more that does not
    desk.hold(gpus=0, cpus=2)
    assert not desk.admission.host().is_making_room
    desk.admission.release(first)
    assert desk.admission.host().is_making_room


def test_a_worker_that_keeps_cards_for_a_job_is_making_room_however_full_its_slots_are(desk):
    for gpus in (1, 0, 0, 0, 0):
        desk.book(gpus=gpus)
    desk.hold(gpus=3)
    assert desk.admission.host().is_making_room


@pytest.mark.parametrize(("cpus", "passes"), [(None, True), (2, True), (4, False)])
def test_a_job_without_a_card_passes_one_that_waits_for_cards_alone(desk, cpus, passes):
    desk.book(gpus=1)
    desk.hold(gpus=3, cpus=cpus)
    desk.refresh(cardless_work=True)
    assert desk.admission.is_open == passes
    if passes:
        assert desk.book(gpus=0).cores == 1
    else:
        assert delay_of(lambda: desk.book(gpus=0)) == DELAY_S


def test_more_urgent_work_takes_the_held_jobs_place(desk):
    small = desk.book(gpus=1)
    held = desk.hold(gpus=3)
    urgent = desk.hold(HIGH, gpus=3)
    assert isinstance(held.exception(30), Declined)
    desk.admission.release(small)
    assert len(urgent.result(30).cards) == 3


def test_a_held_job_is_given_up_when_the_worker_says_so(desk):
    desk.book(gpus=1)
    assert delay_of(lambda: desk.book(gpus=3, keep_holding=lambda: False)) == 0
    assert desk.admission.is_open


def test_a_held_job_is_given_up_when_a_stranger_takes_a_card_that_it_needs(desk, machine):
    desk.book(gpus=1)
    held = desk.hold(gpus=3)
    machine.add_process(2)
    assert isinstance(held.exception(30), Declined)
    assert desk.admission.is_open


def test_a_stopping_worker_gives_back_its_held_job_and_starts_no_other(desk):
    desk.book(gpus=1)
    held = desk.hold(gpus=3)
    desk.admission.close()
    assert isinstance(held.exception(30), Declined)
    assert delay_of(lambda: desk.book(gpus=1)) == 0
    assert not desk.admission.is_open and desk.admission.host().stopping


def test_racing_jobs_never_hold_one_card(desk, machine):
    locks = {uuid: threading.Lock() for uuid in machine.uuids}

    def run_jobs(seed):
        rng, done = random.Random(seed), 0
        while done < 10:
            try:
                booking = desk.book(rng.choice([HIGH, NORMAL]), gpus=rng.randint(1, 3))
            except Declined:
                time.sleep(0.002)
                continue
            assert all(locks[uuid].acquire(blocking=False) for uuid in booking.cards)
            time.sleep(0.001)
            for uuid in booking.cards:
                locks[uuid].release()
            desk.admission.release(booking)
            done += 1

    for racer in [desk._pool.submit(run_jobs, seed) for seed in range(6)]:
        racer.result(60)
    assert desk.admission.host().bookings == [] and desk.admission.is_open
