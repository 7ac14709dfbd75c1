"""When the closing summary suggests packing."""

from types import SimpleNamespace

import pytest

from labq.model.outcome import GpuUse, Outcome
from labq.model.spec import Job, Plan, Resources, Stage
from labq.model.states import State
from results.gpu_use import remarks

GIB = 1 << 30


def said(gib=1, busy=0.1, cards=(0, 0), **resources):
    use = GpuUse(gib * GIB, 16 * GIB, 1, busy)
    outcomes = {f"j{n}": Outcome(State.SUCCEEDED, host="ada", gpus=[card], gpu_use=use) for n, card in enumerate(cards)}
    plan = Plan("p", "/src", "python", {"main": Stage(resources=Resources(**resources))})
    jobs = [Job(name, name) for name in outcomes]
    return remarks(SimpleNamespace(plan=plan, jobs=jobs, outcome=lambda job: outcomes[job.name]))


def test_small_jobs_that_took_turns_on_a_card_are_told_how_many_would_fit():
    assert said() == [
        "Jobs used up to 1.0 of a card's 16 GiB, and one alone kept it busy 10% of the time. "
        "`resources: {per_gpu: auto}` would put up to 13 on a card."
    ]


@pytest.mark.parametrize("case", [{"gib": 8}, {"busy": 0.9}, {"gib": 0}, {"cards": (0, 1)}, {"per_gpu": 1}])
def test_nothing_is_suggested_where_it_would_not_help_or_the_owner_has_chosen(case):
    assert said(**case) == []
