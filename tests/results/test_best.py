"""What is said of the best point when a better one is incomplete."""

import pytest

from labq.model.states import State
from results.analysis.pivot import pivot
from results.analysis.query import Query
from results.page import overview
from results.page.ranking import Ranking
from results.tables.cells import Speller, place_of
from tests.results.sweeps import Sweep, base_to_new


@pytest.mark.parametrize(("score", "is_better"), [(96.92, True), (80.5, False)])
def test_highest_is_qualified_only_where_an_incomplete_point_is_higher(score, is_better):
    sweep = Sweep(maximize="acc").add({"x": 1}, [90.13, 90.13]).add({"x": 2}, [score, State.FAILED])
    ranking, table = Ranking(*sweep), pivot({"run": sweep}, Query(rows=["x"]))
    assert overview.result_tiles(ranking)[0].label == "Highest acc" + " of the complete points" * is_better
    assert ("acc 96.92 with x=2, with 1 of 2 jobs done" in overview.remark_on_best(ranking)) == is_better
    notes = Speller(table, [place_of(table, entry, "acc") for entry in table.entries.values()], None).notes()
    assert f"Bold: highest acc{' among complete cells' * is_better}." in notes


def test_a_harmonic_mean_over_datasets_is_selected_as_it_is_ranked():
    sweep = base_to_new()
    for x, scores in {1: [(90, 10), (10, 90)], 2: [(40, 40), (40, 40)]}.items():
        for dataset, (base, new) in zip("ab", scores, strict=True):
            sweep.add({"x": x}, [base], dataset, "train").add({"x": x}, [new], dataset, "test")
    (choice,) = pivot({"run": sweep}, Query(metrics=["H"], select="H", select_on="average")).selection.choices
    assert choice.chosen.score.mean == Ranking(*sweep).best.cell.mean == 50


def test_a_lead_that_cannot_be_tested_is_not_left_to_look_clear():
    sweep = Sweep(maximize="acc").add({"x": 1}, [90, 90]).add({"x": 2}, [95, 95])
    assert "cannot be told apart: the seeds do not differ" in overview.remark_on_best(Ranking(*sweep))
