"""What every helper promises. The adapters are in helpers.py."""

import gc
import os
import signal
import subprocess
import sys
import threading
import traceback
from contextlib import suppress
from itertools import islice
from pathlib import Path

import psutil
import pytest

from labq.errors import BadInput
from labq.parallel import ChildDied
from tests.lab import is_alive
from tests.labq import helpers
from tests.labq.helpers import HELPERS, Broken, Source, shared_memory
from tests.waiting import wait_until

ROOT = Path(__file__).parents[2]
SCRIPT = ["-m", "tests.labq.helpers"]
METHODS = ["fork", pytest.param("spawn", marks=pytest.mark.heavy)]  # a spawned child takes seconds to import torch

every_helper = pytest.mark.parametrize("helper", HELPERS)
every_method = pytest.mark.parametrize("method", METHODS)


@pytest.fixture
def source(tmp_path):
    """Also checks that the test has left no child and no shared memory."""
    before, source = shared_memory(), Source(tmp_path)
    yield source
    assert not [pid for _, pid in source.made() if is_alive(pid)]
    if shared_memory() - before:
        gc.collect()  # a caught exception holds frames, and so the items in them
    assert not shared_memory() - before


def maker_of(source, number):
    return wait_until(lambda: dict(source.made()).get(number), f"row {number} to be begun")


@every_helper
@every_method
def test_an_exception_comes_after_the_items_with_its_type_and_traceback(helper, method, source):
    source.at, source.then, numbers = 4, "raise", []
    with pytest.raises(Broken, match="at 4") as caught, helper(source, method) as stream:
        for number in stream:
            numbers.append(number)
    assert numbers == [0, 1, 2, 3]
    assert 'raise Broken(f"at {number}")' in "".join(traceback.format_exception(caught.value))


@every_helper
@every_method
def test_a_killed_child_raises_in_a_caller_that_waits_for_it(helper, method, source):
    source.at, source.then = 4, "hang"
    killer = threading.Thread(target=lambda: os.kill(maker_of(source, 4), signal.SIGKILL))
    with pytest.raises(ChildDied, match="killed by SIGKILL"), helper(source, method) as stream:
        killer.start()
        list(stream)
    killer.join()


@every_helper
@every_method
def test_leaving_early_ends_a_busy_child(helper, method, source):
    source.at, source.then = 3, "hang"
    with helper(source, method) as stream:
        assert list(islice(stream, 2)) == [0, 1]
        assert is_alive(maker_of(source, 1 if helper is helpers.collector else 3))


@every_helper
@every_method
def test_a_child_sleeps_a_few_items_ahead_of_a_slow_reader(helper, method, source):
    def has_settled():
        """Asleep, and with no CPU time or row added over several looks."""
        with suppress(psutil.NoSuchProcess):
            child = psutil.Process(source.made()[-1][1])
            looks.append((len(source.made()), sum(child.cpu_times()[:2]), child.status()))
        return len(looks) >= 8 and len(set(looks[-8:])) == 1 and looks[-1][2] != psutil.STATUS_RUNNING

    looks = []
    with helper(source, method) as stream:
        assert next(stream) == 0
        if helper is helpers.cache:
            maker_of(source, helpers.CACHED)
        wait_until(has_settled, "the child to sleep")
        assert len(source.made()) <= 7
        assert list(islice(stream, 8)) == list(range(1, 9))


@every_helper
def test_an_argument_that_cannot_be_pickled_is_named(helper, source):
    source.baggage = threading.Lock()
    with pytest.raises(BadInput, match=r"argument .* cannot be pickled: .*lock"), helper(source, "spawn"):
        pass


@pytest.mark.parametrize("helper", [helpers.rebatch, helpers.channel, helpers.collector])
def test_a_wrong_shape_is_named(helper, source):
    source.at, source.then = 1, "widen"
    with pytest.raises(BadInput, match=r"16385.*16384|16384.*16385"), helper(source, "fork") as stream:
        list(stream)


def test_a_full_dev_shm_is_named(tmp_path):
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    shrink = "mount -t tmpfs -o size=1m tmpfs /dev/shm"
    if subprocess.run([*private, shrink], capture_output=True).returncode:
        pytest.skip("this user cannot make a mount namespace, to have a small /dev/shm in")
    used = "du -sk --exclude='__KMP_*' /dev/shm"  # LLVM's OpenMP leaves a file for any child of multiprocessing
    argv = [*private, f'{shrink} && "$@" && {used}', "sh", sys.executable, *SCRIPT, "overfill", tmp_path]
    *lines, left = subprocess.check_output(argv, cwd=ROOT, text=True).splitlines()
    said = dict(line.split(" ", 1) for line in lines)
    assert said.pop("cache") == "gave 0"  # it uses none
    assert len(said) == 7 and all("/dev/shm is full" in text and "--shm-size" in text for text in said.values()), said
    assert left.split()[0] == "0"


def check_nothing_is_left(folder, pids):
    makers = {pid for helper in HELPERS for _, pid in Source(folder / helper.__name__).made()}
    assert len(makers) >= len(HELPERS)
    wait_until(lambda: not any(map(is_alive, makers | pids)), "the children to die")
    ours = tuple(f"torch_{pid}_" for pid in makers | pids)
    assert not [name for name in os.listdir("/dev/shm") if name.startswith(("labq", *ours))]


@pytest.mark.parametrize(
    ("method", "ending"),
    [
        ("fork", "ctrl-c"),
        ("fork", "kill"),
        ("spawn", "kill"),
        pytest.param("spawn", "ctrl-c", marks=pytest.mark.heavy),
        pytest.param("forkserver", "kill", marks=pytest.mark.heavy),
    ],
)
def test_nothing_survives_the_script(local, method, ending):
    script = local.spawn("python", *SCRIPT, "run_all", local.dir, method, cwd=ROOT)
    wait_until(lambda: (local.dir / "ready").exists() or script.poll() is not None, "all helpers to run", 120)
    assert script.poll() is None
    pids = {script.pid, *(child.pid for child in psutil.Process(script.pid).children(recursive=True))}
    if ending == "kill":
        script.kill()
    else:
        os.killpg(script.pid, signal.SIGINT)
    assert script.wait(30) == -(signal.SIGKILL if ending == "kill" else signal.SIGINT)
    check_nothing_is_left(local.dir, pids)
    assert script.log.read_text().count("Traceback") == (ending == "ctrl-c")


@every_method
def test_a_job_that_is_asked_to_stop_exits_by_itself_and_leaves_nothing(bench, method):
    runner = bench.start(
        argv=[sys.executable, *SCRIPT, "run_all", str(bench.src), method], env={"PYTHONPATH": str(ROOT)}
    )
    wait_until((bench.src / "ready").exists, "all helpers to run", 120)
    runner.stop()
    assert runner.wait().code == 0, bench.log
    check_nothing_is_left(bench.src, set())
    assert "Traceback" not in bench.log
