"""The short form of a run's summary, for the terminal and the mail."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from labq.model.outcome import Outcome
from labq.model.spec import Job, Plan
from labq.model.text import shorten
from results.analysis.aggregate import Cell, Summary, free_name, summarize
from results.analysis.display import NumberStyle, main_metrics, split_summary
from results.code.mixing import Mixing, spell_files
from results.tables.markup import MIXED


@dataclass(frozen=True)
class TextTable:
    """The top of the summary, as short strings."""

    header: list[str]
    rows: list[list[str]]
    shared: str = ""  # the parameters that all rows have in common
    omitted: int = 0  # rows left out
    closing: Sequence[str] = ()  # what is to be said of the best point
    mixed: Sequence[str] = ()  # the files that differ between the jobs of a marked row

    def as_text(self) -> str:
        widths = [max(map(len, column)) for column in zip(self.header, *self.rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (self.header, *self.rows)]
        return "\n".join([*lines, *self.notes()])

    def notes(self) -> list[str]:
        """The lines under the table."""
        more = [f"... and {self.omitted:,} more in summary.csv"] if self.omitted else []
        mixed = (
            [f"{MIXED} mixed code: its jobs ran different versions of {spell_files(self.mixed)}"] if self.mixed else []
        )
        return [*more, *mixed, *([f"all with {self.shared}"] if self.shared else []), *self.closing]


def text_table(
    plan: Plan,
    jobs: Sequence[Job],
    outcomes: Mapping[str, Outcome],
    limit: int = 20,
    summary: Summary | None = None,
    mixing: Mixing | None = None,
) -> TextTable:
    """The best `limit` rows of the summary. If several points' datasets do not fit, only their averages show."""
    summary = summary or summarize(plan, jobs, outcomes)
    points, labels = summary.ranked(), main_metrics(summary)
    every = [(point, row) for point in points for row in point.rows]
    if len(every) <= limit:
        shown = every
    elif len(points) > 1:
        shown = [(point, point.rows[-1]) for point in islice(points, limit)]
    else:
        shown = [*every[: limit - 1], every[-1]][:limit]
    differing, shared = split_summary(summary)
    has_datasets = len(every) > len(points)
    styles = {label: NumberStyle(row.cells.get(label) for _, row in shown) for label in labels}
    rows, mixed = [], set()
    for point, row in shown:
        mixed.update(files := mixing.among(point.jobs_of(row)) if mixing else [])
        values = [point.params.get(name) for name in differing] + ([row.dataset] if has_datasets else [])
        cells = [_spell(row.cells.get(label), styles[label], MIXED if files else "") for label in labels]
        room = 100 if "command" in differing else 40  # those of `labq run --file` may differ anywhere
        rows.append([*(shorten(str(value or ""), room) for value in values), *cells, f"{row.n}/{row.n_planned}"])
    taken = {"dataset", *labels, "n"}
    header = [free_name(name, "param", taken) for name in differing]
    header += ["dataset", *labels, "n"] if has_datasets else [*labels, "n"]
    common = ", ".join(f"{name}={shorten(str(value), 40)}" for name, value in shared.items())
    return TextTable(
        [shorten(title, 40) for title in header],
        rows,
        shorten(common, 400),
        len(every) - len(shown),
        mixed=sorted(mixed),
    )


def _spell(cell: Cell | None, style: NumberStyle, mark: str) -> str:
    if cell is None:
        return ""
    return "-" if cell.mean is None else " ± ".join(style.spell(cell.mean, cell.std)) + mark
