"""How often methods are told apart, by seeded simulation.

Run as a module, it prints the table in docs/howto/tables.md.
"""

import math
import random

import pytest

from results.analysis.aggregate import Cell, Point, Score, deviation, mean
from results.analysis.statistics import difference, holm
from results.best import noise_remark
from tests.results.sweeps import Sweep

SEEDS = (2, 3, 5, 10)
SEARCH = Sweep(maximize="acc").add({}, [0])


def cell(dice, n, centre=0.0, noise=1.0):
    numbers = [dice.gauss(centre, noise) for _ in range(n)]
    return Cell(mean(numbers), deviation(numbers), n, n, dict(enumerate(numbers)))


def pair(gap=0.0, noise=1.0, paired=False):
    return lambda dice, n: difference(cell(dice, n, gap, noise), cell(dice, n), paired=paired).is_significant


def table(dice, n):
    baselines = [cell(dice, n) for _ in range(3)]
    return any(each.is_significant for each in holm([difference(cell(dice, n), one) for one in baselines * 2]))


def search(points):
    def has_no_remark(dice, n):
        cells = sorted((cell(dice, n) for _ in range(points)), key=lambda each: -each.mean)
        return not noise_remark(SEARCH.plan, [Score(Point({}, [], SEARCH.jobs), each.mean, each) for each in cells])

    return has_no_remark


EQUAL = {
    "equal, Welch": pair(),
    "equal, paired": pair(paired=True),
    "equal, any mark among 6 comparisons": table,
    "equal, the best two of a search of 2": search(2),
    "equal, the best two of a search of 8": search(8),
}
OTHERS = {
    "equal, one 3 times as noisy, Welch": pair(noise=3),
    "1 deviation apart, Welch": pair(1),
    "3 deviations apart, Welch": pair(3),
}


def rate(trial, n, trials):
    dice = random.Random(n)
    return sum(trial(dice, n) for _ in range(trials)) / trials


@pytest.mark.parametrize("n", SEEDS)
@pytest.mark.parametrize("case", EQUAL)
def test_equal_methods_are_told_apart_at_most_about_one_time_in_twenty(case, n):
    trials = 800
    assert rate(EQUAL[case], n, trials) <= 0.05 + 3 * math.sqrt(0.05 * 0.95 / trials)


@pytest.mark.parametrize(("n", "gap", "least"), [(2, 10, 0.7), (3, 3, 0.6), (5, 3, 0.95), (10, 1.5, 0.8)])
def test_methods_that_differ_are_told_apart(n, gap, least):
    assert rate(pair(gap), n, 300) >= least


if __name__ == "__main__":
    for name, trial in (EQUAL | OTHERS).items():
        print(f"| {name} |", *(f"{rate(trial, n, 10_000):.1%} |" for n in SEEDS))
