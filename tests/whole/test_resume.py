"""A resume runs what has not succeeded, and nothing else."""

import json
import shutil

import pytest

from tests.jobs import Steered, states
from tests.smtp import SmtpServer
from tests.waiting import wait_until


def test_only_what_failed_or_was_added_runs_and_an_excluded_job_can_come_back(lab):
    sweep = Steered(lab, [1, 2, 3])
    sweep.fail(2)
    lab.labq("grid", "sweep.yaml", code=1)
    sweep.mend(2)
    sweep.configure([4, 2, 1], timeout="1h", maximize="score")
    planned = json.loads(lab.labq("grid", "sweep.yaml", "--resume", "--dry-run", "--json").stdout)
    assert [job["job"] for job in planned] == ["x-4", "x-2"]
    lab.labq("grid", "--resume", "sweep.yaml")
    assert [(row["x"], row["attempts"]) for row in lab.results()] == [("4", "1"), ("2", "2"), ("1", "1")]
    assert not (lab.dir / "runs/00000-sweep-error.txt").exists()
    said = lab.labq("resume", "0", "--set", "grid.x=[1, 2, 3, 4]", "--set", "env.MODE=fast").stderr
    assert "not for those that ended: env.MODE." in said
    assert (lab.run_dir() / "log.txt").read_text().count("not for those that ended") == 1
    assert [row["score_mean"] for row in lab.summary()] == ["4.0", "3.0", "2.0", "1.0"]
    assert sorted(sweep.started()) == list("12234")


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ("params.depth=9", "depth:\n    - 2\n    + 9"),
        ("command=python job.py {source} {x} {depth} --fast", "+ python job.py {source} {x} {depth} --fast"),
    ],
)
def test_a_change_to_what_a_job_computes_is_refused_with_the_difference(lab, change, shown):
    Steered(lab, command="python job.py {source} {x} {depth}", params={"depth": 2})
    lab.labq("grid", "sweep.yaml")
    before = {path: path.read_bytes() for path in lab.run_dir().rglob("*") if path.is_file()}
    assert shown in lab.labq("grid", "sweep.yaml", "--resume", "--set", change, code=2).stderr
    assert {path: path.read_bytes() for path in lab.run_dir().rglob("*") if path.is_file()} == before


def test_a_fixed_parameter_can_become_a_swept_one(lab):
    command = "python job.py {source} {x} {depth}"
    sweep = Steered(lab, command=command, params={"depth": 2})
    lab.labq("grid", "sweep.yaml")
    sweep.configure([], command=command, grid={"x": [1], "depth": [2, 3]})
    lab.labq("grid", "sweep.yaml", "--resume")
    assert [(row["job"], row["depth"]) for row in lab.results()] == [("x-1", "2"), ("x-1_depth-3", "3")]
    assert len(sweep.started()) == 2


def test_a_mended_pattern_is_read_from_the_stored_logs_and_frees_the_next_stage(lab):
    stages = {
        "train": {"command": "python job.py {source} {x}", "metrics": {"score": "scroe: {}"}},
        "test": {"after": "train", "command": "python job.py {source} test{x} {train.out}"},
    }
    sweep = Steered(lab, [5, 6], command=None, metrics=None, stages=stages)
    lab.labq("grid", "sweep.yaml", code=1)
    lab.labq("resume", "0", "--set", "stages.train.metrics.score=scoer: {}", code=1)
    assert sorted(sweep.started()) == ["5", "6"]
    lab.labq("resume", "0", "--set", "stages.train.metrics.score=score: {}")
    assert sorted(sweep.started()) == ["5", "6", "test5", "test6"]
    assert [row["score_mean"] for row in lab.summary()] == ["5.0", "6.0"]


def test_the_frozen_source_is_kept_unless_asked_and_the_table_says_which_ran(lab):
    sweep = Steered(lab, [1, 2])
    lab.write("job.py", (lab.dir / "job.py").read_text() + "open('made-' + name, 'w'); assert name == '1'")
    assert "add --resnapshot" in lab.labq("grid", "sweep.yaml", code=1).stderr
    Steered(lab, [1, 2])
    lab.write("sweep.yaml", (lab.dir / "sweep.yaml").read_text() + "retries: 0")
    assert "without your edits to job.py. " in lab.labq("resume", "0", code=1).stderr
    lab.labq("resume", "0", "--resnapshot")
    old, new = (row["source"] for row in lab.results())
    assert old != new
    assert "assert name" in (lab.run_dir() / f"src-{old}/job.py").read_text()
    lab.labq("resume", "0", "--resnapshot")
    assert (lab.run_dir() / "src/made-1").exists()
    assert sorted(sweep.started()) == list("1222")


def test_a_run_keeps_its_number_when_it_is_resumed_through_a_link(lab):
    Steered(lab)
    lab.labq("grid", "sweep.yaml")
    (lab.root / "link").symlink_to(lab.dir)
    lab.labq("resume", lab.root / "link/runs/00000-sweep")
    assert lab.status("0")["state"] == "succeeded"


def test_resumes_attach_to_a_live_run_and_run_nothing_twice(lab):
    sweep = Steered(lab, [1, 2], hold=True)
    lab.submit()
    sweep.wait_started(2)
    assert "labq cancel" in lab.labq("resume", "0", "--resnapshot", code=2).stderr
    resumes = [lab.spawn("labq", "resume", "0", "--set", "grid.x=[1, 2, 3]") for _ in range(2)]
    wait_until(lambda: all("Resuming" in each.log.read_text() for each in resumes), "both to attach")
    sweep.release()
    assert [each.wait(60) for each in resumes] == [0, 0]
    assert sorted(sweep.started()) == list("123")


def test_a_resume_moves_a_live_run_off_a_queue_that_nobody_serves(lab):
    Steered(lab, [1, 2], queue="nowhere")
    lab.submit()
    lab.labq("resume", "0", "--set", "queue=gpu")
    assert states(lab.results()) == ["succeeded"] * 2


def test_a_resume_finds_the_mail_password_again_and_needs_no_project(lab):
    with SmtpServer(login=("me", "hunter2")) as server:
        sweep = Steered(lab, mail={"to": "me@lab.test", **server.settings})
        sweep.fail(1)
        lab.labq("grid", "sweep.yaml", code=1)
        sweep.mend(1)
        (lab.dir / "job.py").unlink()
        lab.labq("resume", "sweep")
        assert "FINISHED" in server.wait_for_mail(2).subject


def test_after_a_wipe_the_producer_says_so_and_a_resume_completes_the_run(bare):
    bare.start_worker()
    sweep = Steered(bare, [1, 2, 3, 4, 5])
    for name in (2, 4):
        sweep.hold(name)
    producer = bare.spawn("labq", "grid", "sweep.yaml")
    sweep.wait_started(4)
    bare.redis.kill()
    bare.redis.wait()
    shutil.rmtree(bare.root / "redis")
    bare.start_redis()
    assert producer.wait(60) == 3
    assert "labq resume" in producer.log.read_text()
    run = bare.submit("0", verb="resume")
    sweep.wait_started(6)
    for name in (2, 4):
        sweep.release(name)
    assert states(bare.finished(run)) == ["succeeded"] * 5
    assert sorted(sweep.ended()) == list("12345")


def test_a_run_that_lives_in_another_cluster_is_not_resumed_here(lab):
    sweep = Steered(lab, hold=True)
    lab.submit()
    sweep.wait_started()
    assert "is running in redis://" in lab.labq("resume", "0", code=2, LABQ_BROKER=None).stderr
