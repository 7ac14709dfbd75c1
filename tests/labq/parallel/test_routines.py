import itertools
import os
import signal
import threading
import time

import pytest
import torch

from labq.errors import BadInput
from labq.parallel import ChildDied, Pipeline, Routine, TensorChannel
from tests.lab import is_alive
from tests.labq.helpers import Broken
from tests.waiting import wait_until


@pytest.fixture(params=[False, True], ids=["thread", "process"])
def process(request):
    return request.param


@pytest.fixture(autouse=True)
def no_thread_is_left():
    before = set(threading.enumerate())
    yield
    wait_until(lambda: set(threading.enumerate()) <= before, "the routines' threads to end")


class Noting(Routine):
    """Counts to `last`, and notes each call in a file. The call named `crash` raises."""

    def __init__(self, file, process, last=None, crash=""):
        super().__init__(process=process)
        self.file, self.last, self.crash, self.number = file, last, crash, 0

    def note(self, call):
        with open(self.file, "a") as file:
            print(call, file=file)
        if call == self.crash:
            raise Broken(call)

    @property
    def notes(self):
        return self.file.read_text().split()

    def setup(self):
        self.note("setup")

    def before_step(self):
        self.note("before")

    def step(self):
        if self.number == self.last:
            raise StopIteration
        self.number += 1
        return self.number

    def after_step(self, result):
        self.note(f"after-{result}")

    def cleanup(self):
        self.note("cleanup")


def test_hooks_run_in_order_around_each_step(tmp_path, process):
    routine = Noting(tmp_path / "notes", process, last=2).start()
    assert routine.ready.is_set() and routine.wait()
    assert routine.notes == ["setup", "before", "after-1", "before", "after-2", "before", "cleanup"]


@pytest.mark.parametrize("how", ["block", "event"])
def test_a_routine_loops_until_it_is_stopped(tmp_path, process, how):
    with Noting(tmp_path / "notes", process) as routine:
        wait_until(lambda: "after-20" in routine.notes)
        assert not routine.wait(0)
        if how == "event":
            routine.stop_event.set()
            assert routine.wait()
    assert routine.notes[-1] == "cleanup"


@pytest.mark.parametrize(("crash", "last"), [("setup", "setup"), ("after-2", "cleanup"), ("cleanup", "cleanup")])
def test_a_crash_is_logged_and_raised_once(tmp_path, process, crash, last, caplog):
    routine = Noting(tmp_path / "notes", process, last=3, crash=crash)
    with pytest.raises(Broken, match=crash):
        routine.start().wait()
    routine.stop()
    assert routine.notes[-1] == last and routine.ready.is_set() == (crash != "setup")
    assert "routine Noting crashed" in caplog.text and "raise Broken(call)" in caplog.text


@pytest.mark.parametrize("kinds", list(itertools.product([False, True], repeat=2)))
def test_items_pass_through_a_pipeline_in_order_and_none_is_dropped(tmp_path, kinds):
    def widen(number):
        return torch.full((20_000,), number) if number % 2 else None

    routines = Noting(tmp_path / "notes", kinds[0], last=40), Routine(widen, process=True)
    pipeline = Pipeline(*routines, Routine(lambda wide: int(wide[-1]), process=kinds[1]))
    assert list(pipeline) == list(range(1, 40, 2))
    assert not any(map(is_alive, pipeline.pids))


@pytest.mark.parametrize("ending", [Broken, StopIteration])
def test_a_routine_that_ends_stops_those_that_feed_it(tmp_path, process, ending):
    def picky(number):
        if number == 4:
            raise ending
        return number

    source, got = Noting(tmp_path / "notes", process), []
    try:
        got += Pipeline(source, Routine(picky, process=process), Routine(lambda number: -number))
    except Broken:
        got.append("broken")
    assert got == [-1, -2, -3] + ["broken"] * (ending is Broken)
    assert source.notes[-1] == "cleanup" and len(source.notes) < 20


def test_a_failed_setup_stops_the_others(tmp_path, process):
    first, second = Noting(tmp_path / "a", process), Noting(tmp_path / "b", process, crash="setup")
    with pytest.raises(Broken):
        Pipeline(first, second).start()
    assert first.notes[-1] == "cleanup"


def test_a_killed_routine_in_the_middle_ends_the_pipeline(tmp_path):
    source = Noting(tmp_path / "notes", False)
    middle = Routine(lambda _: os.kill(os.getpid(), signal.SIGKILL), process=True, name="middle")
    with pytest.raises(ChildDied, match="routine middle was killed by SIGKILL"):
        Pipeline(source, middle, Routine(lambda item: item, process=True)).wait()
    assert source.notes[-1] == "cleanup"


def test_stop_does_not_wait_for_ever_for_a_stuck_step(tmp_path, process, caplog):
    def stuck():
        (tmp_path / "stuck").touch()
        wait_until((tmp_path / "free").exists)

    with Pipeline(Routine(stuck, process=process), grace_s=0.05) as pipeline:
        wait_until((tmp_path / "stuck").exists)
    assert "routine stuck did not stop within 0.05 s" in caplog.text and not any(map(is_alive, pipeline.pids))
    (tmp_path / "free").touch()


def test_a_routine_that_waits_on_a_channel_hears_the_stop(process, caplog):
    with TensorChannel({"x": torch.ones(1)}) as channel, Routine(channel.get, process=process):
        time.sleep(0.05)
    assert not caplog.text


def test_a_stop_request_for_the_job_ends_the_wait_and_runs_the_cleanup(bench):
    runner = bench.start("""
        import labq
        class Idle(labq.parallel.Routine):
            def step(self):
                self.stop_event.wait()
            def cleanup(self):
                print("cleaned up")
        pipeline = labq.parallel.Pipeline(Idle(process=True), Idle(), start_method="fork").start()
        labq.should_stop()
        print("ready")
        pipeline.wait()
    """)
    bench.wait_for("ready")
    runner.stop()
    assert runner.wait().code == 0 and bench.log.count("cleaned up") == 2


@pytest.mark.parametrize(
    ("routines", "text"),
    [([len], "Wrap a function"), ([Routine()], "has no step"), ([Routine(abs)], "abs takes an item, but comes first")],
)
def test_bad_input_is_named(routines, text):
    with pytest.raises(BadInput, match=text):
        Pipeline(*routines)
