"""Which of a run's jobs are still the same under a changed config."""

from pathlib import Path

import pytest

from labq.model.sweep import job_id
from labq.model.values import Value, type_scalar
from producers.submitting.matching import match
from tests.producers.helpers import plan

pytestmark = pytest.mark.usefixtures("project")


def config(arguments="{lr}", grid="{lr: [1, 2]}", more=""):
    return f"command: python train.py {arguments}\ngrid: {grid}\n{more}"


def staged(train="{lr}", test="{train.out}", more=""):
    stages = f"  train: python train.py {train}\n  test:\n    after: train\n    command: python train.py {test}\n"
    return f"grid: {{lr: [1, 2]}}\nstages:\n{stages}{more}"


class Past:
    def __init__(self, text):
        first = plan(text)
        self.plan, self.jobs, self.retired = first.plan, first.jobs, []
        self.first = {job.name for job in first.jobs}

    def resume(self, text, **assumed):
        """How many of the first jobs count still, and how many jobs were changed."""
        new, values = plan(text), {name: Value(it, type_scalar(it)) for name, it in assumed.items()}
        found = match(self.plan, self.jobs, self.retired, new.plan, new.jobs, values)
        self.plan, self.jobs, self.retired = new.plan, found.jobs, found.retired
        assert len({job.name for job in (*found.jobs, *found.retired)}) == len(found.jobs) + len(found.retired)
        return len(self.first.intersection(job.name for job in found.jobs) - found.taken_over), len(found.changes)


AXIS = "{lr: [1, 2], p: [0, 0.5]}"
UNION = "[{lr: [1, 2]}, {lr: [1], p: [0.2, 1]}]"
FILE = "template: base.yaml"
NESTED = "{lr: [1, 2], a.b: [3, 4]}"
SAME = {
    "args": (config("{args}"), config("{args}", AXIS), {"p": "0"}),
    "flag": (config(), config("{lr} --p {p}", AXIS), {"p": "0"}),
    "flag with equals": (config("--fast {lr}"), config("--fast --p={p} {lr}", AXIS), {"p": "0"}),
    "typed before": (config("{lr} --p 0.0"), config("{lr} --p {p}", AXIS), {"p": "0"}),
    "variable": (config(), config(grid=AXIS, more="env: {P: '{p}'}"), {"p": "0"}),
    "template": (config("{config}", more=FILE), config("{config}", AXIS, FILE), {"p": "0"}),
    "added to a template": (
        config("{config}", more=FILE),
        config("{config}", NESTED, FILE),
        {"a.b": "3"},
    ),
    "seeds": (config("{args}"), config("{args}", more="seeds: [0, 1]"), {"seed": "0"}),
    "fixed before": (config("{args}", more="params: {p: 0}"), config("{args}", AXIS), {}),
    "list of grids": (config("{args}"), config("{args}", UNION), {}),
    "list of grids in a template": (config("{config}", more=FILE), config("{config}", UNION, FILE), {}),
    "later stage": (config(), staged(), {}),
    "later stage with its own parameter": (config(), staged(test="{train.out} {n}", more="params: {n: 5}"), {}),
    "later stage and axis": (config(), staged("{lr} --p {p}", more="params: {p: 0}"), {"p": "0"}),
}
CHANGED = {
    "no assumption": (config("{args}"), config("{args}", AXIS), {}),
    "another flag too": (config(), config("{lr} --fast --p {p}", AXIS), {"p": "0"}),
    "typed otherwise": (config("{lr} --p 0.5"), config("{lr} --p {p}", AXIS), {"p": "0"}),
    "the template says otherwise": (config("{config}", more=FILE), config("{config}", AXIS, FILE), {"p": "0.5"}),
    "fixed": (config("{args}", more="params: {p: 0}"), config("{args}", more="params: {p: 1}"), {}),
    "variable": (config(more="env: {A: '{lr}'}"), config(more="env: {A: 'x{lr}'}"), {}),
    "first stage": (config(), staged("{lr} --fast"), {}),
}


@pytest.fixture(autouse=True)
def _template(project):
    Path("base.yaml").write_text("lr: 1\np: 0\n")


@pytest.mark.parametrize("case", SAME)
def test_jobs_that_compute_the_same_are_kept_and_need_no_assumption_again(case):
    before, after, assumed = SAME[case]
    past = Past(before)
    assert past.resume(after, **assumed) == (2, 0)
    assert past.resume(after) == (2, 0)


@pytest.mark.parametrize("case", CHANGED)
def test_a_job_that_would_compute_something_else_is_changed(case):
    before, after, assumed = CHANGED[case]
    assert Past(before).resume(after, **assumed) == (0, 2)


@pytest.mark.parametrize(
    "mended",
    [staged(test="{train.out} --n {n}", more="params: {n: 1}"), staged(test="{train.out} {n}", more="params: {n: 2}")],
)
def test_a_change_to_a_later_stage_leaves_the_earlier_one(mended):
    assert Past(staged(test="{train.out} {n}", more="params: {n: 1}")).resume(mended) == (2, 2)


def test_a_job_that_was_taken_out_comes_back_after_a_new_axis_and_a_new_stage():
    past = Past(config("{args}"))
    assert past.resume(config("{args}", "{lr: [1]}")) == (1, 0)
    assert past.resume(config("{args}", "{lr: [1], p: [0, 0.5]}"), p="0") == (1, 0)
    assert past.resume(staged("{args}").replace("{lr: [1, 2]}", AXIS)) == (2, 0)


@pytest.mark.parametrize("more", ["seeds: [0, 1]", "datasets: [a]"])
def test_gaining_or_losing_all_seeds_or_datasets_takes_jobs_out_as_in_the_first_release(more):
    assert Past(config("{args}")).resume(config("{args}", more=more)) == (0, 0)
    assert Past(config("{args}", more=more)).resume(config("{args}")) == (0, 0)


@pytest.mark.parametrize(("is_live", "kept"), [(False, 4), (True, 2)])
def test_a_renamed_stage_keeps_its_jobs_but_in_a_live_run_is_a_new_one_as_in_the_first_release(is_live, kept):
    old, new = plan(staged()), plan(staged().replace("test:", "eval:"))
    found = match(old.plan, old.jobs, [], new.plan, new.jobs, {}, is_live=is_live)
    assert len({job.name for job in old.jobs} & {job.name for job in found.jobs}) == kept and not found.changes
    assert ("test" in found.stages) != is_live


def test_a_job_that_an_assumption_makes_the_double_of_another_is_retired_and_not_forgotten():
    past = Past(config("{args}", "[{lr: [1]}, {lr: [1], p: [0]}]"))
    assert past.resume(config("{args}", "{lr: [1], p: [0]}"), p="0") == (1, 0)
    assert [job.name for job in (*past.jobs, *past.retired)] == ["lr-1_p-0", "lr-1"]


def test_one_job_has_the_id_that_its_sweep_gives_it():
    new = plan(staged("{args}", more="params: {n: 1}\nseeds: [3]\ndatasets: [a, b]"))
    jobs = {job.name: job for job in new.jobs}
    for job in new.jobs:
        stage, params = new.plan.stages[job.stage], new.plan.params_of(job)
        assert job_id(stage, params, job.dataset, job.seed, jobs.get(job.after)) == job.id
