"""DDP with real torch on hosts by SSH, each with a network of its own."""

import subprocess
import sysconfig

import pytest

from tests.waiting import wait_until

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(600)]

TRAIN = """
import os, sys, time
sys.path.append("/mnt/packages")
import torch, torch.distributed as dist
dist.init_process_group(os.environ["LABQ_BACKEND"])
print("met at", os.environ["MASTER_ADDR"], flush=True)
while os.path.exists("/mnt/wait"):
    time.sleep(0.05)
total = torch.tensor(dist.get_rank() + 1.0)
dist.all_reduce(total)
print("total:", total.item())
open(os.path.join(os.environ["LABQ_OUT"], f"rank{dist.get_rank()}"), "w").close()
dist.destroy_process_group()
"""


def test_groups_on_one_host_and_across_hosts_whatever_becomes_of_their_links(local, ssh_hosts):
    local.env["LABQ_LEASE_S"] = "10"
    local.write("train.py", TRAIN)
    ssh_hosts.lent["packages"] = sysconfig.get_path("purelib")  # a copy of torch takes long
    gpu1, gpu2 = hosts = [ssh_hosts.start(name, isolated=True) for name in ("gpu1", "gpu2")]
    local.labq("host", "add", "gpu1", "gpu2", "--python", "/usr/bin/python3", timeout=600)

    def submit(*names):
        keys = {"ddp": {"ranks": 2, "nodes": len(names)}, "hosts": list(names), "metrics": {"total": "total: {}"}}
        return local.submit(local.config(command="python train.py", **keys), verb="train")

    def has_met(run, *addresses):
        log = run / "jobs/main/log.txt"
        return log.exists() and any(f"met at {address}" in log.read_text() for address in addresses)

    def check(run):
        assert [(row["total"], row["attempts"]) for row in local.finished(run, 300)] == [("3.0", "1")]
        assert sorted(path.name for path in (run / "jobs/main/out").iterdir()) == ["rank0", "rank1"]

    (gpu1.dir / "wait").touch()
    run = submit("gpu1", "gpu2")
    wait_until(lambda: has_met(run, gpu1.address, gpu2.address), "the ranks to meet", 300)
    for host in hosts:
        host.relay.down()
    wait_until(lambda: "is silent" in local.labq("status", run).stdout, "a silence")
    (gpu1.dir / "wait").unlink()
    wait_until(lambda: not any(host.processes("train.py") for host in hosts), "the ranks to end")
    for host in hosts:
        host.relay.heal()
    check(run)

    # The hub's worker, on the hosts' network.
    local.spawn(
        "ip", "netns", "exec", ssh_hosts.spare_namespace().name, "celery", "-A", "workers", "worker", "-Q", "gpu"
    )
    ledger = local.local_ledger
    wait_until(lambda: [it.on_demand for it in ledger.hosts() if not it.ssh_name] == [False], "that worker", 90)
    check(submit("gpu1", "local"))
    check(run := submit("gpu2"))
    assert has_met(run, "127.0.0.1")

    subprocess.run(["ip", "-n", gpu2.namespace.name, "route", "flush", "dev", "eth0"], check=True)
    run = submit("gpu1", "gpu2")
    assert [row["state"] for row in local.finished(run, 120)] == ["failed"]
    reason = local.status(run)["jobs"][0]["reason"]
    assert "gpu1 cannot reach gpu2 at" in reason or "gpu2 cannot reach gpu1 at" in reason
    assert "LABQ_ADVERTISE_ADDR" in reason
