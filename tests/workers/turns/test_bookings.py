"""A worker's admission among colleagues, and the locks that its jobs inherit."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from broker import settings
from broker.hosts import Host
from broker.meeting.locks import Folder
from broker.meeting.survey import look_at
from broker.records import OpenRun
from labq.model.spec import Resources
from labq.model.states import Phase
from tests.lab import is_alive
from tests.waiting import wait_until
from workers import policy
from workers.admission import Admission, Declined
from workers.gpus import Gpus
from workers.policy import Candidate
from workers.turns.interactive import borrow

HIGH, NORMAL = 0, 1
OUTLIVE = """
    import os, time
    if not os.fork():
        print("child", os.getpid(), flush=True)
    time.sleep(600)
"""


class Colleague:
    def __init__(self, name, pool):
        self.admission = Admission(Host(name, "host", ["gpu"], cores=4, slots=4), Gpus(), lambda: None)
        self.release, self._name, self._pool = self.admission.release, name, pool
        self.thread = threading.Thread(target=self.admission.keep_taking_turns, daemon=True)
        self.thread.start()

    def ask(self, priority=NORMAL, **request):
        job = Candidate(Resources(**{"gpus": 1} | request), priority, run="run", job="job")
        return self._pool.submit(self.admission.book, id(job), job, lambda: True)

    def book(self, **request):
        return self.ask(**request).result(30)

    def wait(self, **request):
        future = self.ask(**request)
        wait_until(lambda: self.is_waiting, f"{self._name} to wait")
        return future

    @property
    def is_waiting(self):
        return any(it.waits for it in look_at(settings.locks()).people if it.name.startswith(self._name))


@pytest.fixture
def join(machine, monkeypatch):
    joined = []

    def join(name):
        monkeypatch.setenv("LABQ_USER", name)
        joined.append(Colleague(name, pool))
        return joined[-1]

    with ThreadPoolExecutor(8) as pool:
        yield join
        for each in joined:
            each.admission.close()
            for booking in list(each.admission._bookings):
                each.release(booking)
            each.thread.join(30)
            assert not each.thread.is_alive()


def test_two_people_book_different_cards_before_either_touches_one(join):
    ada, bob = join("ada"), join("bob")
    assert ada.book().cards != bob.book().cards


def test_priority_does_not_pass_a_colleague(join):
    ada, bob = join("ada"), join("bob")
    first, _ = ada.book(), ada.book()
    bob.book()
    third = join("cy").wait()
    urgent = ada.wait(priority=HIGH)
    ada.release(first)
    assert third.result(30).cards == first.cards and not urgent.done()


def test_a_colleagues_job_is_waited_for_and_not_taken_for_a_stranger(join, machine):
    booking = (ada := join("ada")).book(gpus=3)
    machine.add_process(0)
    waiting = join("bob").wait(gpu_ids=["0"])
    machine.clear(0)
    ada.release(booking)
    assert waiting.result(30).cards == machine.uuids[:1]


def test_on_a_host_with_one_card_a_shared_one_is_drained_for_a_colleague(join, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    ada, bob = join("ada"), join("bob")
    packed = [ada.book(per_gpu=3) for _ in range(2)]
    his = bob.wait()
    hers = ada.ask(per_gpu=3)
    wait_until(lambda: not ada.admission.host().taking, "her third job to be held")
    ada.release(packed[0])
    assert not his.done() and not hers.done()
    ada.release(packed[1])
    booking = his.result(30)
    assert not hers.done()
    bob.release(booking)
    assert hers.result(30).cards == booking.cards


def test_jobs_that_pass_a_waiting_one_leave_it_its_place(join):
    ada, bob = join("ada"), join("bob")
    ada.book(gpus=2)
    bob.wait(gpus=2, gpu_ids=["0", "1"])
    asked = bob.admission.seat._want
    bob.admission.refresh(["gpu"], {"r": OpenRun("gpu", ["main"], Phase.LIVE, "g", True)})
    assert bob.admission.is_open and not bob.book(gpus=0).cards
    assert bob.book().indexes == [2]
    assert bob.admission.seat._want.since == asked.since


def test_a_worker_with_a_waiting_job_takes_no_message_for_a_colleagues_card(join):
    join("ada").book(gpus=3)
    (bob := join("bob")).wait(gpu_ids=["0"])
    wait_until(lambda: not bob.admission.is_open, "his worker to close")  # its note goes out a moment earlier


def test_a_job_does_not_move_to_a_host_whose_cards_a_colleague_has(join):
    ada, bob, job = join("ada"), join("bob"), Candidate(Resources(gpus=1), NORMAL)
    booking = ada.book(gpus=3)
    wait_until(lambda: not policy.ready_for(job, [bob.admission.host()]), "the cards to be seen as booked")
    ada.release(booking)
    wait_until(lambda: policy.ready_for(job, [bob.admission.host()]), "the cards to be seen as free")


def test_a_stopping_worker_gives_up_its_turn_and_keeps_its_card(join):
    ada, bob = join("ada"), join("bob")
    ada.book(gpus=2)
    booking, waiting = bob.book(), bob.wait()
    bob.admission.close()
    assert isinstance(waiting.exception(30), Declined) and not bob.is_waiting
    hers = ada.wait()
    bob.release(booking)
    assert hers.result(30).cards == booking.cards


def test_a_terminal_gets_the_next_card_and_gives_it_back(join):
    ada, told = join("ada"), []
    booking, _ = ada.book(), ada.book(gpus=2)
    queued = join("bob").wait()

    def on_wait(why):
        told.append(why)
        ada.release(booking)

    with borrow(1, "a shell", on_wait) as loan:
        assert [card.uuid for card in loan.cards] == booking.cards and not queued.done()
    assert "GPU 0 is booked by ada" in told[0]
    assert queued.result(30).cards == booking.cards


@pytest.mark.parametrize("start", ["cold", "forked runner", "warm"])
def test_a_card_is_booked_for_as_long_as_a_process_of_its_job_lives(bench, start):
    if start != "cold":
        bench.run_key, bench.is_taught = str(bench.root), start == "warm"
    with closing(Folder(settings.locks())) as folder:
        runner = bench.start(OUTLIVE, card_locks=[lock := folder.claim(["GPU-a"], 7)])
        bench.wait_for("\n")
        os.close(lock)  # as the worker's death would
        child = psutil.Process(int(bench.log.split()[1]))
        top = child.ppid()
        os.kill(runner.pid, signal.SIGKILL)
        wait_until(lambda: not is_alive(top), "the top process to follow its runner")
        assert folder.holders("GPU-a") == {7}
        child.kill()
        wait_until(lambda: not folder.holders("GPU-a"), "the card to come free", 10)
        assert len(bench.parents()) == (start != "cold")
        assert runner.wait().start == ("warm" if start == "warm" else "cold")
