"""A process that was frozen or killed at one exact instant. The test plays it, against a real Redis and real files."""

import json
import sys
from contextlib import closing
from dataclasses import replace
from urllib.parse import urlsplit

import pytest

from broker.hosts import Booking
from broker.records import RunEntry, Ticket
from labq.model.attempt import AttemptResult, Verdict
from labq.model.outcome import Outcome
from labq.model.spec import Job, Plan, Stage
from labq.model.states import State
from results import outputs
from results.follower import RunFollower
from results.rundir import RunDir, RunInfo
from tests.chaos.link import Link
from tests.jobs import Steered, states
from tests.lab import read_csv
from tests.waiting import wait_until
from workers.attempt import Attempt
from workers.endings import Ending

JOBS = [Job("a", "id-a"), Job("b", "id-b")]


@pytest.fixture
def entry(bare):
    """A run of JOBS that is on disk, and not in the ledger yet."""
    run = RunDir.create(bare.dir / "runs", "p")
    plan = Plan("p", str(bare.dir), sys.executable, {"main": Stage(command=["touch", "ran"])}, frozen=False)
    run.write_plan(plan, JOBS)
    run.write_info(RunInfo("r", "me", source=plan.source))
    return RunEntry("r", "me", run.path, plan)


def succeed(ledger, entry, job):
    ledger.put_jobs(entry.id, [(job, Outcome())])
    ledger.seal(entry.id)
    ticket = Ticket(entry.id, job.name, job.stage, 1)
    assert ledger.claim(ticket, "w", entry.generation, Outcome(State.RUNNING))
    ledger.finish(ticket, entry.generation, AttemptResult(Verdict.SUCCEEDED, Outcome()))


def test_a_worker_that_wakes_after_its_claim_does_not_start_behind_its_successor(bare, entry):
    folder = RunDir(entry.dir).job("a")
    successor = folder.begin_attempt(2)
    exits = Attempt(entry.attempt(JOBS[0], 1), "w", 3).lead(Booking(), None)
    assert [each.ending for each in exits] == [Ending.STOPPED]
    assert folder.log.resolve() == successor.log and not (bare.dir / "ran").exists()


def test_a_consumer_that_wakes_in_mid_step_leaves_no_old_table(bare, entry, monkeypatch):
    ledger, write_tables = bare.ledger, outputs.write_tables
    ledger.open(entry)
    ledger.put_jobs("r", [(job, Outcome()) for job in JOBS])

    def after_a_freeze(view):
        monkeypatch.undo()
        for job in JOBS:
            succeed(ledger, entry, job)
        RunFollower(ledger, entry).run()
        write_tables(view)

    monkeypatch.setattr(outputs, "write_tables", after_a_freeze)
    RunFollower(ledger, entry).run()
    assert states(read_csv(entry.dir / "results.csv")) == ["succeeded"] * 2


def test_a_run_is_not_marked_finished_while_its_slow_producer_still_adds_jobs(bare, entry):
    ledger, run = bare.ledger, RunDir(entry.dir)
    follower = RunFollower(ledger, entry)
    with run.lock():
        ledger.open(entry)
        succeed(ledger, entry, JOBS[0])  # sealed, as when the producer is silent for a lease
        follower.start()
        wait_until(run.job("a").result.exists, "the consumer to see a run that looks done")
        ledger.put_jobs("r", [(JOBS[1], Outcome())])
    wait_until(lambda: run.results_csv.exists() and states(read_csv(run.results_csv))[1] == "queued", "a table")
    assert not run.finished.exists()
    succeed(ledger, entry, JOBS[1])
    follower.join(30)
    assert run.finished.read_text().startswith("succeeded")


def test_a_resume_that_is_killed_as_it_takes_a_stage_out_leaves_no_job_stuck_and_no_key(bare, entry):
    ledger = bare.ledger
    ledger.open(entry)
    ledger.put_jobs("r", [(Job(f"j{n}", str(n)), Outcome()) for n in range(9)])
    ledger.seal("r")
    ledger.open(resumed := replace(entry, plan=replace(entry.plan, stages={"new": Stage("new")}), generation="2"))
    ledger.seal("r")
    assert ledger.mark_finished("r", resumed.generation) and ledger.close("r", resumed.generation)
    assert [key for key in ledger.redis.keys("labq:run:*") if ledger.redis.ttl(key) < 0] == []


@pytest.mark.heavy
def test_a_group_starts_once_the_workers_that_could_not_see_its_run_can(bare):
    bare.env["LABQ_ADVERTISE_ADDR"] = "127.0.0.1"
    Steered(bare, ddp={"ranks": 2, "nodes": 2})
    run = bare.submit()
    run_id = json.loads((run / "run.json").read_text())["id"]
    (run / "src").rename(run / "unmounted")
    for _ in range(2):
        bare.start_worker(wait=False)
    wait_until(lambda: len(bare.ledger.refusals(run_id)) == 2, "both workers to refuse", 60)
    (run / "unmounted").rename(run / "src")
    assert states(bare.finished()) == ["succeeded"]


def test_a_request_that_a_short_partition_swallows_costs_no_lease(bare):
    with closing(Link(urlsplit(bare.env["LABQ_BROKER"]).port)) as link:
        bare.start_worker(LABQ_BROKER=link.url)
        bare.start_consumer()
        sweep = Steered(bare, hold=True)
        bare.submit()
        sweep.wait_started()
        link.mode = "forget"
        wait_until(lambda: link.swallowed > 0, "a heartbeat to be lost")
        link.mode, redis = None, bare.ledger.redis
        [(_, lease_end)] = redis.zrange("labq:leases", 0, -1, withscores=True)
        wait_until(lambda: float(redis.get("labq:clock")) > lease_end + 1, "the consumer to reap what it can")
        sweep.release()
        assert [(row["state"], row["attempts"]) for row in bare.finished()] == [("succeeded", "1")]


def test_a_consumer_that_is_started_on_demand_during_an_outage_waits_for_the_broker(bare):
    bare.redis.kill()
    bare.redis.wait()
    consumer = bare.spawn("python", "-m", "results", cwd=bare.root, LABQ_ON_DEMAND="1")
    wait_until(lambda: "Cannot reach the broker" in consumer.log.read_text(), "the consumer to miss the broker", 60)
    bare.start_redis()
    wait_until(bare.ledger.consumers, "the consumer to join")
