import csv
import math
import statistics

import pytest

from labq.model.outcome import Outcome
from labq.model.states import State
from labq.model.values import Value
from results.tables.stored import Table, results_table, summary_table, typed_rows, write_csv
from results.tables.text import text_table
from tests.results.sweeps import Sweep, base_to_new


def summary(sweep, *columns):
    return [tuple(row[column] for column in columns) for row in typed_rows(summary_table(*sweep))]


def test_results_have_a_row_per_job_with_values_as_typed(tmp_path):
    done = Outcome(State.SUCCEEDED, 2, {"acc": -0.5}, host="gpu1", gpus=[0, 2], seconds=1.23456, source="abc")
    sweep = Sweep(params={"layers": [1, 2]}).add({"lr": Value("1e-3", 0.001)}, [done, None])
    write_csv(tmp_path / "results.csv", results_table(*sweep))
    assert (tmp_path / "results.csv").read_bytes().decode().split("\n") == [
        "job,stage,lr,layers,dataset,seed,state,acc,attempts,host,gpus,seconds,source,reused_from",
        'job0,main,1e-3,"[1,2]",,1,succeeded,-0.5,2,gpu1,0 2,1.235,abc,',
        'job1,main,1e-3,"[1,2]",,2,waiting,,0,,,,,',
        "",
    ]
    row = typed_rows(results_table(*sweep))[1]
    assert (row["lr"], row["layers"], row["seed"], row["acc"], row["dataset"]) == (0.001, [1, 2], 2, None, None)


def test_the_summary_has_the_mean_and_sample_deviation_of_the_seeds_that_succeeded():
    pruned, failed = Outcome(State.PRUNED, 1, {"acc": 99}), Outcome(State.FAILED, 1, {"acc": 99})
    sweep = Sweep().add({"lr": 1}, [1, 2, 6]).add({"lr": 2}, [5, pruned, failed]).add({"lr": 3}, [0.1] * 3)
    assert summary_table(*sweep).columns == ["lr", "dataset", "acc_mean", "acc_std", "n", "n_planned", "mixed_code"]
    assert summary(sweep, "lr", "acc_mean", "acc_std", "n", "n_planned") == [
        (1, 3, pytest.approx(statistics.stdev([1, 2, 6])), 3, 3),
        (2, 5, None, 1, 3),
        (3, 0.1, 0, 3, 3),
    ]


@pytest.mark.parametrize(("goal", "complete"), [("maximize", ["high", "low"]), ("minimize", ["low", "high"])])
def test_complete_points_rank_first_and_nan_last(goal, complete):
    sweep = Sweep(**{goal: "acc"})
    points = {"nan": [9, math.nan], "none": [None, None], "part": [5, State.FAILED], "low": [1, 1], "high": [2, 2]}
    for name, results in points.items():
        sweep.add({"p": name}, results)
    assert [name for (name,) in summary(sweep, "p")] == [*complete, "part", "none", "nan"]
    assert math.isnan(summary(sweep, "acc_mean")[-1][0])


def test_infinities_and_huge_numbers_have_means():
    sweep = Sweep().add({"p": 1}, [math.inf, 1]).add({"p": 2}, [math.inf, -math.inf]).add({"p": 3}, [1e308, 1e308])
    assert [str(mean) for (mean,) in summary(sweep, "acc_mean")] == ["inf", "nan", "1e+308"]


def test_values_that_only_look_alike_are_different_points():
    sweep = Sweep()
    for value in (Value("1", 1), Value("1", "1"), Value("1.1", 1.1), Value("1.10", 1.1)):
        sweep.add({"p": value}, [1])
    assert len(summary_table(*sweep).rows) == 4


def test_the_average_is_the_mean_of_dataset_means_and_decides_the_ranking():
    sweep = Sweep(maximize="acc")
    sweep.add({"p": 1}, [90, 92], "a").add({"p": 1}, [10, 12], "b")
    sweep.add({"p": 2}, [60, 62], "a").add({"p": 2}, [50, 56], "b")
    assert summary(sweep, "p", "dataset", "acc_mean", "n")[:4] == [
        (2, "a", 61, 2),
        (2, "b", 53, 2),
        (2, "average", 57, 4),
        (1, "a", 91, 2),
    ]
    assert summary(sweep, "acc_std")[2] == (pytest.approx(statistics.stdev([55, 59])),)


def test_an_average_never_hides_a_missing_seed_or_dataset():
    sweep = Sweep(maximize="acc")
    sweep.add({"p": "no dataset"}, [99, 99], "a").add({"p": "no dataset"}, [State.FAILED] * 2, "b")
    sweep.add({"p": "excluded"}, [99, 99], "a")
    sweep.add({"p": "no seed"}, [90, 92], "a").add({"p": "no seed"}, [81, None], "b")
    sweep.add({"p": "whole"}, [1, 1], "a").add({"p": "whole"}, [3, 3], "b")
    rows = summary(sweep, "dataset", "p", "acc_mean", "acc_std", "n", "n_planned")
    assert [row[1:] for row in rows if row[0] == "average"] == [
        ("whole", 2, 0, 4, 4),
        ("no seed", 86, None, 3, 4),
        ("no dataset", None, None, 2, 4),
        ("excluded", None, None, 2, 2),
    ]


def test_the_harmonic_mean_comes_from_the_means_of_its_own_row():
    sweep = base_to_new()
    sweep.add({}, [80, 100], "a", "train").add({}, [20, 40], "a", "test")
    sweep.add({}, [50, 50], "b", "train").add({}, [0, 0], "b", "test")
    assert summary(sweep, "dataset", "base_mean", "new_mean", "H_mean", "n") == [
        ("a", 90, 30, 45, 2),
        ("b", 50, 0, 0, 2),
        ("average", 70, 15, pytest.approx(2 * 70 * 15 / 85), 4),
    ]


def test_a_seed_counts_once_all_its_stages_succeeded():
    sweep = base_to_new().add({}, [80, 100], stage="train").add({}, [None, None], stage="test")
    assert summary(sweep, "base_mean", "H_mean", "n", "n_planned") == [(90, None, 0, 2)]


def test_each_stage_is_averaged_over_its_own_datasets():
    sweep = Sweep({"train": ["acc"], "test": ["acc"]}, maximize="acc")
    for point, source, targets in ((1, 90, (10, 20)), (2, 70, (30, 50))):
        sweep.add({"p": point}, [source], "imagenet", "train")
        sweep.add({"p": point}, [targets[0]], "a", "test").add({"p": point}, [targets[1]], "b", "test")
    assert summary(sweep, "p", "dataset", "train.acc_mean", "test.acc_mean")[:4] == [
        (2, "imagenet", 70, None),
        (2, "a", None, 30),
        (2, "b", None, 50),
        (2, "average", 70, 40),
    ]


def test_names_that_collide_get_a_prefix_and_lose_no_value():
    sweep = Sweep({"main": ["loss", "seconds"]})
    sweep.add({"state": "on", "n": 7, "loss": "mse", "lr": 1}, [{"loss": 2, "seconds": 3, "lr": 4}])
    expected = {"param.state": "on", "n": 7, "param.loss": "mse", "lr": 1, "loss": 2, "main.seconds": 3, "main.lr": 4}
    assert typed_rows(results_table(*sweep))[0].items() >= {**expected, "state": "succeeded"}.items()
    assert summary(sweep, "param.n", "n", "loss", "loss_mean") == [(7, 1, "mse", 2)]


def test_a_declared_metric_keeps_its_name_when_another_stage_logs_it():
    sweep = Sweep({"train": [], "test": ["acc"]}).add({}, [{"acc": 1}], stage="train").add({}, [2], stage="test")
    assert summary(sweep, "acc_mean", "train.acc_mean") == [(2, 1)]


def test_formulas_are_inert_and_negative_numbers_stay_numbers(tmp_path):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t1", "\r=1", "--flag"]
    plain = ["-1", "-7.5e-05", "+5", "-inf", "a=b", "a\rb", 'Zoë, "x"\ny']
    write_csv(tmp_path / "t.csv", Table(["=h"], [{"=h": Value(text, text)} for text in formulas + plain]))
    with open(tmp_path / "t.csv", newline="", encoding="utf-8") as file:
        assert [cell for (cell,) in csv.reader(file)] == [f"'{text}" for text in ["=h", *formulas]] + plain


def test_the_brief_shows_what_differs_and_says_what_it_left_out():
    sweep = Sweep(maximize="acc", params={"epochs": 10})
    for lr, results in ((1, [80, 82]), (2, [90.5, None]), (3, [None, None])):
        sweep.add({"lr": lr, "width": 32}, results, "digits")
    assert text_table(*sweep, limit=2).as_text().splitlines() == [
        "lr  acc           n",
        "1   81.00 ± 1.41  2/2",
        "2   90.50         1/2",
        "... and 1 more in summary.csv",
        "all with width=32, epochs=10, dataset=digits",
    ]


def test_the_brief_keeps_the_averages_when_datasets_do_not_fit():
    sweep = Sweep()
    for dataset in "abc":
        sweep.add({"p": 1}, [1], dataset)
    assert [row[0] for row in text_table(*sweep, limit=2).rows] == ["a", "average"]
    sweep.add({"p": 2}, [1], "a")
    assert [row[:2] for row in text_table(*sweep, limit=2).rows] == [["1", "average"], ["2", "average"]]


def test_the_brief_is_short_whatever_the_values_and_keeps_small_numbers():
    logged = {f"m{n}": 1.0 for n in range(50)}
    sweep = Sweep().add({"p": "x\n" * 500}, [{"acc": 3e-7, **logged}]).add({"p": 0}, [0.5]).add({"p": 1}, [0.25])
    table = text_table(*sweep)
    assert [row[1] for row in table.rows] == ["3.00e-07", "0.5000", "0.2500"]
    assert len(table.as_text().splitlines()) == 4
    assert max(map(len, table.as_text().splitlines())) < 120


def test_a_run_with_no_jobs_has_empty_tables():
    assert results_table(*Sweep()).rows == summary_table(*Sweep()).rows == text_table(*Sweep()).rows == []
