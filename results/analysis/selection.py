"""Choosing one of a cell's points, by a metric such as the validation score."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from labq.errors import BadInput
from results.analysis.aggregate import Cell, average, harmonic_cell
from results.analysis.filtering import DATASET, RUN, Axis
from results.analysis.measurements import Experiment, Measurement, differing, spell_place
from results.analysis.merging import Source, is_same_work
from results.code import differences
from results.code.mixing import spell_files


@dataclass(frozen=True)
class Candidate:
    """One setting of the free parameters, with its measurement in each of the cells that one choice is made for."""

    measurements: list[Measurement]
    score: Cell
    is_complete: bool  # all its jobs succeeded, and its score is a number

    @property
    def sources(self) -> list[Source]:
        return [source for each in self.measurements for source in each.sources]


@dataclass(frozen=True)
class Choice:
    chosen: Candidate
    passed_over: list[Candidate]  # the incomplete ones
    outdone_by: Candidate | None  # the best of those, if its score so far is better
    is_level: bool  # the complete ones had equally many seeds
    is_tied: bool  # another is as good, and the earlier in the config was taken
    rivals: list[Candidate]  # all but the chosen one


@dataclass(frozen=True)
class Selection:
    measurements: list[Measurement]  # at most one for each cell and dataset
    free: list[Axis] = field(default_factory=list)  # what the chosen points were chosen for, or else differ in
    choices: list[Choice] = field(default_factory=list)


def select(experiment: Experiment, axes: Sequence[Axis], one_for_each: Sequence[Axis]) -> Selection:
    """`axes` tell cells apart, and one point is chosen for all the cells that agree in `one_for_each`."""
    measurements, name, slot = experiment.measurements, experiment.query.select, [*axes, DATASET]
    free = [axis for axis in experiment.varied() if axis not in axes]
    if name is None:
        for rivals in _grouped(measurements, slot):
            if len(rivals) > 1:
                raise _unselected(experiment, rivals, slot)
        return Selection(measurements, free)
    if (maximize := experiment.maximizes(name)) is None:
        raise BadInput(f"Is a higher or a lower {name} better? Add --maximize {name} or --minimize {name}.")
    choices = [_choose(group, free, slot, name, maximize) for group in _grouped(measurements, one_for_each)]
    return Selection([each for choice in choices for each in choice.chosen.measurements], free, choices)


def _choose(group: list[Measurement], free: Sequence[Axis], slot: Sequence[Axis], name: str, maximize: bool) -> Choice:
    n_slots = len({each.key(slot) for each in group})
    candidates = [_candidate(each, name, n_slots) for each in _grouped(group, free)]

    def loss(candidate: Candidate) -> tuple[bool, float]:
        number = candidate.score.number
        return (True, 0.0) if number is None else (False, -number if maximize else number)

    ranks = [(not candidate.is_complete, loss(candidate)) for candidate in candidates]
    chosen = candidates[ranks.index(best := min(ranks))]
    rivals = [each for each in candidates if each is not chosen]
    passed_over = [each for each in rivals if not each.is_complete]
    rival = min(passed_over, key=loss, default=chosen)
    is_level = len({each.score.n for each in candidates if each.is_complete}) < 2
    outdone_by = rival if loss(rival) < loss(chosen) else None
    return Choice(chosen, passed_over, outdone_by, is_level, ranks.count(best) > 1, rivals)


def _candidate(measurements: list[Measurement], name: str, n_slots: int) -> Candidate:
    def score_of(metric: str) -> Cell:
        cells = [each.score(metric) for each in measurements] + [None] * (n_slots - len(measurements))
        return cells[0] if n_slots == 1 and cells[0] else average(cells)

    # The harmonic mean of the averages, which is what an average cell shows and summary.csv ranks by.
    parts = measurements[0].metrics.parts(name) if n_slots > 1 else ()
    score = harmonic_cell(list(map(score_of, parts))) if parts else score_of(name)
    has_ended_well = all(each.row.n == each.row.n_planned for each in measurements)
    return Candidate(measurements, score, has_ended_well and score.is_complete and score.number is not None)


def _grouped(measurements: Sequence[Measurement], axes: Sequence[Axis]) -> list[list[Measurement]]:
    groups: dict[Hashable, list[Measurement]] = defaultdict(list)
    for each in measurements:
        groups[each.key(axes)].append(each)
    return list(groups.values())


def _unselected(experiment: Experiment, rivals: Sequence[Measurement], slot: Sequence[Axis]) -> BadInput:
    first, place = rivals[0], spell_place(rivals[0], dict.fromkeys(slot))
    axes, why = differing(rivals, experiment.vocabulary.params), ""
    if not axes:
        files = differences({source.code for each in rivals for source in each.sources})
        is_same = all(is_same_work(first.plan, each.plan) for each in rivals)
        axes, why = [RUN], f" (they differ in {spell_files(files) if is_same else 'their commands or metrics'})"
    names = list(map(experiment.vocabulary.name, axes[:5]))
    return BadInput(
        f"{f'The number for {place}' if place else 'The number'} would be an average over {' and '.join(names)}{why}. "
        f"Choose with --select METRIC, such as a validation score; keep one with --where {names[0]}=VALUE; "
        f"or add {names[0]} to {experiment.query.axis_options}."
    )
