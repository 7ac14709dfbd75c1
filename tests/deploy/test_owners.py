"""A shared broker with real accounts: ada and bob submit, and `svc` runs the daemons, as in docs/howto/lab.md."""

import json
import os
import re
import signal
import stat

import pytest

from tests import accounts as unix
from tests.lab import read_csv
from tests.smtp import SmtpServer
from tests.waiting import wait_until

pytestmark = pytest.mark.heavy

JOB = """
import os, sys, tempfile, time
os.umask(0o077)
import helper
out, how = sys.argv[1:]
for folder in (out, "."):
    os.write(tempfile.mkstemp(dir=tempfile.mkdtemp(dir=folder))[0], b"kept")
os.makedirs(f"{out}/sealed/inner", exist_ok=True)
os.chmod(f"{out}/sealed", 0o500)
print("score: 1", flush=True)
if how == "killed":
    os.kill(os.getpid(), 9)
if how == "waits":
    time.sleep(100)
sys.exit(how == "fails")
"""
SWEEP = "command: python job.py {out} {how}\nmetrics: {score: 'score: {}'}\nretries: 0\n"


class Site:
    def __init__(self, lab, people):
        self.lab, self.people = lab, people
        self.ada, self.bob, self.svc = people.values()
        self.projects = people.root / "projects"
        self.projects.mkdir()
        os.chown(self.projects, 0, people.gid)
        self.projects.chmod(0o2775)

    def start_worker(self):
        self.lab.wait_for(worker := self.svc.spawn("celery", "-A", "workers", "worker", "-Q", "gpu"))
        return worker

    def start_consumer(self):
        self.svc.spawn("python", "-m", "results")
        wait_until(self.lab.ledger.consumers, "the consumer", 60)

    def project(self, who, config, *, under=None, is_cloned=False):
        folder = (under or self.projects) / f"of-{who.name}"
        first = who.home / "origin" if is_cloned else folder
        who.write(first / "job.py", JOB)
        who.write(first / "helper/__init__.py", "")
        who.write(first / "sweep.yaml", config)
        if is_cloned:
            commit = "git init -q; git add .; git -c user.name=a -c user.email=a@lab.test commit -qm first"
            who.run("sh", "-ec", f"{commit}; git clone -q . {folder}", cwd=first)
        return folder


@pytest.fixture
def site(local, request):
    assert unix.are_possible(), "needs root"
    local.start_redis()
    env = {"LABQ_BROKER": local.env["LABQ_BROKER"], "LABQ_SLOTS": "2", "PYTHONDONTWRITEBYTECODE": None}
    with unix.Accounts("ada", "bob", "svc", umask=getattr(request, "param", 0o077), **env) as people:
        yield Site(local, people)


def reads_and_removes(who, run):
    assert "kept" in who.run("find", run, "-type", "f", "-name", "tmp*", "-exec", "cat", "{}", "+").stdout
    assert not who.run("find", run, "!", "-type", "l", "!", "-readable").stdout
    who.run("rm", "-r", run.parent)


def follow_remedy(who, said):
    who.run("sh", "-ec", re.search(r"`((?:chgrp|chmod|mkdir) [^`]*)`", " ".join(said.split()))[1])


@pytest.mark.parametrize(
    ("site", "is_cloned", "workdir", "has_consumer"),
    [
        (0o002, True, "shared", False),
        (0o022, False, "own", True),
        (0o077, True, "own", False),
        (0o077, False, "shared", True),
    ],
    indirect=["site"],
)
def test_a_submitter_reads_resumes_and_removes_all_that_her_run_made(site, is_cloned, workdir, has_consumer):
    ada = site.ada
    site.start_worker()
    if has_consumer:
        site.start_consumer()
    config = f"{SWEEP}workdir: {workdir}\ngrid: {{how: [works, fails, killed]}}"
    project = site.project(ada, config, is_cloned=is_cloned)
    ada.run("sh", "-c", "umask 077; echo TOKEN=hunter2 > .env", cwd=project)
    said = ada.run("labq", "grid", "sweep.yaml", cwd=project, code=1, timeout=40).stderr
    assert ".env" in said
    (run,) = project.glob("runs/*-sweep")
    assert [row["state"] for row in read_csv(run / "results.csv")] == ["succeeded", "failed", "failed"]
    assert (run / "results.csv").stat().st_uid == (site.svc if has_consumer else ada).uid
    assert not site.bob.run("grep", "-Rs", "hunter2", run, project / ".env", code=None).stdout
    assert "FAIL" not in ada.run("labq", "doctor", "sweep.yaml", cwd=project).stdout
    ada.run("labq", "resume", run, "--resnapshot", cwd=project, code=1)
    assert [row["attempts"] for row in read_csv(run / "results.csv")] == ["1", "2", "2"]
    ada.run("labq", "report", run, cwd=project)
    reads_and_removes(ada, run)


def test_a_submitter_reuses_reruns_lists_and_cleans_what_another_account_made(site):
    ada = site.ada
    site.start_worker()
    site.start_consumer()
    project = site.project(ada, f"{SWEEP}workdir: own\ngrid: {{how: [works]}}")

    def labq(*arguments):
        return ada.run("labq", *arguments, cwd=project)

    labq("grid", "sweep.yaml")
    assert "Reusing 1 of 1" in labq("grid", "sweep.yaml", "--reuse").stderr
    assert "Rerun: 1 job" in labq("resume", "1", "--rerun", "all").stderr  # so svc removes the copy that she made
    assert not (project / "runs/00001-sweep/replaced").exists()
    assert "outputs of 1 job" in labq("clean", "0", "--yes").stderr
    assert not list(project.glob("runs/00000-sweep/jobs/*/out/*"))
    assert [row["best"]["value"] for row in json.loads(labq("runs", "--json").stdout)] == [1, 1]
    reads_and_removes(ada, project / "runs/00001-sweep")


@pytest.mark.parametrize("site", [0o022], indirect=True)
def test_a_job_can_ask_git_and_a_file_that_was_closed_on_purpose_stays_closed(site):
    ada = site.ada
    site.start_worker()
    project = site.project(ada, "command: git rev-parse HEAD", is_cloned=True)
    ada.write(project / "token.txt", "hunter2").chmod(0o600)
    assert "frozen copy of token.txt" in ada.run("labq", "grid", "sweep.yaml", cwd=project).stderr
    assert stat.S_IMODE((project / "runs/00000-sweep/src/token.txt").stat().st_mode) == 0o600
    refused = ada.run("labq", "grid", "sweep.yaml", "--set", "workdir=own", cwd=project, code=2).stderr
    follow_remedy(ada, refused)
    ada.run("labq", "grid", "sweep.yaml", "--set", "workdir=own", cwd=project)


@pytest.mark.parametrize("site", [0o002], indirect=True)
def test_a_consumer_that_a_producer_started_serves_nobody_else(site):
    ada, bob, ledger = site.ada, site.bob, site.lab.ledger
    site.start_worker()
    config = f"{SWEEP}grid: {{how: [works]}}\nmail: {{to: me@lab.test}}"
    ada.run("labq", "grid", "sweep.yaml", cwd=site.project(ada, config))  # hers stays, and knows no mail server
    project = site.project(bob, config)
    with SmtpServer() as server:
        bob.run("labq", "grid", "sweep.yaml", "--detach", cwd=project, **server.environ)
        wait_until(lambda: not ledger.open_runs(), "his run to close")
        assert len(server.mails) == 1
    assert (project / "runs/00000-sweep/results.csv").stat().st_uid == bob.uid

    # With his consumer gone, hers leaves his run alone, and both are told so.
    bob.run("labq", "grid", "sweep.yaml", "--set", "queue=later", "--detach", cwd=project)
    bob.run("labq", "down")
    run = project / "runs/00001-sweep"
    wait_until(lambda: "until bob runs `labq watch" in ada.run("labq", "status", run).stderr, "the news")
    bob.run("labq", "cancel", run)
    assert not (run / "_finished.txt").exists()
    bob.run("labq", "watch", run, code=None)
    assert (run / "_finished.txt").stat().st_uid == bob.uid


def test_a_closed_home_is_named_with_a_remedy_that_works(site):
    ada = site.ada
    site.start_worker()
    project = site.project(ada, f"{SWEEP}grid: {{how: [works]}}", under=ada.home)
    doctor = ada.run("labq", "doctor", "sweep.yaml", cwd=project, code=1).stdout
    assert "chmod" in doctor and "Mount" not in doctor
    assert "chmod" in ada.run("labq", "grid", "sweep.yaml", "--detach", cwd=project).stderr
    assert stat.S_IMODE(ada.home.stat().st_mode) == 0o700
    ledger = site.lab.ledger
    wait_until(lambda: ledger.refusals(*ledger.open_runs()), "the worker to refuse")
    follow_remedy(ada, *ledger.refusals(*ledger.open_runs()).values())
    ada.run("labq", "watch", "0", cwd=project)
    ada.run("labq", "grid", "sweep.yaml", cwd=project)
    assert read_csv(project / "runs/00000-sweep/results.csv")[0]["attempts"] == "1"
    reads_and_removes(ada, project / "runs/00000-sweep")


def test_closed_data_and_a_closed_interpreter_are_named_with_remedies_that_work(site):
    ada = site.ada
    site.start_worker()
    project = site.project(ada, "command: cat data/x.txt\nretries: 0\nsnapshot: {ignore: [data]}")
    ada.write(project / "data/x.txt", "1")
    said = ada.run("labq", "grid", "sweep.yaml", cwd=project, code=1).stderr
    assert re.search("Warning: .*svc.*data", said)
    cause = json.loads(next(project.glob("runs/*/jobs/*/result.json")).read_text())["cause"]
    assert "svc, the worker's account, may not read" in cause
    follow_remedy(ada, cause)
    ada.run("labq", "resume", "0", cwd=project)

    ada.run("python", "-m", "venv", "--without-pip", env := ada.home / "env")
    ada.write(project / "own.yaml", f"command: python -c pass\npython: {env}/bin/python")
    doctor = ada.run("labq", "doctor", "own.yaml", cwd=project, code=1).stdout
    assert "may not run" in doctor
    follow_remedy(ada, ada.run("labq", "grid", "own.yaml", "--detach", cwd=project).stderr)
    ada.run("labq", "watch", "1", cwd=project)


def test_what_a_killed_worker_left_is_its_submitters_too(site):
    ada = site.ada
    for account in site.people.values():
        account.env["LABQ_LEASE_S"] = "4"
    worker = site.start_worker()
    site.start_consumer()
    project = site.project(ada, f"{SWEEP}workdir: own\ngrid: {{how: [waits]}}")
    ada.run("labq", "grid", "sweep.yaml", "--detach", cwd=project)
    run = project / "runs/00000-sweep"
    wait_until(lambda: any("score" in log.read_text() for log in run.glob("jobs/*/log.txt")), "the job")
    worker.send_signal(signal.SIGKILL)
    ada.run("labq", "cancel", run, cwd=project)
    wait_until((run / "_finished.txt").exists, "the run's end")
    reads_and_removes(ada, run)
