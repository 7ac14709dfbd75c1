"""Hosts by SSH whose link fails, a hub that sleeps, and the `hosts` key, against real sshds."""

import json
import signal
import sys
import time

import pytest

from tests.waiting import wait_until

pytestmark = pytest.mark.heavy

LEASE_S, SLEEP_S = 4, 8
JOB = """
import os, sys, time
gate, host = sys.argv[1], os.environ.get("SSH_HOST_UNDER_TEST", "hub")
with open(f"{gate}.starts", "a") as file:
    print(host, file=file)
while not (os.path.exists(gate) or os.path.exists(f"{gate}.{host}")):
    time.sleep(0.05)
print("on:", {"hub": 0, "gpu1": 1, "gpu2": 2}[host])
"""


@pytest.fixture
def gpu1(local, ssh_hosts):
    local.env["LABQ_LEASE_S"] = str(LEASE_S)
    local.write("job.py", JOB)
    host = ssh_hosts.start("gpu1")
    local.labq("host", "add", "gpu1", "--python", sys.executable)
    return host


def config(lab, gate, **keys):
    seed = " {seed}" if "seeds" in keys else ""
    return lab.config(command=f"python job.py {lab.root / gate}{seed}", metrics={"on": "on: {}"}, **keys)


def starts(lab, gate):
    return lab.lines(lab.root / f"{gate}.starts")


def start(lab, gate, **keys):
    run = lab.submit(config(lab, gate, **keys))
    wait_until(lambda: starts(lab, gate), "the job to start", 120)
    return run


def wait_for_job(lab, run, words):
    def has_them():
        job = lab.status(run)["jobs"][0]
        return words in f"{job['state']}: {job['reason']}"

    wait_until(has_them, f"a job with {words!r}", 60)


def ends(lab, run):
    return [(row["state"], row["attempts"], row["on"].removesuffix(".0")) for row in lab.finished(run)]


def test_a_job_outlasts_a_dead_link_and_a_sleep_of_the_hub_does_not_count(local, gpu1):
    local.env["LABQ_IDLE_S"] = "5"
    run = start(local, "gate", hosts=["gpu1"], max_lost=0)
    watch = local.spawn("labq", "watch", run)
    gpu1.relay.down()
    wait_until(lambda: "gpu1 has been silent" in watch.log.read_text(), "the watch to say so")
    wait_for_job(local, run, "running: gpu1 is silent; it moves in")
    ledger, run_id = local.local_ledger, json.loads((run / "run.json").read_text())["id"]
    began, before = time.time(), ledger.silences(run_id)["main"]
    hub = {*local.processes()} - {*gpu1.processes()}
    for process in hub:
        process.send_signal(signal.SIGSTOP)
    (local.root / "gate").touch()
    wait_until(lambda: not gpu1.processes("job.py"), "the job to end")
    time.sleep(SLEEP_S)  # longer than a worker stays idle
    for process in hub:
        process.send_signal(signal.SIGCONT)
    wait_until(lambda: float(ledger.redis.get("labq:clock")) > began + SLEEP_S, "the hub to wake")
    assert before.left_s - ledger.silences(run_id)["main"].left_s < time.time() - began - SLEEP_S
    gpu1.relay.heal()
    assert ends(local, run) == [("succeeded", "1", "1")]


def test_a_job_moves_after_the_timeout_and_its_host_stops_it_on_its_return(local, gpu1):
    run = start(local, "gate", hosts=["gpu1"], host_timeout="6s")
    local.labq("resume", run, "--detach", "--set", "hosts=[gpu1, local]")
    gpu1.relay.down()
    (local.root / "gate.hub").touch()
    assert ends(local, run) == [("succeeded", "2", "0")]
    assert gpu1.processes("job.py")
    gpu1.relay.heal()
    wait_until(lambda: not gpu1.processes("job.py"), "the old attempt to stop", 60)
    assert ends(local, run) == [("succeeded", "2", "0")]


def test_a_late_result_undoes_a_loss_and_what_was_skipped_for_it(local, ssh_hosts, gpu1):
    def stage(gate, **keys):
        return {"command": f"python job.py {local.root / gate}", "metrics": {gate: "on: {}"}, **keys}

    stages = {"a": stage("a"), "b": stage("b"), "after_a": stage("c", after="a"), "after_b": stage("d", after="b")}
    keys = {"hosts": ["gpu1"], "host_timeout": "1s", "max_lost": 0, "max_parallel": 1, "workdir": "own"}
    run = local.submit(local.config(stages=stages, **keys))
    wait_until(lambda: starts(local, "a") or starts(local, "b"), "either job to start", 120)
    lost = "a" if starts(local, "a") else "b"  # the other keeps the run open
    gpu1.relay.down()
    wait_until(lambda: local.status(run)["counts"]["skipped"], "the loss", 60)
    (local.root / lost).touch()
    wait_until(lambda: not gpu1.processes("job.py"), "the job to end")
    gpu1.relay.heal()
    wait_until(lambda: local.status(run)["counts"]["succeeded"], "the late result", 60)
    for gate in "abcd":
        (local.root / gate).touch()
    local.finished(run)
    assert [job["state"] for job in local.status(run)["jobs"]] == ["succeeded"] * 4
    assert starts(local, lost) == ["gpu1"]


def test_a_cancel_does_not_wait_for_a_silent_host_and_reaches_it_later(local, gpu1):
    local.env["LABQ_IDLE_S"] = "3"
    run = start(local, "gate", hosts=["gpu1"])
    gpu1.relay.down()
    wait_for_job(local, run, "gpu1 is silent")
    assert "gpu1 is silent, and is not waited for" in local.labq("cancel", run).stderr
    assert [row["state"] for row in local.finished(run)] == ["cancelled"]
    wait_until(lambda: not local.running("-m results"), "the hub's consumer to leave")
    gpu1.relay.heal()
    wait_until(lambda: not local.processes(), "the job to stop, and all to leave", 90)


def test_jobs_run_only_on_their_hosts_and_a_run_that_waits_for_one_delays_no_other(local, ssh_hosts, gpu1):
    (local.root / "gate").touch()
    gpu2 = ssh_hosts.start("gpu2")
    local.labq("host", "add", "gpu2", "--python", sys.executable)
    local.labq("down")
    gpu2.relay.down()
    stuck = local.submit(config(local, "gate", hosts=["gpu2"], seeds=[1, 2], priority="high"))
    for name, number in (("gpu1", "1"), ("local", "0")):
        run = local.submit(config(local, "gate", hosts=[name], seeds=[1, 2, 3, 4]))
        assert ends(local, run) == [("succeeded", "1", number)] * 4
    wait_for_job(local, stuck, "queued: gpu2 is down")
    local.labq("resume", stuck, "--detach", "--set", "hosts=[gpu1]")
    assert ends(local, stuck) == [("succeeded", "1", "1")] * 2
