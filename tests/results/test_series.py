import shutil
from dataclasses import replace

import pytest

from labq.model.outcome import Outcome
from labq.model.spec import Metric, Stage
from labq.model.states import State
from results.series import series_names, series_of
from tests.results.page.pages import log, view_of
from tests.results.sweeps import Sweep


def job_with(tmp_path, outcome):
    sweep = Sweep().add({}, [outcome])
    sweep.plan = replace(sweep.plan, stages={"main": Stage(metrics=[Metric("acc", file="m.csv", step="epoch")])})
    view = view_of(tmp_path, sweep)
    folder = view.run.job("job0")
    folder.begin_attempt(1)
    (folder.out / "m.csv").write_text("epoch,acc\n1,0.5\n2,0.75\n3,0.8")
    log(view, "job0", [(20, {"loss": 1}), (10, {"loss": 3}), (20, {"loss": 2})])
    return view, view.jobs[0], folder


@pytest.mark.parametrize("state", [State.SUCCEEDED, State.FAILED, State.PRUNED, State.RUNNING])
def test_a_job_without_stored_series_has_them_from_its_files_and_keeps_them_once_it_has_ended(tmp_path, state):
    view, job, folder = job_with(tmp_path, Outcome(state, 1, exit_code=0 if state is State.SUCCEEDED else None))
    acc, loss = series_of(view, job, "acc"), series_of(view, job, "loss")
    assert (acc.unit, list(acc.values)) == ("epoch", [0.5, 0.75, 0.8] if state is State.SUCCEEDED else [0.5, 0.75])
    assert (list(loss.steps), list(loss.values)) == ([10, 20], [3, 2])
    assert series_names(view, job) == ["acc", "loss"] and series_of(view, job, "other") is None
    shutil.rmtree(folder.out)
    assert series_of(view, job, "acc") == (acc if state.is_final else None)


def test_series_that_cannot_be_stored_are_given_all_the_same(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    view, job, _ = job_with(tmp_path, Outcome(State.FAILED, 1))
    monkeypatch.setattr("labq.reading.stored.replacing", refuse)  # permissions would not bind root
    assert len(series_of(view, job, "acc")) == 2
