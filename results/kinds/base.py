"""What every kind of run answers. The answers here are a grid's, and other kinds override what they need."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from broker import settings
from labq.model.outcome import Outcome
from labq.model.spec import Job, Plan
from labq.model.states import State
from labq.model.values import Value
from labq.recording.chunks import Chunk
from results.analysis.aggregate import Summary, summarize
from results.best import outdone_remark
from results.counts import count_ended
from results.narrowing import Config, narrow_grid
from results.tables.stored import Table
from results.tables.text import TextTable, text_table
from results.view import RunView


class OutsideFolders(NamedTuple):
    """Where a run writes apart from its own directory."""

    of_jobs: Sequence[Path] = ()  # jobs write anywhere below these
    of_tables: Sequence[Path] = ()


class Headline(NamedTuple):
    """A figure at the top of the page."""

    label: str
    figure: str
    aside: str = ""
    note: str = ""


class RunKind:
    """Lives for one generation of a run. Only the consumer calls `advance` and `conclude`; the rest change nothing."""

    compares_points = True  # it runs the user's command to rank parameters. If not, `totals` says what it made

    def __init__(self, view: RunView) -> None:
        self.view, self.plan = view, view.plan

    @staticmethod
    def outside_folders(plan: Plan) -> OutsideFolders:
        return OutsideFolders()

    @property
    def pause_s(self) -> float:
        """The longest time from one `advance` to the next."""
        return settings.tick_s() / 2

    def planned(self) -> int:
        """How many jobs the run will have had at its end."""
        return len(self.view.jobs)

    def advance(self, moved: Mapping[str, Outcome]) -> None:
        """Called at least once a tick, with the jobs that have moved since."""

    def conclude(self) -> dict[str, Outcome]:
        """Called under the run's lock when all jobs have ended. Returns new outcomes for any that prove wrong."""
        return {}

    def spell_progress(self, counts: Mapping[State, int], jobs_per_s: float) -> str:
        return f"{count_ended(counts):,}/{self.planned():,} jobs"

    def table(self, limit: int = 20) -> TextTable | None:
        """What the terminal and the mail show at the end."""
        view = self.view
        results = view.results
        if not any(outcome.state.is_good for outcome in results.values()):
            return None
        summary = summarize(view.plan, view.jobs, results)
        table = text_table(view.plan, view.jobs, results, limit, summary, view.mixing())
        return replace(table, closing=self.closing_lines(summary)) if view.has_ended else table

    def closing_lines(self, summary: Summary) -> list[str]:
        """What follows the table once the run has ended."""
        remark = outdone_remark(self.plan, summary, summary.contenders())
        return [remark] if remark else []

    def narrowed(self, config: Config, jobs: Sequence[Job], seeds: Sequence[Value] = ()) -> Config:
        """The run's config, changed to run only these jobs' points and datasets; on `seeds`, if there are any.

        Raises BadInput where its format cannot say that.
        """
        return narrow_grid(self.plan, config, jobs, seeds)

    def extra_tables(self) -> dict[Path, Table]:
        """CSV files beside results.csv and summary.csv. The mail shows and attaches them too."""
        return {}

    def totals(self) -> dict[str, str | int | None]:
        """The run's row in `labq report`, where it has no points to compare."""
        return {}

    def headlines(self) -> list[Headline]:
        return []

    def whole_chunks(self) -> Iterator[Chunk]:
        """The recorded chunks, of which the page shows some frames."""
        return iter(())
