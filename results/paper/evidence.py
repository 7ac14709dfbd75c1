"""What stands behind a paper's numbers: their jobs and code for the record, and what is wrong with them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import product
from typing import Any

from labq.model.text import counted
from results.analysis.filtering import DATASET
from results.analysis.merging import Source
from results.analysis.pivot import Entry, Heading, Pivot
from results.analysis.selection import Choice
from results.code.mixing import spell_files
from results.earlier import Earlier
from results.rundir import RunInfo


@dataclass(frozen=True)
class Evidence:
    """Some entries of a pivot, and the metrics of theirs that the paper shows."""

    table: Pivot
    entries: Sequence[Entry]
    metrics: Sequence[str]

    @classmethod
    def of(cls, table: Pivot) -> Evidence:
        return cls(table, list(table.entries.values()), table.metrics)

    def faults(self) -> Iterator[str]:
        """One for each cell that is not fit to publish."""
        for entry in self.entries:
            place = _spell(self.table, entry.row, entry.column)
            yield from (f"{place}: {fault}" if place else fault for fault in self._faults_of(entry))

    def cells(self) -> list[dict[str, Any]]:
        """For the record."""
        return [self._cell(entry) for entry in self.entries]

    def choices(self) -> list[Choice]:
        shown = {each for entry in self.entries for each in entry.measurements}
        return [each for each in self.table.selection.choices if not shown.isdisjoint(each.chosen.measurements)]

    def rivals(self) -> list[Source]:
        """The jobs of the points that lost a selection. Those are behind a number too, though not in it."""
        return [job for choice in self.choices() for rival in choice.rivals for job in rival.sources]

    def _faults_of(self, entry: Entry) -> Iterator[str]:
        for name, cell in entry.cells.items():
            if name not in self.metrics:
                continue
            if cell.n < cell.n_planned:
                yield f"{name} is incomplete: {cell.n:,} of {counted(cell.n_planned, 'job')} gave a number."
            elif cell.mean is None:
                yield f"{name} is incomplete: a dataset has no number."
            elif math.isnan(cell.mean):
                yield f"{name} is incomplete: a seed gave NaN."
        if entry.mixed:
            yield f"it mixes code: its jobs ran different versions of {spell_files(entry.mixed)}."
        if count := sum(isinstance(job.outcome, Earlier) for job in entry.sources):
            yield f"it has old numbers, from before an unfinished --rerun of {counted(count, 'job')}."
        rivals = Evidence(self.table, [entry], self.metrics).rivals()
        if count := sum(not job.outcome.state.is_final or isinstance(job.outcome, Earlier) for job in rivals):
            yield f"its selection is incomplete, with {counted(count, 'job')} of other points still to end."

    def _cell(self, entry: Entry) -> dict[str, Any]:
        numbers = {
            name: {"mean": _finite(cell.mean), "std": _finite(cell.std), "n": cell.n, "n_planned": cell.n_planned}
            for name, cell in entry.cells.items()
            if name in self.metrics
        }
        return {
            "place": {axis.name: str(value) for axis, value in self.table.place(entry).items() if value},
            "chosen": {axis.name: str(value) for axis in self.table.selection.free if (value := entry.value(axis))},
            "metrics": numbers,
            "mixed_code": entry.mixed,
            "jobs": sorted(map(_job_name, entry.sources)),
        }


def holes(table: Pivot) -> Iterator[str]:
    """A fault for each row that never ran on a dataset. Parameters need not all meet, so their gaps are none."""
    if [DATASET] in (list(table.row_axes), list(table.column_axes)):
        for row, column in product(table.rows, table.columns):
            if not table.entry(row, column):
                yield f"{_spell(table, row, column)}: it is incomplete: it has no job."


class Provenance:
    """The record's account of all entries, in which each job and each run is described once. No clock or path is."""

    def __init__(self, infos: Mapping[str, RunInfo]) -> None:
        self._infos = infos
        self._jobs: dict[str, Source] = {}
        self._entries: dict[str, dict[str, Any]] = {"tables": {}, "figures": {}, "numbers": {}}

    def add(self, kind: str, name: str, evidence: Sequence[Evidence], **facts: Any) -> None:
        shown = [job for each in evidence for entry in each.entries for job in entry.sources]
        rivals = [job for each in evidence for job in each.rivals()]
        skipped = [rival for each in evidence for choice in each.choices() for rival in choice.passed_over]
        self._jobs |= {_job_name(job): job for job in (*shown, *rivals)}
        self._entries[kind][name] = {
            **facts,
            "cells": [cell for each in evidence for cell in each.cells()],
            "not_selected": _names(rivals),
            "passed_over": _names(job for rival in skipped for job in rival.sources),
        }

    def as_json(self) -> dict[str, Any]:
        counts = Counter(job.run for job in self._jobs.values())
        runs = {
            name: {"source": info.source_digest, "git": info.git and asdict(info.git), "jobs": counts[name]}
            for name, info in sorted(self._infos.items())
        }
        jobs = {name: self._job(self._jobs[name]) for name in sorted(self._jobs)}
        return {"runs": runs, **self._entries, "jobs": jobs}

    def _job(self, job: Source) -> dict[str, Any]:
        info, source = self._infos[job.run], job.outcome.source
        # A run knows the commit of its present source only, and a job may have run an earlier one.
        commit = info.git.commit if info.git and source == info.source_digest else None
        return {"state": job.outcome.state.value, "source": source, "commit": commit}


def _spell(table: Pivot, row: Heading, column: Heading) -> str:
    values = zip((*table.row_axes, *table.column_axes), (*row.values, *column.values), strict=True)
    return ", ".join(f"{axis.name}={value}" for axis, value in values if value)


def _job_name(job: Source) -> str:
    return f"{job.run}/{job.job.name}"


def _names(jobs: Iterable[Source]) -> list[str]:
    return sorted(set(map(_job_name, jobs)))


def _finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None
