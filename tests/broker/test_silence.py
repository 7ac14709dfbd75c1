"""What the ledger does with the jobs of a host by SSH that is not heard. test_machine.py mixes this with all else."""

import pytest

from broker.hosts import Host
from labq.model.outcome import Outcome
from labq.model.states import State
from tests.broker.desk import CONSUMER, Desk, job, numbered

TIMEOUT_S = 5000  # the fixture's lease is 1000


def worker(id="w"):
    return Host(id, "box", ["gpu"], 1, 1, ssh_name="gpu1")


def start_silent(desk):
    ticket = desk.pop()
    assert desk.ledger.claim(ticket, "w", desk.generation, Outcome(), ssh_names={"w": "gpu1"})
    desk.lapse()
    return ticket


def let_pass(desk, seconds):
    """While the hub is awake."""
    desk.ledger.redis.incrbyfloat("labq:absence", -seconds)
    desk.lapse()


def test_a_silent_job_keeps_its_place_until_the_timeout_and_the_hubs_absence_does_not_count(ledger):
    desk = Desk(ledger, numbered(2), host_timeout_s=TIMEOUT_S, max_parallel=1)
    start_silent(desk)
    let_pass(desk, 3000)
    ledger.redis.incrbyfloat("labq:absence", -3600)  # an hour in which no daemon ticked
    ledger.redis.set("labq:clock", ledger.redis.time()[0] - 3600)
    ledger.tick(CONSUMER)
    desk.lapse()
    silence = ledger.silences("r1")["j0"]
    assert (silence.host, silence.left_s) == ("gpu1", pytest.approx(1000, abs=60))
    assert (desk.counts, ledger.people()[0].cards) == ({"running": 1, "waiting": 1}, 1)
    let_pass(desk, 1100)
    assert (desk.queue(), ledger.people()[0].cards) == (["j0"], 0)
    assert desk.outcomes["j0"].cause == "gpu1 was silent for longer than host_timeout"


@pytest.mark.parametrize("max_lost", [0, 1])
def test_a_late_result_counts_unless_another_attempt_was_claimed(ledger, max_lost):
    desk = Desk(ledger, numbered(3), host_timeout_s=TIMEOUT_S, max_lost=max_lost)
    kept, replaced, _ = start_silent(desk), start_silent(desk), desk.start()
    ledger.redis.incrbyfloat("labq:absence", -TIMEOUT_S)
    desk.lapse(_)
    assert desk.outcomes["j0"].state is (State.QUEUED if max_lost else State.FAILED)
    assert desk.finish(kept, metrics={"by": 1}) is State.SUCCEEDED
    assert (desk.outcomes["j0"].metrics, desk.outcomes["j0"].cause) == ({"by": 1}, None)
    desk.resume(host_timeout_s=TIMEOUT_S)
    assert desk.start().job == "j1"
    assert ledger.tick(worker(), [replaced]).orders == {replaced.token: "stale"}
    assert desk.finish(replaced) is None


def test_a_job_that_nobody_took_over_goes_on_when_its_host_is_back(ledger):
    desk = Desk(ledger, [job("a")], host_timeout_s=TIMEOUT_S)
    ticket = start_silent(desk)
    let_pass(desk, TIMEOUT_S)
    popped = desk.pop()
    assert ledger.tick(worker(), [ticket]).orders == {ticket.token: "go"}
    assert (desk.claim(popped), desk.counts, ledger.people()[0].cards) == (None, {"running": 1}, 1)


def test_a_job_is_not_waited_for_once_another_worker_speaks_for_its_host(ledger):
    desk = Desk(ledger, [job("a")], host_timeout_s=TIMEOUT_S)
    start_silent(desk)
    ledger.tick(worker("its successor"))
    for _ in range(2):
        desk.lapse()
    assert (desk.queue(), desk.outcomes["a"].cause) == (["a"], "its worker was lost")


def test_a_cancel_ends_a_silent_job_and_its_host_is_sought_until_it_has_heard(ledger):
    desk = Desk(ledger, [job("a")], host_timeout_s=TIMEOUT_S)
    ticket = start_silent(desk)
    ledger.cancel_run("r1", "asked")
    desk.lapse()
    assert (desk.counts, ledger.sought()) == ({"cancelled": 1}, {"gpu1"})
    assert any("gpu1 is silent" in note for note in desk.progress.notes.values())
    assert ledger.tick(worker(), [ticket]).orders == {ticket.token: "stale"}
    assert (desk.finish(ticket), ledger.sought()) == (None, set())


def test_each_choice_of_hosts_has_a_queue_of_its_own_and_a_resume_moves_the_messages(ledger):
    desk = Desk(ledger, numbered(2), hosts=["local", "ada@gpu:1"])
    assert (desk.queue(), desk.queue("gpu@ada%40gpu%3A1@local:3")) == ([], ["j0", "j1"])
    desk.resume()
    assert (desk.queue(), desk.queue("gpu@ada%40gpu%3A1@local:3")) == (["j0", "j1"], [])
