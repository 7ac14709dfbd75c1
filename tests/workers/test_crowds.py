"""`per_gpu: auto` finds its best number, on a seeded model of a card."""

from dataclasses import replace

import pytest

from benchmarks.card_model import CNN, FIXED, GIB, HOST_BOUND, MEASURED, SATURATING, sweep
from labq.model.spec import AUTO
from workers.crowds import Crowds


def test_the_model_is_within_a_tenth_of_what_was_measured_on_a_card():
    for (steps, jobs, crowd), seconds in MEASURED.items():
        training = replace(CNN, work_s=CNN.work_s * steps / 2000, spread=0)
        assert sweep(training, jobs, crowd).seconds == pytest.approx(seconds, rel=0.1)


def test_32_small_trainings_go_four_times_as_fast_as_alone_and_nearly_as_fast_as_at_the_best_number():
    fixed = [sweep(CNN, 32, per_gpu).seconds for per_gpu in FIXED]
    for shown_busy in (0.2, 0.8):
        auto = sweep(replace(CNN, shown_busy=shown_busy), 32, AUTO).seconds
        assert auto <= min(fixed[0] / 4, min(fixed) / 0.9)


def test_a_card_that_is_shown_as_full_is_packed_for_as_long_as_that_pays():
    assert sweep(replace(CNN, shown_busy=1, work_s=4), 48, AUTO).last >= 8


def test_jobs_that_saturate_the_card_try_two_and_go_back_to_one():
    result = sweep(replace(SATURATING, work_s=20), 12, AUTO)
    assert (result.most, result.last) == (2, 1)


def test_jobs_that_are_bound_by_the_hosts_cores_get_no_more_than_those_can_serve():
    assert sweep(replace(HOST_BOUND, work_s=5), 16, AUTO).most == 4


@pytest.mark.parametrize("seed", range(3))
def test_jobs_that_nearly_treble_at_their_end_do_not_run_out_of_memory_for_an_early_start(seed):
    result = sweep(replace(CNN, late_growth=2.9), 20, AUTO, capacity=16 * GIB, seed=seed)
    assert result.most > 1 and not result.out_of_memory


def test_jobs_of_uneven_length_do_not_pass_for_a_crowd_that_does_not_pay():
    crowds = Crowds()
    for crowd, seconds in [(2, 10), (2, 30), (4, 20), (4, 70)]:
        crowds.note(crowd, crowd, seconds)
    assert crowds.raised_to == 4


def test_a_crowd_that_never_filled_is_not_judged():
    crowds = Crowds()
    for allowed, had in [(2, 2), (2, 2), (4, 2), (4, 2)]:
        crowds.note(allowed, had, 10)
    assert crowds.raised_to == 4
