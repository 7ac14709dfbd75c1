"""DePT configs through the whole path, with a train.py that replays known scores."""

import json
import shutil
from pathlib import Path

import pytest

from tests.lab import read_csv
from tests.producers.planning.dept.configs import dept_config, search
from tests.smtp import SmtpServer
from tests.waiting import wait_until

SCORES = {
    "eurosat": {"base": {1: 90, 7: 70}, "new": {1: 10, 7: 30}},
    "dtd": {"base": {1: 30, 7: 50}, "new": {1: 60, 7: 60}, "all": {1: 40}},
    "imagenet": {"all": {1: 70}},
    "imagenet_a": {"all": {1: 50}},
}
# From the means of base and new. The mean of the two datasets' H would be 40.
H = {"dtd": 48, "eurosat": 32, "average": 48}


@pytest.fixture
def project(lab):
    shutil.copy(Path(__file__).with_name("train.py"), lab.dir)
    lab.write("data/scores.json", json.dumps(SCORES))
    return lab


def configure(lab, **changes):
    return lab.config("coop.yaml", **dept_config(data__root=str(lab.dir / "data"), **changes))


def test_a_dept_config_gives_the_right_h_in_every_row(project):
    changes = {"train__seeds": [1, 7], "data__datasets_base_to_new": ["eurosat", "dtd"]}
    with SmtpServer() as server:
        project.labq("grid", configure(project, mail={"to": "me@lab.test", **server.settings}, **changes))
        mail = server.wait_for_mail()
    assert "FINISHED" in mail.subject and "48.27" in mail.message.get_body(["plain"]).get_content()
    assert "b2n-CoOp-vit.csv" in [part.get_filename() for part in mail.message.iter_attachments()]
    assert project.lines("results/coop/b2n-CoOp-vit.csv") == [
        "dataset,base_acc_seed1,new_acc_seed1,H_seed1,base_acc_seed7,new_acc_seed7,H_seed7,base_acc,new_acc,H",
        "dtd,30.0,60.0,40.0,50.0,60.0,54.55,40.0,60.0,48.0",
        "eurosat,90.0,10.0,18.0,70.0,30.0,42.0,80.0,20.0,32.0",
        "average,60.0,35.0,29.0,60.0,45.0,48.27,60.0,40.0,48.0",
    ]
    assert {row["dataset"]: float(row["H_mean"]) for row in project.summary()} == pytest.approx(H)
    assert not any(event.startswith("again") for event in project.lines("data/events"))
    assert project.labq("best", 0).stdout.startswith("H 48")
    assert "writes no config for a DePT run" in project.labq("best", 0, "-o", "final.yaml", code=2).stderr
    assert not (project.dir / "final.yaml").exists()


@pytest.mark.heavy
def test_debugging_a_job_leaves_depts_output_folder_alone(project):
    project.labq("grid", configure(project, train__seeds=[1], data__datasets_base_to_new=["dtd"]))
    logs = {path: path.read_bytes() for path in project.dir.glob("**/seed1/log.txt*")}
    for job in (project.run_dir() / "jobs").iterdir():
        assert "labq-debug-" in project.labq("debug", "0", job.name).stderr.partition("--output-dir")[2].split()[0]
    assert len(logs) == 2 and logs == {path: path.read_bytes() for path in project.dir.glob("**/seed1/log.txt*")}


@pytest.mark.heavy
def test_a_dept_run_refuses_a_rerun(project):
    project.labq("grid", configure(project, train__seeds=[1], data__datasets_base_to_new=["dtd"]))
    assert "cannot empty a DePT run's folders" in project.labq("resume", "0", "--rerun", "all", code=2).stderr


def test_a_native_config_gives_the_same_h(project):
    common = "python train.py --root {source}/data --seed {seed} --dataset-config-file {dataset} --output-dir {out}"
    score = {"file": "log.txt*", "text": "accuracy: {}%"}
    stages = {
        "train": {"command": f"{common} DATASET.SUBSAMPLE_CLASSES base", "metrics": {"base": score}},
        "test": {
            "after": "train",
            "command": f"{common} --eval-only --model-dir {{train.out}} DATASET.SUBSAMPLE_CLASSES new",
            "metrics": {"new": score},
        },
    }
    sweep = {"seeds": [1, 7], "datasets": ["eurosat", "dtd"], "harmonic": {"H": ["base", "new"]}}
    project.labq("grid", project.config(stages=stages, **sweep))
    assert {row["dataset"]: float(row["H_mean"]) for row in project.summary()} == pytest.approx(H)


def test_a_cross_dataset_search_gives_a_table_for_each_point_from_printed_scores(project):
    datasets = ["imagenet_a", "dtd"]
    changes = {"data__datasets_cross_dataset": datasets, "train__opts": ["PRINT_ONLY", 1]}
    project.labq("grid", configure(project, mode="xd", grid_search=search(lr=[0.1, 0.2]), **changes))
    for lr in ("0.1", "0.2"):
        rows = read_csv(project.dir / f"results/coop/xd-CoOp-vit-lr{lr}.csv")
        scores = {"imagenet": 70, "dtd": 40, "average_xd": 40, "imagenet_a": 50, "average_dg": 50}
        assert [(row["dataset"], float(row["acc"])) for row in rows] == list(scores.items())
    events = project.lines("data/events")
    for name in ("imagenet", *datasets):
        assert events.index(f"end {name} 1 all 0.1") < events.index(f"start {name} 1 all 0.2")


def test_a_resume_keeps_the_outputs_and_reads_the_new_log_beside_the_stale_one(project):
    broken = project.write("data/break-eurosat", "")
    project.labq("grid", configure(project, data__datasets_base_to_new=["dtd", "eurosat"]), code=1)
    assert "the loss is NaN" in (project.dir / "runs/00000-coop-error.txt").read_text()
    table = project.dir / "results/coop/b2n-CoOp-vit.csv"
    assert [row["H"] for row in read_csv(table)] == ["40.0", "", ""]
    broken.unlink()
    before = len(project.lines("data/events"))
    project.labq("resume", 0)
    assert [row["H"] for row in read_csv(table)] == ["40.0", "18.0", "44.21"]
    assert {event.split()[1] for event in project.lines("data/events")[before:]} == {"eurosat"}
    assert (project.dir / "outputs/coop/train_base/CoOp/dtd/shots16/vit/seed1/model.pth").exists()


def test_only_a_fresh_run_empties_only_the_named_folders(project):
    stale, result = project.write("outputs/coop/old/model.pth", ""), project.write("results/coop/old.csv", "")
    (stale.parents[1] / "link").symlink_to(project.dir / "data")
    config = configure(project)
    assert "a fresh run first empties" in project.labq("grid", config, "--dry-run").stderr
    assert stale.exists()
    project.labq("grid", config)
    assert sorted(path.name for path in stale.parents[1].iterdir()) == ["test_new", "train_base"]
    assert result.exists() and (project.dir / "data/scores.json").exists()
    assert (project.run_dir() / "src/outputs/coop").is_symlink()


def test_a_folder_that_a_live_run_owns_is_not_emptied(project):
    hold, config = project.write("data/hold", ""), configure(project)
    project.submit(config)
    wait_until(lambda: project.lines("data/events"), "the first job to start")
    kept = project.write("outputs/coop/sub/kept", "")
    for overrides in (
        ["output.runs=other", "output.root=outputs"],  # found in the ledger
        ["output.runs=other", "output.root=outputs/coop/sub"],
    ):
        refused = project.labq("grid", config, *(f"--set={each}" for each in overrides), code=2)
        assert "00000-coop, which is still running" in refused.stderr
    # A local cluster knows nothing of the standing one, and has only the heartbeat to go by.
    assert "still running" in project.labq("grid", config, code=2, LABQ_BROKER=None).stderr
    assert kept.exists() and not (project.dir / "other").exists() and project.run_dir().name == "00000-coop"
    hold.unlink()
    project.finished()
    project.labq("grid", config)
    assert not kept.exists()


@pytest.mark.parametrize("resume", [["resume", "0"], ["grid", "coop.yaml", "--resume"]])
def test_a_run_resumes_after_its_project_and_the_outputs_beside_it_were_moved(project, resume):
    (top := project.root / "top").mkdir()
    project.dir = project.dir.rename(top / "code")
    changes = {"data__root": "data", "data__datasets_base_to_new": ["eurosat", "dtd"], "output__root": "../outputs"}
    project.config("coop.yaml", **dept_config(train__opts=["MODEL.WEIGHTS", str(project.dir / "w.pt")], **changes))
    project.write("data/break-dtd", "")
    project.labq("grid", "coop.yaml", code=1)
    project.wait_closed()
    project.dir = top.rename(project.root / "moved") / "code"
    (project.dir / "data/break-dtd").unlink()
    assert "2 of 4 jobs to run" in project.labq(*resume).stderr
    assert len(project.lines("results/coop/b2n-CoOp-vit.csv")) == 4 and not top.exists()


def test_a_second_run_is_not_warned_of_writing_in_its_own_output_folders(project):
    config = configure(project, train__seeds=[1, 7], data__datasets_base_to_new=["dtd"])
    project.labq("grid", config)
    assert "changed while jobs ran" not in project.labq("grid", config).stderr
