"""A job's life under the real runner: what it is given, how it ends, and that nothing of it is left."""

import math
import os
import pickle
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from tests.waiting import wait_until
from workers.endings import Ending
from workers.running import Runner

pytestmark = pytest.mark.usefixtures("either_start")

# Each says "up" once it is in place: a plain child, a daemon in a session of its own, and one that ignores SIGTERM.
FAMILY = """
sh -c 'echo up; exec sleep 600' &
(setsid sh -c 'echo up; exec sleep 600' &)
(setsid sh -c 'trap "" TERM; echo up; exec sleep 600 >/dev/null 2>&1' &)
"""
CHECKPOINTS = """
    import os, signal, sys, time
    signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.1), print("saved"), sys.exit(0)))
    os.write(1, b"up\\n")  # a print could still hold the stream when the signal comes
    while True:  # Python would not notice a signal that came just before one long sleep
        time.sleep(0.05)
"""
STUBBORN = ["sh", "-c", "trap '' TERM; echo up; sleep 600"]


def wait_for_family(bench):
    """Until each has become its `sleep`: in the midst of an exec a process shows no environment."""

    def sleepers():
        with suppress(psutil.Error):
            return sum(process.cmdline() == ["sleep", "600"] for process in bench.survivors())

    wait_until(lambda: sleepers() == 3, "the family to be in place")


def test_output_reaches_the_log_in_order_while_the_job_runs(bench):
    bench.start("""
        import os, sys, time
        print("out"); print("err", file=sys.stderr); print("no newline", end="")
        time.sleep(600)
    """)
    bench.wait_for("no newline")
    assert bench.log == "out\nerr\nno newline"


@pytest.mark.parametrize(("script", "code"), [("true", 0), ("exit 3", 3), ("kill -KILL $$", -9), ("kill 0", -15)])
def test_the_jobs_own_end_is_reported(bench, script, code):
    ended = bench.run(argv=["sh", "-c", script])
    assert (ended.ending, ended.code, ended.error) == (Ending.EXITED, code, None)


def test_arguments_and_variables_arrive_untouched(bench):
    words = ["", "two words", "$HOME;*", "é\n", os.fsdecode(b"\xff")]
    assert bench.run(argv=["printf", "%s|", *words]).code == 0
    assert bench.attempt.log.read_bytes() == os.fsencode("|".join(words) + "|")
    big = {f"BIG{n}": "x" * 100_000 for n in range(4)}
    seen = dict(line.split("=", 1) for line in bench.output(argv=["env"], env=big).splitlines())
    assert seen.items() >= {**big, "LABQ_JOB_DIR": str(bench.job.path), "LABQ_OUT": str(bench.job.out)}.items()
    assert (seen["LABQ_ATTEMPT"], seen["PWD"]) == ("2", str(bench.src))


def test_lightning_is_sent_to_the_jobs_own_folder_unless_the_user_chose_one(bench):
    name = "PL_TRAINER_DEFAULT_ROOT_DIR"
    assert bench.output(argv=["printenv", name]).strip() == str(bench.job.out)
    assert bench.output(argv=["printenv", name], env={name: "mine"}).strip() == "mine"


def test_a_job_starts_with_no_input_no_stray_files_and_default_signals(bench):
    script = "cat; pwd -P; ls /proc/$$/fd; exec grep -E '^Sig(Blk|Ign)' /proc/self/status"
    lines = bench.output(argv=["bash", "-c", script]).splitlines()
    assert lines[:4] == [str(bench.src), "0", "1", "2"]
    assert [int(line.split()[1], 16) & 0x7FFFFFFF for line in lines[4:]] == [0, 0]


def test_what_a_finished_job_left_behind_is_gone_when_it_is_reported(bench):
    runner = bench.start(argv=["sh", "-c", FAMILY + "until [ -e go ]; do sleep 0.02; done"], grace_s=0.1)
    wait_for_family(bench)
    assert len(bench.survivors()) >= 5
    bench.write("go", "")
    ended = runner.wait()
    assert (ended.ending, ended.code, bench.survivors()) == (Ending.EXITED, 0, [])


def test_a_stop_ends_the_whole_tree_even_while_it_forks(bench):
    forker = "trap '' TERM; echo up; while :; do (setsid sleep 600 &); sleep 0.01; done"
    runner = bench.start(argv=["sh", "-c", FAMILY + forker], grace_s=0.2)
    bench.wait_for("up", 4)
    runner.stop()
    ended = runner.wait()
    assert (ended.ending, ended.code, bench.survivors()) == (Ending.STOPPED, -signal.SIGKILL, [])


@pytest.mark.parametrize("wrapper", [[], ["sh", "-c", '"$@"; echo after', "sh"]], ids=["direct", "under a shell"])
def test_a_stopped_job_has_its_grace_and_counts_as_stopped_whatever_its_code(bench, wrapper):
    runner = bench.start(argv=[*wrapper, bench.python, bench.write("train.py", CHECKPOINTS).name])
    bench.wait_for("up\n")
    runner.stop()
    assert (runner.wait().ending, bench.log) == (Ending.STOPPED, "up\nsaved\n")


def test_a_job_keeps_its_helpers_while_it_checkpoints(bench):
    runner = bench.start("""
        import os, signal, subprocess, sys, time
        loader = subprocess.Popen(["sleep", "600"])
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.2), print("loader:", loader.poll()), sys.exit(0)))
        os.write(1, b"up\\n")
        while True:
            time.sleep(0.05)
    """)
    bench.wait_for("up\n")
    runner.stop()
    runner.wait()
    assert (bench.log, bench.survivors()) == ("up\nloader: None\n", [])


def test_a_stop_works_at_once_twice_and_too_late(bench):
    runner = bench.start(argv=["sleep", "600"])
    runner.stop()
    runner.stop()
    ended = runner.wait()
    runner.stop()
    assert (ended.ending, ended.code) == (Ending.STOPPED, -signal.SIGTERM)
    assert runner.wait() is ended


def test_a_suspended_job_is_woken_to_hear_a_stop(bench):
    runner = bench.start(argv=["sh", "-c", "kill -STOP $$; sleep 600"])
    wait_until(lambda: any(process.status() == "stopped" for process in bench.survivors()))
    runner.stop()
    assert runner.wait().code == -signal.SIGTERM


def test_a_timeout_asks_first_and_kills_after_the_grace(bench):
    ended = bench.run(argv=["sleep", "600"], timeout_s=0.05)
    assert (ended.ending, ended.code) == (Ending.TIMED_OUT, -signal.SIGTERM)
    ended = bench.run(argv=STUBBORN, timeout_s=0.5, grace_s=0.1)
    assert (ended.ending, ended.code, bench.survivors()) == (Ending.TIMED_OUT, -signal.SIGKILL, [])


def test_no_grace_means_no_warning(bench):
    assert bench.run(argv=["sleep", "600"], timeout_s=0.05, grace_s=0.0).code == -signal.SIGKILL


def test_a_killed_worker_takes_its_job_along_without_the_long_grace(bench):
    launch = bench.launch(argv=["sh", "-c", FAMILY + "wait"])
    code = "import pickle, sys; from workers.running import Runner; Runner(pickle.load(sys.stdin.buffer)).wait()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE) as worker:
        try:
            worker.stdin.write(pickle.dumps(launch))
            worker.stdin.flush()
            bench.wait_for("up", 3)
        finally:
            worker.kill()
    wait_until(lambda: not bench.survivors(), "the job, and any parent, to go")


def test_a_killed_runner_leaves_no_process_either(bench):
    runner = bench.start(argv=["sh", "-c", FAMILY + "wait"])
    wait_for_family(bench)
    os.kill(runner.pid, signal.SIGKILL)
    ended = runner.wait()
    assert (ended.ending, ended.error.removesuffix(" by signal 9")) == (
        Ending.RUNNER_DIED,
        "the job's runner was killed",
    )
    assert bench.survivors() == []


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP"])
def test_a_signal_to_the_runner_stops_the_job_with_its_grace(bench, name):
    runner = bench.start(CHECKPOINTS)
    bench.wait_for("up\n")
    os.kill(runner.pid, getattr(signal, name))
    ended = runner.wait()
    assert (ended.ending, ended.error, bench.log) == (Ending.SIGNALLED, f"the job's runner got {name}", "up\nsaved\n")


def test_a_later_attempt_ends_this_one_without_a_chance_to_overwrite_its_files(bench):
    runner = bench.start(CHECKPOINTS)
    bench.wait_for("up\n")
    bench.job.begin_attempt(2)
    ended = runner.wait()
    assert (ended.ending, ended.error, bench.log) == (Ending.SUPERSEDED, "attempt 2 has taken over", "up\n")


def test_a_later_attempt_also_cuts_a_grace_short(bench):
    runner = bench.start(argv=STUBBORN)
    bench.wait_for("up\n")
    runner.stop()
    bench.job.begin_attempt(2)
    assert runner.wait().code == -signal.SIGKILL


def test_a_job_is_suspended_while_neither_its_directory_nor_the_ledger_answers(bench):
    def is_suspended():
        return [job.status() for job in bench.survivors() if job.name() == "sleep"] == ["stopped"] * 3

    runner = bench.start(argv=["sh", "-c", FAMILY + "wait"], lease_s=0.5, grace_s=0.1)
    wait_for_family(bench)
    bench.job.path.rename(moved := bench.root / "moved")
    wait_until(is_suspended)
    runner.launch.lease.renewed_at = time.monotonic() + 600
    with ThreadPoolExecutor() as worker:
        ended = worker.submit(runner.wait)
        try:
            wait_until(lambda: not is_suspended(), "the ledger's word to wake it")
            runner.launch.lease.renewed_at = -math.inf
            wait_until(is_suspended)
            moved.rename(bench.job.path)
            wait_until(lambda: not is_suspended(), "its directory to wake it")
        finally:
            runner.stop()
    assert ended.result().ending is Ending.STOPPED


def test_a_job_that_the_runner_suspended_is_not_woken_to_checkpoint(bench):
    runner = bench.start(CHECKPOINTS, lease_s=0.5, grace_s=0.4)
    bench.wait_for("up\n")
    bench.job.path.rename(moved := bench.root / "moved")
    wait_until(lambda: any(process.status() == "stopped" for process in bench.survivors()))
    runner.stop()
    assert (runner.wait().code, (moved / "attempts/1/log.txt").read_text()) == (-signal.SIGKILL, "up\n")


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"argv": ["no-such-tool"]}, "no such program: no-such-tool"),
        ({"argv": ["plain.sh"]}, "Write ./plain.sh"),
        ({"argv": ["./plain.sh"]}, "chmod +x"),
        ({"argv": ["./crlf.sh"]}, "ends in CRLF"),
        ({"argv": ["./bare.sh"]}, "has no #! line"),
        ({"argv": ["./folder"]}, "it is a directory"),
        ({"argv": ["echo", "x" * 3_000_000]}, "arguments are too long"),
        ({"argv": ["echo", "a\0"]}, "NUL"),
        ({"argv": [""]}, "the command is empty"),
        ({"env": {"BIG": "x" * 3_000_000}}, "environment is too large"),
        ({"env": {"A=B": "x"}}, "illegal environment variable name"),
        ({"python": "/no/python"}, "cannot run the interpreter /no/python"),
        ({"python": "false"}, "false does not work as a Python"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_job_that_cannot_start_says_why(bench, changes, why):
    bench.write("plain.sh", "#!/bin/sh\n")
    bench.write("crlf.sh", "#!/bin/sh\r\n").chmod(0o755)
    bench.write("bare.sh", "true\n").chmod(0o755)
    (bench.src / "folder").mkdir()
    (bench.src / "private").mkdir(mode=0)
    search = {"PATH": f"{bench.src}/private:{os.environ['PATH']}"}
    ended = bench.run(**{"argv": ["true"], "env": search, **changes})
    (bench.src / "private").rmdir()
    assert (ended.ending, ended.code) == (Ending.NOT_STARTED, None)
    assert why in ended.error


def test_a_missing_working_directory_is_named(bench):
    assert f"cannot enter the working directory {bench.root}/gone" in bench.run("0", cwd=bench.root / "gone").error


def test_a_worker_keeps_no_descriptor_of_an_ended_job(bench):
    bench.output(argv=["true"])  # the parent has one
    before = set(os.listdir("/proc/self/fd"))
    runners = [Runner(bench.launch(argv=["true"], python=python)) for python in ("/no/python", bench.python)]
    assert [runner.wait().code for runner in runners] == [None, 0]
    assert len(os.listdir("/proc/self/fd")) <= len(before)
