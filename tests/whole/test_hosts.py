"""`labq host`, and the link that keeps a worker on each host, against real sshds."""

import json
import os
import pty
import select
import signal
import subprocess
import sys
import time
import venv

import pytest

from labq.model.paths import RunPaths
from tests.nvml.machine import Machine
from tests.waiting import wait_until

pytestmark = pytest.mark.heavy

JOB = """
import os, sys, time
print("where", os.environ.get("SSH_HOST_UNDER_TEST", "hub"), os.environ.get("FROM_PROFILE"), flush=True)
while sys.argv[1:] and not os.path.exists(sys.argv[1]):
    time.sleep(0.05)
print("loss: 1")
"""
WORKER = "-A workers worker"


def listed(lab):
    return {row["name"]: row for row in json.loads(lab.labq("host", "list", "--json").stdout)}


def submit(lab, *, gate=None, **keys):
    lab.write("job.py", JOB)
    if not (lab.dir / ".venv").exists():  # labq's own has torch, and each host would get a copy
        venv.create(lab.dir / ".venv", symlinks=True)
    command = f"python job.py {gate or ''}".strip() + " {seed}" * ("seeds" in keys)
    return lab.submit(lab.config(command=command, python=".venv/bin/python", metrics={"loss": "loss: {}"}, **keys))


def wait_running(lab):
    wait_until(lambda: "where" in lab.labq("logs", lab.run_dir(), code=None).stdout, "the job to start", 120)


def pids(host):
    return [process.pid for process in host.processes(WORKER)]


def test_a_host_runs_jobs_with_its_login_environment_and_is_left_as_it_was(local, ssh_hosts):
    gpu1 = ssh_hosts.start("gpu1", isolated=True)
    (gpu1.home / ".profile").write_text("echo Welcome; export FROM_PROFILE=yes\n")
    assert "gpu1: added, with no GPU, 2 CPU slots." in local.labq("host", "add", "gpu1").stdout
    assert listed(local)["gpu1"]["state"] == "idle"
    local.finished(submit(local, hosts=["gpu1"]), 180)
    assert "where gpu1 yes" in local.labq("logs", local.run_dir()).stdout
    assert "gpu1" in [worker["ssh_name"] for worker in json.loads(local.labq("workers", "--json").stdout)]
    diagnoses = json.loads(local.labq("doctor", "--json").stdout)
    assert any(each["subject"] == "host gpu1" and "reached" in each["text"] for each in diagnoses)
    local.labq("host", "remove", "gpu1")
    assert [path.name for path in gpu1.home.iterdir()] == [".profile"]
    assert list((gpu1.dir / "tmp").iterdir()) == []
    wait_until(lambda: not gpu1.processes(), "the host to be empty")
    assert listed(local) == {}


@pytest.mark.parametrize("shell", ["/usr/bin/tcsh", "/usr/bin/fish"])
def test_any_login_shell_serves_and_may_print_a_greeting(local, ssh_hosts, shell):
    gpu1 = ssh_hosts.start("gpu1", shell=shell)
    (gpu1.home / ".cshrc").write_text("echo -n Welcome\n")
    (gpu1.home / ".login").write_text("setenv LABQ_SLOTS 5\n")
    (gpu1.home / ".config/fish").mkdir(parents=True)
    (gpu1.home / ".config/fish/config.fish").write_text("echo -n Welcome; status is-login; and set -x LABQ_SLOTS 5\n")
    assert "5 CPU slots" in local.labq("host", "add", "gpu1", "--dir", "it's a \\n folder!").stdout
    assert (gpu1.home / "it's a \\n folder!").is_dir()


def test_a_host_that_cannot_serve_is_refused_with_the_cause_and_others_are_added(local, ssh_hosts):
    closed = ssh_hosts.start("closed", sshd={"AllowStreamLocalForwarding": "no"})
    full = ssh_hosts.start("full", isolated=True, room="1m")
    ssh_hosts.start("off").relay.down()
    ssh_hosts.start("locked", sshd={"AuthorizedKeysFile": "none"})
    ssh_hosts.start("good")
    with open(ssh_hosts.config, "a") as config:  # what a user has for her own sessions
        config.write(f" ControlMaster auto\n ControlPath {local.root}/own\n RemoteCommand tmux\n RequestTTY force\n")
        config.write(f" LocalForward {local.root}/none/a /b\n ExitOnForwardFailure yes\n")
    said = local.labq("host", "add", "closed", "full", "off", "locked", "good", code=1).stderr
    assert "closed: its sshd does not forward Unix sockets" in said
    assert "full: /home/ada/.labq has only 1 MiB free. Make room there, or name another folder with --dir" in said
    assert "See that `ssh off` works" in said
    assert "type `labq host add locked` in a terminal" in said
    assert list(listed(local)) == ["good"]
    assert [*closed.home.iterdir(), *full.home.iterdir()] == []
    assert "no program there" in local.labq("host", "add", "good", "--python", "nowhere", code=2).stderr
    assert "Did you mean `good`" in local.labq("host", "remove", "god", code=2).stderr
    local.labq("host", "add", "good", "--map", "/data=/usr")
    local.labq("host", "add", "good")
    assert listed(local)["good"]["maps"] == {"/data": "/usr"}


def test_a_hub_without_cards_leaves_jobs_to_a_host_that_is_not_up_yet(local, ssh_hosts):
    gpu1 = ssh_hosts.start("gpu1", env=Machine(local.root / "nvml.json", cards=3).env)
    stuck = ssh_hosts.start("stuck")
    assert "2 x Stand-in (16 GiB)" in local.labq("host", "add", "gpu1", "--gpu-ids", "1,2").stdout
    local.labq("host", "add", "stuck")
    local.labq("down")
    gpu1.relay.down()
    stuck.relay.stall()
    run = submit(local)
    wait_until(lambda: "gpu1 is down" in local.labq("status", run).stdout, "the reason")
    assert listed(local)["gpu1"]["state"] == "down"
    gpu1.relay.heal()
    local.finished(run, 180)
    (job,) = local.status(run)["jobs"]
    assert job["gpus"] in ([1], [2])
    local.labq("host", "remove", "stuck", "--forget")
    stuck.relay.down()
    local.labq("down")
    wait_until(lambda: not local.processes(), "nothing to be left")


def test_a_worker_outlives_its_link_and_the_hub_and_is_replaced_if_it_dies(local, ssh_hosts):
    gpu1, gate = ssh_hosts.start("gpu1"), local.root / "gate"
    local.labq("host", "add", "gpu1")
    run = submit(local, gate=gate, hosts=["gpu1"])
    wait_running(local)
    before, connections = pids(gpu1), gpu1.relay.connections
    gpu1.relay.cut()
    wait_until(lambda: gpu1.relay.connections > connections, "a new connection")
    for process in {*local.processes()} - {*gpu1.processes()}:  # as at a reboot
        process.kill()
    gate.touch()
    local.status(run)
    assert [(row["state"], row["attempts"]) for row in local.finished(run)] == [("succeeded", "1")]
    assert pids(gpu1) == before
    gate.unlink()
    submit(local, gate=gate, hosts=["gpu1"])
    wait_running(local)
    os.kill(before[0], signal.SIGKILL)
    wait_until(lambda: set(pids(gpu1)) - set(before), "another worker")


def test_a_connection_that_is_lost_while_it_is_set_up_gets_its_tunnel_again(local, ssh_hosts):
    ssh_hosts.start("gpu1")
    local.labq("host", "add", "gpu1", "--python", sys.executable)
    script = f"""
    {ssh_hosts.command} "$@" || exit
    case "$*" in *"-O forward"*redis.sock*)
        if mkdir {local.root}/lost; then
            {ssh_hosts.command} "$1" "$2" -O exit gpu1
            while [ -e "$2" ]; do sleep 0.05; done
        fi
    esac
    """
    local.env["LABQ_SSH"] = f"sh {local.write(local.root / 'ssh.sh', script)}"
    assert [row["state"] for row in local.finished(submit(local, hosts=["gpu1"]), 180)] == ["succeeded"]
    assert (local.root / "lost").exists()


def test_what_a_lost_host_was_sending_goes_when_the_run_ends(local):
    run = submit(local, gate=local.root / "gate")
    (folder := RunPaths(run).incoming("lost")).mkdir()
    (folder / "half").touch()
    (local.root / "gate").touch()
    local.finished(run)
    assert not folder.exists()


def test_removing_a_host_moves_its_running_job_at_no_cost(local, ssh_hosts):
    hosts, gate = {name: ssh_hosts.start(name) for name in ("gpu1", "gpu2")}, local.root / "gate"
    local.labq("host", "add", *hosts)
    run = submit(local, gate=gate, hosts=list(hosts), retries=0)
    wait_running(local)
    (busy,) = [name for name, host in hosts.items() if host.processes("job.py")]
    local.labq("host", "remove", busy)
    gate.touch()
    assert [row["state"] for row in local.finished(run, 180)] == ["succeeded"]
    assert list(hosts[busy].home.iterdir()) == []


def test_all_leave_when_idle_and_new_options_replace_a_worker(local, ssh_hosts):
    gpu1 = ssh_hosts.start("gpu1", env=Machine(local.root / "nvml.json", cards=2).env)
    local.env["LABQ_IDLE_S"] = "4"
    local.labq("host", "add", "gpu1", "--gpu-ids", "0")
    run = submit(local, gate=local.root / "gate", seeds=[1, 2])
    wait_running(local)
    local.labq("host", "add", "gpu1", "--gpu-ids", "1")
    wait_until(lambda: '"stopping"' in local.labq("workers", "--json").stdout, "the worker to make way")
    (local.root / "gate").touch()
    local.finished(run)
    assert sorted(job["gpus"] for job in local.status(run)["jobs"]) == [[0], [1]]
    wait_until(lambda: not local.processes() and not gpu1.processes(), "all to leave", 90)


def test_outputs_that_were_left_on_a_host_are_not_deleted_unasked(local, ssh_hosts):
    gpu1 = ssh_hosts.start("gpu1")
    local.labq("host", "add", "gpu1")
    (left := next(gpu1.home.glob(".labq/*")) / "left/run/job").mkdir(parents=True)
    (left / "model.ckpt").touch()
    assert "model.ckpt. Bring them home with `labq fetch RUN`" in local.labq("host", "remove", "gpu1", code=2).stderr
    assert (left / "model.ckpt").exists()
    local.labq("host", "remove", "gpu1", "--yes")
    assert list(gpu1.home.iterdir()) == []


def typing(lab, password, *arguments):
    """Run labq in a terminal, and return what that showed."""
    near, far = pty.openpty()
    argv = ["setsid", "--ctty", "--wait", "labq", *map(str, arguments)]
    child = subprocess.Popen(argv, cwd=lab.dir, env=lab.env, stdin=far, stdout=far, stderr=far)
    shown, deadline = "", time.monotonic() + 120
    while select.select([near], [], [], 0.1)[0] or child.poll() is None:
        assert time.monotonic() < deadline, shown
        if select.select([near], [], [], 0)[0]:
            shown += os.read(near, 4096).decode()
            if shown.endswith("password: "):
                os.write(near, f"{password}\n".encode())
    os.close(near)
    os.close(far)
    assert child.returncode == 0, shown
    return shown


def test_a_password_is_asked_for_in_the_terminal_and_never_by_the_daemon(local, ssh_hosts):
    gpu1 = ssh_hosts.start("gpu1", isolated=True, password="sesame")
    assert typing(local, "sesame", "host", "add", "gpu1").count("password: ") == 1
    local.finished(submit(local, hosts=["gpu1"]), 180)  # on the connection that was kept
    local.labq("down")
    run = submit(local, hosts=["gpu1"])
    wait_until(lambda: "type `labq host add gpu1`" in local.labq("status", run).stderr, "the remedy")
    tries = gpu1.relay.connections
    time.sleep(3)  # in which a host that is down is tried twice
    assert "wants a login" in listed(local)["gpu1"]["why"]
    assert gpu1.relay.connections == tries
    assert "password: " in typing(local, "sesame", "watch", run)
    assert local.status(run)["state"] == "succeeded"
