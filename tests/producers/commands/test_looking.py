"""status, watch, logs and workers, on real runs."""

import json
import os
import pty
import re
import signal
import subprocess
import time
from contextlib import suppress
from types import SimpleNamespace

import pytest

from labq.model.outcome import Outcome
from labq.model.spec import Job
from labq.model.states import State
from producers.terminal.progress import eta_s
from tests.jobs import Steered, states
from tests.nvml.machine import GIB, Machine
from tests.waiting import wait_until

RETRIED = """
    import os, sys, time
    rank, attempt = os.environ["RANK"], os.environ["LABQ_ATTEMPT"]
    print(f"10%\\r100%\\nrank {rank} of attempt {attempt}", flush=True)
    while attempt == "1" and not os.path.exists(os.path.join(sys.argv[1], "go")):
        time.sleep(0.02)
    print("no end of line", end="")
    sys.exit(attempt == "1")
"""
CTRL_C_AS_THE_BAR_LOADS = """
    import signal, sys
    from producers.cli import main
    class Finder:
        def find_spec(self, name, *_):
            if name == "rich.progress":
                signal.raise_signal(signal.SIGINT)
    sys.meta_path.insert(0, Finder())
    main()
"""


def in_terminal(lab, *argv, then=lambda: None, until=b"", **env):
    """All that a command draws on a terminal of 80 columns. `then` is called once it has drawn `until`."""
    ours, theirs = pty.openpty()
    env = lab._env({"TERM": "xterm-256color", "COLUMNS": "80", **env})
    with subprocess.Popen(argv, cwd=lab.dir, env=env, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        drawn = b""
        with suppress(OSError):
            while data := os.read(ours, 1 << 16):
                drawn += data
                if then and until in drawn:
                    then = then()
    os.close(ours)
    return process.returncode, drawn.decode()


@pytest.mark.usefixtures("long_lease")
def test_workers_and_watch_show_each_card_and_why_a_worker_is_left_out(bare):
    machine = Machine(bare.root / "nvml.json", cards=2)
    machine.add_process(1, memory=3 * GIB)
    machine.set_card(1, busy=87)
    bare.start_worker(**machine.env, CUDA_VISIBLE_DEVICES=None)
    sweep = Steered(bare, [1, 2, 3], maximize="score")
    sweep.hold(3)
    elsewhere = bare.write("env/python", "#!/bin/sh\n")
    elsewhere.chmod(0o755)
    bare.submit(LABQ_USER="ada-ng")
    sweep.wait_started(3)
    bare.submit("sweep.yaml", "--set", f"python={elsewhere}", "--set", "queue=later")
    elsewhere.unlink()
    bare.start_worker("later")

    def told():
        found = json.loads(bare.labq("workers", "--json").stdout)
        return any(each["left_out"] for each in found) and next(each for each in found if each["cards"])

    ours, theirs = wait_until(told, "a worker to leave the run")["cards"]
    assert ours["jobs"] == [{"owner": "ada-ng", "run": "00000-sweep", "job": "x-3"}]
    assert (theirs["used"], theirs["utilisation"], theirs["jobs"]) == (3 * GIB, 87, [])
    listed = bare.labq("workers").stdout
    assert re.search(r"1 +Stand-in +3\.0/16 +87% +\(is busy", listed)
    assert re.search(r"left out of tester-00001-sweep: .* has no .*env/python", listed)

    code, drawn = in_terminal(bare, "labq", "watch", "0", until=b"x-3", then=lambda: sweep.release(3), NO_COLOR="1")
    assert code == 0
    assert not re.search(r"\x1b\[[0-9;]*m", drawn)
    lines = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", drawn).splitlines()
    assert max(map(len, lines)) <= 80
    assert any("2/3 jobs" in line for line in lines)
    assert any(re.search("ada-ng +00000-sweep +x-3", line) for line in lines)
    assert [line.split()[0] for line in lines[-4:]] == ["x", "3", "2", "1"]


def test_an_interrupted_watch_leaves_the_run_going_and_logs_marks_each_job(lab):
    sweep = Steered(lab, [1, 2], hold=True)
    sweep.fail(2)
    lab.submit()
    watcher, follower = lab.spawn("labq", "watch"), lab.spawn("labq", "logs", "0", "-f")
    wait_until(lambda: "0/2 jobs" in watcher.log.read_text(), "the first view", 60)
    watcher.send_signal(signal.SIGINT)
    assert watcher.wait(30) == 130
    assert "\x1b" not in watcher.log.read_text()
    sweep.release()
    assert states(lab.finished()) == ["succeeded", "failed"]
    assert follower.wait(60) == 0
    assert {"[x-1] score: 1", "[x-2] RuntimeError: told to fail"} <= set(follower.log.read_text().splitlines())
    assert lab.labq("logs", "0", "x-2", "-n", "1").stdout == "RuntimeError: told to fail\n"
    assert "fits 2 jobs" in lab.labq("logs", "0", "x-", code=2).stderr
    assert "Failed: exit code 1: RuntimeError: told to fail" in lab.labq("watch", code=1).stdout


def test_logs_follows_every_rank_into_the_next_attempt(lab):
    lab.write("job.py", RETRIED)
    lab.submit(lab.config(command="python job.py {source}", ddp={"ranks": 2}, retries=1), verb="train")
    follower = lab.spawn("labq", "logs", "0", "-f")
    wait_until(lambda: follower.log.read_text().count("of attempt 1") == 2, "both ranks", 60)
    lab.write("go", "")
    assert follower.wait(60) == 0
    first, second = follower.log.read_bytes().decode().split("--- attempt 2 ---\n")
    assert "[rank 1] rank 1 of attempt 1\n" in first
    said = ("100%", "rank {} of attempt 2", "no end of line")
    assert sorted(second.splitlines()) == sorted(f"[rank {n}] {line.format(n)}" for n in (0, 1) for line in said)
    assert "rank 1 of attempt 1" in lab.labq("logs", "0", "--attempt", "1", "--rank", "1").stdout
    assert "has no attempt 3" in lab.labq("logs", "0", "--attempt", "3", code=2).stderr


def test_logs_follows_a_job_that_is_run_afresh(lab):
    sweep = Steered(lab, [1, 2])
    sweep.hold(2)
    lab.submit()
    wait_until(lambda: "succeeded" in lab.labq("status", "0").stdout, "the first job", 60)
    follower = lab.spawn("labq", "logs", "0", "-f")
    wait_until(lambda: "score: 1" in follower.log.read_text(), "its output", 60)
    lab.labq("resume", "0", "--rerun", "x=1", "--detach")
    sweep.release(2)
    assert follower.wait(60) == 0
    assert follower.log.read_text().count("score: 1") == 2


def test_the_status_of_a_large_run_is_short_and_does_not_read_its_jobs(lab):
    Steered(lab, range(300), queue="nobody")
    run = lab.submit()
    assert len(lab.labq("status", "0", "--state", "waiting").stdout.splitlines()) == 1 + 296
    plan = run / ".labq" / "plan.jsonl"
    plan.write_text(plan.read_text().partition("\n")[0] + "\n")
    head, _, *rows = lab.labq("status", "0").stdout.splitlines()
    assert head == "runs/00000-sweep: running (296 waiting, 4 queued)"
    assert len(rows) == 4
    assert all("no worker serves queue nobody" in row for row in rows)


def test_status_loads_nothing_that_it_does_not_need(local):
    loaded = local.labq("status", PYTHONPROFILEIMPORTTIME="1").stderr
    packages = set(re.findall(r"\| +(\w+)$", loaded, re.MULTILINE))
    assert "click" in packages
    assert not packages & {"celery", "kombu", "pydantic", "rich", "yaml", "jinja2", "torch", "numpy", "psutil"}


def test_the_eta_weighs_each_stage_by_its_own_jobs_and_counts_what_has_passed():
    jobs = [Job(f"{stage}{number}", "", stage) for stage in ("train", "test") for number in range(3)]
    outcomes = {
        "train0": Outcome(State.SUCCEEDED, seconds=10_000),
        "test0": Outcome(State.SUCCEEDED, seconds=1000),
        "train1": Outcome(State.RUNNING, started=time.time() - 4000),
        "test1": Outcome(State.RUNNING, started=time.time() - 5000),
    }
    view = SimpleNamespace(jobs=jobs, outcome=lambda job: outcomes.get(job.name, Outcome()))
    assert eta_s(view, 6) == pytest.approx((6000 + 0 + 10_000 + 1000) / 2, rel=0.02)
    assert eta_s(view, 8) - eta_s(view, 6) == pytest.approx((10_000 + 1000) / 2, rel=0.02)  # a search's next point


def test_ctrl_c_cancels_a_run_whose_progress_bar_is_still_loading(lab):
    Steered(lab, [1, 2], hold=True)
    script = lab.write("impatient.py", CTRL_C_AS_THE_BAR_LOADS)
    code, drawn = in_terminal(lab, "python", script, "grid", "sweep.yaml")
    assert code == 130
    assert "Cancelling." in drawn
    assert states(lab.finished()) == ["cancelled"] * 2
