"""Which job of a stage starts first: a pure function of the jobs and of how long they are expected to take."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from labq.model.spec import Job

# A job counts as equal to a longer one if it takes at least this share of its time, or is shorter by at most so many
# seconds, which is about how much a job's start-up varies.
_EQUAL_SHARE, _EQUAL_S = 0.8, 0.25


def start_order(jobs: Sequence[Job], expected_s: Mapping[str, float]) -> list[Job]:
    """The longest first, each with the longest chain of jobs that wait for it. Equals go seed by seed.

    `jobs` are in the config's order, which has parents first and settles what is left. A job that is not in
    `expected_s` counts as the longest of its stage, since starting a long one late costs more than the reverse.
    """
    chain_s = _rounded_up_to_equals(jobs, _chain_lengths(jobs, expected_s))
    seed_order = {seed: index for index, seed in enumerate(dict.fromkeys(str(job.seed) for job in jobs))}
    return sorted(jobs, key=lambda job: (-chain_s[job.name], seed_order[str(job.seed)], job.name in expected_s))


def _chain_lengths(jobs: Sequence[Job], expected_s: Mapping[str, float]) -> dict[str, float]:
    """By job, its own seconds and those of the longest chain that waits for it."""
    longest_s: dict[str, float] = {}  # by stage
    for job in jobs:
        if job.name in expected_s:
            longest_s[job.stage] = max(longest_s.get(job.stage, 0), expected_s[job.name])
    unknown_s = max(longest_s.values(), default=1.0)
    chain_s: dict[str, float] = defaultdict(float)
    for job in reversed(jobs):
        chain_s[job.name] += expected_s.get(job.name, longest_s.get(job.stage, unknown_s))
        for parent in filter(None, (job.after, job.behind)):
            chain_s[parent] = max(chain_s[parent], chain_s[job.name])
    return chain_s


def _rounded_up_to_equals(jobs: Sequence[Job], chain_s: Mapping[str, float]) -> dict[str, float]:
    """Each stage's jobs fall into groups of about equal length, and all of a group get the length of its longest."""
    rounded_s = {}
    group_s: dict[str, float] = {}  # by stage, the length of its latest group
    for job in sorted(jobs, key=lambda job: -chain_s[job.name]):
        own_s, longest_s = chain_s[job.name], group_s.get(job.stage)
        if longest_s is None or own_s < min(longest_s * _EQUAL_SHARE, longest_s - _EQUAL_S):
            group_s[job.stage] = own_s
        rounded_s[job.name] = group_s[job.stage]
    return rounded_s
