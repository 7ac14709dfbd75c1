"""How far a mean over seeds can be trusted, and whether two of them differ.

The t distribution comes from `scipy.special`. `scipy.stats` gives the same numbers, which the tests check, but takes
four times as long to import, and the consumer needs these at the end of most runs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from results.analysis.aggregate import Cell, deviation, mean

LEVEL = 0.05  # of tests; intervals cover the rest
SPREADS = {"std": "sample deviation", "sem": "standard error", "ci": "95% confidence interval"}


@dataclass(frozen=True)
class Difference:
    """One mean less another. If there can be no test, `untested` says why, and it has no interval and no p."""

    test: str  # welch or paired
    n: int  # the seeds of the side that has fewer, or the pairs
    difference: float | None = None
    low: float | None = None
    high: float | None = None
    p: float | None = None
    p_adjusted: float | None = None  # by `holm`; until then, `p`
    untested: str | None = None

    @property
    def is_significant(self) -> bool:
        return self.p_adjusted is not None and self.p_adjusted < LEVEL


def spread_of(cell: Cell, kind: str) -> float | None:
    """What follows the ±. `kind` is one of `SPREADS`."""
    if cell.std is None or not cell.by_seed:
        return cell.std
    return cell.std * spread_factor(len(cell.by_seed), kind)


def spread_factor(n: int, kind: str) -> float:
    """What turns the sample deviation of `n` seeds, at least two, into one of `SPREADS`."""
    return 1.0 if kind == "std" else (_critical_t(n - 1) if kind == "ci" else 1.0) / math.sqrt(n)


def difference(one: Cell, other: Cell, *, paired: bool = False) -> Difference:
    """By Welch's t-test, or by the paired t-test over the seeds that both have. Both are two-sided."""
    left, right = one.by_seed or {}, other.by_seed or {}
    samples = [list(left.values()), list(right.values())]
    gap = None if one.mean is None or other.mean is None else one.mean - other.mean
    if paired:
        samples = [[number - right[seed] for seed, number in left.items() if seed in right]]
        gap = mean(samples[0]) if samples[0] else gap
    result = Difference("paired" if paired else "welch", min(map(len, samples)), gap)
    if gap is None:
        return replace(result, untested="one side has no number")
    if not math.isfinite(gap):
        return replace(result, difference=None, untested="a seed gave NaN or infinity")
    if not left or not right:
        return replace(result, untested="it is a harmonic mean, or an average of datasets with different seeds")
    if result.n < 2:
        needs = "two that both sides have" if paired else "two on each side"
        return replace(result, untested=f"too few seeds; a test needs {needs}")
    errors = [(deviation(sample) or 0.0) / math.sqrt(len(sample)) for sample in samples]
    # Scores on a small test set often tie. That shows too few seeds, not an absence of noise.
    size = max(abs(number) for number in (*left.values(), *right.values()) if math.isfinite(number))
    if (error := math.hypot(*errors)) <= 1e-12 * size:
        return replace(result, untested="the seeds do not differ, so their noise is unknown")
    freedom = 1 / sum((each / error) ** 4 / (len(sample) - 1) for each, sample in zip(errors, samples, strict=True))
    p, margin = _two_sided_p(gap / error, freedom), _critical_t(freedom) * error
    return replace(result, low=gap - margin, high=gap + margin, p=p, p_adjusted=p)


def holm(family: Sequence[Difference]) -> list[Difference]:
    """With `p_adjusted`, so that the chance of any false finding among them all is at most the level."""
    tested = sorted((each.p, index) for index, each in enumerate(family) if each.p is not None)
    adjusted, highest = list(family), 0.0
    for rank, (p, index) in enumerate(tested):
        highest = max(highest, min(1.0, p * (len(tested) - rank)))
        adjusted[index] = replace(family[index], p_adjusted=highest)
    return adjusted


def _critical_t(freedom: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 1 - LEVEL / 2))


def _two_sided_p(t: float, freedom: float) -> float:
    from scipy.special import stdtr

    return 2 * float(stdtr(freedom, -abs(t)))
