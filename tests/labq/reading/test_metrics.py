import json
import math
import os

import pytest

from labq.model.paths import JobDir
from labq.model.spec import Metric, Stage
from labq.reading.listings import list_files
from labq.reading.metrics import read_metrics
from labq.reading.sources import Sources, files_named

SCORE = Metric("acc", text="accuracy: {}%", file="log.txt*", fallback=Metric("acc", text="accuracy: {}%"))


class Attempt:
    def __init__(self, path):
        job = JobDir(path / "job [1]")
        self.dir, self.out = job.begin_attempt(1), job.out

    def log(self, *calls):
        self.dir.logged.write_text("".join(json.dumps({"step": None, "metrics": call}) + "\n" for call in calls))

    def give_back(self, **metrics):
        self.dir.returned.write_text(json.dumps({"value": None, "repr": "", "metrics": metrics}))

    def list(self, *metrics):
        return json.loads(json.dumps(list_files(files_named(metrics), [self.out])))

    def read(self, *metrics, before=None):
        self.dir.files_before.write_text(json.dumps(before or {}))
        return read_metrics(Sources(Stage(metrics=list(metrics)), self.dir, [self.out], is_complete=True))


@pytest.fixture
def attempt(tmp_path):
    return Attempt(tmp_path)


@pytest.mark.parametrize(("keep", "kept"), [("last", 2), ("min", 1), ("max", 3)])
def test_every_source_keeps_the_last_least_or_greatest_and_nan_never_wins(attempt, keep, kept):
    series = [math.nan, 3, math.nan, 1, 2]
    attempt.dir.log.write_text("".join(f"loss={n}\n{'.' * 200_000}\n" for n in series))
    (attempt.out / "m.csv").write_text("loss\n" + "\n".join(map(str, series)))
    (attempt.out / "m.jsonl").write_text("\n".join(json.dumps({"a": {"b": n}}) for n in series))
    attempt.log(*({"logged": n} for n in series))
    reading = attempt.read(
        Metric("text", text="loss={}", keep=keep),
        Metric("regex", regex=r"loss=(\S+)", keep=keep),
        Metric("loss", file="m.csv", keep=keep),
        Metric("json", file="m.jsonl", key="a.b", keep=keep),
        Metric("logged", keep=keep),
    )
    assert reading.values == dict.fromkeys(["text", "regex", "loss", "json", "logged"], kept)
    assert reading.missing == []


def test_a_run_that_ends_in_nan_gives_nan(attempt):
    attempt.dir.log.write_text("a=1 a=nan b=nan")
    reading = attempt.read(Metric("a", text="a={}"), Metric("b", text="b={}", keep="max"))
    assert [math.isnan(number) for number in reading.values.values()] == [True, True]


def test_declared_wins_over_returned_and_returned_over_logged(attempt):
    attempt.dir.log.write_text("a=3")
    attempt.log({"a": 1, "b": 1, "c": 0, "note": "text"}, {"c": 1})
    attempt.give_back(**{"a": 2, "b": 2, "val.f1": 0.5})
    reading = attempt.read(Metric("a", text="a={}"), Metric("f1", key="val.f1"))
    assert reading.values == {"a": 3, "f1": 0.5, "b": 2, "c": 1, "val.f1": 0.5}


def test_a_torn_line_of_logged_numbers_costs_only_itself(attempt):
    attempt.dir.logged.write_text('{"metr\n{"metrics": {"a": 1}}\n{"metrics": {"a": 2')
    assert attempt.read().values == {"a": 1}


def test_a_stale_file_does_not_count_whatever_its_time(attempt):
    stale = attempt.out / "log.txt"
    stale.write_text("accuracy: 99%")
    os.utime(stale, (4e9, 4e9))
    before = attempt.list(SCORE)
    assert "did not write" in attempt.read(SCORE, before=before).missing[0].cause.text
    attempt.dir.log.write_text("accuracy: 1%")
    assert attempt.read(SCORE, before=before).values == {"acc": 1}
    (attempt.out / "log.txt-2").write_text("accuracy: 2%")
    assert attempt.read(SCORE, before=before).values == {"acc": 2}


def test_with_no_listing_the_newest_file_has_the_last_word(attempt):
    for name, age in (("log.txt-a", 3), ("log.txt-b", 2), ("log.txt", 1)):
        (attempt.out / name).write_text(f"accuracy: {age}%")
        os.utime(attempt.out / name, (age, age))
    assert attempt.read(SCORE).values == {"acc": 3}


@pytest.mark.parametrize(
    ("metric", "old", "new"),
    [
        (Metric("a", file="m", text="a={}", keep="max"), "a=9\n", "a=2\na=1\n"),
        (Metric("a", file="m", keep="max"), '{"a": 9}\n{"a', '{"a": 2}\n{"a": 1}\n'),
        (Metric("a", file="m", keep="max"), "step,a\n1,9\n", "2,2\n3,1\n"),
    ],
)
def test_of_a_file_that_was_appended_to_only_the_new_part_counts(attempt, metric, old, new):
    (attempt.out / "m").write_text(old)
    before = attempt.list(metric)
    with open(attempt.out / "m", "a") as file:
        file.write(new)
    assert attempt.read(metric, before=before).values == {"a": 2}


@pytest.mark.parametrize(("new", "modified"), [('{"a": 1}', 2), ('{"a": 2}', 1), ('{"a": 2, "b": 3}', 2)])
def test_a_rewritten_file_counts_even_with_the_same_content_or_time(attempt, new, modified):
    metric, path = Metric("a", file="m[1].json"), attempt.out / "m[1].json"
    path.write_text('{"a": 1}')
    os.utime(path, (1, 1))
    before = attempt.list(metric)
    path.write_text(new)
    os.utime(path, (modified, modified))
    assert attempt.read(metric, before=before).values == {"a": json.loads(new)["a"]}


def test_an_out_directory_need_not_exist_and_is_not_created(attempt):
    attempt.out.rmdir()
    assert attempt.list(SCORE) == {}
    assert "wrote no log.txt*" in attempt.read(SCORE).missing[0].cause.text
    assert not attempt.out.exists()


def test_a_missing_metric_says_why_and_shows_what_is_there(attempt):
    attempt.dir.log.write_text("start\nAccuracy = 82.3\nbye\n")
    attempt.log({"val_loss": 1})
    (attempt.out / "eval.json").write_text('{"macro": {"f1": 1}}')
    (attempt.out / "bad.json").write_text('{"f1": ')
    reading = attempt.read(
        Metric("a", text="accuracy: {}%"),
        Metric("b", file="eval.json", key="f1"),
        Metric("c", file="evals.json"),
        Metric("d", file="bad.json"),
        Metric("loss"),
    )
    assert [(missing.cause.text, missing.nearest[0]) for missing in reading.missing] == [
        ('metric a is missing: nothing in the output matches "accuracy: {}%"', "Accuracy = 82.3"),
        ("metric b is missing: eval.json has no number under f1", "macro.f1"),
        ("metric c is missing: the job wrote no evals.json under {out}", "eval.json"),
        ("metric d is missing: bad.json is not valid JSON", "line 1, column 8: Expecting value"),
        ("metric loss is missing: the job neither returned nor logged loss", "val_loss"),
    ]


def test_a_pipe_a_lost_log_or_a_bad_regex_is_a_missing_metric_and_no_crash(attempt):
    os.mkfifo(attempt.out / "m.csv")
    attempt.dir.log.unlink()
    reading = attempt.read(Metric("a", file="m.csv"), Metric("b", text="b={}"), Metric("c", regex="("))
    assert [missing.name for missing in reading.missing] == ["a", "b", "c"]
