import pytest

from labq.model.spec import Metric
from labq.reading.scoring import definitions_of
from tests.producers.helpers import RUN, plan, refusal

pytestmark = pytest.mark.usefixtures("project")


def test_the_keys_of_a_series_reach_the_plan_and_a_file_can_be_pruned_by():
    metrics = "metrics: {a: {tensorboard: val/acc, file: tb, keep: max}, b: {file: m.csv, step: epoch, at: a}}"
    made = plan(RUN + metrics + "\nmaximize: b\nsearch: {prune: {min_step: 2}}").plan
    assert made.stages["main"].metrics == [
        Metric("a", tensorboard="val/acc", file="tb", keep="max"),
        Metric("b", file="m.csv", key="b", step="epoch", at="a"),
    ]
    assert made.search.prune.metric == "b"


def test_metrics_without_the_later_keys_keep_the_digest_that_is_stored_with_their_results():
    made = plan(RUN + "metrics: {a: 'a {}', b: {file: m.csv, keep: min}}").plan
    assert definitions_of(made.stages["main"]) == "ad84eabc"


@pytest.mark.parametrize(
    ("metrics", "expected"),
    [
        ("val: {keep: max}, test: {at: vall}", "Did you mean `val`?"),
        ("a: {at: b}, b: {at: a}", "`a` at `b` at `a` is a circle"),
        ("a: {keep: mean}, b: {at: a}", "is a mean"),
        ("a: {keep: max}, b: {at: a, keep: min}", "has chosen the value already"),
        ("a: {tensorboard: a}, b: {text: 'b {}', at: a}", "Give `b` a `step`"),
        ("a: {file: m, step: epoch}, b: {file: m, step: step, at: a}", "count different steps"),
        ("a: {last: 3}", "Add `keep: mean`"),
        ("a: {keep: mean, last: 0}", "metrics.a.last"),
        ("a: {text: 'a {}', step: epoch}", "Put {} where the number stands"),
        ("a: {file: m.csv, step: 'epoch {}'}", "names a key"),
        ("a: {tensorboard: a, step: epoch}", "have their steps"),
        ("a: {tensorboard: true}", "name the scalar's tag"),
        ("a: {tensorboard: a, key: a}", "one source"),
    ],
)
def test_metrics_that_cannot_give_a_number_are_refused_at_submit(metrics, expected):
    assert expected in refusal(RUN + f"metrics: {{{metrics}}}")
