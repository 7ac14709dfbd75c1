import json
import os
import signal
import venv

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.waiting import wait_until

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}


def tracked(code, **track):
    """A job's code, with a `track` block as the worker would have written it down."""
    return f"""
import json, os, signal, sys, time
with open(os.environ["LABQ_CONTEXT"]) as file:
    info = json.load(file)
with open(os.environ["LABQ_CONTEXT"], "w") as file:
    json.dump({{**info, "track": {track!r}}}, file)
import labq
{code}"""


def scalars(bench):
    folder = bench.job.path / "tensorboard"
    if not folder.exists():
        return {}
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}, purge_orphaned_data=False).Reload()
    return {tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def test_tensorboard_has_every_value_once_the_job_has_ended(bench):
    code = """
for step in range(1000):
    labq.log(step=step * 2, loss=step, val={"top": 0.5})
labq.log(step=float("nan"), loss=1)
labq.log(last=3)
assert not {"tensorboard", "torch"} & set(sys.modules)
"""
    assert bench.output(tracked(code, tensorboard=True, wandb=None)) == ""
    found = scalars(bench)
    assert found["loss"] == [(step * 2, step) for step in range(1000)]
    assert len(found["val.top"]) == 1000 and found["last"] == [(1001, 3)]
    assert not bench.survivors()


def test_values_show_while_the_job_runs_and_outlive_its_kill(bench):
    code = """
labq.log(step=1, loss=1)
while not os.path.exists("go"):
    time.sleep(0.02)
labq.log(step=2, loss=2)
os.kill(os.getpid(), signal.SIGKILL)
"""
    runner = bench.start(tracked(code, tensorboard=True))
    wait_until(lambda: scalars(bench), "the first value")
    (bench.src / "go").touch()
    assert runner.wait().code == -signal.SIGKILL
    assert scalars(bench) == {"loss": [(1, 1), (2, 2)]}


def test_of_several_processes_each_value_comes_once_and_only_from_rank_zero(bench):
    code = """
import multiprocessing
def work(step, rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    labq.log(step=step, loss=step)
for together in ([(1, 0), (2, 0), (9, 1)], [(3, 0)]):
    children = [multiprocessing.get_context("fork").Process(target=work, args=each) for each in together]
    [child.start() for child in children], [child.join() for child in children]
"""
    bench.output(tracked(code, tensorboard=True))
    assert sorted(scalars(bench)["loss"]) == [(1, 1), (2, 2), (3, 3)]


def test_a_broken_tracker_is_one_line_in_the_log(bench):
    bench.job.path.mkdir(parents=True, exist_ok=True)
    (bench.job.path / "tensorboard").write_text("in the way")
    log = bench.output(tracked("for step in range(100): labq.log(step=step, loss=1)", tensorboard=True))
    assert log.startswith("labq: the tracker tensorboard gave up") and log.count("\n") == 1
    assert len(bench.logged) == 100


def test_a_missing_tracker_says_how_to_install_it(bench, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    bench.python = str(tmp_path / "bare" / "bin" / "python")
    log = bench.output(tracked("labq.log(loss=1)", tensorboard=True, wandb={}), env=OFFLINE)
    assert "pip install tensorboard" in log and "pip install wandb" in log


def test_a_frozen_tracker_stalls_neither_the_job_nor_its_exit(bench):
    code = """
labq.log(step=0, loss=1)
while not os.path.exists("go"):
    time.sleep(0.02)
for step in range(1, 10000):
    labq.log(step=step, loss=1)
"""
    runner = bench.start(tracked(code, tensorboard=True), env={"LABQ_TRACK_FLUSH_S": "0.1"})
    [follower] = wait_until(lambda: [each for each in bench.survivors() if each.cmdline()[-1:] == ["tensorboard"]])
    os.kill(follower.pid, signal.SIGSTOP)
    (bench.src / "go").touch()
    assert runner.wait().code == 0
    assert len(bench.logged) == 10000 and "did not finish within 0.1 s" in bench.log
    assert not bench.survivors()


def wandb_records(path):
    """W&B's file is a 7-byte header, then records that each have one too. These stay within its first block."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at = path.read_bytes(), 7
    assert len(data) < 32768
    while at < len(data):
        end = at + 7 + int.from_bytes(data[at + 4 : at + 6], "little")
        yield Record.FromString(data[at + 7 : end])
        at = end


def as_dict(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


@pytest.mark.heavy
def test_wandb_gets_one_run_for_a_job_with_its_parameters_and_values(bench, tmp_path):
    env = {**OFFLINE, "HOME": str(tmp_path)}
    code = tracked("for step in (5, 3): labq.log(step=step, loss=step / 2)", wandb={"project": "digits", "tags": ["a"]})
    for _ in range(2):
        assert "labq:" not in bench.output(code, params={"lr": 0.1}, env=env)
    files = sorted(bench.job.path.glob("wandb/offline-run-*/*.wandb"))
    assert len({path.name for path in files}) == 1
    records = list(wandb_records(files[-1]))
    run = next(each.run for each in records if each.HasField("run"))
    assert (run.project, run.run_group, run.display_name, list(run.tags)) == ("digits", "run dir", "job", ["a"])
    assert as_dict(run.config.update)["lr"] == 0.1
    history = [as_dict(each.history.item) for each in records if each.HasField("history")]
    assert [(each["step"], each["loss"]) for each in history] == [(5, 2.5), (3, 1.5)]
    assert any(each.HasField("exit") for each in records)
    assert not bench.survivors()
