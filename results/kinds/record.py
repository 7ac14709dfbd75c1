"""A record run: the dataset's heartbeat, its lists as chunks finish, and its split at the end."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from labq.files import exists_now, locked
from labq.model.outcome import Cause, CauseCode, Outcome
from labq.model.states import State
from labq.model.text import shorten
from labq.recording.chunks import Chunk
from labq.recording.job import NotTheOwner, SceneNotImported
from results.kinds.base import Headline, RunKind
from results.recording.dataset import Dataset, Lister
from results.relocation import is_same_folder
from results.tables.text import TextTable
from results.view import RunView

_FATAL_ERRORS = {  # every other chunk would fail in the same way, so these cancel the run
    SceneNotImported: "its scene cannot be imported",
    NotTheOwner: "its ds_dir was taken over or deleted, or some host does not share it",
}


class Totals(NamedTuple):
    """What a run has recorded. The names are the columns of `labq report`."""

    dataset: str
    state: str  # complete or incomplete; or, since its end, gone or taken over
    chunks: int
    n_chunks: int
    frames: int
    train: int | None = None  # of a complete dataset
    val: int | None = None


class RecordRun(RunKind):
    compares_points = False

    def __init__(self, view: RunView) -> None:
        super().__init__(view)
        self._dataset = Dataset.of(view.plan)
        self._lister = Lister(self._dataset)

    @cached_property
    def _seeds(self) -> dict[str, int]:
        return {job.name: int(job.seed.data) for job in self.view.jobs if job.seed}

    def advance(self, moved: Mapping[str, Outcome]) -> None:
        raised = {outcome.exception for outcome in moved.values() if outcome.state is State.FAILED}
        for error, reason in _FATAL_ERRORS.items():
            if f"{error.__module__}.{error.__name__}" in raised:
                self._cancel(reason)
        if not self._is_owner():
            self._cancel(_FATAL_ERRORS[NotTheOwner])
            return
        self._dataset.dir.beat()
        if seeds := [self._seeds[name] for name, it in moved.items() if it.state.is_good and name in self._seeds]:
            with locked(self._dataset.dir.lock):
                if self._is_owner():
                    self._lister.add(seeds)

    def conclude(self) -> dict[str, Outcome]:
        dataset, view = self._dataset, self.view
        if not self._is_owner():
            return {}
        with locked(dataset.dir.lock):
            if not self._is_owner():
                return {}
            whole, damaged = [], {}
            for name, seed in self._seeds.items():
                dataset.dir.beat()
                if not view.outcomes[name].state.is_good:
                    continue
                chunk = dataset.chunk(seed)
                if chunk.is_settled() and chunk.inspect().receipt:
                    whole.append(seed)
                else:
                    cause = Cause(CauseCode.OUTPUT_DAMAGED, "its frames were lost or damaged after they were recorded")
                    damaged[name] = view.outcomes[name].ended(State.FAILED, cause)
            if damaged:
                return damaged
            dataset.write_lists(whole)
            if len(whole) == dataset.n_chunks:
                dataset.write_split()
            else:
                dataset.withdraw_split()
            dataset.dir.tidy()
            dataset.dir.write_owner(view.run.path, released=True)
        return {}

    def spell_progress(self, counts: Mapping[State, int], jobs_per_s: float) -> str:
        size = self._dataset.n_frames_per_chunk
        rate = jobs_per_s * size
        done = f"{counts[State.SUCCEEDED] * size:,}/{self._dataset.n_chunks * size:,} frames"
        return f"{done}, {rate:,.{1 if rate >= 1 else 3}f} frames/s" if rate else done

    def table(self, limit: int = 20) -> TextTable:
        totals = self._totals()
        row = {"dataset": totals.dataset, "state": totals.state, "chunks": f"{totals.chunks:,}/{totals.n_chunks:,}"}
        counts = {"frames": totals.frames, "train": totals.train, "val": totals.val}
        row |= {name: f"{count:,}" for name, count in counts.items() if count is not None}
        return TextTable(list(row), [list(row.values())])

    def totals(self) -> dict[str, str | int | None]:
        return self._totals()._asdict()

    def headlines(self) -> list[Headline]:
        dataset, state, chunks, n_chunks, frames, train, val = self._totals()
        split = "not split until it is complete" if val is None else f"{train:,} train, {val:,} val"
        return [
            Headline("Frames", f"{frames:,}", note=split),
            Headline("Chunks", f"{chunks:,}/{n_chunks:,}", note=f"{state}, in {shorten(dataset, 70)}"),
        ]

    def whole_chunks(self) -> Iterator[Chunk]:
        jobs = (job for job in self.view.jobs if self.view.outcome(job).state.is_good)
        return (self._dataset.chunk(int(job.seed.data)) for job in jobs if job.seed)

    def _totals(self) -> Totals:
        dataset, view = self._dataset, self.view
        chunks = view.counts()[State.SUCCEEDED]
        totals = Totals(dataset.ds_dir, "incomplete", chunks, dataset.n_chunks, chunks * dataset.n_frames_per_chunk)
        if chunks < dataset.n_chunks:
            return totals
        if not exists_now(dataset.dir.splits["all"]):
            return totals if dataset.dir.path.exists() else totals._replace(state="gone")
        owner = dataset.dir.read_owner()  # names the run by its path at the time, which a move may have changed
        if owner and owner.run != view.info.dir and not is_same_folder(Path(owner.run), view.run.path):
            return totals._replace(state="taken over")
        val = len(dataset.dir.read_keys("val") or ())
        return totals._replace(state="complete", train=totals.frames - val, val=val)

    def _is_owner(self) -> bool:
        return self._dataset.dir.is_owned_by(self.view.run.path)

    def _cancel(self, reason: str) -> None:
        progress, ledger = self.view.progress, self.view.ledger
        if ledger and progress and not progress.done and not progress.cancelled:
            ledger.cancel_run(self.view.id, reason)
