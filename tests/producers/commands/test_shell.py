"""`labq shell`, on a real terminal and the stand-in for NVML."""

import os
import signal
from contextlib import closing

import psutil
import pytest

from tests.lab import is_alive
from tests.nvml.machine import Machine
from tests.terminal import Terminal
from tests.waiting import wait_until

WAITER = """
    import os, signal, time
    # Not print: the signal can come while the print below still holds the stream.
    signal.signal(signal.SIGWINCH, lambda *_: os.write(1, b"columns %d\\n" % os.get_terminal_size().columns))
    print("pid", os.getpid(), "card", os.environ["CUDA_VISIBLE_DEVICES"], flush=True)
    time.sleep(170)
"""


def give_a_card(lab):
    lab.env |= Machine(lab.root / "nvml.json", cards=1).env | {"CUDA_VISIBLE_DEVICES": None, "SHELL": "/bin/bash"}
    lab.env["HOME"] = str(lab.root)
    (lab.root / ".bashrc").write_text("PS1='inner> '")
    lab.write("wait.py", WAITER)
    return lab


@pytest.fixture
def host(local):
    return give_a_card(local)


@pytest.fixture
def terminal(host):
    with closing(Terminal(host)) as terminal:
        yield terminal


def started(terminal):
    return psutil.Process(int(terminal.expect(r"pid (\d+) card 0")[1]))


def assert_card_is_free(host):
    assert host.labq("shell", "--", "printenv", "CUDA_VISIBLE_DEVICES", timeout=40).stdout == "0\n"


def test_keys_size_and_exit_codes_are_as_in_a_shell(terminal):
    terminal.type("labq shell -- python wait.py")
    program = started(terminal)
    terminal.resize(30, 123)
    terminal.expect("columns 123")
    terminal.press("\x1a")
    assert terminal.exit_code() == 128 + signal.SIGTSTP
    wait_until(lambda: program.status() == psutil.STATUS_STOPPED, "Ctrl-Z")
    terminal.type("fg")
    wait_until(lambda: program.status() != psutil.STATUS_STOPPED, "fg")
    terminal.press("\x03")
    terminal.expect("KeyboardInterrupt")
    assert terminal.exit_code() == 130
    terminal.type("labq shell")
    terminal.expect("inner> ")
    terminal.type("nohup setsid python wait.py | cat & sleep 170")
    left = started(terminal)
    terminal.press("\x03")
    terminal.expect("inner> ")
    terminal.type("exit 7")
    assert terminal.exit_code() == 7
    assert not is_alive(left.pid)


@pytest.mark.parametrize(
    "end", ["kill -9", *(pytest.param(end, marks=pytest.mark.heavy) for end in ("kill", "holder", "closed"))]
)
def test_the_card_is_kept_from_others_and_given_back_however_it_ends(host, terminal, end):
    terminal.type("labq shell")
    terminal.expect("inner> ")
    terminal.type("python wait.py")
    program = started(terminal)
    second = host.spawn("labq", "shell", "--", "echo", "my turn")
    wait_until(second.log.read_text, "the second to say what it waits for")
    assert "GPU 0 is booked by tester" in second.log.read_text() and second.poll() is None
    _, holder, front = program.parents()[:3]
    if end == "closed":
        terminal.close()
    else:
        os.kill((holder if end == "holder" else front).pid, signal.SIGTERM if end == "kill" else signal.SIGKILL)
    assert second.wait(40) == 0 and "my turn" in second.log.read_text()
    assert not is_alive(program.pid)


@pytest.mark.heavy
def test_time_warns_and_ends_even_a_suspended_program(host, terminal):
    terminal.type("labq shell --time 4s -- python wait.py")
    program = started(terminal)
    terminal.press("\x1a")
    terminal.expect(r"(?s)Stopped.*of --time are left.*--time is up")
    assert_card_is_free(host)
    assert not is_alive(program.pid)
    terminal.type("fg; echo ended=$?")
    terminal.expect("ended=124")


@pytest.mark.heavy
def test_ctrl_c_ends_the_wait_and_a_shell_inside_a_shell_does_not_wait(host, terminal):
    assert host.labq("shell", "--", "labq", "shell", "--", "printenv", "CUDA_VISIBLE_DEVICES").stdout == "0\n"
    first = host.spawn("labq", "shell", "--", "python", "wait.py")
    wait_until(lambda: "pid" in first.log.read_text(), "the first")
    terminal.type("labq shell")
    terminal.expect("tester")
    terminal.press("\x03")
    assert terminal.exit_code() == 130 and "Traceback" not in terminal.shown
    first.terminate()
    assert_card_is_free(host)


@pytest.mark.heavy
@pytest.mark.parametrize("cluster", ["local", "bare"])
def test_it_goes_ahead_of_queued_jobs_and_is_listed(request, cluster):
    lab = give_a_card(request.getfixturevalue(cluster))
    if cluster == "bare":
        lab.env["LABQ_LEASE_S"] = "30"
        lab.start_worker()
    lab.write("job.sh", 'echo job >> "$1/order"; until [ -e "$1/go" ]; do sleep 0.05; done')
    run = lab.submit(lab.config(command="sh job.sh {source} {seed}", seeds=[1, 2, 3]))
    wait_until(lambda: lab.lines("order"), "the first job")
    script = 'echo debug $CUDA_VISIBLE_DEVICES >> "$0/order"; until [ -e "$0/done" ]; do sleep 0.05; done'
    session = lab.spawn("labq", "debug", run, "seed-3", "--", "sh", "-c", script, "{source}")
    wait_until(lambda: "tester" in session.log.read_text(), "it to say what it waits for")
    lab.write("go", "")
    wait_until(lambda: len(lab.lines("order")) > 1, "the next turn")
    wait_until(lambda: "labq debug" in lab.labq("workers").stdout, "labq workers to show it", 15)
    assert lab.lines("order") == ["job", "debug 0"]
    lab.write("done", "")
    assert session.wait(40) == 0
    assert [row["state"] for row in lab.finished(run)] == ["succeeded"] * 3


@pytest.mark.heavy
def test_a_cluster_that_was_started_in_the_shell_outlives_it(host):
    lab_run = ["labq", "run", "--gpus", "0", "--detach", "--", "sleep", "2"]
    host.labq("shell", "--", *lab_run)
    assert [row["state"] for row in host.finished()] == ["succeeded"]
    assert_card_is_free(host)


@pytest.mark.heavy
def test_what_cannot_be_had_is_said(host):
    assert "has 1. Ask for fewer" in host.labq("shell", "--gpus", "2", "--", "true", code=2).stderr
    assert "needs a terminal" in host.labq("shell", code=2).stderr
    assert "expected a duration" in host.labq("shell", "--time", "soon", code=2).stderr
    assert "cannot run absent" in host.labq("shell", "--", "absent", code=127).stderr
    host.env["CUDA_VISIBLE_DEVICES"] = ""
    assert "has no GPU to give" in host.labq("shell", "--gpus", "1", "--", "true", code=2).stderr
    assert "Running without a GPU" in host.labq("shell", "--", "true").stderr
