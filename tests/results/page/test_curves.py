import math
import os
from dataclasses import replace

from labq.model.outcome import Outcome
from labq.model.spec import Metric, Stage
from labq.model.states import State
from labq.reading.matching import UsersRegex
from labq.reading.scoring import keep_series
from results.kinds import kind_of
from results.page.traces import Trace
from results.page.writer import PageWriter
from tests.results.page.pages import log, page_of, view_of
from tests.results.sweeps import Sweep


def test_curves_are_those_of_the_best_points_and_of_running_ones(tmp_path):
    sweep = Sweep(maximize="acc").add({"x": "busy"}, [Outcome(State.RUNNING, 1)])
    for n in range(8):
        sweep.add({"x": n}, [n])
    view = view_of(tmp_path, sweep)
    for job in view.jobs:
        log(view, job.name, [(0, {"loss": 2, "once": 1}), (1, {"loss": 1})])
    page = page_of(view)
    assert page.curves["featured"] == ["job8", "job7", "job6", "job5", "job4", "job0"]
    assert page.curves["names"] == [["loss", False]]
    assert sorted(page.lines("loss")) == ["job0", "job4", "job5", "job6", "job7", "job8"]


def test_other_points_curves_are_there_too_with_means_times_smoothing_and_spikes(tmp_path):
    sweep = Sweep(maximize="acc")
    for n in range(7):
        sweep.add({"x": n}, [n, n])
    view = view_of(tmp_path, sweep)
    for n, job in enumerate(view.jobs):
        log(view, job.name, [(step, {"loss": 99 if step == 333 else n}) for step in range(1000 if n < 2 else 30)])
        keep_series(view.plan.stages["main"], view.run.job(job.name).attempt(1), [])
    page = page_of(view)
    own = [line for line in page.curves["lines"] if line["point"] == "job0"]
    first, _, mean = (line for line in own if not line["by_time"] and line["smooth"] == 1)
    assert len(first["x"]) < 300 and first["y"][first["x"].index(333)] == 99
    assert (mean["job"], mean["y"][0], mean["spread"][0], max(mean["y"])) == (None, 0.5, 0.707, 99)
    assert page.lines("loss", by_time=True)["job0"]["x"][-1] == 2 * 999
    assert max(page.lines("loss", smooth=10)["job0"]["y"]) == 9.9


def test_a_curve_breaks_at_nan_and_passes_over_damaged_lines(tmp_path):
    view = view_of(tmp_path, Sweep().add({}, [1]))
    log(view, "job0", [(step, {"loss": loss}) for step, loss in enumerate([4, 3, math.nan, 2])])
    with open(view.run.job("job0").attempt(1).logged, "ab") as file:
        file.write(b'\xff\n[]\n{"step": "x", "metrics": 1}\n' + b"[" * 9999 + b'\n{"step": 9, "metrics": {"loss": 1')
    assert page_of(view).lines("loss")["job0"]["y"] == [4, 3, None, 2]


def test_a_later_attempt_continues_the_curve_from_its_checkpoint(tmp_path):
    view = view_of(tmp_path, Sweep().add({}, [Outcome(State.SUCCEEDED, 2, {"acc": 1})]))
    log(view, "job0", [(step, {"loss": 9 - step}) for step in range(6)])
    log(view, "job0", [(step, {"loss": 9 - step}) for step in range(3, 9)], attempt=2)
    view.run.job("job0").attempt(1).log.touch()
    assert page_of(view).lines("loss")["job0"]["x"] == list(range(9))


def test_a_script_that_only_prints_has_curves_that_grow(tmp_path):
    sweep = Sweep().add({}, [Outcome(State.RUNNING, 1)])
    sweep.plan = replace(sweep.plan, stages={"main": Stage(metrics=[Metric("acc", text="acc: {}%")])})
    view, writer = view_of(tmp_path, sweep), PageWriter()
    kind = kind_of(view)
    with open(view.run.job("job0").begin_attempt(1).log, "w") as file:
        print("acc: 10%\nother\nacc: 20%\nacc: 3", end="", file=file, flush=True)
        assert page_of(view, writer, kind).lines("acc")["job0"]["y"] == [10, 20]
        print("0%", file=file, flush=True)
    assert page_of(view, writer, kind).lines("acc")["job0"]["y"] == [10, 20, 30]


def test_the_page_gives_up_a_slow_regex_once_and_draws_the_other_curves(tmp_path, monkeypatch):
    tried, find = [], UsersRegex.find
    monkeypatch.setattr(UsersRegex, "find", lambda self, text: tried.append(text) or find(self, text))
    sweep = Sweep().add({}, [Outcome(State.RUNNING, 1)] * 2)
    metrics = [Metric("acc", regex=r"(?:x+x+)*acc: (\S+)"), Metric("loss", regex=r"loss: (\S+)")]
    sweep.plan = replace(sweep.plan, stages={"main": Stage(metrics=metrics)})
    view = view_of(tmp_path, sweep)
    for job in view.jobs:
        view.run.job(job.name).begin_attempt(1).log.write_text(f"acc: 1 loss: 2\n{'x' * 100}\nacc: 2 loss: 1\n")
    assert page_of(view).curves["names"] == [["loss", False]]
    assert len(tried) == 3


def test_a_long_file_is_read_within_a_budget_and_in_the_end_whole(tmp_path):
    view = view_of(tmp_path, Sweep().add({}, [Outcome(State.RUNNING, 1)]))
    log(view, "job0", [(step, {"loss": -step}) for step in range(20_000)])
    trace = Trace(view, view.jobs[0], set(), 2400)
    assert 0 < trace.series("loss", 10_000).steps[-1] < 2000
    series = trace.series("loss", 10_000_000)
    assert len(series) <= 2400 and (series.steps[0], series.steps[-1]) == (0, 19_999)
    assert list(series.values) == [-step for step in series.steps]


def test_a_pipe_in_place_of_a_file_holds_nothing_up(tmp_path):
    view = view_of(tmp_path, Sweep().add({}, [1]))
    os.mkfifo(view.run.job("job0").begin_attempt(1).logged)
    assert page_of(view).curves["lines"] == []
