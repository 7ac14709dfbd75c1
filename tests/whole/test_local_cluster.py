"""With no broker set, a private cluster comes when it is needed and goes when it is not."""

import stat

import pytest

from tests.jobs import Steered, states
from tests.waiting import wait_until


def test_two_commands_together_get_one_private_cluster_that_leaves_when_idle(local):
    sweep = Steered(local, [1], hold=True)
    producers = [local.spawn("labq", "grid", "sweep.yaml", LABQ_IDLE_S="2") for _ in range(2)]
    sweep.wait_started(2)
    # The first consumer may have left, idle, while the worker was starting.
    wait_until(lambda: len(list(local.dir.glob("runs/*/summary.csv"))) == 2, "a consumer to hold both runs", 60)
    assert [len(local.running(word)) for word in ("redis-server", "-A workers", "-m results")] == [1, 1, 1]
    (log,) = (local.root / "home").glob("*/redis.log")
    assert stat.S_IMODE(log.parent.stat().st_mode) == 0o700
    assert not local.running("redis-server")[0].net_connections("inet")
    assert not any("libtorch" in area.path for area in local.running("-A workers")[0].memory_maps())
    sweep.release()
    assert [producer.wait(60) for producer in producers] == [0, 0]
    wait_until(lambda: not local.processes(), "the cluster to leave")
    assert local.status()["state"] == "succeeded"
    assert not local.processes()


def test_jobs_get_their_own_submitters_environment_and_any_queue_is_served(local):
    for who, queue in (("first", "gpu"), ("second", "other")):
        assert local.labq("run", "--set", f"queue={queue}", "printenv", "WHO", WHO=who).stdout == f"{who}\n"


def test_down_cancels_resumably_and_leaves_no_process(local):
    sweep = Steered(local, [1, 2, 3], hold=True)
    local.submit()
    sweep.wait_started(2)
    local.labq("down")
    assert not local.processes()
    assert states(local.results()) == ["cancelled"] * 3
    sweep.release()
    local.labq("resume", "0")
    assert states(local.results()) == ["succeeded"] * 3


@pytest.mark.heavy
def test_a_worker_started_by_hand_serves_the_local_cluster_and_keeps_redis_up(local):
    worker = local.start_worker(wait=False)
    wait_until(lambda: "CPU slots" in worker.log.read_text(), "the worker to start")
    Steered(local)
    local.labq("grid", "sweep.yaml")
    assert "Redis stays" in local.labq("down").stderr
    local.labq("grid", "sweep.yaml")
    assert worker.log.read_text().count("CPU slots") == 1
    wait_until(lambda: "succeeded tester-00001-sweep" in worker.log.read_text(), "the worker to log the second run")
    worker.terminate()
    assert worker.wait(30) == 0
    local.labq("down")
    assert not local.processes()


def test_what_the_local_cluster_can_never_run_is_bad_input(local):
    Steered(local, resources={"gpus": 1})
    assert "can never run here" in local.labq("grid", "sweep.yaml", code=2).stderr
    assert not (local.dir / "runs").exists()
    Steered(local, resources={"gpu_ids": [3]})
    assert "gpu_ids is ignored" in local.labq("grid", "sweep.yaml").stderr


def test_on_a_shared_broker_a_producer_starts_a_consumer_if_there_is_none(bare):
    bare.start_worker()
    Steered(bare)
    bare.labq("grid", "sweep.yaml")
    assert len(bare.running("-m results")) == 1
    bare.labq("down")
    assert not bare.running("-m results")
