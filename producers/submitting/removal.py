"""Emptying a submission's `remove_dirs` before a fresh run, unless a live run is using them."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from broker import settings
from broker.ledger import Ledger
from labq.errors import BadInput, MachineFault
from labq.model.spec import Plan
from producers.paths import holds
from producers.submission import Submission
from results.kinds import kind_class
from results.rundir import RunDir


def check_unowned(submission: Submission, ledger: Ledger, own: RunDir | None = None) -> None:
    if not submission.remove_dirs:
        return
    for run, plan in _live_runs(submission.output, ledger):
        if run == own:
            continue
        outside = kind_class(plan).outside_folders(plan)
        used = [run.path, Path(plan.source), *outside.of_jobs, *outside.of_tables]
        for folder in submission.remove_dirs:
            if any(holds(folder, path) for path in used) or any(holds(root, folder) for root in outside.of_jobs):
                raise BadInput(
                    f"output.remove_dirs: {folder} is in use by {run.path}, which is still running. "
                    f"Wait for it, stop it with `labq cancel {run.path}`, or give this run another folder."
                )


def remove_dirs(submission: Submission, ledger: Ledger, run: RunDir) -> None:
    """Call once `run` has its heartbeat: then, of two runs that start together, at least one sees the other."""
    check_unowned(submission, ledger, run)
    for folder in filter(os.path.isdir, submission.remove_dirs):
        try:
            for entry in list(folder.iterdir()):  # the folder itself stays, as it may be a link or a mount
                if entry.is_dir() and not entry.is_symlink():
                    shutil.rmtree(entry)
                else:
                    entry.unlink()
        except OSError as error:
            raise MachineFault(f"Cannot empty {folder}: {error}. Mend that and submit again.") from None
        run.note(f"emptied {folder}")


def _live_runs(output: Path, ledger: Ledger) -> Iterator[tuple[RunDir, Plan]]:
    """Those of this cluster wherever they are, and those under `output` in whichever cluster."""
    for entry in ledger.open_entries():
        if (progress := ledger.progress(entry.id)) and not progress.done:
            yield RunDir(entry.dir), entry.plan
    for run in RunDir.under(output):
        with suppress(FileNotFoundError, PermissionError):
            if run.living_in(settings.lease_s()):
                yield run, run.read_plan(with_jobs=False)[0]
