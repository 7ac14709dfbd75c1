import json
import math
from dataclasses import replace

import pytest

from labq.model.outcome import Outcome
from labq.model.search import Pruning, Search
from labq.model.spec import Goal, Metric, Plan, Stage
from labq.model.states import State
from labq.model.sweep import Sweep
from labq.model.values import Value
from labq.reading import matching
from results.analysis.aggregate import summarize
from results.best import noise_remark
from results.rundir import RunDir
from results.search.history import importances, progress
from results.search.pruning import Curve, Pruner
from results.search.trials import trials_of
from tests.results import sweeps

PRUNING = Pruning("main", "loss", False, [2, 6], 3)
PRINTED = Metric("loss", text="loss: {}")
PLAN = Plan(
    "p",
    "/src",
    "python",
    {"main": Stage(metrics=[PRINTED])},
    goal=Goal("loss", False),
    search=Search("grid", prune=PRUNING),
)


class Field:
    """A run of points with two seeds each, whose jobs print what a test says."""

    def __init__(self, root):
        self.run, self.outcomes, self.jobs = RunDir.create(root, "p"), {}, []
        self._sweep = Sweep(PLAN, {}, [Value.of(1), Value.of(2)])

    def point(self, *curves, **params):
        jobs = self._sweep.jobs({name: Value.of(v) for name, v in (params or {"x": len(self.jobs)}).items()})
        self.jobs += jobs
        for job, curve in zip(jobs, curves, strict=False):
            self.outcomes[job.name] = Outcome(State.RUNNING, 1)
            self.run.job(job.name).begin_attempt(1).log.write_text("".join(f"loss: {n}\n" for n in curve))
        return trials_of(jobs)[0]

    def summary(self):
        return summarize(PLAN, self.jobs, self.outcomes)

    def end(self, trial, *losses, started=1.0):
        for job, loss in zip(trial.jobs, losses, strict=True):
            state, metrics = (State.PRUNED, {}) if loss is None else (State.SUCCEEDED, {"loss": loss})
            self.outcomes[job.name] = Outcome(state, 1, metrics, started=started, seconds=2.0)


@pytest.fixture
def field(tmp_path):
    return Field(tmp_path)


def test_a_point_is_judged_by_the_mean_of_its_running_seeds(field):
    pruner = Pruner(field.run, PLAN, PRUNING)
    assert not pruner.judge(field.point([9, 5], [9, 5]), field.outcomes)
    assert not pruner.judge(field.point([9, 7], [9, 1]), field.outcomes)
    assert not pruner.judge(field.point([9, 8], [9]), field.outcomes)  # its second seed has a step to go
    assert "loss 6 at step 2" in pruner.judge(field.point([9, 3], [9, 9]), field.outcomes)


def test_nan_is_pruned_and_sets_no_bar(field):
    pruner = Pruner(field.run, PLAN, PRUNING)
    assert "nan" in pruner.judge(field.point([1, "nan"]), field.outcomes)
    assert not pruner.judge(field.point([9, 9]), field.outcomes)


def test_another_consumer_keeps_earlier_verdicts_and_bars(field):
    first, points = Pruner(field.run, PLAN, PRUNING), [field.point([9, loss]) for loss in (5, 6, 1)]
    verdicts = [first.judge(point, field.outcomes) for point in points]
    assert list(map(bool, verdicts)) == [False, True, False]
    with open(field.run.rungs, "a") as file:
        file.write('\n{"format": 1, "poi')
    second = Pruner(field.run, PLAN, PRUNING)
    assert [second.judge(point, field.outcomes) for point in points] == verdicts
    assert second.judge(field.point([9, 2]), field.outcomes)


@pytest.mark.timeout(60)
def test_a_regex_that_is_too_slow_is_given_up_once_and_other_points_are_still_pruned(field, monkeypatch):
    monkeypatch.setattr(matching, "PATIENCE_S", 0.2)
    plan = replace(PLAN, stages={"main": Stage(metrics=[Metric("loss", regex=r"(?:x+x+)*loss: (\S+)")])})
    pruner, stuck = Pruner(field.run, plan, PRUNING), field.point(["9\n" + "x" * 100])  # backtracks for ever
    assert not pruner.judge(stuck, field.outcomes)
    assert not pruner.judge(field.point([9, 1]), field.outcomes)
    assert "loss 5 at step 2" in pruner.judge(field.point([9, 5]), field.outcomes)
    monkeypatch.setattr(matching.UsersRegex, "find", lambda *_: pytest.fail("the slow regex was tried again"))
    with open(field.run.job(stuck.jobs[0].name).attempt(1).log, "a") as log:
        log.write("loss: 8\n")
    assert not pruner.judge(stuck, field.outcomes)


def test_half_a_line_is_not_read(field):
    attempt = field.run.job("a").begin_attempt(1)
    curve = Curve(Stage(), attempt, [], PRINTED, PRUNING)
    attempt.log.write_text("loss: 3\nval_loss: 8\nloss: 1")
    curve.catch_up()
    assert curve.at_rungs == []
    attempt.log.write_text("loss: 3\nval_loss: 8\nloss: 12.5\n")
    curve.catch_up()
    assert curve.at_rungs == [12.5]


@pytest.mark.parametrize(
    ("keep", "counts", "values"), [("last", False, [4, 7]), ("min", False, [3, 3]), ("last", True, [4])]
)
def test_a_logged_curve_goes_by_its_steps(field, keep, counts, values):
    attempt = field.run.job("a").begin_attempt(1)
    records = [(0, {"loss": 3}), (2, {"other": 0}), (5, {"loss": 4}), (10, {"loss": 7})]
    attempt.logged.write_text("".join(json.dumps({"step": step, "metrics": m}) + "\n" for step, m in records))
    curve = Curve(Stage(), attempt, [], Metric("loss", keep=keep), replace(PRUNING, counts_reports=counts))
    curve.catch_up()
    assert curve.at_rungs == values


def test_neither_a_pruned_point_nor_nan_wins(field):
    for losses in ((0.0, None), (math.nan, 0.0), (5.0, 5.2)):
        field.end(field.point(), *losses)
    assert [each.mean for each in field.summary().contenders()] == [5.1]


def test_a_point_that_was_excluded_from_a_dataset_does_not_win_on_the_others():
    sweep = sweeps.Sweep(maximize="acc").add({"x": 1}, [90], "easy").add({"x": 2}, [80], "easy")
    sweep.add({"x": 2}, [20], "hard")
    assert [score.mean for score in summarize(*sweep).contenders()] == [50]


@pytest.mark.parametrize(("second", "is_noise"), [((1.1, 1.3), True), ((2.0, 2.2), False)])
def test_it_says_when_the_best_two_are_within_noise(field, second, is_noise):
    field.end(field.point(), 1.0, 1.2)
    field.end(field.point(), *second)
    assert bool(noise_remark(PLAN, field.summary().contenders())) == is_noise


def test_progress_is_the_best_so_far_in_order_of_time(field):
    for started, loss in ((40.0, 1.0), (10.0, 3.0), (20.0, None), (30.0, 4.0)):
        field.end(field.point(), loss, loss, started=started)
    assert progress(field.summary(), field.outcomes) == [(2, 3, 3), (12, None, 3), (22, 4, 3), (32, 1, 1)]


def test_the_parameter_that_decides_matters_most(field):
    for idle in range(4):
        for lr in range(6):
            field.end(field.point(idle=idle, lr=lr), *[abs(lr - 2) + (idle * 7 + lr) % 4 / 100] * 2)
    shares = importances(field.run, PLAN, field.jobs, field.outcomes)
    assert list(shares) == ["lr", "idle"] and shares["lr"] > 0.8


@pytest.mark.parametrize(("checkpoint", "at_rungs"), [("ckpt", [1, 1]), (None, [6])])
def test_the_curve_of_an_attempt_that_resumed_goes_on_from_the_one_before(field, checkpoint, at_rungs):
    field.run.job("a").begin_attempt(1).log.write_text("loss: 2\nloss: 1\nloss: 3\nloss: 0.")
    attempt = field.run.job("a").begin_attempt(2)
    attempt.found.write_text(json.dumps({"checkpoint": checkpoint}))
    attempt.log.write_text("loss: 7\nloss: 6\nloss: 5\n")
    curve = Curve(Stage(), attempt, [], replace(PRINTED, keep="min"), PRUNING)
    curve.catch_up()
    assert curve.at_rungs == at_rungs


def test_a_table_is_followed_by_its_steps_and_at_waits_for_its_value(field):
    attempt, out = field.run.job("a").begin_attempt(1), field.run.job("a").out
    val = Metric("val", file="m.csv", step="epoch", keep="max")
    stage = Stage(metrics=[val, loss := Metric("loss", file="m.csv", step="epoch", at="val")])
    curve, rows = Curve(stage, attempt, [out], loss, PRUNING), "epoch,val,loss\n1,5,50\n2,4,40\n6,9,\n"
    for text, at_rungs in ((rows, [50]), (rows + "6,,90\n", [50, 90])):
        (out / "m.csv").write_text(text)
        curve.catch_up()
        assert curve.at_rungs == at_rungs
