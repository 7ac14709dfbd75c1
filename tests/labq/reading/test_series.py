"""Every source gives steps and values, a metric is a reduction of them, and they outlive the job's files."""

import json
import math
import random
import shutil
import subprocess
import sys
from dataclasses import replace

import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.summary import Writer
from torch.utils.tensorboard import SummaryWriter

from labq.errors import BadInput
from labq.model.outcome import Outcome
from labq.model.paths import JobDir
from labq.model.spec import Metric, Stage
from labq.model.states import State
from labq.reading import cursors
from labq.reading.metrics import notice_about, read_metrics
from labq.reading.reductions import keep
from labq.reading.scoring import definitions_of, note_files_before, score, score_again
from labq.reading.sources import Sources, source_id
from labq.reading.stored import read_series

VAL = Metric("val", text="val {}", step="epoch {}", keep="max")
TEST = Metric("test", text="test {}", step="epoch {}", at="val")
TAG = Metric("acc", tensorboard="val/acc", keep="max")


class Job:
    def __init__(self, path, *metrics):
        self.dir, self.stage = JobDir(path / "job"), Stage(metrics=list(metrics))
        self.out, self.folders = self.dir.out, [self.dir.out, self.dir.work]
        self.begin()

    def begin(self):
        self.attempt = self.dir.begin_attempt(self.dir.last_attempt() + 1)
        note_files_before(self.stage, self.attempt, self.folders)

    def score(self, printed=None):
        if printed:
            self.attempt.log.write_text(printed)
        self.outcome = score(self.stage, self.attempt, self.folders, Outcome())
        return self.outcome

    def resume(self, *metrics):
        before, self.stage = self.stage, Stage(metrics=list(metrics))
        self.outcome = score_again(self.stage, before, self.attempt, self.folders, self.outcome, saves=True)
        return self.outcome

    def stored(self, metric):
        series = read_series(self.attempt, source_id(metric))
        return list(zip(series.steps, series.values, strict=True))

    def follow(self, **options):
        return Sources(self.stage, self.attempt, self.folders, is_complete=False, **options)


def write_events(folder, pairs, tag="val/acc", **options):
    before = set(folder.glob("*tfevents*"))
    with SummaryWriter(folder, **options) as writer:
        writer.add_text(tag, "no scalar")
        for step, value in pairs:
            writer.add_scalar(tag, value, step, new_style=bool(step % 2))
            writer.add_scalar(f"{tag}_other", 7, step)
    return (set(folder.glob("*tfevents*")) - before).pop()


def as_text(job, rows):
    lines = (f"epoch {row['epoch']}/99\n{'.' * 9000}\nval {row['val']} test {row['test']}\n" for row in rows)
    job.attempt.log.write_text("".join(lines))
    return lambda name: {"text": name + " {}", "step": "epoch {}"}


def as_regex(job, rows):
    (job.out / "log").write_text("".join(f"val={r['val']} test={r['test']} epoch={r['epoch']}\n" for r in rows))
    return lambda name: {"file": "log", "regex": name + r"=(\S+)", "step": r"epoch=(\d+)"}


def as_csv(job, rows):
    sparse = [{"epoch": row["epoch"], name: row[name]} for row in rows for name in ("val", "test")]
    pd.DataFrame(sparse).to_csv(job.out / "m.csv")
    return lambda name: {"file": "m.csv", "key": name, "step": "epoch"}


def as_json_lines(job, rows):
    lines = (json.dumps({"epoch": row["epoch"], "eval": {"val": row["val"], "test": row["test"]}}) for row in rows)
    (job.out / "m.jsonl").write_text("\n".join(lines))
    return lambda name: {"file": "m.jsonl", "key": f"eval.{name}", "step": "epoch"}


def as_json_records(job, rows):
    (job.out / "m.json").write_text(json.dumps({"epoch": 99, "history": [{"epoch": 0}, *rows]}, indent=1))
    return lambda name: {"file": "m.json", "key": f"history.{name}", "step": "history.epoch"}


def as_json_columns(job, rows):
    (job.out / "m.json").write_text(json.dumps(pd.DataFrame(rows).to_dict("list")))
    return lambda name: {"file": "m.json", "key": name, "step": "epoch"}


def as_logged(job, rows):
    job.attempt.logged.write_text("".join(json.dumps({"step": row["epoch"], "metrics": row}) + "\n" for row in rows))
    return lambda name: {"key": name}


def as_events(job, rows):
    for name in ("val", "test"):
        write_events(job.dir.work / "runs" / name, [(row["epoch"], row[name]) for row in rows], name)
    return lambda name: {"tensorboard": name}


@pytest.mark.parametrize(
    "write", [as_text, as_regex, as_csv, as_json_lines, as_json_records, as_json_columns, as_logged, as_events]
)
def test_every_source_gives_the_series_and_reductions_that_pandas_does(tmp_path, write):
    draw, job = random.Random(1).randrange, Job(tmp_path)
    rows = [{"epoch": 3 * n + 1, "val": draw(8) / 8, "test": draw(1024) / 1024} for n in range(70)]
    frame, source = pd.DataFrame(rows).set_index("epoch"), write(job, rows)
    job.stage = Stage(
        metrics=[
            Metric("best", **source("val"), keep="max"),
            Metric("then", **source("test"), at="best"),
            Metric("final", **source("test")),
            Metric("recent", **source("test"), keep="mean", last=10),
            Metric("overall", **source("test"), keep="mean"),
        ]
    )
    outcome, test = job.score(), frame["test"]
    expected = [frame["val"].max(), test[frame["val"].idxmax()], test.iloc[-1], test.tail(10).mean(), test.mean()]
    assert list(outcome.metrics.values())[:5] == pytest.approx(expected), outcome.cause
    assert job.stored(job.stage.metrics[1]) == list(test.items()) and not outcome.notices


def test_a_match_in_the_overlap_of_two_windows_counts_once(tmp_path):
    metric, values = Metric("n", text="loss {}", keep="mean"), [n // 700 % 3 for n in range(90_000)]
    job = Job(tmp_path, metric)
    job.score("".join(f"loss {value}\n" for value in values))
    assert job.stored(metric) == list(enumerate(values, 1))


@pytest.mark.parametrize(
    ("metrics", "printed", "expected"),
    [
        ([VAL, TEST], "epoch 1 val 2\nepoch 2 val 1 test 5\n", "no value at the step where val was kept"),
        ([VAL, TEST], "val 9 test 1\nepoch 1 val 2 test 3\n", "that was kept has no step"),
        ([TEST, VAL], "Epoch 1 val 2 test 3\n", 'no match of its `step`, "epoch {}"'),
        ([TEST, VAL], "epoch 1 test 3\n", "metric val is missing"),
        ([replace(VAL, step=None), replace(TEST, step=None)], "val 2 val 1 test 3\n", "not equally many"),
    ],
)
def test_at_gives_no_number_from_another_step(tmp_path, metrics, printed, expected):
    outcome = Job(tmp_path, *metrics).score(printed)
    assert expected in outcome.cause and "test" not in outcome.metrics


def test_at_keeps_to_its_fold_where_steps_begin_again_and_tells_where_it_cannot(tmp_path):
    job = Job(tmp_path, VAL, TEST)
    outcome = job.score("epoch 1 val 9 test 1\nepoch 1 val 2 test 3\n")
    assert (outcome.metrics["test"], outcome.notices) == (1, [])
    job.begin()
    assert [notice.code for notice in job.score("epoch 1 val 9 test 1\ntest 3\n").notices] == ["repeated_step"]


def test_printed_steps_show_a_resume_and_the_later_value_of_a_step_wins(tmp_path):
    job = Job(tmp_path, VAL, TEST)
    job.attempt.log.write_text("epoch 1 val 5 test 50\nepoch 2 val 9 test 90\nepoch 3 val 8")
    job.begin()
    assert job.score("epoch 2 val 4 test 40\n").metrics == {"val": 5, "test": 50}
    assert job.stored(VAL) == [(1, 5), (2, 4)]


def test_event_files_with_a_restart_and_a_torn_record_read_as_in_tensorboard(tmp_path):
    job, draw = Job(tmp_path, TAG), random.Random(2).random
    for steps, options in ((range(0, 40, 2), {}), (range(20, 60, 2), {"purge_step": 16})):
        path = write_events(job.out / "tb", [(step, draw()) for step in steps], **options)
    path.write_bytes(path.read_bytes()[:-70])
    expected = EventAccumulator(str(job.out / "tb"), {"scalars": 0}).Reload().Scalars("val/acc")
    assert (job.score().metrics, job.outcome.notices) == ({"acc": max(each.value for each in expected)}, [])
    assert job.stored(TAG) == [(each.step, each.value) for each in expected] and len(expected) == 27
    assert list(read_series(job.attempt, source_id(TAG)).times) == [each.wall_time for each in expected]


def test_a_later_attempt_goes_on_in_another_folder_and_in_tensorflows_form(tmp_path):
    job = Job(tmp_path, TAG)
    write_events(job.out / "version_0", [(1, 0.5), (2, 1)])
    job.begin()
    writer = Writer(str(job.out / "version_1"))
    writer.add_scalar("val/acc", 0.25, 2)
    writer.close()
    assert job.score().metrics == {"acc": 0.5} and job.stored(TAG) == [(1, 0.5), (2, 0.25)]


def test_a_tag_in_two_folders_must_be_narrowed_and_a_wrong_one_gets_the_nearest(tmp_path):
    job = Job(tmp_path, TAG)
    write_events(job.out / "train", [(1, 1)])
    write_events(job.out / "validation", [(1, 0.5)])
    (job.out / "latest").symlink_to("validation")
    assert "Name one of them in `file`" in job.score().cause and job.outcome.hint == "train, validation"
    assert job.resume(replace(TAG, file="valid*")).metrics == {"acc": 0.5}
    assert job.resume(replace(TAG, tensorboard="val_acc")).hint.splitlines()[0] == "val/acc"


def test_a_damaged_event_file_is_told_of(tmp_path):
    job = Job(tmp_path, TAG)
    path = write_events(job.out, [(2, 0.5), (4, 1)])
    path.write_bytes(path.read_bytes().replace(b"\x00\x00\x80\x3f", b"\x00\x00\x80\x40"))
    assert (job.score().metrics, [each.code for each in job.outcome.notices]) == ({"acc": 0.5}, ["damaged_events"])


def test_the_process_that_scores_imports_neither_tensorboard_nor_numpy(tmp_path):
    write_events((job := Job(tmp_path)).out, [(1, 0.5)])
    program = f"""if True:
        import sys; from pathlib import Path
        from labq.reading.scoring import *
        stage, attempt = Stage(metrics=[{TAG!r}]), AttemptDir(Path(sys.argv[1]))
        print(score(stage, attempt, [Path(sys.argv[2])], Outcome()).metrics)
        print({{"numpy", "tensorboard"}} & set(sys.modules))
    """
    argv = [sys.executable, "-c", program, job.attempt.path, job.out]
    assert subprocess.check_output(argv, text=True) == "{'acc': 0.5}\nset()\n"


@pytest.mark.parametrize("write", [as_text, as_regex, as_csv, as_json_records, as_logged, as_events])
def test_a_file_that_grows_by_any_bytes_gives_only_values_that_stay(tmp_path, write):
    rows, job = [{"epoch": n, "val": n + 0.125, "test": 1} for n in range(1, 9)], Job(tmp_path)
    metric = Metric("m", **write(job, rows)("val"))
    files = {path: path.read_bytes() for path in job.dir.path.rglob("*") if path.is_file()}
    sources, whole = job.follow(), [(row["epoch"], row["val"]) for row in rows]
    for share in range(38):
        for path, data in files.items():
            path.write_bytes(data[: len(data) * share // 37])
        series = sources.reports(metric).as_series()
        assert list(zip(series.steps, series.values, strict=True)) == whole[: len(series)]
    assert len(series) == len(rows)


def test_a_table_that_is_written_anew_is_followed_from_its_beginning(tmp_path):
    job, metric = Job(tmp_path), Metric("val", file="m.csv")
    sources = job.follow()
    for text, values in (("val\n1\n", [1]), ("loss,val\n7,1\n7,2\n", [1, 2])):
        (job.out / "m.csv").write_text(text)
        assert list(sources.reports(metric).values) == values


def test_a_series_past_the_limit_is_thinned_and_keeps_its_extremes_and_its_end(tmp_path):
    draw, job = random.Random(3).random, Job(tmp_path)
    values = pd.Series([math.nan if n == 77 else draw() for n in range(40_000)])
    job.attempt.log.write_text("".join(f"loss {value}\n" for value in values))
    metric = Metric("m", text="loss {}")
    reports = job.follow(limit=1000).reports(metric)
    assert keep(reports, replace(metric, keep="min"))[::2] == (values.min(), ["nan_passed_over"])
    assert keep(reports, replace(metric, keep="max")).value == values.max()
    assert keep(reports, replace(metric, keep="mean", last=100)).value == pytest.approx(values.tail(100).mean())
    series = reports.as_series()
    assert 100 < len(series) <= 1000 and series.steps[0] == 1
    assert values[[int(step) - 1 for step in series.steps]].array.equals(pd.Series(series.values).array)


def test_a_restart_into_a_thinned_series_is_exact_or_warned_of(tmp_path):
    ways, seen = {"last": {}, "max": {"keep": "max"}, "mean": {"keep": "mean", "last": 100}}, set()
    job = Job(tmp_path, *(Metric(name, text="loss {}", step="step {}", **way) for name, way in ways.items()))
    job.attempt.log.write_text("".join(f"step {n} loss {n}\n" for n in range(2000)))
    job.begin()
    job.attempt.found.write_text('{"checkpoint": "last.pt"}')
    for back_to in range(1990, 900, -70):
        job.attempt.log.write_text("".join(f"step {n} loss 0\n" for n in range(back_to, back_to + 20)))
        reading = read_metrics(job.follow(limit=1000))
        exact = {"last": 0, "max": back_to - 1, "mean": sum(range(back_to - 80, back_to)) / 100}
        warned = [name for name in ways if notice_about(name, "thinned_values") in reading.notices]
        assert all(reading.values[name] == exact[name] or name in warned for name in ways)
        seen.add(tuple(warned))
    assert seen == {(), ("mean",), ("max", "mean")}


@pytest.mark.parametrize(("rest", "warned"), [("2,6\n3,7\n", {"max", "mean"}), ("3,7\n", set())])
def test_a_metric_without_steps_is_warned_of_where_it_may_count_a_repeated_one(tmp_path, rest, warned):
    ways = ("last", "min", "max", "mean")
    job = Job(tmp_path, *(Metric(way, file="*.csv", key="acc", keep=way) for way in ways))
    (job.out / "first.csv").write_text("epoch,acc\n1,8\n2,9\n")
    job.begin()
    (job.out / "second.csv").write_text(f"epoch,acc\n{rest}")
    assert set(job.score().notices) == {notice_about(name, "redone_steps") for name in warned}
    stepped = job.resume(Metric("max", file="*.csv", key="acc", keep="max", step="epoch"))
    assert (stepped.metrics, stepped.notices) == ({"max": 8 if warned else 9}, [])


@pytest.mark.parametrize(("again", "test", "codes"), [("val 4", 50, ["stale_at"]), ("val 4 test 40", 40, [])])
def test_at_warns_of_a_value_that_a_resumed_attempt_did_not_repeat_with_the_other(tmp_path, again, test, codes):
    job = Job(tmp_path, VAL, TEST)
    job.attempt.log.write_text("epoch 1 val 3 test 30\nepoch 2 val 5 test 50\n")
    job.begin()
    outcome = job.score(f"epoch 2 {again}\n")
    assert outcome.metrics == {"val": 4, "test": test} and [each.code for each in outcome.notices] == codes


def test_a_name_that_one_pass_had_no_room_for_is_read_whole_when_it_is_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(cursors, "MAX_LOGGED", 5000)
    as_logged(job := Job(tmp_path), [{"epoch": n, "val": -n} for n in range(9000)])
    assert list(job.follow().reports(Metric("val")).values) == [-n for n in range(9000)]


def test_a_job_without_a_series_gets_no_file(tmp_path):
    job = Job(tmp_path, Metric("acc", text="acc {}"))
    assert job.score("acc 1\n").metrics == {"acc": 1} and not job.attempt.series.exists()


def test_a_damaged_store_is_read_anew_and_a_newer_one_is_refused(tmp_path):
    job = Job(tmp_path, VAL)
    job.score("epoch 1 val 1\nepoch 2 val 2\n")
    job.attempt.series.write_bytes(job.attempt.series.read_bytes()[:-3])
    assert job.resume(replace(VAL, keep="min")).metrics == {"val": 1}
    job.attempt.series.write_text('{"format": 2}\n')
    with pytest.raises(BadInput, match="Upgrade labq"):
        job.stored(VAL)


def test_metrics_outlive_the_files_and_new_ones_are_derived_or_left_empty(tmp_path):
    job = Job(tmp_path)
    source = as_csv(job, [{"epoch": 1, "val": 9, "test": 5}, {"epoch": 2, "val": 3, "test": 7}])
    val, test = Metric("val", **source("val"), keep="max"), Metric("test", **source("test"))
    job.stage = Stage(metrics=[val, test])
    job.score()
    shutil.rmtree(job.out)
    outcome = job.resume(val, replace(test, at="val"), Metric("loss", **source("loss")))
    assert (outcome.state, outcome.metrics) == (State.SUCCEEDED, {"val": 9, "test": 5})
    assert [notice.code for notice in outcome.notices] == ["files_gone"]
    job.resume(Metric("other", text="other {}"))
    assert (job.resume(test).metrics, job.outcome.notices) == ({"test": 7}, [])
    assert job.stored(val) == [(1, 9), (2, 3)]


def test_a_number_with_no_stored_series_survives_too_even_if_its_metric_is_left_out_for_a_while(tmp_path):
    job = Job(tmp_path, metric := Metric("f1", file="eval.json"))
    job.outcome = Outcome(State.SUCCEEDED, metrics={"f1": 0.5}, scored=definitions_of(job.stage))
    assert job.resume().metrics == {}
    assert (job.resume(metric).metrics, job.outcome.state) == ({"f1": 0.5}, State.SUCCEEDED)


def test_a_job_that_never_wrote_its_file_does_not_succeed_by_a_resume(tmp_path):
    job = Job(tmp_path, metric := Metric("f1", file="eval.json"))
    job.score()
    assert job.resume(replace(metric, keep="max")).state is State.FAILED
