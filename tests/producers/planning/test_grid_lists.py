"""A list of grids is their union."""

from pathlib import Path

import pytest
import yaml

from tests.producers.helpers import RUN, arguments, config_files, keywords, plan, refusal

pytestmark = pytest.mark.usefixtures("project")

GRIDS = "grid:\n- {m: [erm], lr: [1, 2]}\n- {m: [mix], lr: [1], a.b: [5, 6]}\n"


def lines(*config):
    return list(map(" ".join, arguments(plan(*config))))


def test_each_point_gets_only_its_own_parameters():
    assert lines(RUN + GRIDS) == [
        "--m erm --lr 1",
        "--m erm --lr 2",
        "--m mix --lr 1 --a.b 5",
        "--m mix --lr 1 --a.b 6",
    ]
    assert keywords(plan(f"function: train.fit\n{GRIDS}"))[1:3] == [
        {"m": "erm", "lr": 2},
        {"m": "mix", "lr": 1, "a.b": 5},
    ]


def test_a_point_of_two_grids_runs_once():
    assert lines(RUN + "grid: [{a: [1, 2], b: 3}, {b: 3, a: [2, 4]}]") == ["--a 1 --b 3", "--a 2 --b 3", "--b 3 --a 4"]


def test_adding_a_grid_keeps_the_jobs_of_the_first():
    assert plan(RUN + GRIDS).jobs[:2] == plan(RUN + "grid: {m: [erm], lr: [1, 2]}").jobs


def test_zip_exclude_and_set_apply_to_a_list():
    text = f"{RUN}{GRIDS}zip: {{z: [9]}}\nexclude: [{{a.b: 7}}, {{lr: 2}}]"
    assert lines(text, "grid.1.a.b=[7, 8]") == ["--m erm --lr 1 --z 9", "--m mix --lr 1 --a.b 8 --z 9"]


@pytest.mark.parametrize("own", ["0.5", "[1, {x: 'a, b'}]", "", "'${other}'"])
def test_a_template_keeps_its_own_value_where_a_point_has_none(own):
    Path("base.yaml").write_text(text := f"m: x\nlr: 0\na:\n  b: {own}\n")
    files = config_files(plan("command: python train.py {config}\ntemplate: base.yaml\n" + GRIDS))
    assert [yaml.safe_load(file)["a"] for file in files[1:]] == [yaml.safe_load(text)["a"], {"b": 5}, {"b": 6}]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("command: python train.py {m} {lr} {a.b}\n" + GRIDS, "grid[0] has no `a.b`"),
        (RUN + GRIDS + "env: {A: '{a.b}'}", "env.A: grid[0] has no `a.b`"),
        (RUN + GRIDS + "params: {a.b: 1}", "is in `grid` too"),
        (RUN + "grid: [{a: 1}, {a: [2, 2]}]", "grid[1].a: `2` is listed twice"),
        (RUN + "grid: {a: []}", "grid.a: the list is empty"),
        (RUN + "grid: []", "grid: the list is empty"),
        (RUN + f"grid: [&g {{a: {[*range(800)]}, b: {[*range(800)]}}}, {{<<: *g, c: 1}}]", "1,280,000 jobs"),
    ],
    ids=range(7),
)
def test_a_mistake_in_a_list_is_named(text, said):
    assert said in refusal(text)
