"""How many alike jobs on a card get the most done, judged by how long they took.

NVML counts a card as busy while any kernel runs, however small, so its figure only gives the first guess. From there
the number is doubled for as long as that pays. It never falls below the guess: too many jobs only take turns, while too
few leave the card idle.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from dataclasses import dataclass, field
from statistics import fmean, stdev

_GAIN = 1.05  # in jobs a second, for which twice as many on a card are worth their longer wait
_FULL = 0.75  # A job that had less of the crowd around it, on average, says nothing of that crowd.
_OVERLAP = 1.25  # of a card's time, up to which jobs hardly slow each other
_LEAST_JOBS, _MOST_JOBS = 2, 64  # that a crowd is judged by


@dataclass
class Crowds:
    """For one kind of job on one worker."""

    raised_to: int = 0  # the crowd that is being tried, or that proved best
    _highest_cost_s: float = 0.0  # a job's cost is its time over its crowd
    _before: int = 0  # the crowd that `raised_to` is to beat
    _is_settled: bool = False
    _costs_s: dict[int, deque[float]] = field(default_factory=lambda: defaultdict(lambda: deque(maxlen=_MOST_JOBS)))

    def note(self, allowed: int, had: float, seconds: float) -> None:
        """A job has succeeded while `allowed` could share its card, and `had` did on average."""
        self._highest_cost_s = max(self._highest_cost_s, seconds / had)
        if self._is_settled or not _FULL * allowed <= had <= allowed:
            return
        costs_s = self._costs_s[allowed]
        costs_s.append(seconds / had)
        if len(costs_s) < _LEAST_JOBS or allowed == self._before:  # the latter if memory or cores allow no more
            return
        earlier_s = self._costs_s[self._before] if allowed > self._before else None
        gain = fmean(earlier_s) / fmean(costs_s) if earlier_s else math.inf
        if gain >= _GAIN:
            self._before, self.raised_to = allowed, 2 * allowed
        elif earlier_s and gain * (1 + 2 * math.hypot(_relative_error(earlier_s), _relative_error(costs_s))) < _GAIN:
            self.raised_to, self._is_settled = self._before, True

    def most_within(self, timeout_s: float | None, busy: float) -> float:
        """The largest crowd that hardly slows a job, or leaves it half of its timeout even if all only take turns."""
        if not timeout_s or not busy:
            return math.inf
        return max(_OVERLAP / busy, timeout_s / 2 / (self._highest_cost_s or math.inf))


def _relative_error(costs_s: deque[float]) -> float:
    """The standard error of their mean. Jobs of uneven length must not pass for a crowd that does not pay."""
    return stdev(costs_s) / fmean(costs_s) / math.sqrt(len(costs_s))
