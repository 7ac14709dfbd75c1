"""How the numbers of a table are spelt, which are bold, and the notes that explain both."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from labq.model.text import shorten
from results.analysis.aggregate import Cell
from results.analysis.display import NumberStyle, split_params
from results.analysis.filtering import DATASET
from results.analysis.pivot import Entry, Pivot
from results.analysis.statistics import SPREADS, spread_of
from results.code.mixing import spell_files
from results.tables.markup import MIXED, Figure

MAX_LABEL_CHARS = 120


@dataclass(frozen=True, eq=False)
class Place:
    """One metric of one entry, or a number that was typed in."""

    metric: str
    cell: Cell
    contest: Hashable  # of the places that have the same one and the same metric, the best is bold
    mixed: Sequence[str] = ()
    marks: str = ""
    spelt: Sequence[str] = ()  # as it was typed


def place_of(table: Pivot, entry: Entry | None, metric: str, marks: str = "") -> Place | None:
    if entry is None or metric not in entry.cells:
        return None
    # Datasets never compete, wherever they stand.
    dataset = [key for axis, key in zip(table.row_axes, entry.row.key, strict=True) if axis == DATASET]
    contest = entry.row.key if table.is_transposed else (*entry.column.key, *dataset)
    return Place(metric, entry.cells[metric], contest, entry.mixed, marks)


class Speller:
    def __init__(self, table: Pivot, places: Sequence[Place], digits: int | None, spread: str = "std") -> None:
        self._table, self._places, self._spread = table, places, spread
        self.styles = {
            name: NumberStyle((place.cell for place in places if place.metric == name), digits)
            for name in table.metrics
        }
        self._maximizes = {name: table.experiment.maximizes(name) for name in table.metrics}
        contests: dict[tuple[str, Hashable], list[Place]] = defaultdict(list)
        for place in places:
            contests[place.metric, place.contest].append(place)
        self._best = {place for (name, _), rivals in contests.items() for place in self._winners(name, rivals)}
        self._is_outdone = any(self._has_better_incomplete(name, rivals) for (name, _), rivals in contests.items())

    def figure(self, place: Place | None) -> Figure | None:
        if place is None:
            return None
        cell, style = place.cell, self.styles[place.metric]
        numbers = (
            [] if cell.mean is None else list(place.spelt) or style.spell(cell.mean, spread_of(cell, self._spread))
        )
        return Figure(numbers, place in self._best, spell_count(cell), place.marks + (MIXED if place.mixed else ""))

    def notes(self) -> list[str]:
        table, notes = self._table, []
        figures = [figure for figure in map(self.figure, self._places) if figure]
        if any(len(figure.numbers) == 2 for figure in figures):
            notes.append(f"Mean ± {SPREADS[self._spread]} over seeds.")
        if compared := [name for name in table.metrics if any(place.metric == name for place in self._best)]:
            ends = (
                f"{'highest' if self._maximizes[name] else 'lowest'} {table.query.label(name)}" for name in compared
            )
            notes.append(f"Bold: {', '.join(ends)}{' among complete cells' if self._is_outdone else ''}.")
        if any(figure.count for figure in figures):
            notes.append("(n/m): incomplete, only n of m jobs gave a number.")
        if any(each.is_average for each in (*table.rows, *table.columns)) and not all(f.numbers for f in figures):
            notes.append("An average is left out where a dataset is missing.")
        if files := sorted({name for place in self._places for name in place.mixed}):
            notes.append(f"{MIXED}: mixed code, its jobs ran different versions of {spell_files(files)}.")
        return notes

    def _has_better_incomplete(self, name: str, rivals: Sequence[Place]) -> bool:
        sign = 1 if self._maximizes[name] else -1
        means = {each: sign * mean for each in rivals if (mean := each.cell.number) is not None}
        best = max((mean for each, mean in means.items() if each in self._best), default=None)
        return best is not None and max(means.values()) > best

    def _winners(self, name: str, rivals: Sequence[Place]) -> list[Place]:
        """Among complete cells. Means that print alike are tied, as a reader could not tell why only one is bold."""
        means = {each: mean for each in rivals if each.cell.is_complete and (mean := each.cell.number) is not None}
        if len(rivals) < 2 or not means or self._maximizes[name] is None:
            return []
        spell = self.styles[name].spell
        best = spell((max if self._maximizes[name] else min)(means.values()))
        return [place for place, mean in means.items() if spell(mean) == best]


def shared_note(table: Pivot) -> list[str]:
    """What all the points have in common."""
    measurements = table.experiment.measurements
    shared = split_params([each.params for each in measurements])[1]
    if len({each.key([DATASET]) for each in measurements}) == 1 and (dataset := measurements[0].row.dataset):
        shared["dataset"] = dataset
    listed = ", ".join(f"{name}={short(str(value))}" for name, value in shared.items())
    return [shorten(f"All with {listed}.", 600)] if shared else []


def spell_count(cell: Cell) -> str:
    return f"{cell.n}/{cell.n_planned}" if cell.n < cell.n_planned else ""


def short(text: str) -> str:
    return shorten(text.replace("\t", " "), MAX_LABEL_CHARS)
