"""Real workers on a machine that the NVML stand-in describes."""

import pytest

from tests.jobs import Steered, states
from tests.nvml.machine import Machine
from tests.waiting import wait_until

EXCLUSIVE = """
    import os, sys, time
    cards = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    for card in cards:
        os.mkdir(os.path.join(sys.argv[1], card))  # fails if another job holds it
    time.sleep(0.05)
    for card in cards:
        os.rmdir(os.path.join(sys.argv[1], card))
"""


@pytest.fixture
def machine(bare, long_lease):
    machine = Machine(bare.root / "nvml.json", cards=3)
    bare.env |= {**machine.env, "CUDA_VISIBLE_DEVICES": None}
    return machine


def test_no_two_jobs_hold_one_card(bare, machine):
    bare.start_worker()
    bare.write("job.py", EXCLUSIVE)
    runs = [
        bare.submit(
            bare.config(command="python job.py {source} {x}", grid={"x": list(range(12))}, resources={"gpus": n})
        )
        for n in (1, 2)
    ]
    singles, pairs = map(bare.finished, runs)
    assert states(singles + pairs) == ["succeeded"] * 24
    assert {row["gpus"] for row in singles} == {"0", "1", "2"}
    assert {len(row["gpus"].split()) for row in pairs} == {2}


def test_a_strangers_card_is_left_alone_until_she_leaves(bare, machine):
    machine.add_process(0)
    bare.start_worker(CUDA_VISIBLE_DEVICES=f"0,{machine.uuids[2]}")
    sweep = Steered(bare, [1, 2, 3], hold=True)
    bare.submit()
    sweep.wait_started()
    assert bare.status()["counts"]["running"] == 1
    assert sweep.cards() == {"1": machine.uuids[2]}
    machine.clear(0)
    sweep.wait_started(2)
    assert list(sweep.cards().values()) == [machine.uuids[2], machine.uuids[0]]


def test_jobs_share_the_cards_that_they_name_and_say_when_those_are_busy(bare, machine):
    machine.add_process(1)
    bare.start_worker()
    sweep = Steered(bare, [1, 2, 3, 4], hold=True, resources={"gpu_ids": [1], "per_gpu": 3})
    bare.submit()
    wait_until(lambda: "GPU 1 is busy" in bare.status()["jobs"][0]["reason"], "the reason")
    machine.clear(1)
    sweep.wait_started(3)
    assert bare.status()["counts"]["running"] == 3
    assert set(sweep.cards().values()) == {machine.uuids[1]}


def test_a_cpu_worker_leaves_jobs_to_one_with_cards_unless_they_want_none(bare, machine):
    bare.start_worker(CUDA_VISIBLE_DEVICES="")
    bare.start_worker(CUDA_VISIBLE_DEVICES="1")
    Steered(bare, [1, 2, 3, 4])
    assert {row["gpus"] for row in bare.finished(bare.submit())} == {"1"}
    assert {row["gpus"] for row in bare.finished(bare.submit("sweep.yaml", "--set", "resources.gpus=0"))} == {""}


def test_on_the_local_cluster_the_submitters_visible_devices_limit_her_run_alone(local):
    machine = Machine(local.root / "nvml.json", cards=2)
    sweep = Steered(local, [1, 2], hold=True)
    local.submit(**machine.env, CUDA_VISIBLE_DEVICES="1")
    sweep.wait_started()
    other = local.labq("run", "printenv", "CUDA_VISIBLE_DEVICES", **machine.env, CUDA_VISIBLE_DEVICES=None)
    assert other.stdout.strip() == machine.uuids[0]
    sweep.release()
    assert [row["gpus"] for row in local.finished(local.run_dir(0))] == ["1", "1"]


def test_a_broken_driver_is_an_error_and_no_reason_to_use_cpus(local):
    machine = Machine(local.root / "nvml.json", fault="LIB_RM_VERSION_MISMATCH")
    sweep = Steered(local)
    assert (
        "driver is broken" in local.labq("grid", "sweep.yaml", code=1, **machine.env, CUDA_VISIBLE_DEVICES=None).stderr
    )
    assert not sweep.started()
