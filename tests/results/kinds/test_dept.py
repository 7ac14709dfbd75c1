from dataclasses import replace

import pytest

from labq.model.outcome import Outcome
from labq.model.states import State
from producers.planning.kinds import plan_config
from results.kinds import kind_of
from results.mail.message import compose
from tests.producers.planning.dept.configs import dept_config, search
from tests.results.page.pages import view_of


def replay(root, score, **changes):
    submission = plan_config(dept_config(**changes), check_files=False)
    plan, outcomes = submission.plan, {}
    for job in submission.jobs:
        if (number := score(job)) is not None:
            outcomes[job.name] = Outcome(State.SUCCEEDED, metrics={plan.stages[job.stage].metrics[0].name: number})
    return kind_of(view_of(root, (plan, submission.jobs, outcomes)))


def test_cross_dataset_rows_are_in_depts_order_with_an_average_for_each_group(tmp_path):
    scores = {"zoo": 10, "my_imagenet": 1, "imagenet_r": 2, "ucf101": 20, "ant": 30, "dtd": 40, "imagenet": 70}
    changes = {"mode": "xd", "train__seeds": [2, 0], "data__datasets_cross_dataset": list(scores)}
    (table,) = replay(tmp_path, lambda job: scores[job.dataset.text] + job.seed.data, **changes).extra_tables().values()
    assert table.columns == ["dataset", "acc_seed2", "acc_seed0", "acc"]
    assert [(row["dataset"], row["acc"]) for row in table.rows] == [
        *[("imagenet", 71), ("dtd", 41), ("ucf101", 21), ("zoo", 11), ("ant", 31), ("average_xd", 26)],
        *[("imagenet_r", 3), ("my_imagenet", 2), ("average_dg", 2.5)],
    ]


def test_values_are_rounded_only_at_the_end(tmp_path):
    scores = {1: 50.004, 2: 50.004, 3: 50.014}
    (table,) = replay(tmp_path, lambda job: scores[job.seed.data], train__seeds=[1, 2, 3]).extra_tables().values()
    assert [table.rows[0][column] for column in ("base_acc_seed1", "base_acc", "H")] == [50.0, 50.01, 50.01]


def test_a_missing_seed_empties_every_mean_that_needs_it(tmp_path):
    run = replay(tmp_path, lambda job: None if job.name == "test.dtd_seed-2" else 50, train__seeds=[1, 2])
    (table,) = run.extra_tables().values()
    for row in table.rows:
        assert [column for column, cell in row.items() if cell is None] == ["new_acc_seed2", "H_seed2", "new_acc", "H"]


@pytest.mark.parametrize("kind", ["plain", "html"])
def test_the_mail_shows_each_points_table(tmp_path, kind):
    run = replay(tmp_path, lambda job: 80 if job.stage == "train" else 20, grid_search=search(lr=[1, "B/16"]))
    message = compose(run, 61)
    body = message.get_body([kind]).get_content()
    assert "FINISHED" in message["Subject"]
    assert all(words in body for words in ("b2n-CoOp-vit-lr1", "b2n-CoOp-vit-lrB-16", "H_seed1", "32.00", "Time taken"))


def test_the_mail_names_the_table_whose_seeds_ran_different_code(tmp_path):
    run = replay(tmp_path, lambda job: 50, train__seeds=[1, 2], grid_search=search(lr=[1, 2]))
    view, first = run.view, run.view.jobs[0]
    for job in view.jobs:
        view.outcomes[job.name] = replace(view.outcome(job), source="old" if job is first else "new")
    mixed, sound = run.extra_tables()
    assert run.table().closing == [f"Mixed code is not marked in {mixed.name}."] and mixed != sound
    text = compose(run, 1).get_body(["plain"]).get_content()
    assert text.count("For one version: start a new run.") == 1  # DePT has no --rerun
