"""A run's results.csv and summary.csv, and the writing of any CSV (see docs/howto/tables.md)."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

from labq.files import replacing
from labq.model.outcome import UNSTARTED, Outcome
from labq.model.spec import Job, Plan
from labq.model.values import Value
from results.analysis.aggregate import Summary, free_name, metric_columns, summarize
from results.code.mixing import Mixing
from results.earlier import Earlier

_JOB_FACTS = ["attempts", "host", "gpus", "seconds", "source", "reused_from"]
_FORMULA = re.compile(r"\s*[-+=@]|[\t\r]")
_SIGNED_NUMBER = re.compile(r"[-+](?:(?:[0-9][0-9_]*(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]+)?%?|\.?inf)", re.IGNORECASE)


@dataclass(frozen=True)
class Table:
    """A cell is a `Value` (parameter, dataset, seed), a number, text, a list of GPUs, or None when it is empty."""

    columns: list[str]
    rows: list[dict[str, Any]]


def results_table(plan: Plan, jobs: Sequence[Job], outcomes: Mapping[str, Outcome]) -> Table:
    """A row for each job, in the plan's order."""
    taken = {"job", "stage", "dataset", "seed", "state", *_JOB_FACTS}
    columns = metric_columns(plan, jobs, outcomes)
    # A parameter gives way to a declared metric, but not to a number that a job happens to log under its name.
    metrics = {c: free_name(c.label, c.stage or "", taken) for c in columns if c.is_declared}
    params = param_columns(plan, jobs, taken)
    metrics |= {c: free_name(c.label, c.stage or "", taken) for c in columns if not c.is_declared}
    header = ["job", "stage", *params.values(), "dataset", "seed", "state", *metrics.values(), *_JOB_FACTS]
    header += (mark := [free_name("earlier", "labq", taken)] if _has_earlier(outcomes) else [])
    titles = {(column.stage, column.name): title for column, title in metrics.items()}
    rows = []
    for job in jobs:
        outcome = outcomes.get(job.name, UNSTARTED)
        row: dict[str, Any] = dict.fromkeys(header)
        row.update({params[name]: value for name, value in plan.params_of(job).items()})
        row.update({titles[job.stage, name]: number for name, number in outcome.metrics.items()})
        row.update(job=job.name, stage=job.stage, dataset=job.dataset, seed=job.seed, state=outcome.state.value)
        row.update(attempts=outcome.attempts, host=outcome.host, gpus=outcome.gpus or None, source=outcome.source)
        row["seconds"] = outcome.seconds and round(outcome.seconds, 3)
        row["reused_from"] = outcome.reused_from
        if isinstance(outcome, Earlier):
            row.update({"state": outcome.now.value, **dict.fromkeys(mark, True)})
        rows.append(row)
    return Table(header, rows)


def summary_table(
    plan: Plan,
    jobs: Sequence[Job],
    outcomes: Mapping[str, Outcome],
    summary: Summary | None = None,
    mixing: Mixing | None = None,
) -> Table:
    """A row for each point and dataset, best point first. Give the jobs' `summary` if it is at hand."""
    summary = summary or summarize(plan, jobs, outcomes)
    metrics = {column.label: (f"{column.label}_mean", f"{column.label}_std") for column in summary.columns}
    rest = ["dataset", *(title for titles in metrics.values() for title in titles), "n", "n_planned", "mixed_code"]
    params = param_columns(plan, jobs, set(rest))
    mark = [free_name("n_earlier", "labq", {*params.values(), *rest})] if _has_earlier(outcomes) else []
    header, rows = [*params.values(), *rest, *mark], []
    for point in summary.ranked():
        for source in point.rows:
            row: dict[str, Any] = dict.fromkeys(header)
            row.update({params[name]: value for name, value in point.params.items()})
            row.update(dataset=source.dataset, n=source.n, n_planned=source.n_planned)
            for title in mark:
                row[title] = sum(isinstance(outcomes.get(job.name), Earlier) for job in point.jobs_of(source))
            row["mixed_code"] = " ".join(mixing.among(point.jobs_of(source)) if mixing else ()) or None
            for label, cell in source.cells.items():
                row.update(zip(metrics[label], (cell.mean, cell.std), strict=True))
            rows.append(row)
    return Table(header, rows)


def param_columns(plan: Plan, jobs: Sequence[Job], taken: set[str]) -> dict[str, str]:
    """The title of each parameter, swept and then fixed. The titles are added to `taken`."""
    names = dict.fromkeys(name for params in (*(job.point for job in jobs), plan.params) for name in params)
    return {name: free_name(name, "param", taken) for name in names}


def typed_rows(table: Table) -> list[dict[str, Any]]:
    """The rows as plain data: a `Value` becomes what YAML reads it as, and an empty cell None."""
    return [
        {name: cell.data if isinstance(cell := row.get(name), Value) else cell for name in table.columns}
        for row in table.rows
    ]


def write_csv(path: Path, table: Table) -> None:
    with replacing(path) as file:
        _write_rows(file, [table.columns])
        _write_rows(file, (map(row.get, table.columns) for row in table.rows))


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    _write_rows(text, rows)
    return text.getvalue()


def _write_rows(file: IO[str], rows: Iterable[Iterable[Any]]) -> None:
    """Write CSV in which no cell is a formula to a spreadsheet."""
    # Told to end its lines in "\n", the writer of some Python versions would leave a "\r" in a cell unquoted.
    writer = csv.writer(SimpleNamespace(write=lambda line: file.write(line[:-2] + "\n")))
    writer.writerows(map(_without_formula, row) for row in rows)


def _has_earlier(outcomes: Mapping[str, Outcome]) -> bool:
    return any(isinstance(outcome, Earlier) for outcome in outcomes.values())


def _without_formula(cell: Any) -> Any:
    if cell is None or isinstance(cell, (int, float)):
        return cell
    text = " ".join(map(str, cell)) if isinstance(cell, list) else str(cell).replace("\0", "\\0")
    return f"'{text}" if _FORMULA.match(text) and not _SIGNED_NUMBER.fullmatch(text) else text
