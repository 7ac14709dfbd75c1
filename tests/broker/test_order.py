"""A run's jobs trade places, and nothing else changes."""

import json
import random

from labq.model.attempt import Verdict
from tests.broker.desk import Desk, job, numbered

BACKWARDS = [f"j{n}" for n in reversed(range(8))]


def order(desk, **stages):
    desk.ledger.order(desk.run, desk.generation, stages)


def places(ledger):
    """The run and stage of each message, and the run of each entry in each person's line."""
    messages = (json.loads(json.loads(each)["body"])[1] for each in ledger.redis.lrange("gpu:3", 0, -1))
    lines = {key: ledger.redis.lrange(key, 0, -1) for key in ledger.redis.keys("labq:line:*")}
    runs = {key: [entry.partition("/")[0] for entry in line] for key, line in lines.items()}
    return [(each["run"], each["stage"]) for each in messages], runs


def test_jobs_start_in_the_order_given_also_those_that_were_queued_already(ledger):
    desk = Desk(ledger, numbered(8))
    order(desk, main=(wanted := ["j6", "j2", "j0", "j7", "j1", "j5", "j4", "j3"]))
    desk.assert_consistent()
    assert ledger.redis.lrange("labq:line:gpu:3 cards me", 0, -1)[::-1] == [f"r1/{name}" for name in wanted[:4]]
    assert desk.drain() == wanted


def test_the_turns_of_stages_runs_and_people_stay_as_they_were(ledger):
    desk = Desk(ledger, [*numbered(8), job("t1", "test"), job("t2", "test")])
    Desk(ledger, numbered(8), run="r2"), Desk(ledger, numbered(8), run="r3", owner="bob")
    before, queue = places(ledger), desk.queue()
    order(desk, main=BACKWARDS, test=["t2", "t1"])
    assert places(ledger) == before
    assert sum(one != other for one, other in zip(queue, desk.queue(), strict=True)) == 6


def test_a_job_in_a_workers_hands_is_not_taken_from_it(ledger):
    desk = Desk(ledger, numbered(8))
    ticket = desk.pop()
    order(desk, main=BACKWARDS)
    assert desk.claim(ticket)
    assert desk.drain() == BACKWARDS[:-1]


def test_a_retry_that_is_left_out_stays_ahead_and_a_cancelled_job_stays_cancelled(ledger):
    desk = Desk(ledger, numbered(8), retries=1)
    desk.finish(desk.start(), Verdict.FAILED)
    ledger.cancel_job("r1", "j7", "asked")
    order(desk, main=BACKWARDS[:-1])
    assert desk.drain() == ["j6", "j5", "j4", "j3", "j0", "j2", "j1"]


def test_a_limit_takes_back_the_jobs_that_are_last_in_the_new_order(ledger):
    desk = Desk(ledger, numbered(8))
    order(desk, main=(wanted := ["j3", "j7", "j0", "j1", "j2", "j4", "j5", "j6"]))
    ledger.limit("r1", "me", 1)
    assert desk.drain() == wanted


def test_an_order_for_an_earlier_generation_is_ignored(ledger):
    desk = Desk(ledger, numbered(8))
    ledger.order("r1", "earlier", {"main": BACKWARDS})
    assert desk.drain() == BACKWARDS[::-1]


def test_thousands_are_ordered_before_the_seal_which_begins_with_the_stage_it_is_given(ledger):
    desk = Desk(ledger, [*numbered(2500), job("t", "test")], seal=False)
    order(desk, main=(wanted := [f"j{n}" for n in reversed(range(2500))]))
    ledger.seal("r1", ["test"])
    assert desk.queue() + ledger.redis.lrange("labq:run:r1:ready:main", 0, -1) == ["t", *wanted]


def test_however_often_the_order_changes_each_job_runs_once_and_after_its_parent(ledger):
    dice, ran, running = random.Random(0), [], []
    desk = Desk(ledger, jobs := [*numbered(12), *(job(f"t{n}", "test", after=f"j{n}") for n in range(12))])
    while not desk.progress.done:
        shuffled = dice.sample(jobs, len(jobs) - 2)
        order(desk, **{stage: [each.name for each in shuffled if each.stage == stage] for stage in ("main", "test")})
        desk.assert_consistent()
        step = dice.choice(["start", "finish", "give back", "limit"])
        if step == "start" and desk.queue():
            running.append(desk.start())
        elif step == "finish" and running:
            desk.finish(ticket := running.pop(dice.randrange(len(running))))
            ran.append(ticket.job)
        elif step == "give back" and desk.queue():
            ledger.give_back(desk.pop())
        elif step == "limit":
            ledger.limit("r1", "me", dice.choice([None, 2]))
        assert running or desk.queue() or desk.progress.done
    assert sorted(ran) == sorted(each.name for each in jobs)
    assert all(ran.index(f"j{n}") < ran.index(f"t{n}") for n in range(12))
