"""What works on the hub works on hosts that see none of its files. The project knows nothing of labq."""

import json
import re
import shutil
import sys
import venv
from contextlib import closing
from pathlib import Path

import pytest

from tests.copies import install, site_of, write
from tests.flower import Flower
from tests.lab import Lab
from tests.nvml import machine
from tests.sshhosts import SshHosts
from tests.waiting import wait_until

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]

NAMES = ["gpu1", "gpu2"]
FACTS = """
    import json, os, socket, subprocess, sys
    import installed, own
    facts = {"host": socket.gethostname(), "installed": installed.version, "own": own.version}
    facts |= {"commit": subprocess.getoutput("git rev-parse HEAD"), "dotenv": open(".env").read()}
    facts |= {"data": open("data/x").read(), "mapped": open("big/x").read(), "env": dict(os.environ)}
    print(json.dumps(facts), os.environ.get("FROM_SHELL", ""))
"""
TRAIN = """
    import os, sys, time
    lr, out, gate = float(sys.argv[1]), sys.argv[2], sys.argv[3:]
    for epoch in range(3):
        print(f"epoch {epoch} loss: {lr + 3 - epoch}", flush=True)
    while gate and not os.path.exists(f"/tmp/{gate[0]}"):
        time.sleep(0.05)
    open(f"{out}/model.ckpt", "w").write(str(lr))
"""
THIRD_IS_BAD = """
    import os, time
    with open("/tmp/arrivals", "a") as file:
        file.write("x")
    loss = {1: 2, 2: 1, 3: 9}[os.path.getsize("/tmp/arrivals")]
    for epoch in range(3):
        print(f"epoch {epoch} loss: {loss}", flush=True)
    time.sleep(600 * (loss == 9))
"""
# Holds 4 of the card's 16 GiB. The first job stays until it has been measured, and the others until the gate opens.
LOAD = """
    import json, os, sys, time
    mine = f"{os.environ['LABQ_TEST_NVML']}.{os.getpid()}.load"
    with open(f"{mine}.partial", "w") as file:
        json.dump({"pid": os.getpid(), "cards": [os.environ["LABQ_GPU_UUIDS"]], "memory": 4 << 30, "busy": 10}, file)
    os.replace(file.name, mine)
    while not os.path.exists(f"{mine}.seen") or os.path.getsize(f"{mine}.seen") < 5:
        time.sleep(0.05)
    while os.path.exists("/tmp/measured") and not os.path.exists(sys.argv[2]):
        time.sleep(0.05)
    open("/tmp/measured", "w").close()
"""
LOSS = {"metrics": {"loss": {"text": "loss: {}", "step": "epoch {}"}}, "minimize": "loss"}


class Hub(Lab):
    def config(self, file="sweep.yaml", /, **keys):
        return super().config(file, **{"python": ".venv/bin/python", "hosts": NAMES, **keys})

    def grid(self, *arguments, code=0, env=(), **keys):
        return self.labq("grid", self.config(**keys), *arguments, code=code, timeout=400, **dict(env))

    def outcomes(self):
        return {it.parent.name: json.loads(it.read_text()) for it in self.run_dir().glob("jobs/*/result.json")}

    def on_hosts(self, pattern):
        return [path for host in self.hosts.values() for path in host.home.glob(f".labq/*/{pattern}")]

    def open_gate(self, name):
        for host in self.hosts.values():
            (host.dir / "tmp" / name).touch()


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """It has no card, and each of its hosts has one."""
    with closing(Hub(tmp_path_factory.mktemp("hub"), LABQ_IDLE_S="600")) as hub, closing(SshHosts(hub)) as hosts:
        env = {"LABQ_TEST_NVML": "/tmp/nvml.json", "PYTHONPATH": "/mnt/nvml"}
        hub.hosts = {name: hosts.start(name, isolated=True, env=env) for name in NAMES}
        for host in hub.hosts.values():
            shutil.copytree(Path(machine.__file__).parent, host.dir / "nvml")
            machine.Machine(host.dir / "tmp/nvml.json", cards=1)
            write(host.dir / "big/x", "the host's")
        venv.create(hub.dir / ".venv", symlinks=True)
        install(site := site_of(hub.dir / ".venv/bin/python"), "installed", "7")
        write(site / "own.pth", f"{hub.dir / 'src'}\n")
        (hub.dir / "big").symlink_to(write(hub.root / "big/x", "the hub's").parent)
        files = {"facts.py": FACTS, "train.py": TRAIN, "load.py": LOAD, "src/own.py": "version = 'frozen'"}
        files |= {".env": "KEY=1", "data/x": "copied", ".gitignore": ".venv\n.env\ndata\nbig\nruns\n*.yaml\n"}
        for name, text in files.items():
            hub.write(name, text)
        hub.run("sh", "-c", "git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm first")
        hub.labq("host", "add", *NAMES, "--map", f"{hub.root / 'big'}=/mnt/big", timeout=400)
        yield hub


def test_a_job_gets_the_hubs_packages_source_and_data_and_none_of_its_shell(hub):
    shell = {"FROM_SHELL": "1", "NAMED": "2", "LD_LIBRARY_PATH": "/of/the/hub"}
    said = hub.grid(command="python facts.py", hosts=["gpu1"], env=shell, name="facts").stderr
    facts = json.loads(hub.labq("logs", "facts").stdout)
    env, commit = facts.pop("env"), hub.run("git", "rev-parse", "HEAD").stdout.strip()
    assert facts == {
        **{"host": "gpu1", "installed": "7", "own": "frozen", "commit": commit},
        **{"dotenv": "KEY=1", "data": "copied", "mapped": "the host's"},
    }
    assert (env["HOME"], env["CUDA_VISIBLE_DEVICES"], shell.keys() & env.keys()) == ("/home/ada", "0", set())
    assert str(hub.root) not in env["PATH"] and sys.prefix not in env["PATH"]
    remedy = 'env: {FROM_SHELL: "${FROM_SHELL}"}'
    assert remedy in said
    said = hub.labq("grid", "sweep.yaml", "--set", remedy.replace(": ", "=", 1), **shell).stderr
    assert "FROM_SHELL" not in said and hub.labq("logs", "facts").stdout.endswith("} 1\n")
    wait_until(lambda: not hub.on_hosts("**/.env"), ".env to leave with the run")
    found = json.loads(hub.labq("doctor", "sweep.yaml", "--json").stdout)
    assert next(each["grade"] for each in found if each["subject"] == "host gpu1") == "ok"


def test_a_sweep_is_live_leaves_its_checkpoints_and_is_fetched_reused_rerun_debugged_and_cleaned(hub):
    flower = Flower(hub)
    keys = {"command": "python train.py {lr} {out} sweep", "grid": {"lr": [1, 2, 3, 4]}, "leave": ["*.ckpt"]}
    run = hub.submit(hub.config(**keys, **LOSS, resources={"gpus": 0}))
    wait_until(lambda: "epoch 2" in hub.labq("logs", run, "lr-1", code=None).stdout, "a live log", 300)
    curves = f"import producers; print([it['value'] for it in producers.load('{run}').series('loss') if it['lr'] == 1])"
    assert hub.run("python", "-c", curves).stdout == "[4.0, 3.0, 2.0]\n"
    wait_until(lambda: {job["host"] for job in hub.status(run)["jobs"]} >= set(NAMES), "both hosts to work", 300)
    hub.open_gate("sweep")
    assert [float(row["loss"]) for row in hub.finished(run)] == [2, 3, 4, 5]
    assert flower.wait_for("lr-1", "SUCCESS")["worker"] == f"celery@{hub.outcomes()['lr-1']['host']}"
    flower.process.kill()
    assert not list(run.rglob("*.ckpt")) and len(hub.on_hosts("left/*/out/model.ckpt")) == 4
    said = hub.labq("debug", run, "lr-1", "--continue", "--", "python", "train.py", "{lr}", "{out}")
    assert "epoch 2 loss: 2.0" in said.stdout and "labq fetch" in said.stderr
    assert "labq fetch RUN" in hub.labq("host", "remove", hub.outcomes()["lr-1"]["host"], code=2).stderr
    hub.labq("fetch", run, "lr-1")
    assert (run / "jobs/lr-1/out/model.ckpt").read_text() == "1.0"
    hub.labq("grid", "sweep.yaml", "--reuse", "--set", "grid.lr=[1, 2]", "--set", "leave=[]")
    assert [bool(row["reused_from"]) for row in hub.results()] == [True, False]  # only what is whole
    hub.labq("resume", run, "--rerun", "lr=2")
    hub.labq("clean", run, "--keep-best", "3", "--yes")
    hub.labq("fetch", run)
    assert sorted(path.read_text() for path in run.rglob("*.ckpt")) == ["1.0", "2.0", "3.0"]
    wait_until(lambda: not hub.on_hosts("left/*"), "the checkpoint from before the rerun to go")


def test_a_retry_and_a_later_stage_go_on_from_files_that_another_host_wrote(hub):
    hub.write("halves.py", "import sys\nopen('half.pt', 'a').write(f'{len(sys.argv)}')\nsys.exit(len(sys.argv) < 2)")
    stages = {
        "train": {"command": "python halves.py", "checkpoint": {"file": "*.pt", "args": "{checkpoint}"}},
        "test": {"after": "train", "command": "sh -c 'echo seen $(cat half.pt)'", "metrics": {"seen": "seen {}"}},
    }
    hub.grid(stages=stages, workdir="own", hosts=["gpu1"], code=1)
    hub.labq("resume", run := hub.run_dir(), "--set", "hosts=[gpu2]", timeout=400)
    assert [(row["host"], row["seen"]) for row in hub.results()] == [("gpu2", ""), ("gpu2", "12.0")]
    hub.labq("resume", run, "--set", "hosts=[gpu1]", "--rerun", hub.results()[1]["job"])
    assert [(row["host"], row["seen"]) for row in hub.results()] == [("gpu2", ""), ("gpu1", "12.0")]


def test_a_bad_point_is_pruned_while_it_runs_and_later_jobs_start_warm(hub):
    hub.write("slow.py", THIRD_IS_BAD)
    search = {"prune": {"method": "asha", "min_step": 1, "factor": 2}}
    hub.grid(command="python slow.py {n}", grid={"n": [1, 2, 3]}, max_parallel=1, hosts=["gpu1"], search=search, **LOSS)
    assert sorted(row["state"] for row in hub.results()) == ["pruned", "succeeded", "succeeded"]
    assert "warm" in [outcome["start"] for outcome in hub.outcomes().values()]


def test_a_recording_has_the_same_bytes_as_on_the_hub(hub):
    hub.write("scene.py", "import random\ndef frames(seed, n_frames):\n    yield from random.sample('abc', 2)")
    found = []
    for name, hosts in (("there", NAMES), ("here", ["local"])):
        keys = {"ds_dir": str(folder := hub.root / name), "n_chunks": 3, "n_frames_per_chunk": 2, "hosts": hosts}
        hub.labq("record", hub.config(function="scene.frames", **keys), timeout=400)
        hub.labq("verify", folder)
        found.append({path.name: path.read_bytes() for path in folder.glob("dumps/*")})
    assert found[0] == found[1] and len(found[0]) == 6


def test_one_command_or_call_runs_there_and_what_cannot_stays_here(hub):
    python = ["--set", "python=.venv/bin/python"]
    assert hub.labq("run", *python, "--", "hostname", timeout=400).stdout.strip() in NAMES  # the hub has no card
    assert hub.labq("call", *python, "--set", "hosts=[gpu2]", "socket.gethostname", timeout=400).stdout == "gpu2\n"
    assert hub.labq("call", *python, "os.getcwd").stdout == f"{hub.dir}\n"
    assert "cannot use gpu1, gpu2: `snapshot: false`" in hub.grid(command="true", snapshot=False, code=2).stderr
    assert "does not use" in hub.grid(command="true", snapshot=False, hosts=None).stderr


def test_jobs_are_packed_and_a_second_hub_takes_its_turn_with_its_own_python_and_leaves_nothing(hub):
    gpu1, second = hub.hosts["gpu1"], {"LABQ_HOME": hub.root / "second", "LABQ_USER": "bo"}
    before = {*gpu1.home.glob(".labq/*"), *gpu1.dir.glob("tmp/labq-*")}
    hub.labq("host", "add", "gpu1", "--python", "/usr/bin/python3", timeout=400, **second)
    keys = {"command": "python load.py {n} /tmp/packed", "grid": {"n": [0, 1, 2]}, "resources": {"per_gpu": "auto"}}
    packed = hub.submit(hub.config(**keys, hosts=["gpu1"], warm=False))
    wait_until(lambda: hub.status(packed)["counts"].get("running") == 2, "two jobs to share the card", 300)
    waiting = hub.submit(hub.config(command="python -V", hosts=["gpu1"], output=str(hub.root / "bos")), **second)
    reason = re.compile(r"tester (\(\w+\) )?has GPU 0")
    wait_until(lambda: reason.search(hub.labq("status", waiting, **second).stdout), "the reason", 120)
    assert not list(waiting.glob("jobs/*/attempts"))
    hub.open_gate("packed")
    assert [row["state"] for run in (packed, waiting) for row in hub.finished(run)] == ["succeeded"] * 4
    [notice] = json.loads(next(waiting.glob("jobs/*/result.json")).read_text())["notices"]
    assert notice["code"] == "other_environment" and "no installed" in notice["text"]
    again = hub.labq("grid", "sweep.yaml", "--reuse", "--dry-run", **second)
    assert "with other packages" in again.stdout + again.stderr
    hub.labq("host", "remove", "gpu1", **second)
    hub.labq("down", **second)
    assert {*gpu1.home.glob(".labq/*"), *gpu1.dir.glob("tmp/labq-*")} <= before
