"""Which jobs start warm, what is remembered, the restart, and the life of parents."""

import os
import signal

import pytest

from tests.lab import is_alive
from tests.waiting import wait_until
from workers.endings import Ending
from workers.warm import starts
from workers.warm.starts import STARTS

SETS_A_VARIABLE = """
    import os, sys, labq
    print("top"); labq.log(top=1)
    if sys.argv[2:]: os.environ[sys.argv[1]] = sys.argv[2]
    import helper, heavy
    print(heavy.MODE, heavy.THREADS, helper.COLOUR)
"""


def warm_up(twins, script="import heavy", *words):
    twins.write("job.py", script)
    assert [(twins.see(*words).code, twins.ended.start) for _ in range(2)] == [(0, "cold"), (0, "warm")]


def next_run(twins):
    STARTS.keep_only(())
    twins.run_key += "+"


def warm_parents(twins):
    return [parent for parent in twins.parents() if "-S" not in parent.cmdline()]


@pytest.mark.parametrize("words", [["-c", "pass"], ["-I", "job.py"], ["-X", "dev", "job.py"], ["."]], ids=str)
def test_any_other_command_starts_cold(twins, words):
    twins.write("job.py", "")
    twins.write("__main__.py", "")
    assert [twins.see(*words).code for _ in range(2)] == [0, 0]
    assert (twins.ended.start, twins.ended.start_why) == ("cold", "it is not `python script.py` or `python -m module`")


def test_without_warm_start_there_is_no_parent(twins):
    twins.write("job.py", "import heavy")
    assert [twins.see(warm=False).code for _ in range(2)] == [0, 0]
    assert (twins.ended.start, twins.ended.start_why, twins.parents()) == ("cold", "`warm` is false", [])


def test_long_jobs_stay_cold(twins, monkeypatch):
    monkeypatch.setattr("workers.warm.profiles.SHORT_S", 0.01)
    twins.write("job.py", "import time; time.sleep(0.02)")
    twins.see(), twins.see()
    assert (twins.ended.start, twins.ended.start_why) == ("cold", "its jobs are too long to gain")


def test_a_library_that_only_a_later_job_imports_is_learnt_too(twins):
    warm_up(twins, "import sys\nif sys.argv[1:]: import heavy")
    whys = [(twins.see("job.py", "more"), twins.ended.start_why)[1] for _ in range(2)]
    assert whys == ["preloaded no library", "preloaded heavy"]


@pytest.mark.parametrize("change", [None, "edited", "damaged"])
def test_the_next_run_begins_warm_unless_the_script_or_the_memory_changed(twins, change):
    warm_up(twins)
    next_run(twins)
    (memory,) = twins.root.glob("home/*/warm/*.json")
    assert memory.parent.stat().st_mode & 0o077 == 0
    if change == "edited":
        twins.write("job.py", "import heavy  # again")
    if change == "damaged":
        memory.write_text('{"version": 1, "lesson": {"libraries": [3]}}')
    assert (twins.see().code, twins.ended.start) == (0, "cold" if change else "warm")


@pytest.mark.parametrize("name", ["HEAVY_MODE", "OMP_NUM_THREADS", "COLOUR", "HELPER_A"])
def test_a_job_that_would_have_imported_otherwise_starts_again_cold_and_so_do_the_rest(twins, name):
    warm_up(twins, SETS_A_VARIABLE)
    cold = twins.see("job.py", name, "5", warm=False)
    again = twins.see("job.py", name, "5")
    top, said, rest = again.log.split("\n", 2)
    assert (again.code, top, rest, len(twins.logged)) == (0, "top", cold.log, 1)
    assert said.startswith(f"labq: starting again, cold: {name}")
    assert (twins.ended.start, twins.survivors()) == ("cold", [])
    assert twins.see("job.py", name, "5") == cold
    next_run(twins)
    assert twins.see("job.py", name, "5") == cold


def test_a_variable_that_no_library_reads_may_differ(twins):
    warm_up(twins, SETS_A_VARIABLE)
    assert (twins.see("job.py", "CUDA_VISIBLE_DEVICES", "1").log.count("top"), twins.ended.start) == (1, "warm")


def test_a_folder_that_only_a_later_job_adds_is_caught_at_the_import(twins):
    twins.write("lib/plugin.py", "")
    warm_up(twins, "import sys; sys.path += sys.argv[1:]; import heavy; print(bool(heavy.plugin))")
    assert twins.see("job.py", "lib").log.endswith("True\n")
    assert twins.ended.start_why.startswith("started again: the project's plugin.py")


def test_a_mismatch_in_a_forked_child_restarts_the_whole_job(twins):
    script = """
        import os, sys
        if sys.argv[1:] and not os.fork():
            os.environ["HEAVY_MODE"] = "child"; import heavy; print(heavy.MODE); os._exit(0)
        if sys.argv[1:]: os.wait()
        import heavy; print(heavy.MODE)
    """
    warm_up(twins, script)
    assert twins.see("job.py", "fork").log.splitlines()[1:] == ["child", "plain"]


def test_a_rank_that_must_start_again_sends_its_group_back_to_the_queue(twins):
    warm_up(twins, SETS_A_VARIABLE)
    endings = [twins.begin("job.py", "HEAVY_MODE", "5", rank=1).wait() for _ in range(2)]
    assert [(ended.ending, ended.start) for ended in endings] == [(Ending.RESTART, "warm"), (Ending.EXITED, "cold")]


def test_a_dead_parent_costs_one_cold_start_and_harms_no_running_job(twins):
    script = """
        import heavy, os, sys, time
        print("up")
        while sys.argv[1:] and not os.path.exists("go"): time.sleep(0.01)
    """
    warm_up(twins, script)
    running = twins.begin("job.py", "wait")
    twins.wait_for("up")
    (parent,) = warm_parents(twins)
    parent.kill()
    wait_until(lambda: not is_alive(parent.pid))
    twins.write("go", "")
    assert (running.wait().code, running.wait().start) == (0, "warm")
    assert [(twins.see().code, twins.ended.start) for _ in range(2)] == [(0, "cold"), (0, "warm")]


def test_a_run_whose_parents_keep_dying_does_without(twins):
    twins.install("other.py", "import os\nif 'LABQ_OUT' not in os.environ: os.abort()")
    twins.write("job.py", "import other")
    assert [twins.see().code for _ in range(starts.MAX_LOSSES + 2)] == [0] * (starts.MAX_LOSSES + 2)
    assert "parents have died" in twins.ended.start_why


def test_a_parent_that_makes_way_for_another_is_not_taken_to_have_died(twins, monkeypatch):
    choose = STARTS.choose

    def choose_as_another_job_starts(launch, argv, env):
        start = choose(launch, argv, env)
        choose(launch, argv, env | {"OTHER": "1"})
        return start

    monkeypatch.setattr(starts, "MAX_PARENTS", 1)
    warm_up(twins)
    with monkeypatch.context() as crowded:
        crowded.setattr(STARTS, "choose", choose_as_another_job_starts)
        for _ in range(starts.MAX_LOSSES):
            assert (twins.see().code, twins.ended.start_why) == (0, "its parent was gone")
    assert (twins.see().code, twins.ended.start) == (0, "warm")


@pytest.mark.parametrize("stopped", [True, False])
def test_a_hung_parent_holds_up_neither_a_stop_nor_the_job(twins, monkeypatch, stopped):
    twins.install("other.py", "import os, time\nif 'LABQ_OUT' not in os.environ: time.sleep(600)")
    twins.write("job.py", "import other; print('ran')")
    twins.see()
    monkeypatch.setattr(starts, "PATIENCE_S", 600.0 if stopped else 0.1)
    runner = twins.begin()
    if stopped:
        runner.stop()
    assert (runner.wait().ending, twins.log) == ((Ending.STOPPED, "") if stopped else (Ending.EXITED, "ran\n"))


def test_a_job_stopped_while_its_parent_imports_never_runs(twins):
    twins.install("other.py", "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)")
    twins.write("job.py", "open('ran', 'a').write('.'); import other")
    go = twins.write("go", "")
    twins.see()
    go.unlink()
    runner = twins.begin()
    runner.stop()
    assert runner.wait().ending is Ending.STOPPED
    go.touch()
    twins.see()
    wait_until(lambda: not twins.survivors())
    assert (twins.ended.start, (twins.src / "ran").read_text()) == ("warm", "..")


def test_an_install_retires_the_parent(twins):
    warm_up(twins, "import heavy; print(bool(heavy.plugin))")
    twins.install("plugin.py", "")
    assert [(twins.see().log, twins.ended.start) for _ in range(2)] == [("True\n", "cold"), ("True\n", "warm")]


def test_parents_are_bounded_and_leave_with_their_run_or_when_idle(twins, monkeypatch):
    monkeypatch.setattr(starts, "MAX_PARENTS", 2)
    warm_up(twins, "")
    for number in range(3):
        twins.see(env={"OTHER": str(number)})
    STARTS.keep_only([twins.run_key])
    wait_until(lambda: len(twins.parents()) == 2, "the oldest parents to leave")
    STARTS.keep_only(["another run"])
    wait_until(lambda: not twins.parents(), "the run's parents to leave")
    twins.see()
    monkeypatch.setattr(starts, "IDLE_S", 0.0)
    STARTS.keep_only([twins.run_key])
    wait_until(lambda: not twins.parents(), "the idle parent to leave")


def test_a_killed_runner_leaves_no_fork_of_a_forked_job(twins):
    script = """
        import os, sys, time
        if sys.argv[1:]:
            if not os.fork():
                os.setsid()
                if os.fork(): os._exit(0)
                os.close(2); print("up")
            time.sleep(600)
    """
    warm_up(twins, script)
    runner = twins.begin("job.py", "hide")
    twins.wait_for("up")
    os.kill(runner.pid, signal.SIGKILL)
    assert (runner.wait().ending, twins.survivors(), len(warm_parents(twins))) == (Ending.RUNNER_DIED, [], 1)


FIRST_JOB = """
    import os, sys, time
    os.environ["HEAVY_MODE"] = "fast"
    def pause(name):
        print(name)
        while not os.path.exists(name): time.sleep(0.01)
    import heavy
    pause("one")
    import other
    pause("two")
    print(heavy.MODE)
"""


def prepare(has_more_jobs=True):
    """As two heartbeats do."""
    for _ in range(2):
        STARTS.prepare(lambda run: has_more_jobs)
        STARTS._preparing.join()


def test_a_parent_imports_while_the_first_job_runs_if_others_wait(twins, monkeypatch):
    monkeypatch.setattr(starts, "SETTLED_S", 0.0)
    twins.install("other.py", "import __main__\nif 'job.py' not in __main__.__file__: open('imports', 'a').write('.')")
    twins.write("job.py", FIRST_JOB)
    first = twins.begin()
    twins.wait_for("one")
    prepare(has_more_jobs=False)
    assert not warm_parents(twins)
    prepare()
    (early,) = warm_parents(twins)
    twins.write("one", "")
    twins.wait_for("two")
    prepare()
    wait_until(lambda: (twins.src / "imports").exists() and not is_alive(early.pid), "a parent with both libraries")
    twins.write("two", "")
    assert first.wait().start == "cold"
    assert not list(twins.root.glob("**/*.draft"))
    cold = twins.log
    assert (twins.see().log, twins.ended.start_why) == (cold, "preloaded heavy, other")
    assert (twins.src / "imports").read_text() == "."


def test_a_first_job_that_is_killed_teaches_nothing_and_leaves_no_draft(twins):
    twins.write("job.py", "import heavy, os; os.kill(os.getpid(), 9)")
    assert [(twins.see().code, twins.ended.start) for _ in range(2)] == [(-9, "cold")] * 2
    assert not list(twins.root.glob("**/*.draft"))
