"""How long a run's points take, by its own finished jobs and by the runs before it."""

from __future__ import annotations

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from statistics import median, median_low

import msgspec

from labq.files import write_text
from labq.model.outcome import Outcome
from labq.model.spec import Job, Plan
from labq.model.states import State
from results.rundir import RunDir

FORMAT_VERSION = 1
_RUNS_BACK = 20

Seconds = dict[str, dict[str, float]]  # by a stage's digest, and then by a point's


class _Stored(msgspec.Struct):
    format: int
    seconds: Seconds


class Durations:
    """Jobs are taken to be alike if they have one stage, command, point and dataset. Fixed parameters are left out,
    since more epochs for all points leave the long ones long."""

    def __init__(self, run: RunDir, plan: Plan, jobs: Sequence[Job]) -> None:
        self._run = run
        stages = {name: _digest([name, stage.command, stage.function]) for name, stage in plan.stages.items()}
        self._keys = {job.name: (stages[job.stage], _point_digest(job)) for job in jobs}
        self._earlier: Seconds = {stage: {} for stage in stages.values()}
        with suppress(OSError):
            runs = [each for each in RunDir.under(run.path.parent) if each.number <= run.number]
            for stored in map(_load, reversed(runs[-_RUNS_BACK:])):
                self._earlier = _filled(self._earlier, stored)

    @property
    def has_alike_jobs(self) -> bool:
        return len(set(self._keys.values())) < len(self._keys)

    def expected_s(self, outcomes: Mapping[str, Outcome]) -> dict[str, float]:
        """By job, for those of which something is known."""
        known = _filled(self._measured(outcomes), self._earlier)
        return {name: known[stage][point] for name, (stage, point) in self._keys.items() if point in known[stage]}

    def save(self, outcomes: Mapping[str, Outcome]) -> None:
        """For later runs. It is only a cache, so it never keeps this one from finishing."""
        with suppress(OSError):
            stored = _Stored(FORMAT_VERSION, self._measured(outcomes))
            write_text(self._run.durations, json.dumps(msgspec.to_builtins(stored)))

    def _measured(self, outcomes: Mapping[str, Outcome]) -> Seconds:
        """The lower median, as a cold start or a crowded host only ever adds time."""
        taken = defaultdict(list)
        for name, outcome in outcomes.items():
            if outcome.state is State.SUCCEEDED and outcome.seconds and name in self._keys:
                taken[self._keys[name]].append(outcome.seconds)
        measured: Seconds = {stage: {} for stage in self._earlier}
        for (stage, point), values in taken.items():
            measured[stage][point] = median_low(values)
        return measured


def _filled(newer: Seconds, older: Seconds) -> Seconds:
    """`newer`, with its gaps filled from `older`, which is scaled by how the points that both have compare."""
    filled = {}
    for stage, new in newer.items():
        old = {point: seconds for point, seconds in older.get(stage, {}).items() if seconds > 0}
        scale = median([new[point] / old[point] for point in new.keys() & old.keys()] or [1.0])
        filled[stage] = {point: seconds * scale for point, seconds in old.items()} | new
    return filled


def _load(run: RunDir) -> Seconds:
    with suppress(OSError, msgspec.DecodeError):
        stored = msgspec.json.decode(run.durations.read_bytes(), type=_Stored)
        return stored.seconds if stored.format == FORMAT_VERSION else {}
    return {}


def _point_digest(job: Job) -> str:
    return _digest([sorted((name, value.text) for name, value in job.point.items()), job.dataset and job.dataset.text])


def _digest(parts: list[object]) -> str:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=8).hexdigest()
