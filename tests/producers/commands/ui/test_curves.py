"""The lines that the page keeps from one answer to the next."""

import json
from types import SimpleNamespace

from labq.model.outcome import Outcome
from labq.model.states import State
from producers.commands.ui.curves import CurveRequest, LiveCurves
from producers.commands.ui.shelf import Snapshot
from results.kinds import kind_of
from results.page.sections import Readers
from tests.results.page.pages import log, view_of
from tests.results.sweeps import Sweep


def test_a_job_that_was_cancelled_in_the_queue_shows_its_latest_attempt(tmp_path):
    sweep, curves = Sweep(), LiveCurves()
    sweep.add({"lr": 1}, [Outcome(State.CANCELLED, 1)])
    view = view_of(tmp_path, sweep)
    shelf = SimpleNamespace(current=lambda key: Snapshot(kind_of(view), Readers(), print))
    for attempt in (1, 2):
        view.outcomes["job0"] = Outcome(State.CANCELLED, attempt)  # with no start, as after a resume
        log(view, "job0", [(step, {"loss": attempt}) for step in (1, 2)], attempt)
        (line,) = curves.answer(shelf, CurveRequest(["run"], [("run", "job0", False)]))["lines"]
        assert json.loads(bytes(line))["y"] == [attempt, attempt]
