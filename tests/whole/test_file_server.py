"""Runs on a network file system that stalls, fails, and remembers that a file was not there."""

import signal
import time
from contextlib import closing

import psutil
import pytest

from labq.files import exists_now
from labq.reading.logs import Tailer
from tests.fileserver import FileServer
from tests.labq.recording.datasets import both_formats, dataset_in, record
from tests.waiting import wait_until

pytestmark = pytest.mark.heavy

LEASE_S = 3
# It computes without touching the file server, and shows its progress on a local disk.
TRAIN = """
    import os, sys, time
    marks = sys.argv[1]
    with open(f"{marks}/starts", "a") as file:
        print(os.getpid(), file=file)
    while not os.path.exists(f"{marks}/go"):
        with open(f"{marks}/steps", "a") as file:
            print("step", file=file)
        sum(range(300_000))
        time.sleep(0.05)
    print("loss: 0.5")
"""


@pytest.fixture
def server(tmp_path_factory):
    with closing(FileServer(tmp_path_factory.mktemp("server"))) as server:
        yield server


def train(lab, server, **keys):
    """Start the daemons and one job. Returns the worker, the run and the job's process."""
    lab.write("train.py", TRAIN)
    lab.config(command=f"python train.py {lab.dir}", output=str(server.path / "runs"), **keys)
    worker = lab.start_worker()
    lab.start_consumer()
    run = lab.submit()
    return worker, run, psutil.Process(int(wait_until(lambda: lab.lines("starts"))[0]))


def runs_on_for(lab, seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        steps = len(lab.lines("steps"))
        wait_until(lambda steps=steps: len(lab.lines("steps")) > steps, "another step", 10)


def finish(lab, server, run):
    lab.write("go", "")
    (row,) = lab.finished(server.behind / run.relative_to(server.path))
    return row["state"], row["attempts"]


def test_a_job_runs_through_a_stall_and_is_suspended_only_while_the_ledger_is_silent_too(bare, server):
    _, run, job = train(bare, server, quiet_timeout=2)
    with server.stalled():
        runs_on_for(bare, 2 * LEASE_S)
        bare.redis.send_signal(signal.SIGSTOP)
        wait_until(lambda: job.status() == psutil.STATUS_STOPPED, "the job to be suspended")
        time.sleep(LEASE_S)  # longer than its quiet_timeout
        bare.redis.send_signal(signal.SIGCONT)
        wait_until(lambda: job.status() != psutil.STATUS_STOPPED, "the ledger to wake it")
        runs_on_for(bare, 1)
    assert finish(bare, server, run) == ("succeeded", "1")


def test_a_job_that_ends_in_a_stall_keeps_its_result_and_holds_up_no_run_on_another_disk(bare, server):
    _, run, _ = train(bare, server, workdir="own")
    with server.stalled():
        bare.write("go", "")
        other = bare.submit(bare.config("other.yaml", command=f"sleep {LEASE_S + 1}"))
        assert [(row["state"], row["attempts"]) for row in bare.finished(other)] == [("succeeded", "1")]
    assert finish(bare, server, run) == ("succeeded", "1")


def test_a_suspended_job_dies_without_another_step_once_the_disk_shows_its_successor(bare, server):
    worker, run, job = train(bare, server)
    (attempts,) = (server.behind / run.relative_to(server.path)).glob("jobs/*/attempts")
    with server.stalled():
        worker.send_signal(signal.SIGSTOP)
        wait_until(lambda: job.status() == psutil.STATUS_STOPPED, "the job to be suspended")
        steps = bare.lines("steps")
        (attempts / "2").mkdir()
    wait_until(lambda: not job.is_running(), "the job to be killed")
    assert bare.lines("steps") == steps


@pytest.mark.parametrize("workdir", ["shared", "own"])
def test_a_job_that_dies_of_a_failing_disk_runs_again_at_no_cost_when_it_is_back(bare, server, workdir):
    _, run, job = train(bare, server, workdir=workdir)
    with server.failing():
        runs_on_for(bare, 1.5 * LEASE_S)
        bare.write("go", "")  # its last line cannot be printed
        wait_until(lambda: not job.is_running(), "the job to fail")
        time.sleep(1)  # for the worker and the consumer to draw any wrong conclusion
    assert finish(bare, server, run) == ("succeeded", "2")


def test_another_hosts_file_is_found_though_it_was_missing_a_moment_ago(server):
    path = server.path / "folder" / "file"
    assert not exists_now(path) and not list(server.behind.iterdir())
    (server.behind / "folder").mkdir()
    assert not path.parent.exists() and not exists_now(path)
    (server.behind / "folder" / "file").write_text("here")
    assert not path.exists()
    assert exists_now(path) and path.read_text() == "here"


def test_pruning_follows_a_log_that_it_looked_for_too_early(server):
    tailer = Tailer(server.path / "attempts" / "1" / "metrics.jsonl")
    assert not list(tailer.new_bytes())
    (server.behind / "attempts" / "1").mkdir(parents=True)
    (server.behind / "attempts" / "1" / "metrics.jsonl").write_text("line\n")
    assert list(tailer.new_bytes()) == [b"line\n"]


@both_formats
def test_a_chunk_that_another_host_recorded_is_not_declared_lost(server, format):
    here, there = (dataset_in(root / "data", format) for root in (server.path, server.behind))
    record(there, 0)
    chunk = here.chunk(1)
    assert not chunk.is_settled() and not chunk.inspect().receipt
    record(there, 1)
    assert chunk.is_settled() and chunk.inspect().receipt
