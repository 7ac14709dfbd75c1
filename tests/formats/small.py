"""One sample for each release, of the small formats that lie inside runs, LABQ_HOME and the meeting place."""

import json
import shutil
from contextlib import closing, suppress

import psutil

from broker.meeting import notes
from broker.remote import registry
from labq.model import attempt, code, left, paths
from labq.reading import stored
from producers.submitting import restarting
from producers.submitting.reuse import inputs
from results import narrowing
from tests.jobs import Steered
from tests.nvml.machine import Machine
from tests.sshhosts import SshHosts
from tests.waiting import wait_until

# Each format's version, and where the sample has such a file.
FORMATS = {
    "result": (paths.RESULT_FORMAT, "runs/*/jobs/*/result.json"),
    "series": (stored.FORMAT_VERSION, "runs/*/jobs/*/attempts/*/.series"),
    "command": (attempt.COMMAND_FORMAT, "runs/*/jobs/*/attempts/*/command.json"),
    "code": (code.FORMAT, "runs/*/.labq/code/*"),
    "inputs": (inputs.FORMAT, "runs/*/.labq/inputs/*"),
    "cleaned": (1, "runs/*/jobs/*/.cleaned"),
    "best": (narrowing.FORMAT_VERSION, "best.yaml"),
    "limit": (1, "runs/*/.labq/limit.json"),
    "restart": (restarting.FORMAT, "runs/*/.labq/restart.json"),
    "left": (left.FORMAT, "runs/*/jobs/*/.left.json"),
    "hosts": (registry.VERSION, "hosts.json"),
    "note": (notes.VERSION, "locks/labq-turns.*"),
}
VERSIONS = {name: version for name, (version, _) in FORMATS.items()}

TRAIN = """
    import sys
    for epoch in range(1, 4):
        print("loss:", float(sys.argv[1]) / epoch, flush=True)
    open("model.pt", "w").write(sys.argv[1])
"""


def write(lab):
    """Three runs: one was mended and cleaned, one left its outputs on a host, and one lost power in a rerun."""
    machine = Machine(lab.root / "nvml.json", cards=2)
    lab.env |= machine.env | {"CUDA_VISIBLE_DEVICES": None}
    lab.write("train.py", TRAIN)
    keys = {"command": "python train.py {x} {seed}", "metrics": {"loss": "loss: {}"}, "minimize": "loss"}
    keys |= {"workdir": "own", "grid": {"x": [1, 2]}, "seeds": [1, 2]}
    lab.labq("grid", lab.config("mended.yaml", **keys))
    lab.write("train.py", TRAIN + "    print('done')\n")
    lab.labq("resume", "mended", "--resnapshot", "--rerun", "x-1_seed-1")
    lab.labq("best", "mended", "-o", "best.yaml")
    lab.labq("clean", "mended", "--keep-best", "1", "--yes")

    with closing(hosts := SshHosts(lab)):
        hosts.start("gpu1")
        lab.labq("host", "add", "gpu1", "--python", "/usr/bin/python3")
        lab.labq("grid", lab.config("away.yaml", **keys, hosts=["gpu1"], leave=["*.pt"], resources={"gpus": 0}))

        job = Steered(lab, [1, 2], hosts=["local"])
        job.hold(1), job.hold(2)
        run = lab.submit()
        job.wait_started(2)
        lab.labq("limit", run, "1")
        for worker in lab.running("-A workers worker"):  # so that the rerun waits for its job to stop
            worker.suspend()
        lab.spawn("labq", "resume", run, "--rerun", "x=1")
        wait_until((run / ".labq/restart.json").exists, "the rerun to begin")
        for process in lab.processes():
            with suppress(psutil.Error):
                process.kill()
    shutil.copy(next(lab.root.glob("home/*/hosts.json")), lab.dir)
    shutil.copytree(machine.env["LABQ_LOCKS"], lab.dir / "locks")
    for page in lab.dir.glob("runs/*/report.html"):  # large, and for people only
        page.unlink()
    lab.write("versions.json", json.dumps(VERSIONS, indent=1))
