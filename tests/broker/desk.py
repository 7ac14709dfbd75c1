"""Plays producer and worker for one run, straight against the ledger."""

import json
from collections import Counter
from pathlib import Path

from broker.hosts import Daemon
from broker.records import RunEntry, Ticket
from labq.model.attempt import AttemptResult, Secrets, Verdict
from labq.model.outcome import Outcome
from labq.model.spec import Job, Plan, Policy, Resources, Stage
from labq.model.states import State

WINDOW = 4  # as in broker/lua/turns.lua
CONSUMER = Daemon("consumer", "ada")


def job(name, stage="main", **links):
    return Job(name, f"id-{name}", stage, **links)


def numbered(count):
    return [job(f"j{n}") for n in range(count)]


class Desk:
    def __init__(self, ledger, jobs, *, run="r1", seal=True, owner="me", gpus=None, **policy):
        self.ledger, self.run, self.jobs, self.owner, self.gpus = ledger, run, jobs, owner, gpus
        self.open(**policy)
        self.put(jobs)
        if seal:
            ledger.seal(run)

    def open(self, **policy):
        stages = {name: Stage(name, resources=Resources(gpus=self.gpus)) for name in ("main", "test")}
        plan = Plan("p", "/src", "python", stages, policy=Policy(**policy))
        self.entry = RunEntry(self.run, self.owner, Path("/runs/1-p"), plan, "digest", Secrets({"TOKEN": "hush"}))
        self.generation = self.entry.generation
        self.ledger.open(self.entry)

    def put(self, jobs, outcome=None):
        self.ledger.put_jobs(self.run, [(each, outcome or Outcome()) for each in jobs])

    def resume(self, **policy):
        self.open(**policy)
        self.put(self.jobs)
        self.ledger.seal(self.run)

    def queue(self, name="gpu:3"):
        """The jobs that have a message, the next one first."""
        return [_ticket(message).job for message in reversed(self.ledger.redis.lrange(name, 0, -1))]

    def pop(self, name="gpu:3"):
        return _ticket(self.ledger.redis.rpop(name))

    def claim(self, ticket):
        return self.ledger.claim(ticket, "w", self.generation, Outcome(State.RUNNING, host="ada"))

    def start(self):
        ticket = self.pop()
        assert self.claim(ticket)
        return ticket

    def finish(self, ticket, verdict=Verdict.SUCCEEDED, **outcome):
        return self.ledger.finish(ticket, self.generation, AttemptResult(verdict, Outcome(**outcome)))

    def drain(self):
        """Let every job succeed. Returns their names in the order in which they ran."""
        order = []
        while self.queue():
            self.finish(ticket := self.start())
            order.append(ticket.job)
        return order

    def lapse(self, *renewed):
        """Let every lease run out, while a heartbeat goes on and renews some attempts."""
        redis = self.ledger.redis
        redis.set("labq:clock", redis.time()[0])
        redis.zunionstore("labq:leases", {"labq:leases": 0})
        return self.ledger.tick(CONSUMER, renewed)

    @property
    def progress(self):
        return self.ledger.progress(self.run)

    @property
    def counts(self):
        return {state.value: count for state, count in self.progress.counts.items() if count}

    @property
    def outcomes(self):
        return self.ledger.changes(self.run, 0)[1]

    def assert_consistent(self):
        """The counts, the leases and the window agree with the jobs' records. Returns those."""
        redis, key = self.ledger.redis, f"labq:run:{self.run}"
        records = {name: json.loads(text) for name, text in redis.hgetall(f"{key}:jobs").items()}
        assert self.counts == Counter(record["state"] for record in records.values())
        watched = {f"{self.run}/{name}" for name, record in records.items() if record["state"] in ("queued", "running")}
        assert {lease for lease in redis.zrange("labq:leases", 0, -1) if lease.count("/") == 1} == watched  # no members
        for stage in self.entry.plan.stages:
            queued = sum(record["state"] == "queued" and record["stage"] == stage for record in records.values())
            assert int(redis.hget(key, f"window:{stage}") or 0) == queued
        assert all(records[name]["state"] == "queued" for name in self.queue())
        return records


def _ticket(message):
    fields = json.loads(json.loads(message)["body"])[1]
    return Ticket(fields["run"], fields["job"], fields["stage"], fields["attempt"], alone=fields.get("alone", False))
