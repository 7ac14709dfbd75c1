"""`labq.context`, `labq.log` and `labq.should_stop`, inside real jobs and outside."""

import json
import os
import signal
import subprocess
import sys

import pytest

from workers.endings import Ending

SHOW_CONTEXT = "import json, labq; print(json.dumps(vars(labq.context()), default=str))"
POLLS = """
    import os, time, labq
    labq.should_stop()
    print(os.getpid(), "up")
    while not labq.should_stop():
        time.sleep(0.01)
    print("saved")
"""


def test_outside_a_job_the_calls_are_harmless_and_import_nothing_heavy(tmp_path):
    code = """if True:
        import pathlib, signal, sys, labq
        labq.log(step=1, loss=0.5)
        assert not labq.should_stop() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        assert vars(labq.context()) == dict(
            run_dir=None, job_dir=None, out=pathlib.Path.cwd(), params={}, attempt=1, rank=0, world_size=1, device="cpu"
        )
        assert not {"torch", "celery", "redis", "yaml"} & set(sys.modules)
    """
    ran = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env={}, capture_output=True, text=True)
    assert (ran.returncode, ran.stdout, ran.stderr, list(tmp_path.iterdir())) == (0, "", "", [])


def test_the_context_describes_the_attempt(bench):
    bench.job.begin_attempt(1)
    assert json.loads(bench.output(SHOW_CONTEXT, params={"lr": 0.001, "name": "é"})) == {
        "run_dir": str(bench.src.parent),
        "job_dir": str(bench.job.path),
        "out": str(bench.job.out),
        "params": {"lr": 0.001, "name": "é"},
        "attempt": 2,
        "rank": 0,
        "world_size": 1,
        "device": "cpu",
    }


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({"CUDA_VISIBLE_DEVICES": "GPU-a", "RANK": "8"}, [0, 1, "cuda:0"]),
        ({"CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b", "RANK": "3", "LOCAL_RANK": "1", "WORLD_SIZE": "4"}, [3, 4, "cuda:1"]),
        ({"CUDA_VISIBLE_DEVICES": "", "RANK": "1", "WORLD_SIZE": "2"}, [1, 2, "cpu"]),
    ],
)
def test_the_context_names_each_ranks_device(bench, env, expected):
    context = json.loads(bench.output(SHOW_CONTEXT, env=env))
    assert [context["rank"], context["world_size"], context["device"]] == expected


def test_logged_numbers_survive_a_kill(bench):
    ended = bench.run("""
        import os, labq
        labq.log(step=1, loss=0.5, done=False)
        labq.log({"val/loss": 2, "top": {"5": float("inf")}}, lr=0.1)
        os.kill(os.getpid(), 9)
    """)
    assert ended.code == -signal.SIGKILL
    assert [(line["step"], line["metrics"]) for line in bench.logged] == [
        (1, {"loss": 0.5, "done": 0}),
        (None, {"val/loss": 2, "top.5": float("inf"), "lr": 0.1}),
    ]


def test_tensors_are_numbers_and_anything_else_is_left_out_with_one_warning(bench):
    output = bench.output("""
        import labq, numpy, torch
        for step in numpy.arange(2):
            labq.log(step=step, a=torch.ones(1, requires_grad=True) / 2, b=numpy.float32(2), many=torch.ones(3))
    """)
    assert output == "labq.log: many is left out, since it is not one number\n"
    assert [(line["step"], line["metrics"]) for line in bench.logged] == [(n, {"a": 0.5, "b": 2.0}) for n in (0, 1)]


def test_lines_from_several_processes_do_not_mix(bench):
    bench.output("""
        import os, labq
        child = os.fork()
        for step in range(300):
            labq.log({f"m{n}": n for n in range(50)}, step=step)
        child and os.wait()
    """)
    assert sorted(line["step"] for line in bench.logged) == sorted([*range(300)] * 2)


def test_only_rank_zero_is_heard(bench):
    bench.output("import labq; labq.log(loss=1)", env={"RANK": "1", "WORLD_SIZE": "2"})
    assert not bench.attempt.logged.exists()


@pytest.mark.parametrize("wrapper", [[], ["sh", "-c", 'trap : TERM; "$@"', "sh"]], ids=["direct", "under a deaf shell"])
def test_a_job_that_polls_should_stop_gets_to_save(bench, wrapper):
    runner = bench.start(argv=[*wrapper, bench.python, bench.write("train.py", POLLS).name])
    bench.wait_for("up")
    runner.stop()
    assert (runner.wait().ending, runner.wait().code) == (Ending.STOPPED, 0)
    assert bench.log.endswith("saved\n")


def test_a_stopped_job_outlasts_a_sigterm_that_finds_it_exiting(bench):
    runner = bench.start(f"""{POLLS}
    class Unclosed:
        def __del__(self, os=os):
            os.kill(os.getpid(), {signal.SIGTERM:d})
            os.write(1, b"closed\\n")
    unclosed = Unclosed()
    """)
    bench.wait_for("up")
    runner.stop()
    assert (runner.wait().ending, runner.wait().code) == (Ending.STOPPED, 0)
    assert bench.log.endswith("saved\nclosed\n")


def test_a_job_cut_short_by_somebodys_sigterm_does_not_pass_for_a_success(bench):
    runner = bench.start(POLLS)
    bench.wait_for("up")
    os.kill(int(bench.log.split()[0]), signal.SIGTERM)
    assert (runner.wait().ending, runner.wait().code) == (Ending.EXITED, -signal.SIGTERM)
    assert bench.log.endswith("saved\n")


def test_a_job_may_stop_a_polling_child_of_its_own_and_still_succeed(bench):
    bench.write("child.py", POLLS)
    output = bench.output("""
        import subprocess, sys, labq
        child = subprocess.Popen([sys.executable, "child.py"], stdout=subprocess.PIPE)
        child.stdout.readline()
        child.terminate()
        print(child.wait(), labq.should_stop())
    """)
    assert output == "0 False\n"


def test_a_users_own_handler_is_left_alone(bench):
    runner = bench.start("""
        import os, signal, sys, time, labq
        signal.signal(signal.SIGTERM, lambda *_: (print("mine", labq.should_stop()), sys.exit()))
        os.write(1, f"up {labq.should_stop()}\\n".encode())  # a print could still hold the stream when the signal comes
        while True:  # Python would not notice a signal that came just before one long sleep
            time.sleep(0.05)
    """)
    bench.wait_for("False\n")
    runner.stop()
    runner.wait()
    assert bench.log == "up False\nmine True\n"


def test_forked_children_can_still_be_terminated_and_threads_may_ask(bench):
    output = bench.output("""
        import concurrent.futures, multiprocessing, time, labq
        with concurrent.futures.ThreadPoolExecutor() as threads:
            print(threads.submit(labq.should_stop).result(), labq.should_stop())
        forks = multiprocessing.get_context("fork")
        child = forks.Process(target=time.sleep, args=(600,))
        child.start(); child.terminate(); child.join()
        with forks.Pool(1) as pool:
            print(child.exitcode, pool.apply(labq.should_stop))
            pool.apply_async(time.sleep, (600,))
    """)
    assert output == "False False\n-15 False\n"
