"""Hypothesis plays producers and workers in any order against the ledger's real Lua, and compares it with model.py."""

import json
import os
import time
from contextlib import suppress
from dataclasses import dataclass, replace

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import broker.ledger
from broker.groups import GroupLedger
from broker.hosts import Host
from broker.ledger import Ledger
from broker.records import Replanned, Ticket
from labq.model.attempt import Verdict
from labq.model.outcome import Cause, CauseCode, GpuUse, Outcome, Share
from labq.model.spec import Resources
from labq.model.states import State
from tests.broker.desk import CONSUMER, WINDOW, Desk, job
from tests.broker.model import MAX_LOST, RETRIES, SSH_NAMES, Model

EXAMPLES = int(os.environ.get("LEDGER_EXAMPLES", 50))
JOBS = [
    job("a"),
    job("b"),
    job("after-a", "test", after="a"),
    job("behind-b", behind="b"),
    job("both", "test", after="after-a", behind="b"),
    *map(job, "cde"),
]
POLICY = {"retries": RETRIES, "max_lost": MAX_LOST, "host_timeout_s": 1e6}
WORKERS = ["w0", "w1", "w2", "w3"]

workers = st.sampled_from(WORKERS)
crews = st.lists(workers, min_size=1, max_size=2, unique=True)
verdicts = st.sampled_from([Verdict.SUCCEEDED, Verdict.FAILED, Verdict.LOST, Verdict.STOPPED])
picks = st.integers(0, 5)  # a delivery, counted from the newest


@dataclass
class Delivery:
    ticket: Ticket
    worker: str
    crew: tuple = ()  # the others that it has called


class Machine(RuleBasedStateMachine):
    """No delivery is ever forgotten, so each may come back at any time, as from a worker that was frozen."""

    def __init__(self, ledger):
        super().__init__()
        ledger.redis.flushall()
        ledger.tick(CONSUMER)
        self.ledger, self.desk, self.model = ledger, Desk(ledger, JOBS, **POLICY), Model(JOBS)
        self.deliveries, self.claimed = [], []

    def pick(self, number, among=None):
        among = among or self.deliveries
        return among[-1 - number % len(among)]

    def group(self, delivery, worker=None):
        return GroupLedger(self.ledger, delivery.ticket, worker or delivery.worker)

    def is_awaited(self, ticket):
        is_queued = json.loads(self.ledger.redis.hget("labq:run:r1:jobs", ticket.job))["state"] == "queued"
        return is_queued and self.model.is_awaited(ticket)

    # Messages and attempts

    @initialize()
    def begin(self):
        self.pop("w0")

    @rule(worker=workers)
    def pop(self, worker):
        if self.desk.queue():
            self.deliveries.append(Delivery(ticket := self.desk.pop(), worker))
            assert ticket.alone == self.model.jobs[ticket.job].is_alone

    @rule(number=picks, worker=workers)
    def deliver_twice(self, number, worker):
        self.deliveries.append(Delivery(replace(self.pick(number).ticket, token=f"t{len(self.deliveries)}"), worker))
        self.claim(0)

    @rule(number=picks, delay_s=st.sampled_from([0, 1]))
    def give_back(self, number, delay_s):
        self.ledger.give_back(self.pick(number).ticket, delay_s)

    @rule(number=picks)
    def claim(self, number):
        delivery, model = self.pick(number), self.model
        ticket, is_repeat = delivery.ticket, model.current(delivery.ticket)
        has_crew = all((call := model.call_of(each, ticket)) and call.has_offer for each in delivery.crew)
        is_due, spec = has_crew and self.is_awaited(ticket), None
        hosts = {each: SSH_NAMES[each] for each in (delivery.worker, *delivery.crew) if each in SSH_NAMES}
        with suppress(Replanned):
            spec = self.ledger.claim(
                ticket, delivery.worker, self.desk.generation, Outcome(), delivery.crew, None, hosts
            )
        model.hear(ticket, delivery.worker)
        assert spec == (model.specs[ticket.job] if is_due or is_repeat else None)
        if delivery.crew and has_crew and not is_repeat:
            model.disband(ticket)
        if is_due:
            assert model.room
            model.claim(ticket, delivery.worker, delivery.crew)
            self.claimed.append(delivery)

    @rule(worker=workers)
    def start(self, worker):
        self.pop(worker)
        self.claim(0)

    @rule(number=picks, verdict=verdicts)
    def finish(self, number, verdict):
        ticket = self.pick(number, self.claimed).ticket
        state = self.desk.finish(ticket, verdict, metrics={"by": ticket.attempt})
        if verdict in (Verdict.SUCCEEDED, Verdict.FAILED):
            self.model.reinstate(ticket)
        if self.model.current(ticket):
            assert state
            self.model.end_attempt(ticket.job, verdict.value)

    @rule(number=picks, sharers=st.sampled_from([2, 3, 6]))
    def run_out_of_memory_on_a_shared_card(self, number, sharers):
        ticket = self.pick(number, self.claimed).ticket
        self.desk.finish(ticket, Verdict.CROWDED, gpu_use=GpuUse(memory=1, capacity=2, jobs=sharers))
        if self.model.current(ticket):
            self.model.crowd_out(ticket.job, sharers)

    @rule(number=picks)
    def vacate(self, number):
        self.ledger.vacate(ticket := self.pick(number, self.claimed).ticket)
        if entry := self.model.current(ticket):
            entry.has_vacated = True

    @rule(silent=st.sets(workers, max_size=2))
    def let_a_lease_pass(self, silent):
        """Bring every deadline near, let the other workers renew theirs, and move time past the rest."""
        redis, lease_s = self.ledger.redis, self.ledger.lease_s
        soon = time.time() + lease_s / 4
        for key in ("labq:leases", "labq:daemons"):
            for member in redis.zrange(key, 0, -1):
                redis.zadd(key, {member: soon})
        for worker in sorted(set(WORKERS) - silent):
            self.beat(worker)
        for member in redis.zrange("labq:leases", 0, -1):
            redis.zincrby("labq:leases", -lease_s / 2, member)
        self.ledger.tick(CONSUMER)
        for name, entry in self.model.jobs.items():
            for worker in sorted(entry.lease_holders & silent, key=lambda each: (each != entry.leader, each)):
                if entry.state == "running":
                    self.model.miss_lease(name, worker)
        for member in redis.zrange("labq:leases", 0, -1):  # no look at a silent job comes between two steps
            redis.zadd("labq:leases", {member: soon})

    @rule(worker=st.sampled_from(sorted(SSH_NAMES)), starts=st.booleans(), times_out=st.booleans())
    def lose_the_link(self, worker, starts, times_out):
        if starts:
            self.start(worker)
        self.let_a_lease_pass({worker})
        if times_out:
            self.ledger.redis.incrbyfloat("labq:absence", -2 * POLICY["host_timeout_s"])
            for entry in self.model.running:
                entry.silent = dict.fromkeys(entry.silent, True)
            self.let_a_lease_pass({worker})

    @rule(worker=st.sampled_from(sorted(SSH_NAMES)))
    def forget_host(self, worker):
        self.ledger.forget_host(SSH_NAMES[worker])
        for name, entry in self.model.jobs.items():
            if entry.state == "running" and worker in (entry.leader, *entry.members):
                self.model.give_up(name, "stopped")

    def beat(self, worker):
        tickets = [each.ticket for each in self.claimed if worker in (each.worker, *each.crew)]
        tick = self.ledger.tick(Host(worker, worker, ["gpu"], 1, 1, ssh_name=SSH_NAMES.get(worker)), tickets)
        for ticket in tickets:
            if self.model.room and not self.model.is_cancelled:
                self.model.reinstate(ticket)
            self.model.hear(ticket, worker)
        assert tick.orders == {ticket.token: self.model.order(ticket) for ticket in tickets}
        assert tick.runs["r1"].crowded == self.model.crowded
        call = self.model.calls.get(worker)
        asked_to_join = tick.join_request and tick.join_request.ticket
        assert asked_to_join == (call.ticket if call and call.leader != worker else None)

    @rule(worker=workers)
    def come_back_after_an_outage_of_redis(self, worker):
        self.ledger.redis.zunionstore("labq:leases", {"labq:leases": 0})
        self.ledger.redis.set("labq:clock", time.time() - self.ledger.lease_s)
        self.beat(worker)

    # Groups

    @rule(number=picks, crew=crews)
    def gather(self, number, crew):
        delivery = self.pick(number)
        if delivery not in self.claimed:
            delivery.crew = tuple(each for each in crew if each != delivery.worker)
        ticket, called = delivery.ticket, [delivery.worker, *delivery.crew]
        is_due = self.is_awaited(ticket) and self.model.gather(ticket, delivery.worker, called)
        time.sleep(0.001)  # seniority is in milliseconds
        offers = self.group(delivery).gather(self.desk.generation, called, Resources())
        if is_due:
            assert offers is not None and set(offers) == {each for each in called if self.model.calls[each].has_offer}
        else:
            assert offers is None
            self.model.disband(ticket)

    @rule(number=picks, has_booked=st.booleans())
    def answer(self, number, has_booked):
        delivery = self.pick(number)
        for worker in delivery.crew:
            is_member = (entry := self.model.current(delivery.ticket)) and worker in entry.members
            if (call := self.model.call_of(worker, delivery.ticket)) and not is_member:
                call.has_offer = has_booked
            if is_member:
                self.model.hear(delivery.ticket, worker)
            offer = Share(worker, 1, []) if has_booked else None
            assert self.group(delivery, worker).answer(offer) == bool(call or is_member)

    @rule(worker=workers, crew=crews, goes_on=st.booleans())
    def lead(self, worker, crew, goes_on):
        self.pop(worker)
        self.gather(0, crew)
        if goes_on:
            self.answer(0, has_booked=True)
            self.claim(0)

    @rule(order=st.permutations(WORKERS), number=st.integers(0, 1))
    def contend(self, order, number):
        """Two groups call a pair of workers each, and then one wants a worker of the other."""
        self.lead(order[0], [order[1]], goes_on=False)
        self.lead(order[2], [order[3]], goes_on=False)
        self.gather(number, [order[1], order[3]])

    @rule(number=picks, halt=st.booleans())
    def report(self, number, halt):
        delivery = self.pick(number, [each for each in self.claimed if each.crew])
        for worker in delivery.crew[:1]:
            progress = self.group(delivery, worker).confer(halt=halt, report=[])
            if entry := self.model.current(delivery.ticket):
                entry.members[worker], entry.halted = True, entry.halted or (worker if halt else None)
                self.model.hear(delivery.ticket, worker)
                assert progress.halted == entry.halted
                assert {name: report is not None for name, report in progress.reports.items()} == entry.members
            else:
                assert progress is None

    @rule(worker=workers)
    def leave(self, worker):
        self.ledger.leave(worker)
        self.model.calls.pop(worker, None)

    # Users, and a search

    @rule(spec=st.sampled_from([None, *JOBS]))
    def cancel(self, spec):
        if spec:
            assert self.ledger.cancel_job("r1", spec.name, "asked") != self.model.jobs[spec.name].is_over
            self.model.cancel_job(spec.name)
        else:
            self.ledger.cancel_run("r1", "asked")
            self.model.cancel_run()

    @rule(now=st.booleans(), goes_on=st.booleans())
    def pause(self, now, goes_on):
        assert self.ledger.pause("r1", "ada", now=now) == self.model.is_live
        if self.model.is_live:
            self.model.pause(now)
        self.beat("w0")
        if goes_on:
            self.agrees_with_the_model()
            self.unpause()

    @rule()
    def unpause(self):
        assert self.ledger.unpause("r1", "ada") == (self.model.is_live and self.model.is_paused)
        self.model.is_paused = False

    @rule(limit=st.sampled_from([None, 1, 2, 3]))
    def set_limit(self, limit):
        assert self.ledger.limit("r1", "ada", limit) == self.model.is_live
        if self.model.is_live:
            self.model.limit = limit

    @rule(spec=st.sampled_from(JOBS))
    def prune(self, spec):
        self.ledger.prune_jobs("r1", [spec.name], Cause(CauseCode.PRUNED, "behind"))
        self.model.prune(spec.name)

    @rule(count=st.sampled_from([len(JOBS), len(JOBS), 0, 3]))
    def resume(self, count):
        """Its producer may die after some jobs."""
        self.desk.open(**POLICY)
        self.desk.put(JOBS[:count])
        self.ledger.redis.hset("labq:run:r1", "seal_by", 0)
        self.ledger.tick(CONSUMER)
        self.model.resume(JOBS[:count])

    # What must hold

    @invariant()
    def agrees_with_the_model(self):
        records, jobs = self.desk.assert_consistent(), self.model.jobs
        plain = {"waiting": "pending", "queued": "pending"}
        found = {name: (plain.get(each["state"], each["state"]), each["attempts"]) for name, each in records.items()}
        assert found == {name: (entry.state, entry.attempts) for name, entry in jobs.items()}
        for stage in ("main", "test"):
            ready = {spec.name for spec in JOBS if spec.stage == stage and not jobs[spec.name].needs}
            ready = {name for name in ready if jobs[name].state == "pending"}
            queued = {name for name, each in records.items() if (each["state"], each["stage"]) == ("queued", stage)}
            assert queued <= ready and len(queued) == min(WINDOW, len(ready), self.model.room)
            for name in ready - queued:  # a group whose message was recalled begins anew
                jobs[name].since = None
        assert set(self.ledger.silences("r1")) == {name for name, entry in jobs.items() if entry.silent}
        held = sum(person.cards for person in self.ledger.people())
        assert held == sum(not entry.has_vacated for entry in self.model.running)
        calls = {worker: json.loads(text)["token"] for worker, text in self.ledger.redis.hgetall("labq:calls").items()}
        assert calls == {worker: call.ticket.token for worker, call in self.model.calls.items()}

    def teardown(self):
        """Every worker dies. One resume then runs all that is neither done nor pruned, and no key stays."""
        for name in SSH_NAMES.values():
            self.ledger.forget_host(name)
        for _ in range(2):
            self.desk.lapse()
        kept = {name: outcome for name, outcome in self.desk.outcomes.items() if outcome.state is State.SUCCEEDED}
        assert all(outcome.metrics == {"by": outcome.attempts} for outcome in kept.values())
        self.desk.resume()
        ran = self.desk.drain()
        pruned = [name for name, outcome in self.desk.outcomes.items() if outcome.cause_code is CauseCode.PRUNED]
        assert {name for name, entry in self.model.jobs.items() if entry.state == "pruned"} <= set(pruned)
        assert sorted([*kept, *pruned, *ran]) == sorted(spec.name for spec in JOBS)
        assert self.ledger.mark_finished("r1", self.desk.generation) and self.ledger.close("r1", self.desk.generation)
        redis = self.ledger.redis
        assert not redis.exists("labq:leases", "labq:runs", "gpu:3") and not redis.keys("labq:line*")
        assert all(redis.ttl(key) > 0 for key in redis.keys("labq:run:*"))


def explore(ledger, phases=tuple(Phase)):
    quick = settings(
        max_examples=EXAMPLES,
        stateful_step_count=40,
        phases=phases,
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(1)(lambda: Machine(ledger)), settings=quick)


def test_whatever_happens_in_whatever_order_the_ledger_does_as_its_model(ledger):
    explore(ledger)


@pytest.mark.parametrize(
    "check",
    [
        pytest.param("job.attempts == a.attempt and job.token == a.token", id="of the attempt that reports"),
        pytest.param("job.attempts + 1 == a.attempt", id="of the attempt that claims"),
        pytest.param("other.since <= job.since", id="of a group's seniority"),
        pytest.param("hub_time() - since >= timeout_s", id="of how long a host was silent"),
    ],
)
def test_the_machine_catches_a_ledger_without_the_check(ledger, monkeypatch, check):
    script = broker.ledger.script_text()
    assert script.count(check) == 1
    monkeypatch.setattr(broker.ledger, "script_text", lambda: script.replace(check, "true"))
    mutant = Ledger(ledger.url, ledger.lease_s)
    with mutant.redis, pytest.raises(AssertionError):
        explore(mutant, [Phase.generate])
