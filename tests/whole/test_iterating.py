"""Rerun, reuse, debug and clean, where they meet (see docs/howto/iterating.md)."""

import json
import re
import shlex

import pytest

from tests.recordings import Recorder

pytestmark = pytest.mark.heavy

TRAIN = """
    import os, sys
    x, out = sys.argv[1:3]
    print(x, file=open("MARKS/started", "a"))
    if os.path.exists("MARKS/fail"):
        sys.exit(1)
    open(out + "/model", "w").write(x)
    open(out + "/m.csv", "w").write(f"acc,loss\\n0,9\\n{x},3\\n")
"""
TEST = "import sys; print('final:', open(sys.argv[1] + '/model').read())"
STAGES = {
    "train": {"command": "python train.py {x} {out}", "metrics": {"acc": {"file": "m.csv", "key": "acc"}}},
    "test": {"after": "train", "command": "python test.py {train.out}", "metrics": {"final": "final: {}"}},
}


@pytest.fixture
def lab(lab):
    lab.write("train.py", TRAIN.replace("MARKS", str(lab.root)))
    lab.write("test.py", TEST)
    lab.config(stages=STAGES, grid={"x": [1, 2]}, maximize="acc")
    return lab


def started(lab):
    return sorted((lab.root / "started").read_text().split())


def test_mending_a_later_stage_is_no_mix_and_stale_jobs_end_a_true_one(lab):
    lab.labq("grid", "sweep.yaml")
    lab.write("test.py", TEST + " # mended")
    done = lab.labq("resume", "0", "--resnapshot", "--rerun", "stale")
    assert "Rerun: 2 jobs," in done.stderr and "Mixed" not in done.stderr and started(lab) == ["1", "2"]
    assert {row["mixed_code"] for row in lab.summary()} == {""}
    lab.write("train.py", (lab.dir / "train.py").read_text() + "# mended")
    said = lab.labq("resume", "0", "--resnapshot", "--rerun", "stage=test", "--rerun", "x=1").stderr
    assert '‡"' in (lab.run_dir() / "report.html").read_text()
    lab.labq("resume", "0", "--set", "grid.x=[1]")
    remedy = shlex.split(re.search("For one version: labq (.*)", said)[1])
    assert "Mixed" not in lab.labq(*remedy, "--set", "grid.x=[1, 2]").stderr
    assert started(lab) == list("1122")  # also the job that has come back


def test_a_mended_typo_is_not_called_a_rerun(lab):
    lab.labq("grid", "sweep.yaml", "--set", "stages.test.command=false", code=1)
    said = lab.labq("grid", "sweep.yaml", "--resume").stderr
    assert "Changed: 2 jobs" in said and "Rerun" not in said


def test_an_unfinished_rerun_is_seen_by_every_command_and_never_answered_by_reuse(lab):
    lab.labq("grid", "sweep.yaml")
    lab.labq("grid", "sweep.yaml", "--reuse")
    lab.write("paper.yaml", "runs: 1\ntables: {t: {rows: x, metric: acc}}")
    lab.labq("paper"), lab.labq("paper", "--check")
    (lab.root / "fail").touch()
    lab.labq("resume", "1", "--reuse", "--rerun", "x=2", code=1)
    lab.labq("resume", "1", "--reuse", code=1)
    assert started(lab) == list("1222")
    assert "x=2: it has old numbers" in lab.labq("paper", "--check", code=1).stdout
    assert [row["best"]["value"] for row in json.loads(lab.labq("runs", "--json").stdout)] == [2, 2]
    assert "replaced/train.x-2" in lab.labq("best", "1").stdout
    assert "nothing to remove" not in lab.labq("clean", "1", "--keep-best", "1", "--yes").stderr
    assert [path.read_text() for path in lab.run_dir().rglob("model")] == ["2"]
    assert "has not succeeded" in lab.labq("debug", "1", "test.x-2", "--", "true").stderr
    (lab.root / "fail").unlink()
    lab.labq("resume", "1")
    assert lab.labq("debug", "1", "test.x-2").stdout == "final: 2\n"
    assert "has removed the outputs of train.x-1" in lab.labq("debug", "1", "test.x-1", "--", "true").stderr


def test_a_reused_job_can_be_debugged(lab):
    lab.labq("grid", "sweep.yaml")
    lab.write("README.md", "another source")
    assert "Reusing 4 of 4" in lab.labq("grid", "sweep.yaml", "--reuse", "--note", "other", "--tag", "b").stderr
    assert lab.labq("debug", "1", "test.x-2").stdout == "final: 2\n"


def test_what_was_only_assumed_of_a_job_is_not_reused(lab):
    lab.config(command="echo n: 1 {args}", grid={"x": [1]}, metrics={"n": "n: {}"})
    lab.labq("grid", "sweep.yaml")
    lab.labq("resume", "0", "--set", "grid.p=[0, 1]", "--assume", "p=0")
    said = lab.labq("grid", "sweep.yaml", "--set", "grid.p=[0, 1]", "--reuse", "--dry-run").stderr
    assert "Would reuse 1 of 2" in said and "it ran before a resume changed" in said


@pytest.mark.parametrize("how", ["labq clean --yes", "rm runs/*/jobs/*/out/*"])
def test_numbers_outlast_the_outputs_and_the_named_rerun_makes_those_again(lab, how):
    lab.labq("grid", "sweep.yaml")
    lab.run("sh", "-c", how)
    lab.labq("resume", "0", "--set", "stages.train.metrics.loss={file: m.csv, key: loss}")
    assert [(row["acc_mean"], row["n"]) for row in lab.summary()] == [("2.0", "1"), ("1.0", "1")]
    said = lab.labq("resume", "0", "--rerun", "stage=test", code=2).stderr
    assert "add --rerun stage=train. " in said
    lab.labq("resume", "0", "--rerun", "stage=test", "--rerun", "stage=train")
    assert [(row["loss_mean"], row["final_mean"]) for row in lab.summary()] == [("3.0", "2.0"), ("3.0", "1.0")]
    assert not list(lab.run_dir().rglob(".cleaned"))


def test_a_run_may_gain_seeds_and_its_first_jobs_count_again_under_an_assumed_one(lab):
    lab.labq("grid", lab.config(command="echo n: 1 {args}", grid={"x": [1]}, metrics={"n": "n: {}"}))
    said = lab.labq("resume", "0", "--set", "seeds=[1]").stderr
    assert "1 finished job" in said and "--assume seed=VALUE" in said
    assert "0 of 2 jobs to run" in lab.labq("resume", "0", "--set", "seeds=[0, 1]", "--assume", "seed=0").stderr
    assert [(row["job"], row["seed"]) for row in lab.results()] == [("x-1", "0"), ("x-1_seed-1", "1")]


def test_a_recording_refuses_a_rerun(lab):
    Recorder(lab, n_chunks=1).record()
    assert "cannot replace a dataset's chunks" in lab.labq("resume", "0", "--rerun", "all", code=2).stderr
    assert (lab.run_dir() / "_finished.txt").exists()
