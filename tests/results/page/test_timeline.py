import time
from dataclasses import replace

import pytest

from labq.model.outcome import Share
from labq.model.states import State
from labq.model.upgrade import outcome_from
from results.page.timeline import LEFT, MAX_BARS, RIGHT
from tests.results.page.pages import T0, page_of, ran, view_of
from tests.results.sweeps import Sweep


def lanes(tmp_path, outcomes):
    """Each bar's kind, its start and end in percent, and its height on the page."""
    page = page_of(view_of(tmp_path, Sweep().add({}, outcomes)))

    def bar(x, y, width, _, kind, *__):
        return kind, *(round(100 * (at - LEFT) / (RIGHT - LEFT)) for at in (x, x + width)), y

    return {label: [bar(*each) for each in bars] for label, _, _, bars in page.analysis["timeline"][0]}


def test_each_card_has_a_lane_and_jobs_that_share_it_do_not_hide_each_other(tmp_path):
    found = lanes(tmp_path, [ran(0, 50, gpus=[0, 1]), ran(25, 50, State.FAILED), ran(50, 50), ran(0, 9, gpus=[])])
    assert list(found) == ["box CPU", "box GPU 0", "box GPU 1"]
    first, second, third = found["box GPU 0"]
    assert [first[:3], second[:3], third[:3]] == [("succeeded", 0, 50), ("failed", 25, 75), ("succeeded", 50, 100)]
    assert first[3] == third[3] < second[3]


def test_a_running_job_reaches_to_now(tmp_path):
    began = time.time() - T0 - 100_000
    bars = lanes(tmp_path, [ran(began, 50_000), ran(began + 50_000, None, State.RUNNING)])["box GPU 0"]
    assert bars[1][:3] == ("running", 50, 100)


def test_the_wait_before_a_resume_is_left_out(tmp_path):
    assert [bar[1:3] for bar in lanes(tmp_path, [ran(0, 30), ran(86_400, 70)])["box GPU 0"]] == [(0, 30), (30, 100)]


def test_many_jobs_become_shades_that_still_show_idle_time_and_failures(tmp_path):
    starts = [*range(MAX_BARS * 2 // 5), *range(MAX_BARS * 3 // 5, MAX_BARS)]
    outcomes = [ran(start + half, 0.5) for start in starts for half in (0, 0.5)]
    bars = lanes(tmp_path, [*outcomes, ran(100, 1, State.FAILED)])["box GPU 0"]
    assert [bar[:3] for bar in bars] == [("shade4", 0, 40), ("shade4", 60, 100), ("failed", 10, 11)]


def test_a_group_stands_on_the_cards_of_each_of_its_hosts(tmp_path):
    group = replace(ran(0, 1, host="a b", gpus=[0, 1, 2, 3]), shares=[Share("a", 1, [0]), Share("b", 3, [1, 2, 3])])
    assert list(lanes(tmp_path, [group])) == ["a GPU 0", "b GPU 1", "b GPU 2", "b GPU 3"]


def test_a_host_that_gave_a_group_no_card_has_a_cpu_lane(tmp_path):
    group = replace(ran(0, 1, host="a b", gpus=[1]), shares=[Share("a", 2, []), Share("b", 1, [1])])
    assert list(lanes(tmp_path, [group])) == ["a CPU", "b GPU 1"]


@pytest.mark.parametrize(("cards", "labels"), [([0, 1, 2, 3], ["a GPUs", "b GPUs"]), ([], ["a CPU", "b CPU"])])
def test_no_card_is_guessed_for_a_group_that_was_stored_without_shares(tmp_path, cards, labels):
    stored = {"format": 1, "state": "succeeded", "host": "a b", "gpus": cards, "started": T0, "seconds": 1}
    assert list(lanes(tmp_path, [outcome_from(stored)])) == labels
