"""The order in which jobs start, and the durations that it goes by."""

from dataclasses import replace

import pytest

from labq.model.outcome import Outcome
from labq.model.search import Pruning, Search
from labq.model.spec import DatasetPlan, Plan, Stage
from labq.model.states import State
from labq.model.sweep import Sweep
from labq.model.values import Value
from results.order import ordering
from results.order.durations import Durations
from results.order.rule import start_order
from results.rundir import RunDir

PLAN = Plan("p", "/src", "python", {"main": Stage(command=["train"])})


def grid(points, seeds=(1, 2), plan=PLAN):
    sweep = Sweep(plan, {}, list(map(Value.of, seeds)))
    return [job for point in points for job in sweep.jobs({"x": Value.of(point)})]


def spelt(jobs):
    return " ".join(f"{job.point['x']}{job.seed}" for job in jobs)


def ordered(jobs, **seconds):
    return start_order(jobs, {job.name: seconds[x] for job in jobs if (x := job.point["x"].data) in seconds})


def succeeded(jobs, **seconds):
    """The first seeds of these points."""
    firsts = {job.point["x"].data: job for job in reversed(jobs)}
    return {firsts[x].name: Outcome(State.SUCCEEDED, seconds=each) for x, each in seconds.items()}


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        ({}, "a1 b1 c1 a2 b2 c2"),
        ({"a": 10, "b": 40, "c": 20}, "b1 b2 c1 c2 a1 a2"),
        ({"a": 95, "b": 100, "c": 105}, "a1 b1 c1 a2 b2 c2"),
        ({"a": 0.01, "b": 0.2, "c": 0.1}, "a1 b1 c1 a2 b2 c2"),
        ({"a": 10, "b": 40}, "c1 b1 c2 b2 a1 a2"),
    ],
)
def test_long_and_unknown_points_go_first_and_equals_seed_by_seed(seconds, expected):
    assert spelt(ordered(grid("abc"), **seconds)) == expected


def test_a_job_counts_with_the_longest_chain_that_waits_for_it():
    stages = [Stage("lone"), Stage("train"), Stage("test", after="train"), Stage("plot", after="train")]
    jobs = grid("ab", [1], replace(PLAN, stages={stage.name: stage for stage in stages}))
    assert [job.stage for job in start_order(jobs, {})[:2]] == ["train", "train"]
    seconds = dict(zip((job.name for job in jobs), [1, 20, 10, 10, 1, 10, 30, 1], strict=True))
    assert spelt(job for job in start_order(jobs, seconds) if job.stage == "train") == "b1 a1"


def finish_run(root, jobs, **seconds):
    Durations(run := RunDir.create(root, "p"), PLAN, jobs).save(succeeded(jobs, **seconds))
    return run


def expected(root, jobs, outcomes, plan=PLAN):
    known = Durations(RunDir.create(root, "p"), plan, jobs).expected_s(outcomes)
    return {job.point["x"].data: known[job.name] for job in jobs if job.name in known}


def test_earlier_runs_count_for_other_seeds_and_are_scaled_to_what_this_one_has_seen(tmp_path):
    finish_run(tmp_path, grid("ab"), a=1, b=4)
    finish_run(tmp_path, grid("ac"), a=2, c=6)
    jobs = grid("abcd", seeds=[7, 8])
    assert expected(tmp_path, jobs, {}) == {"a": 2, "b": 8, "c": 6}
    assert expected(tmp_path, jobs, succeeded(jobs, c=60)) == {"a": 20, "b": 80, "c": 60}


def test_a_failure_and_another_command_teach_nothing(tmp_path):
    finish_run(tmp_path, jobs := grid("a"), a=1)
    other = replace(PLAN, stages={"main": Stage(command=["evaluate"])})
    assert expected(tmp_path, jobs, {jobs[0].name: Outcome(State.FAILED, seconds=3)}, other) == {}


@pytest.mark.parametrize(
    "edit", [lambda text: text[:9], lambda text: "[]", lambda text: text.replace('"format": 1', '"format": 2')]
)
def test_durations_that_are_damaged_or_of_a_newer_format_are_passed_over(tmp_path, edit):
    finish_run(tmp_path, jobs := grid("a"), a=1)
    file = finish_run(tmp_path, jobs, a=5).durations
    file.write_text(edit(file.read_text()))
    assert expected(tmp_path, jobs, {}) == {"a": 1}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, "a1 b1 a2 b2"),
        ({"search": Search("random")}, "a1 b1 a2 b2"),
        ({"search": Search("tpe")}, "a1 a2 b1 b2"),
        ({"search": Search("grid", target=0.0)}, "a1 a2 b1 b2"),
        ({"search": Search("grid", prune=Pruning("main", "loss", False, [1], 2))}, "a1 a2 b1 b2"),
        ({"dataset": DatasetPlan("/data", 0, 1, 1, 1.0, "tar")}, "a1 a2 b1 b2"),
    ],
)
def test_a_large_run_is_entered_seed_by_seed_unless_its_results_depend_on_its_order(change, expected):
    entries = ((job, Outcome()) for job in grid("ab"))
    assert spelt(job for job, _ in ordering.entry_order(replace(PLAN, **change), 10**6, entries)) == expected
