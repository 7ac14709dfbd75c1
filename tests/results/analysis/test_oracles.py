"""On random sweeps with failed, pruned and NaN seeds, tables agree with pandas and tests with scipy.stats."""

import io
import itertools
import math
import random
import re

import pandas as pd
import pytest
from scipy import stats

from labq.model.outcome import Outcome
from labq.model.states import State
from results.analysis.differences import head_to_head
from results.analysis.query import Condition, Query
from results.tables.pivoted import PaperTable, TableOptions
from tests.results.sweeps import Sweep

METHODS, RATES, DATASETS = ["erm", "ours", "mixup"], [1, 2, 3], ["wine", "iris"]
POINT = ["method", "lr", "dataset"]

each_sweep = pytest.mark.parametrize("seed", range(12))


def near(expected):
    return pytest.approx(expected, rel=1e-7, abs=1e-9, nan_ok=True)


def random_runs(seed):
    """Two runs that share some seeds, and a frame of the jobs that count: of each, the newest success."""
    dice, runs, rows = random.Random(seed), {}, []
    for name, seeds in (("a", [1, 2, 3]), ("b", dice.choice([[3], [2, 3, 4], [4, 5]]))):
        runs[name] = sweep = Sweep({"main": ["val", "test"]}, maximize="val")
        for method, lr, dataset, number in itertools.product(METHODS, RATES, DATASETS, seeds):
            state = dice.choices([State.SUCCEEDED, State.FAILED, State.PRUNED], [90, 3, 2])[0]
            scores = {key: math.nan if dice.random() < 0.02 else dice.gauss(80, 3) for key in ("val", "test")}
            outcome = Outcome(state, 1, scores, started=dice.random())
            sweep.add({"method": method, "lr": lr}, [outcome], dataset, first_seed=number)
            facts = {"seed": number, "ok": state is State.SUCCEEDED, "started": outcome.started}
            rows.append({"method": method, "lr": lr, "dataset": dataset, **facts, **scores})
    return runs, pd.DataFrame(rows).sort_values(["ok", "started"]).drop_duplicates([*POINT, "seed"], keep="last")


def spoilt_by_nan(groups, statistic):
    """Grouped statistics take `skipna` only from pandas 3 on, which Python 3.10 cannot have."""
    return groups.agg(statistic).where(groups.count().eq(groups.size(), axis=0))


def points_of(jobs):
    groups = jobs[jobs.ok].groupby(POINT)
    points = spoilt_by_nan(groups[["val", "test"]], "mean")
    points = points.assign(std=spoilt_by_nan(groups.test, "std"), n=groups.size())
    points = points.join(jobs.groupby(POINT).size().rename("n_planned"), how="right").fillna({"n": 0})
    return points.assign(complete=(points.n == points.n_planned) & points.val.notna()).reset_index()


def best(points, by, *, maximize=True):
    return points.sort_values(["complete", "val"], ascending=[False, not maximize]).drop_duplicates(by)


def csv_of(runs, options=None, **query):
    text = PaperTable(runs, Query(["test"], **query), options or TableOptions()).render("csv")
    return pd.read_csv(io.StringIO(text))


def assert_cells(table, expected, by):
    found = table[table.dataset != "average"].set_index(by).sort_index()
    expected = expected.rename(columns={"test": "mean"}).set_index(by).sort_index()
    assert list(found.index) == list(expected.index)
    for name in {"lr", "mean", "std", "n", "n_planned"} - set(by):
        assert list(found[name]) == near(list(expected[name])), name


def scores(jobs, method, lr, dataset):
    return jobs[jobs.ok & (jobs.method == method) & (jobs.lr == lr) & (jobs.dataset == dataset)].set_index("seed").test


def assert_tests(found, samples, paired):
    expected = []
    for one, other in samples:
        one, other = one.align(other, join="inner") if paired else (one, other)
        if min(len(one), len(other)) < 2 or one.isna().any() or other.isna().any():
            expected.append([math.nan] * 3)
            continue
        result = stats.ttest_rel(one, other) if paired else stats.ttest_ind(one, other, equal_var=False)
        expected.append([*result.confidence_interval(), result.pvalue])
    expected = pd.DataFrame(expected, columns=["low", "high", "p"])
    ordered = expected.p.dropna().sort_values()
    expected["p_adjusted"] = (ordered * list(range(len(ordered), 0, -1))).cummax().clip(upper=1)
    for name in expected:
        assert list(found[name].astype(float)) == near(list(expected[name])), name


@each_sweep
def test_merged_and_filtered_cells_are_those_of_pandas(seed):
    runs, jobs = random_runs(seed)
    where = list(map(Condition.parse, ["lr=1,3.0", "method!=mixup", "seed!=1"]))
    table = csv_of(runs, where=where, rows=["method", "dataset"], columns=["lr"])
    assert_cells(table, points_of(jobs.query("lr != 2 and method != 'mixup' and seed != 1")), POINT)


@each_sweep
def test_each_cell_has_its_best_complete_point_and_the_average_is_of_those(seed):
    (runs, jobs), maximize = random_runs(seed), seed % 2 == 0
    table = csv_of(runs, rows=["method"], select="val", maximize={"val": maximize})
    expected = best(points_of(jobs), ["method", "dataset"], maximize=maximize)
    assert_cells(table, expected, ["method", "dataset"])
    averages = table[table.dataset == "average"].set_index("method")["mean"]
    assert averages.to_dict() == near(spoilt_by_nan(expected.groupby("method").test, "mean").to_dict())


@each_sweep
def test_selection_on_average_takes_one_point_for_a_row(seed):
    runs, jobs = random_runs(seed)
    points = points_of(jobs)
    groups = points.groupby(["method", "lr"])
    winners = best(
        spoilt_by_nan(groups.val, "mean").to_frame().assign(complete=groups.complete.all()).reset_index(), "method"
    )
    table = csv_of(runs, rows=["method"], select="val", select_on="average")
    assert_cells(table, points.merge(winners[["method", "lr"]]), ["method", "dataset"])


@each_sweep
def test_standard_errors_and_intervals_are_those_of_scipy(seed):
    runs, jobs = random_runs(seed)
    sem, ci = (
        csv_of(runs, TableOptions(spread=kind), rows=["method"], select="val", average=False) for kind in ("sem", "ci")
    )
    samples = [scores(jobs, *point) for point in sem[POINT].values]
    assert list(sem["sem"]) == near(list(map(stats.sem, samples)))
    assert list(ci.ci) == near([stats.t.interval(0.95, len(each) - 1)[1] * stats.sem(each) for each in samples])


@each_sweep
@pytest.mark.parametrize("paired", [False, True])
def test_tests_against_a_baseline_and_head_to_head_are_those_of_scipy(seed, paired):
    runs, jobs = random_runs(seed)
    rates = best(points_of(jobs), ["method", "dataset"]).set_index(["method", "dataset"]).lr

    def samples(method, dataset):
        return [scores(jobs, each, rates[each, dataset], dataset) for each in (method, "erm")]

    shape = {"rows": ["dataset"], "columns": ["method"]} if seed % 2 else {"rows": ["method"]}
    table = csv_of(runs, TableOptions("erm", paired), select="val", average=False, **shape).query("method != 'erm'")
    assert_tests(table, [samples(*place) for place in table[["method", "dataset"]].values], paired)

    sides = [[Condition("method", name)] for name in ("ours", "erm")]
    contrasts = head_to_head(runs, Query(["test"], select="val"), sides, paired=paired)[1]
    found = pd.DataFrame(vars(each.result) for each in contrasts)
    assert_tests(found, [samples("ours", dataset) for dataset in DATASETS], paired)


@each_sweep
def test_the_printed_table_has_the_numbers_of_the_csv_in_their_places(seed):
    runs, query = random_runs(seed)[0], {"rows": ["method"], "select": "val"}
    sheet = PaperTable(runs, Query(["test"], **query), TableOptions(digits=3)).render("markdown", ["table"])
    header, _, *lines = (re.split(r" *\| *", line)[1:-1] for line in sheet.split("\n\n")[0].splitlines())
    printed = {
        (method, dataset): float(cell.split()[0].strip("*"))
        for method, *cells in lines
        for dataset, cell in zip(header[1:], cells, strict=True)
    }
    expected = csv_of(runs, **query).set_index(["method", "dataset"])["mean"].to_dict()
    assert printed == pytest.approx(expected, abs=5.1e-4, nan_ok=True)
