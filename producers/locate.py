"""From what a user types for RUN or JOB to the run or the job."""

from __future__ import annotations

import difflib
import os
from collections.abc import Sequence
from pathlib import Path

from broker import cluster
from labq.errors import BadInput
from labq.model.spec import Job
from labq.model.text import first_few
from producers.paths import short_path
from results.catalog.roots import output_roots
from results.rundir import RunDir
from results.view import RunView


def known_runs(roots: Sequence[Path] | None = None) -> list[RunDir]:
    return [run for root in roots or output_roots() for run in RunDir.under(root) if run.is_run()]


def find_run(text: str, roots: Sequence[Path] | None = None) -> RunDir:
    """A run directory; or under the output roots, a run's number, or the latest run of a name."""
    if (run := RunDir(Path(os.path.abspath(os.path.expanduser(text))))).is_run():
        return _pick([run], text, roots)
    runs = known_runs(roots)
    found = [run for run in runs if text == run.path.name or (text.isdecimal() and int(text) == run.number)]
    return _pick(found, text, roots) if found else find_named(text, roots)


def find_named(name: str, roots: Sequence[Path] | None = None) -> RunDir:
    """The latest run of a name, even of one that reads as a number."""
    return _pick([run for run in known_runs(roots) if _name(run) == name], name, roots)


def _pick(found: Sequence[RunDir], text: str, roots: Sequence[Path] | None) -> RunDir:
    """The latest of those that fit, if they are all under one root."""
    latest = {run.path.parent: run for run in found}
    if len(latest) == 1:
        found[-1].read_info()  # refuses a later release's run before anything else of it is read
        return found[-1]
    if latest:
        raise BadInput(f"{text} could be {' or '.join(short_path(run.path) for run in latest.values())}. Name one.")
    where = " or ".join(map(short_path, roots or output_roots()))
    near = difflib.get_close_matches(text, [_name(run) for run in known_runs(roots)], n=1)
    advice = f"Did you mean {near[0]}?" if near else "Give a run directory, or see `labq status`."
    raise BadInput(f"There is no run {text} in {where}. {advice}")


def latest_run() -> RunDir:
    if not (runs := known_runs()):
        raise BadInput("There is no run here. Give a run directory, or see `labq status`.")
    return max(runs, key=lambda run: (run.info.stat().st_mtime, run.number))


def view_of(run: RunDir) -> RunView:
    """Not yet refreshed. A finished run needs no broker."""
    return RunView(run, None if run.finished.exists() else cluster.connect_if_used())


def find_job(run: RunDir, text: str) -> Job:
    """The job of that name, or the only one whose name contains it."""
    jobs = run.read_plan()[1]
    found = [job for job in jobs if job.name == text] or [job for job in jobs if text in job.name]
    if len(found) == 1:
        return found[0]
    if found:
        names = first_few([job.name for job in found])
        raise BadInput(f"{text} fits {len(found):,} jobs ({names}). Name one.")
    near = difflib.get_close_matches(text, [job.name for job in jobs[:10_000]], n=1)
    advice = f"Did you mean {near[0]}?" if near else f"`labq status {run.number}` lists them."
    raise BadInput(f"{short_path(run.path)} has no job {text}. {advice}")


def _name(run: RunDir) -> str:
    return run.path.name.partition("-")[2]
