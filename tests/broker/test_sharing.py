"""People share a broker's cards: the real ledger, with a simulated clock and one simulated host."""

import heapq
from collections import Counter
from itertools import count

import pytest

import broker.ledger
from broker.ledger import Ledger
from broker.meeting.notes import HALF_LIFE_S
from broker.records import Holding
from labq.model.attempt import Verdict
from labq.model.outcome import Outcome
from tests.broker.desk import CONSUMER, Desk, job, numbered


class Floor:
    """A host that does as a worker does: it pops while it has room, and holds a job that does not fit yet."""

    def __init__(self, ledger):
        self.ledger, self.desks, self.lengths = ledger, {}, {}
        self.free, self.now, self.held = 4, 0.0, None
        self.running, self.numbers = [], count()
        self.starts, self.card_s = [], Counter()
        self.pass_to(0)

    def submit(self, owner, jobs=200, seconds=60, gpus=1, **policy):
        desk = Desk(self.ledger, numbered(jobs), run=f"r{len(self.desks)}", owner=owner, gpus=gpus, **policy)
        self.desks[desk.run], self.lengths[desk.run] = desk, seconds
        return desk

    def pass_to(self, now):
        for *_, ticket in self.running:
            self.card_s[self.desks[ticket.run].owner] += (now - self.now) * self.size(ticket)
        self.now = now
        self.ledger.redis.set("time", now)

    def size(self, ticket):
        return self.desks[ticket.run].gpus or 1

    def fill(self):
        while self.held or (self.free and self.ledger.redis.llen("gpu:3")):
            ticket, self.held = self.held or self.desks["r0"].pop(), None
            desk, size = self.desks[ticket.run], self.size(ticket)
            holding = Holding(slots=1) if desk.gpus == 0 else Holding(cards=size)
            if size > self.free:
                if self.ledger.hold(ticket, desk.generation, []):
                    self.held = ticket
                    return
                self.ledger.give_back(ticket)
            elif self.ledger.claim(ticket, "w", desk.generation, Outcome(), holding=holding):
                number = next(self.numbers)
                heapq.heappush(self.running, (self.now + self.lengths[desk.run] + number % 7, number, ticket))
                self.free -= size
                self.starts.append(desk)

    def end_one(self):
        """As on a worker, the next job starts before this one is reported."""
        self.pass_to(self.running[0][0])
        ticket = heapq.heappop(self.running)[2]
        self.ledger.vacate(ticket)
        self.free += self.size(ticket)
        self.fill()
        self.desks[ticket.run].finish(ticket)
        self.fill()

    def work(self, ends):
        self.fill()
        for _ in range(ends):
            self.end_one()
        return {owner: used / self.card_s.total() for owner, used in self.card_s.items()}

    def holders(self):
        return {person.name: person.cards + person.slots for person in self.ledger.people()}


@pytest.fixture
def floor(ledger, monkeypatch):
    script = broker.ledger.script_text()
    assert script.count("call('TIME')") == 1
    monkeypatch.setattr(
        broker.ledger, "script_text", lambda: script.replace("call('TIME')", "{call('GET', 'time'), 0}")
    )
    simulated = Ledger(ledger.url, 1e9)
    with simulated.redis:
        yield Floor(simulated)


@pytest.mark.parametrize("gpus", [1, 0, None], ids=["cards", "slots", "unsaid"])
def test_one_run_beside_anothers_ten_gets_half_and_the_ten_take_turns(floor, gpus):
    ten = [floor.submit("ada", 20, gpus=gpus) for _ in range(10)]
    floor.submit("bob", 60, gpus=gpus)
    assert floor.work(56)["bob"] == pytest.approx(0.5, abs=0.02)
    assert floor.holders() == {"ada": 2, "bob": 2}
    assert set(floor.starts) >= set(ten)


@pytest.mark.parametrize(
    "people",
    [
        pytest.param([(600, 1), (30, 1)], id="long and short jobs"),
        pytest.param([(60, 4), (60, 1)], id="four cards and one"),
        pytest.param([(20, 4), (200, 1)], id="four cards briefly and one for long"),
        pytest.param([(200, 4), (60, 1)], id="four cards for long and one briefly"),
        pytest.param([(60, 1), (100, 1), (30, 1)], id="three people on four cards"),
        pytest.param([(60, 4), (60, 1), (60, 1)], id="four cards beside two people"),
    ],
)
def test_it_is_a_share_of_cards_held_and_not_of_starts(floor, people):
    for name, (seconds, gpus) in zip("abc", people, strict=False):
        floor.submit(name, 160, seconds, gpus)
    assert list(floor.work(150).values()) == pytest.approx([1 / len(people)] * len(people), rel=0.1)


def test_idle_cards_go_to_anybody_and_a_newcomer_gets_the_next_that_comes_free(floor):
    for _ in range(3):
        floor.submit("ada", 20)
    floor.work(10)
    assert floor.holders() == {"ada": 4}
    floor.submit("bob", 5)
    floor.work(1)
    assert floor.holders() == {"ada": 3, "bob": 1}


@pytest.mark.parametrize("step", ["hold", "claim", "put off"])
def test_a_message_that_a_worker_has_already_yields_to_a_newcomer(floor, step):
    ada = floor.submit("ada", 9)
    floor.work(0)
    held = ada.pop()
    assert floor.ledger.hold(held, ada.generation, [])
    bob = floor.submit("bob", 1)
    put_off = [bob.pop()] if step == "put off" else []
    for ticket in put_off:
        floor.ledger.give_back(ticket, 10)
    assert not (ada.claim(held) if step == "claim" else floor.ledger.hold(held, ada.generation, [], put_off))
    floor.ledger.give_back(held)
    assert [(ticket.run, ticket.job) for ticket in (bob.start(), ada.start())] == [("r1", "j0"), ("r0", held.job)]


def test_jobs_that_no_worker_can_run_keep_nobody_waiting(floor):
    ada = floor.submit("ada", 9)
    ada.start()
    floor.submit("bob", 9)
    for _ in range(4):
        ticket = ada.pop()
        assert ticket.run == "r1"
        floor.ledger.give_back(ticket, 0.5, unfit=True)
    for now in (1, 2):
        floor.pass_to(now)
        floor.ledger.tick(CONSUMER)
        assert ada.start().run == "r0"
    floor.pass_to(6)  # a worker that can may have joined
    floor.ledger.tick(CONSUMER)
    assert ada.pop().run == "r1"


def test_jobs_with_and_without_cards_do_not_keep_each_other_out(floor):
    for owner, gpus in (("ada", 1), ("bob", 1), ("cy", 0)):
        desk = floor.submit(owner, 20, gpus=gpus)
    assert Counter(desk.ledger.entry(_start(floor).run).owner for _ in range(12)) == {"ada": 3, "bob": 3, "cy": 6}


def _start(floor):
    ticket = floor.desks["r0"].pop()
    assert floor.desks[ticket.run].claim(ticket)
    return ticket


def test_recent_use_halves_with_each_half_life_and_is_listed_with_priorities(floor):
    ada = floor.submit("ada", 2, gpus=2)
    ticket = ada.start()
    floor.pass_to(10)
    ada.finish(ticket, Verdict.FAILED)
    floor.submit("bob", 7, priority="high")
    floor.pass_to(10 + HALF_LIFE_S)
    first, second = floor.ledger.people()
    assert (first.name, first.cards, first.card_use_s) == ("ada", 0, pytest.approx(10, rel=1e-3))
    assert (second.waiting, second.priorities) == (7, {"high": 1})


def test_a_lost_worker_or_a_deleted_run_leaves_nobody_holding_a_card(ledger):
    lost, deleted, kept = (Desk(ledger, [job("a")], run=name, owner=name, seal=False) for name in "abc")
    for desk in (lost, deleted, kept):
        ledger.seal(desk.run)
        ticket = desk.start()
    ledger.redis.delete("labq:run:b")
    kept.lapse(ticket)
    assert {person.name: person.cards for person in ledger.people()} == {"a": 0, "b": 0, "c": 1}


def test_a_paused_run_has_no_turn_and_goes_on_where_it_was(floor):
    ada, bob = floor.submit("ada", 6), floor.submit("bob", 20)
    popped = ada.pop()
    floor.ledger.pause(ada.run, "ada")
    assert not floor.ledger.hold(popped, ada.generation, []) and not ada.claim(popped)
    assert floor.work(4) == {"bob": 1}
    floor.ledger.cancel_run(bob.run, "enough")
    floor.ledger.unpause(ada.run, "ada")
    assert ada.drain() == [each.name for each in ada.jobs]


def test_a_limit_stands_over_a_resume_until_the_key_changes(ledger):
    desk = Desk(ledger, numbered(9), max_parallel=3)
    assert desk.queue() == ["j0", "j1", "j2"]
    ledger.limit(desk.run, "bob", 1)
    desk.resume(max_parallel=3)
    assert (desk.queue(), list(desk.progress.notes.values())) == (["j0"], ["bob limited the run to 1 at once"])
    desk.resume(max_parallel=2)
    assert desk.queue() == ["j0", "j1"]
