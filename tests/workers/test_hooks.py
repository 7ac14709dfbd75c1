"""A test for each private hook of Celery and kombu that workers/hooks.py relies on, with a real worker."""

import json
import signal
import threading
from contextlib import contextmanager

import pytest

from broker.app import make_app
from tests.jobs import Steered, states
from tests.lab import is_alive
from tests.nvml.machine import Machine
from tests.waiting import wait_until

pytestmark = pytest.mark.usefixtures("long_lease")


@pytest.fixture
def app(bare):
    with make_app(bare.env["LABQ_BROKER"]) as app:
        yield app


@contextmanager
def task_events(app):
    """What Flower hears."""
    events = []
    with app.connection() as connection:
        receiver = app.events.Receiver(connection, handlers={"*": events.append})
        thread = threading.Thread(target=receiver.capture, daemon=True)
        thread.start()
        wait_until(lambda: events, "a worker's heartbeat")
        yield events
        receiver.should_stop = True
        thread.join(30)


def test_the_gate_leaves_in_the_queue_what_the_worker_has_no_room_for(bare):
    bare.start_worker(LABQ_SLOTS="1")
    sweep = Steered(bare, [1, 2, 3], hold=True)
    bare.submit()
    sweep.wait_started()
    assert bare.status()["counts"]["running"] == 1
    assert bare.ledger.redis.llen("gpu:3") == 2
    bare.start_worker()
    sweep.wait_started(3)


def test_the_pool_is_sized_from_the_host_and_runs_more_jobs_than_cores(bare, app):
    bare.start_worker(LABQ_SLOTS="5")
    sweep = Steered(bare, range(1, 6), hold=True)
    bare.submit()
    sweep.wait_started(5)
    (stats,) = app.control.inspect(timeout=30, limit=1).stats().values()
    assert stats["pool"]["max-concurrency"] == 5


def test_each_attempt_is_a_task_with_its_true_end_and_terminate_cancels_the_job(bare, app):
    bare.start_worker()
    sweep = Steered(bare, [1, 2, 3])
    sweep.fail(2)
    sweep.hold(3)
    with task_events(app) as events:
        bare.submit()
        sweep.wait_started(3)

        def heard(kind, job):
            ids = [each["uuid"] for each in events if f"'job': '{job}'" in each.get("kwargs", "")]
            return next((each for each in events if each["type"] == kind and each["uuid"] in ids), None)

        app.control.revoke(wait_until(lambda: heard("task-started", "x-3"), "its start")["uuid"], terminate=True)
        assert "'score': 1" in wait_until(lambda: heard("task-succeeded", "x-1"), "a success")["result"]
        assert "told to fail" in wait_until(lambda: heard("task-failed", "x-2"), "a failure")["exception"]
        wait_until(lambda: heard("task-revoked", "x-3"), "a revocation")
        assert heard("task-received", "x-1")["name"] == "grid_point"
    assert states(bare.finished()) == ["succeeded", "failed", "cancelled"]
    assert not any(map(is_alive, sweep.pids()))


def test_the_first_signal_drains_while_control_commands_are_still_answered(bare, app):
    worker = bare.start_worker()
    sweep = Steered(bare, [1, 2, 3], hold=True)
    bare.submit()
    sweep.wait_started(2)
    worker.terminate()
    wait_until(lambda: bare.ledger.hosts()[0].stopping, "the worker to drain")
    assert app.control.ping(timeout=30, limit=1)
    sweep.release()
    assert worker.wait(60) == 0
    assert [job["state"] for job in bare.status()["jobs"]] == ["succeeded", "succeeded", "queued"]
    assert not bare.ledger.hosts()


@pytest.mark.parametrize("signals", [[signal.SIGQUIT], [signal.SIGINT, signal.SIGTERM]])
def test_a_second_signal_or_sigquit_requeues_at_no_cost(bare, signals):
    worker = bare.start_worker()
    sweep = Steered(bare, hold=True, max_lost=0)
    bare.submit()
    sweep.wait_started()
    for number in signals:
        worker.send_signal(number)
        wait_until(lambda: "stopping" in worker.log.read_text(), "the worker to hear")
    assert worker.wait(60) == 0
    assert not is_alive(sweep.pids()[0])
    sweep.release()
    bare.start_worker()
    assert [(row["state"], row["attempts"]) for row in bare.finished()] == [("succeeded", "2")]


def test_the_worker_starts_without_mingling_or_gossip(bare):
    worker = bare.spawn("celery", "-A", "workers", "worker", "-Q", "gpu", "-l", "info", cwd=bare.root)
    wait_until(lambda: " ready." in worker.log.read_text(), "the worker to be ready")
    assert "mingle" not in worker.log.read_text()


def test_an_unforeseen_error_at_the_start_ends_the_worker_and_is_its_last_word(bare):
    machine = Machine(bare.root / "nvml.json")
    machine.path.write_text("")  # so that NVML raises what is no NVMLError
    worker = bare.start_worker(wait=False, **machine.env, CUDA_VISIBLE_DEVICES=None)
    assert worker.wait(60) == 1
    assert "JSONDecodeError" in worker.log.read_text().strip().splitlines()[-1]


def test_a_message_of_a_newer_version_is_left_for_another_worker(bare, app):
    worker = bare.start_worker()
    app.send_task("grid_point", kwargs={"version": 99, "novel": True}, queue="gpu")
    wait_until(lambda: "version 99" in worker.log.read_text(), "the worker to say so")
    worker.terminate()
    assert worker.wait(60) == 0
    (message,) = bare.ledger.redis.lrange("gpu", 0, -1)
    assert "novel" in json.loads(message)["headers"]["kwargsrepr"]


def test_a_worker_outlasts_a_redis_that_refuses_writes_as_with_a_full_disk(bare):
    worker, sweep = bare.start_worker(), Steered(bare, [1])
    bare.ledger.redis.config_set("min-replicas-to-write", 1)
    wait_until(lambda: "ResponseError" in worker.log.read_text(), "Celery to be refused", 60)
    bare.ledger.redis.config_set("min-replicas-to-write", 0)
    bare.submit()
    sweep.wait_started()
    assert worker.poll() is None
