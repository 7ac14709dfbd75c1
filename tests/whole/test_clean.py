"""`labq clean` frees what nothing needs, and no more (see docs/howto/runs.md#freeing-disk)."""

import os
import pty
import select
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

from labq.model.spec import Metric
from results.cleaning.choosing import Rules, choose
from results.cleaning.removing import remove_outputs
from results.disk import Usage, walk
from results.rundir import RunDir
from results.series import series_names, series_of
from results.view import RunView
from tests.waiting import wait_until

TRAIN = {"command": "sh train.sh {out} {lr} {seed}", "metrics": {"acc": {"file": "m.csv", "key": "acc"}}}
TEST = {"command": "sh test.sh {train.out} {out} {lr}", "after": "train"}
heavy = pytest.mark.heavy


def project(lab, lrs=(1,), seeds=(1,), **stages):
    lab.write("train.sh", 'printf "acc\\n0\\n$2\\n" > $1/m.csv; head -c 100000 /dev/urandom > $1/model')
    lab.write("test.sh", "cp $1/model $2/copy; test $3 != 0")
    keys = {"grid": {"lr": list(lrs)}, "seeds": list(seeds), "maximize": "acc"}
    return lab.config(stages={"train": TRAIN, **stages}, **keys)


def having_outputs(run):
    jobs = RunDir(run).read_plan()[1]
    return sorted((str(job.point["lr"]), job.stage) for job in jobs if os.listdir(run / "jobs" / job.name / "out"))


def test_the_best_points_and_what_a_resume_needs_stay_and_so_do_the_tables(lab):
    lab.labq("grid", project(lab, (0, 1, 2), (1, 2), test=TEST), code=1)
    run, before = lab.run_dir(), having_outputs(lab.run_dir())
    assert "--yes" in lab.labq("clean", code=2).stderr
    assert "not that old" in lab.labq("clean", "--older-than", "1d", "--yes").stdout
    assert having_outputs(run) == before
    table = lab.labq("report", "0").stdout
    assert "4 jobs" in lab.labq("clean", "0", "--keep-best", "1", "--yes").stderr
    assert having_outputs(run) == [each for each in before if each[0] != "1"]
    assert len(list(run.glob("jobs/*/.cleaned"))) == 4
    assert lab.labq("report", "0").stdout == table


@heavy
def test_links_are_removed_and_not_followed_and_unknown_things_stay(lab):
    lab.labq("grid", project(lab, (1, 2)))
    first, second = sorted(lab.run_dir().glob("jobs/*"))
    data = lab.write("../data/x", "precious" * 100_000)
    (first / "out/link").symlink_to(data.parent), os.link(data, first / "out/hard")
    (first / "out/locked/deep").mkdir(parents=True), (first / "out/locked").chmod(0o500)
    (first / "aside").write_text("")
    shutil.rmtree(second / "out"), (second / "out").symlink_to(data.parent)
    said = lab.labq("clean", "--dry-run").stderr
    assert "hard links elsewhere" in said and "1 job," in said and (first / "out/model").exists()
    lab.labq("clean", "--yes")
    assert os.listdir(first / "out") == [] and (first / "aside").exists()
    assert data.read_text() == "precious" * 100_000 and not (second / ".cleaned").exists()


def test_sizes_are_blocks_and_a_file_is_freed_with_its_last_name(tmp_path):
    (out := tmp_path / "out").mkdir(), (mounted := out / "mounted").mkdir()
    for name in ("twice", "shared", "mounted/data"):
        (out / name).write_bytes(os.urandom(1 << 20))
    os.link(out / "twice", out / "again"), os.link(out / "shared", tmp_path / "other")
    with open(out / "sparse", "wb") as file:
        file.truncate(1 << 30)
    usage = Usage()
    for _, info in walk(str(out), {str(mounted)}):
        usage.add(info)
    assert (round(usage.taken / 2**20), round(usage.freed / 2**20)) == (2, 1)


@heavy
def test_a_run_that_is_resumed_while_the_question_stands_is_left_alone(lab):
    lab.labq("grid", project(lab))
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(["labq", "clean"], cwd=lab.dir, env=lab.env, **streams) as child:
        heard = bytearray()

        def is_asked():
            heard.extend(os.read(ours, 4096) if select.select([ours], [], [], 0)[0] else b"")
            return b"[y/N]" in heard

        try:
            wait_until(is_asked, "the question")
            lab.submit(project(lab, wait={"command": "sleep 60"}), "--resume")
        finally:
            os.write(ours, b"y\n")
    os.close(ours), os.close(theirs)
    assert child.returncode == 1 and list(lab.run_dir().glob("jobs/*/out/model"))
    assert "it is running" in lab.labq("clean", "--yes").stdout


@heavy
def test_a_job_that_another_run_still_needs_stays(lab):
    lab.labq("grid", project(lab, (1, 2)))
    needed, other = sorted(lab.run_dir().glob("jobs/*/out/model"))
    lab.labq("run", "--", "false", needed, code=1)
    lab.labq("clean", "--yes")
    assert (needed.exists(), other.exists()) == (True, False)


@heavy
@pytest.mark.parametrize("how", ["clean", "out/*", "out"])
def test_a_later_stage_is_never_fed_an_emptied_folder(lab, how):
    lab.labq("grid", project(lab))
    (job,) = lab.run_dir().glob("jobs/*")
    lab.labq("clean", "--yes") if how == "clean" else lab.run("sh", "-c", f"rm -r {job}/{how}")
    assert f"--rerun {job.name}" in lab.labq("grid", project(lab, test=TEST), "--resume", code=2).stderr
    assert (lab.run_dir() / "_finished.txt").exists()
    lab.labq("grid", "sweep.yaml", "--resume", "--rerun", job.name)
    assert not (job / ".cleaned").exists()


@heavy
def test_a_stage_may_follow_one_that_never_had_outputs(lab):
    lab.labq("grid", lab.config(stages={"a": "true"}))
    lab.labq("clean", "--yes")
    lab.labq("grid", lab.config(stages={"a": "true", "b": {"command": "ls {a.out}", "after": "a"}}), "--resume")
    assert {(row["stage"], row["state"]) for row in lab.results()} == {("a", "succeeded"), ("b", "succeeded")}


@heavy
def test_a_run_whose_resume_was_killed_before_its_rerun_is_left_alone(lab):
    lab.labq("grid", project(lab))
    RunDir(lab.run_dir()).restart.write_text('{"format": 1}')
    assert "a resume was killed" in lab.labq("clean", "--yes").stdout


def test_curves_that_were_never_stored_are_stored_first(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "formats/samples/run-1.tar.gz") as sample:
        sample.extractall(tmp_path, filter="fully_trusted")
    run = RunDir.under(tmp_path / "runs")[0]
    plan, jobs = run.read_plan()
    for stage in plan.stages.values():
        stage.metrics.append(Metric("in_file", file="m.csv", key="acc"))
    run.write_plan(plan, jobs)
    view = RunView(run, None)
    job = choose(view, Rules(), {}).cleaned[0]
    run.out_of(job).mkdir(exist_ok=True), (run.out_of(job) / "m.csv").write_text("acc\n1\n2\n3\n")
    assert remove_outputs(view, Rules(), {}, {(job.name, view.outcome(job).started)}).jobs == 1
    assert os.listdir(run.out_of(job)) == [] and "in_file" in series_names(view, job)
    assert list(series_of(view, job, "in_file").values) == [1, 2, 3]
