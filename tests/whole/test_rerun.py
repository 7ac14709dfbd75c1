"""Changing a run, and running jobs again that have succeeded."""

import json
import re
import shlex

import pytest

from tests.jobs import Steered, states
from tests.waiting import wait_until

# It goes on from a checkpoint if there is one, in its {out} or in its working directory.
TRAIN = """
    import os, sys, time
    home, method, out = sys.argv[1:4]
    print(method, file=open(f"{home}/started", "a"), flush=True)
    while os.path.exists(f"{home}/hold"):
        time.sleep(0.02)
    if os.path.exists(f"{home}/fail"):
        open(f"{out}/model", "w").write("13")
        sys.exit(1)
    saved = [path for path in (f"{out}/model", f"{method}.ckpt") if os.path.exists(path)]
    score = open(saved[0]).read() if saved else __import__(method).SCORE
    for path in (f"{out}/model", f"{method}.ckpt"):
        open(path, "w").write(str(score))
    print("score:", score)
"""
STAGES = {
    "train": {"command": "python train.py {source} {method} {out}", "metrics": {"score": "score: {}"}},
    "test": {"after": "train", "command": "cat {train.out}/model", "metrics": {"final": {"regex": r"(\d+)"}}},
}


def two_methods(lab, **keys):
    lab.write("train.py", TRAIN)
    lab.write("erm.py", "SCORE = 1")
    lab.write("ours.py", "SCORE = 2")
    files = {"snapshot": {"ignore": ["started", "hold", "fail"]}}
    lab.config(grid={"method": ["erm", "ours"]}, **{"stages": STAGES, **files, **keys})


def finals(lab):
    return [(row["score_mean"], row["final_mean"]) for row in lab.summary()]


def test_a_rerun_starts_afresh_and_keeps_the_old_result_until_the_new_one_is_in(lab):
    two_methods(lab, workdir="own")
    lab.labq("grid", "sweep.yaml")
    run = lab.run_dir()
    lab.write("ours.py", "SCORE = 50")
    lab.write("fail", "")
    said = lab.labq("resume", "0", "--resnapshot", "--rerun", "method=ours", code=1).stderr
    assert re.search(r"2 jobs \(.*\) are the old ones, from before --rerun \(now 1 failed, 1 skipped\)", said)
    assert finals(lab) == [("1.0", "1.0"), ("2.0", "2.0")]
    assert [(row["state"], row["earlier"]) for row in lab.results()[1:3]] == [("succeeded", ""), ("failed", "True")]
    assert [row["n_earlier"] for row in lab.summary()] == ["0", "2"]
    assert (run / "replaced/train.method-ours/out/model").read_text() == "2"
    (lab.dir / "fail").unlink()
    lab.labq("resume", "0", "--rerun", "train.method-ours")  # or it would go on from what the failure left
    assert finals(lab) == [("1.0", "1.0"), ("50.0", "50.0")]
    assert {row["attempts"] for row in lab.results()} == {"1"}
    assert sorted(lab.lines("started")) == ["erm", "ours", "ours", "ours"]
    assert not (run / "replaced").exists()


@pytest.mark.heavy
def test_a_new_axis_is_refused_with_the_flag_that_lets_it_in_and_dropped_jobs_are_counted(lab):
    sweep = Steered(lab, [1, 2])
    lab.labq("grid", "sweep.yaml")
    change = ["--set", "grid.p=[0, 0.5]", "--set", "command=python job.py {source} {x} --p {p}"]
    flag = re.search("--assume .*", lab.labq("resume", "0", *change, code=2).stderr)[0]
    lab.labq("resume", "0", *change, *shlex.split(flag))
    assert [(row["job"], row["p"]) for row in lab.results()[:2]] == [("x-1", "0"), ("x-1_p-0.5", "0.5")]
    assert json.loads((lab.run_dir() / "run.json").read_text())["assumed"] == {"p": "0"}
    assert "Left out of the tables: 2 finished jobs" in lab.labq("resume", "0", "--set", "grid.x=[1]").stderr
    assert sorted(sweep.started()) == list("1122")


@pytest.mark.heavy
def test_stale_jobs_are_those_whose_code_was_edited_and_their_files_leave_the_shared_directory(lab):
    two_methods(lab, stages={"train": STAGES["train"]})
    lab.labq("grid", "sweep.yaml", "--set", "grid.method=[erm]")
    lab.labq("grid", "sweep.yaml", "--resume")
    lab.write("ours.py", "SCORE = 50")
    said = lab.labq("resume", "0", "--rerun", "stale").stderr
    assert "No job is stale" in said
    assert "without your edits to ours.py" in said
    assert "Did you mean ours?" in lab.labq("resume", "0", "--rerun", "method=our", code=2).stderr
    assert "Did you mean stale?" in lab.labq("resume", "0", "--rerun", "stal", code=2).stderr
    flags = ["--resnapshot", "--rerun", "stale"]
    planned = json.loads(lab.labq("resume", "0", *flags, "--dry-run", "--json").stdout)
    assert [job["job"] for job in planned] == ["train.method-ours"]
    assert "moves to replaced/: ours.ckpt." in lab.labq("grid", "sweep.yaml", "--resume", "0", *flags).stderr
    assert [row["score"] for row in lab.results()] == ["1.0", "50.0"]
    assert (lab.run_dir() / "src/erm.ckpt").exists()


@pytest.mark.heavy
def test_files_of_jobs_that_ran_side_by_side_are_hidden_from_a_rerun_and_the_others_get_theirs_back(lab):
    two_methods(lab, stages={"train": STAGES["train"]})
    meeting = "while not (os.path.exists('erm.ckpt') and os.path.exists('ours.ckpt')) and score != 50: time.sleep(0.02)"
    lab.write("train.py", f"{TRAIN}    {meeting}")
    lab.write("hold", "")
    lab.submit()
    wait_until(lambda: len(lab.lines("started")) == 2, "both jobs")
    (lab.dir / "hold").unlink()
    lab.finished()
    lab.write("ours.py", "SCORE = 50")
    assert "until they have succeeded" in lab.labq("resume", "0", "--resnapshot", "--rerun", "method=ours").stderr
    assert [row["score"] for row in lab.results()] == ["1.0", "50.0"]
    assert [(lab.run_dir() / f"src/{name}.ckpt").read_text() for name in ("erm", "ours")] == ["1", "50"]


@pytest.mark.heavy
def test_a_search_runs_a_point_again_and_one_that_prunes_refuses(lab):
    sweep = Steered(lab, grid=None, maximize="score", search={"space": {"x": [1, 2, 3]}, "points": 3})
    lab.labq("grid", "sweep.yaml")
    lab.labq("resume", "0", "--rerun", "x=1", "--rerun", "x=2")
    assert sorted(sweep.started()) == list("11223")
    assert "pruning" in lab.labq("resume", "0", "--rerun", "all", "--set", "search.prune={}", code=2).stderr


@pytest.mark.heavy
def test_a_later_stage_can_be_added_and_its_typo_mended_without_the_first_running_again(lab):
    two_methods(lab, stages=None, **STAGES["train"])
    lab.labq("grid", "sweep.yaml")
    two_methods(lab, stages={**STAGES, "test": {**STAGES["test"], "command": "sh -c 'touch {out}/junk; cta'"}})
    lab.labq("grid", "sweep.yaml", "--resume", code=1)
    two_methods(lab)
    lab.labq("grid", "sweep.yaml", "--resume")
    assert finals(lab) == [("1.0", "1.0"), ("2.0", "2.0")]
    assert not list(lab.run_dir().rglob("junk"))
    change = ["--set", "stages.test.command=echo 7"]
    flag = re.search("--rerun .*", lab.labq("resume", "0", *change, code=2).stderr)[0]
    lab.labq("resume", "0", *change, *shlex.split(flag))
    assert finals(lab) == [("1.0", "7.0"), ("2.0", "7.0")]
    assert sorted(lab.lines("started")) == ["erm", "ours"]


@pytest.mark.heavy
def test_a_rerun_that_waits_shows_the_old_numbers_and_curves_and_outlasts_a_wipe(bare):
    bare.start_worker()
    two_methods(bare, workdir="own")
    bare.labq("grid", "sweep.yaml")
    bare.write("ours.py", "SCORE = 50")
    bare.submit("0", "--resnapshot", "--rerun", "method=ours", "--set", "queue=nowhere", verb="resume")
    series = "import producers; print([row['value'] for row in producers.load(0).series('score')])"
    for _ in ("waiting", "wiped"):
        report = bare.labq("report", "0", "-m", "final", "-f", "csv")
        assert "ours,2" in report.stdout
        assert "are the old ones" in report.stderr
        assert json.loads(bare.run("python", "-c", series).stdout) == [1, 2]
        bare.ledger.redis.flushall()
    bare.labq("resume", "0", "--set", "queue=gpu")
    assert finals(bare) == [("1.0", "1.0"), ("50.0", "50.0")]


@pytest.mark.heavy
def test_a_live_run_stops_the_jobs_that_are_to_start_afresh_and_takes_a_new_axis(lab):
    sweep = Steered(lab, [1, 2, 3, 4])
    for name in (2, 3):
        sweep.hold(name)
    lab.submit()
    sweep.wait_started(3)
    change = ["--set", "params.p=0", "--set", "command=python job.py {source} {x} --p {p}", "--assume", "p=0"]
    lab.submit("0", "--rerun", "x=1,2", *change, verb="resume")
    for name in (2, 3):
        sweep.release(name)
    assert states(lab.finished()) == ["succeeded"] * 4
    assert sorted(sweep.started()) == list("112234")


# Dies just before its nth change to the run directory, counted from when the rerun is written down.
KILLED = """
    import os, sys
    from producers.entry import main
    left, is_counting = int(sys.argv.pop(1)), False
    def die(event, arguments):
        global left, is_counting
        if event in ("os.rename", "os.remove") and "runs/" in str(arguments[0]):
            left -= is_counting
            if left < 0:
                os._exit(9)
            is_counting |= str(arguments[1]).endswith("restart.json")
    sys.addaudithook(die)
    main()
"""


@pytest.mark.heavy
def test_after_a_kill_at_any_step_the_old_numbers_stand_and_a_plain_resume_finishes_the_rerun(lab):
    two_methods(lab, workdir="own")
    lab.labq("grid", "sweep.yaml")
    script = lab.write("../killed.py", KILLED)
    for step in range(7):  # until both folders have moved and the plan is being stored
        lab.write("ours.py", f"SCORE = {step + 3}  " + "#" * step)
        arguments = ["resume", "0", "--resnapshot", "--rerun", "train.method-ours"]
        lab.run("python", script, step, *arguments, code=9)
        assert f"ours,{step + 2}" in lab.labq("report", "0", "-m", "final", "-f", "csv").stdout
        lab.labq("resume", "0")
        assert finals(lab) == [("1.0", "1.0"), (f"{step + 3}.0",) * 2]
    assert not (lab.run_dir() / "replaced").exists()
