"""Pausing, limiting and sharing, through the commands and real workers."""

import os
import pty
import re
import subprocess
from collections import Counter

import pytest

from tests.jobs import Steered
from tests.nvml.machine import Machine
from tests.waiting import wait_until
from workers.turns.seat import Seat


def counts(lab, run=None):
    return {state: count for state, count in lab.status(run)["counts"].items() if count}


def answer(lab, text, *arguments):
    """Run a command at bob's terminal."""
    ours, theirs = pty.openpty()
    with open(ours, "r+b", buffering=0) as terminal, open(theirs, "rb"):
        terminal.write(text.encode())
        env = lab._env({"LABQ_USER": "bob"})
        subprocess.run(["labq", *arguments], cwd=lab.dir, env=env, stdin=theirs, stderr=theirs, timeout=60)
        return os.read(ours, 4096).decode()


def test_a_run_is_limited_paused_and_resumed_at_no_cost_and_its_log_says_by_whom(lab):
    sweep = Steered(lab, range(1, 6), hold=True, max_parallel=2, max_lost=0)
    run = lab.submit(LABQ_USER="ada")
    wait_until(lambda: len(sweep.started()) == 2, "two jobs")
    assert "limited to 2 jobs" in lab.status()["jobs"][-1]["reason"]
    assert "is ada's run. Pause it?" in answer(lab, "n\n", "pause", "0")
    lab.labq("limit", "0", "3", LABQ_USER="bob")
    wait_until(lambda: len(sweep.started()) == 3, "a third job")
    assert "Stopping 3 running jobs" in answer(lab, "y\n", "pause", "0", "--now")
    wait_until(lambda: counts(lab) == {"waiting": 5}, "the jobs to stop")
    assert "paused by bob, limit 3" in lab.labq("status").stdout
    sweep.release()
    lab.labq("resume", "0", LABQ_USER="cy")
    assert [row["attempts"] for row in lab.results()] == ["2", "2", "2", "1", "1"]
    log = (run / "log.txt").read_text()
    assert [log.count(text) for text in ("bob limited the run to 3", "bob paused the run", "cy resumed")] == [1, 1, 1]


@pytest.mark.heavy
def test_every_listing_of_a_broker_ends_with_the_same_shares(lab):
    lab.config(command="true", queue="later", priority="high")
    for name in ("ada", "bob"):
        lab.submit(LABQ_USER=name)
    for command in (["status"], ["workers"], ["workers", "--people"]):
        assert re.search(r"Shares of .*\n.*\n  ada .* 1 +high \(1 run\)\n  bob ", lab.labq(*command).stdout)


@pytest.mark.heavy
def test_a_search_is_paused_limited_and_resumed_from_python(local):
    local.env |= {"LABQ_IDLE_S": "2", "LABQ_SLOTS": "2"}
    search = {"space": {"x": list(range(1, 20))}, "points": 6, "method": "tpe"}
    sweep = Steered(local, grid=None, hold=True, maximize="score", search=search, max_lost=0)

    def call(text):
        return local.run("python", "-c", f"import producers; run = producers.load(0); print({text})").stdout

    local.submit()
    sweep.wait_started(2)
    assert "paused=True, limit=1" in call("run.limit(1), run.pause(now=True), run.status()")
    wait_until(lambda: "No worker" in local.labq("workers").stderr, "the worker to leave")
    assert set(counts(local)) == {"waiting"} and len(sweep.started()) == 2
    assert "paused=False, limit=1" in call("run.resume(), run.status()")
    sweep.wait_started(3)
    assert counts(local)["running"] == 1
    sweep.release()
    assert "'succeeded': 6" in call("run.limit(None), run.wait(60)")
    assert len(set(sweep.ended())) == len(sweep.ended()) == 6


@pytest.mark.heavy
def test_the_local_worker_leaves_a_paused_run_and_a_limit_outlives_the_cluster(local):
    local.env |= {"LABQ_IDLE_S": "2", "LABQ_SLOTS": "4"}
    sweep = Steered(local, range(1, 6), hold=True, max_parallel=3)
    run = local.submit()
    wait_until(lambda: len(sweep.started()) == 3, "three jobs")
    assert "labq pause" in local.labq("limit", "0", "0", code=2).stderr
    local.labq("limit", "0", "1")
    local.labq("pause", "0", "--now")
    wait_until(lambda: "No worker" in local.labq("workers").stderr, "the worker to leave")
    shown = local.labq("watch", "--once").stdout
    assert "Paused by" in shown and "no worker serves" not in shown
    local.labq("resume", "0", "--detach")
    wait_until(lambda: len(sweep.started()) == 4, "a new worker to start a job")
    local.labq("down")
    assert "cancelled: `labq down`" in (run / "log.txt").read_text()
    assert "`labq limit` has set (1)" in local.labq("resume", "0", "--detach").stderr
    wait_until(lambda: counts(local) == {"running": 1, "waiting": 4}, "one job")


@pytest.mark.heavy
@pytest.mark.usefixtures("long_lease")
def test_real_workers_share_cards_between_people_and_not_between_runs(bare):
    bare.start_worker(**Machine(bare.root / "nvml.json", cards=4).env, CUDA_VISIBLE_DEVICES=None)
    bare.start_consumer()
    runs = {}
    for owner, seconds in [("ada", 2)] * 4 + [("bob", 0.4)]:
        config = bare.config(command=f"sleep {seconds:.2f}{{x}}", grid={"x": list(range(100))})
        runs[bare.submit(config, LABQ_USER=owner)] = owner
    ledger, seen = bare.ledger, Counter()

    def has_seen_enough():
        people = ledger.people()
        if people[1].card_use_s:
            seen.update({person.name: person.cards for person in people})
        return people[1].card_use_s > 16

    wait_until(has_seen_enough, "bob's jobs")
    assert seen["bob"] / seen.total() == pytest.approx(0.5, abs=0.07)
    assert re.search(r"bob .* s of GPUs", bare.labq("workers").stdout)


@pytest.mark.heavy
@pytest.mark.usefixtures("long_lease")
def test_a_newcomer_goes_before_the_message_that_waits_for_a_colleagues_card(bare, monkeypatch):
    machine = Machine(bare.root / "nvml.json", cards=1)
    bare.start_worker(**machine.env, CUDA_VISIBLE_DEVICES=None)
    bare.start_consumer()
    sweep, ledger = Steered(bare), bare.ledger
    bare.labq("grid", "sweep.yaml", LABQ_USER="ada")
    monkeypatch.setenv("LABQ_LOCKS", machine.env["LABQ_LOCKS"])
    colleague, cards = Seat(), [ledger.hosts()[0].cards[0].uuid]
    wait_until(lambda: not colleague.look(cards), "the card to be free")
    claim = colleague.take(cards, "a private cluster's job")
    assert claim
    bare.submit(sweep.configure([2, 3]), LABQ_USER="ada")
    wait_until(lambda: not ledger.hosts()[0].taking, "the worker to hold a message")
    bare.submit(sweep.configure([4]), LABQ_USER="bob")
    colleague.give_back(claim)
    colleague.leave()
    wait_until(lambda: len(sweep.started()) == 4, "all jobs")
    assert sweep.started() == ["1", "4", "2", "3"]
