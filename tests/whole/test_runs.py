"""`labq runs`, notes and tags, and the marks of mixed code (see docs/howto/runs.md)."""

import json
import math
import shutil
import tarfile
from pathlib import Path

import pytest

from results.catalog.listing import list_runs
from results.kinds import kind_of
from results.mail.message import compose
from results.rundir import RunDir
from results.view import RunView
from tests.waiting import wait_until

SWEEP = {"command": "echo acc {lr}", "grid": {"lr": ["1e-3", 0.5]}, "metrics": {"acc": "acc {}"}, "maximize": "acc"}


def listed(lab, *arguments):
    return json.loads(lab.labq("runs", "--json", *arguments).stdout)


def test_runs_are_found_from_any_project_by_word_tag_and_parameter(lab):
    lab.labq(
        "grid", lab.config(**SWEEP, output="../elsewhere", tags=["old"]), "--note", 'Mixup: "why"?', "--tag", "icml"
    )
    lab.dir = lab.root
    (row,) = listed(lab)
    assert (row["state"], row["note"], row["tags"]) == ("succeeded", 'Mixup: "why"?', ["icml"])
    assert row["best"] == {"metric": "acc", "value": 0.5, "params": {"lr": "0.5"}, "complete": True}
    words = ["mixup", "ICML", "tag=icml", "lr=0.001", "succeeded", "tag=icm", "lr=1e-2", "old", "lr=5"]
    assert [len(list_runs([lab.root / "elsewhere"], [word]).rows) for word in words] == [1] * 5 + [0] * 4
    (big := Path(row["dir"], "jobs", "big")).write_bytes(b"x" * 3_000_000)
    assert listed(lab)[0]["bytes"] - row["bytes"] >= big.stat().st_size
    assert "Mixup" in Path(row["dir"], "report.html").read_text()


@pytest.mark.heavy
def test_json_stays_valid_with_a_parameter_that_is_no_finite_number(lab):
    def strict(*arguments):
        return json.loads(lab.labq(*arguments, "--json").stdout, parse_constant=pytest.fail)

    lab.write("sweep.yaml", "{command: 'echo acc 1 {norm}', grid: {norm: [.inf]}, metrics: {acc: 'acc {}'}}")
    lab.labq("grid", "sweep.yaml", "--set", "maximize=acc")
    rows = [*strict("grid", "sweep.yaml", "--dry-run"), *strict("status", "0")["jobs"], *strict("best", "0")]
    assert [row["params"] for row in rows] == [{"norm": math.inf}] * 3
    assert len(strict("runs")) == 1


@pytest.mark.heavy
def test_a_resume_changes_a_note_only_if_it_gives_one(lab):
    lab.labq("grid", lab.config(**SWEEP), "--note", "first", "--tag", "a")
    lab.labq("grid", "sweep.yaml", "--resume", "--tag", "b")
    assert "#b first" in lab.labq("status", "0").stderr
    lab.labq("resume", "0", "--note", "")
    assert [(row["note"], row["tags"]) for row in listed(lab)] == [("", ["b"])]


@pytest.mark.heavy
def test_an_empty_note_is_not_passed_over_in_resuming_a_paused_run(lab):
    lab.labq("grid", lab.config(command="sleep 60"), "--note", "first", "--detach")
    lab.labq("pause", "0", "--now")
    lab.labq("resume", "0", "--note", "", "--detach")
    assert [row["note"] for row in listed(lab)] == [""]


@pytest.mark.heavy
def test_live_copied_moved_and_deleted_runs_are_shown_as_they_are(lab):
    run = lab.submit(lab.config(command="sleep 60"))
    wait_until(lambda: list(run.glob("jobs/*/log.txt")), "the job to start")
    shutil.copytree(run, copy := run.with_name("00007-copy"), symlinks=True)
    assert [(row["state"], row["copy_of"]) for row in listed(lab)] == [("running", None), ("interrupted", str(run))]
    lab.labq("cancel", run), lab.finished(run), shutil.rmtree(copy), lab.wait_closed()
    moved, lab.dir = lab.dir.rename(lab.root / "moved"), lab.root
    assert "Moved or deleted" in lab.labq("runs").stderr
    assert "Moved or deleted" not in lab.labq("runs", "--scan", ".").stderr
    assert [(row["state"], row["project"]) for row in listed(lab)] == [("cancelled", str(moved))]
    shutil.rmtree(lab.root / "home")
    assert (len(listed(lab)), len(listed(lab, "--scan", "."))) == (0, 1)


def test_released_killed_and_damaged_runs_are_listed_from_their_directories(tmp_path, monkeypatch):
    monkeypatch.setenv("LABQ_HOME", str(tmp_path / "home")), monkeypatch.delenv("LABQ_BROKER", raising=False)
    with tarfile.open(Path(__file__).parents[1] / "formats/samples/run-1.tar.gz") as sample:
        sample.extractall(tmp_path, filter="fully_trusted")
    sweep, search = RunDir.under(tmp_path / "runs")

    def states():
        return [row.state for row in list_runs([tmp_path / "runs"]).rows]

    assert states() == ["failed", "succeeded"]
    (sweep.private / "digest.json").write_text("{")
    search.finished.unlink()
    assert states() == ["failed", "interrupted"]
    search.info.write_text("{")
    assert states() == ["failed"]
    assert "damaged" in list_runs([tmp_path / "runs"]).faults[0]


@pytest.mark.parametrize("edited", ["job.py", pytest.param("README.md", marks=pytest.mark.heavy)])
def test_a_new_seed_on_other_code_is_marked_everywhere(lab, edited):
    lab.write("job.py", "print('acc 74')"), lab.write("README.md", "")
    keys = {"command": "python job.py {seed} {mixed_code}", "params": {"mixed_code": 1}, "metrics": {"acc": "acc {}"}}
    lab.labq("grid", lab.config(**keys, seeds=[1]))
    lab.write(edited, "print('acc 78')")
    done = lab.labq("resume", "0", "--resnapshot", "--set", "seeds=[1, 2]")
    (view := RunView(RunDir(lab.run_dir()), None)).refresh()
    mail, is_mixed = compose(kind_of(view), 1).get_body(["plain"]).get_content(), edited == "job.py"
    watch = lab.labq("watch", "--once").stdout
    warned = [done.stderr, mail, watch, (lab.run_dir() / "report.html").read_text()]
    warned += [lab.labq("status", "0").stderr, lab.labq("report", "0", "-f", "csv").stderr]
    assert [text.count("--rerun stale") for text in warned] == [is_mixed] * len(warned)
    assert ["‡" in text for text in (done.stdout, mail, watch)] == [is_mixed] * 3
    assert [(row["param.mixed_code"], row["mixed_code"]) for row in lab.summary()] == [("1", "job.py" * is_mixed)]
    assert listed(lab)[0]["mixed_code"] == ["job.py"] * is_mixed
