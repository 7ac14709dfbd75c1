"""One job: what it was given, its attempts, its log and its files."""

from __future__ import annotations

import os
import stat
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import msgspec

from labq.errors import BadInput
from labq.model.codec import Json
from labq.model.left import read_left
from labq.model.outcome import Outcome
from labq.model.paths import read_outcome
from labq.model.text import shorten, spell_bytes, spell_seconds
from producers.commands.logs import spell_command
from producers.commands.ui.shelf import Shelf
from results.disk import walk
from results.page.inside import lines_inside, open_inside
from results.page.timeline import spell_place
from results.rundir import RunDir

MAX_FILES = 500
MAX_ATTEMPTS = 50
LOG_LINES = 1000


class OfJob(msgspec.Struct):
    run: str
    job: str
    attempt: int | None = None  # by default the latest
    rank: int | None = None  # by default the one that failed first, or else 0
    path: str = ""  # of a file, in the job's folder


def details(shelf: Shelf, asked: OfJob) -> Json:
    snapshot = shelf.current(asked.run)
    view, job = snapshot.view, snapshot.job(asked.job)
    folder, now = view.run.job(job.name), view.outcome(job)
    last = max(now.attempts, folder.last_attempt())
    attempts, shown = [], folder.attempt(asked.attempt or last)
    for number in range(max(1, last - MAX_ATTEMPTS + 1), last + 1):
        path = folder.attempt(number).result
        current = now if number == now.attempts else None
        has_ended = current and current.state.is_final  # the ledger's word then overrules the attempt's own
        stored = read_outcome(path) if not has_ended and _is_servable(view.run, path) else None
        attempts.append(_attempt(number, stored or current))
    return {
        "params": [(name, shorten(str(value), 2000)) for name, value in view.plan.work(job).values().items()],
        "metrics": [(name, f"{number:.10g}") for name, number in view.result(job).metrics.items()],
        "command": spell_command(shown.command) if _is_servable(view.run, shown.command) else None,
        "attempts": attempts,
        "ranks": shown.ranks(),
        "rank": _rank(asked, now),
        "hint": now.hint,
        "notices": [notice.text for notice in now.notices],
        "folder": str(folder.path),
    }


def _attempt(number: int, outcome: Outcome | None) -> Json:
    if not outcome:
        return {"number": number, "state": "lost", "cause": "It left no result."}
    where = spell_place(outcome)
    took = "" if outcome.seconds is None else spell_seconds(outcome.seconds)
    return {"number": number, "state": outcome.state, "where": where, "took": took, "cause": outcome.cause}


def _is_servable(run: RunDir, path: Path) -> bool:
    with suppress(OSError), open_inside(run, path):
        return True
    return False


def _rank(asked: OfJob, outcome: Outcome) -> int:
    return (outcome.rank or 0) if asked.rank is None else asked.rank


def log(shelf: Shelf, asked: OfJob) -> Json:
    snapshot = shelf.current(asked.run)
    view, job = snapshot.view, snapshot.job(asked.job)
    folder = view.run.job(job.name)
    attempt = folder.attempt(asked.attempt or folder.last_attempt())
    path = attempt.rank_log(_rank(asked, view.outcome(job)))
    lines = lines_inside(view.run, path, LOG_LINES)
    return {"text": "\n".join(lines), "is_cut": len(lines) == LOG_LINES, "path": str(path.relative_to(folder.path))}


def files(shelf: Shelf, asked: OfJob) -> Json:
    """Those in its folder, less labq's records of its attempts."""
    snapshot = shelf.current(asked.run)
    run, job = snapshot.view.run, snapshot.job(asked.job)
    folder, remarks = run.job(job.name), []
    is_own = Path(os.path.realpath(folder.path)).is_relative_to(os.path.realpath(run.path))
    entries = ((os.path.relpath(path, folder.path), info) for path, info in (walk(str(folder.path)) if is_own else ()))
    regular = (each for each in entries if stat.S_ISREG(each[1].st_mode) and not each[0].startswith((".", "attempts/")))
    found = sorted(islice(regular, MAX_FILES + 1), key=lambda each: each[0])
    if len(found) > MAX_FILES:
        remarks.append(f"Only {MAX_FILES} files are listed. All are in {folder.path}.")
    if job.out:
        remarks.append(f"Its outputs are in {job.out}. Only files in the run directory are served.")
    if left := read_left(folder):
        remarks.append(f"{spell_bytes(left.size)} of its outputs stayed on {left.host}. `labq fetch` brings them here.")
    if folder.cleaned.exists():
        remarks.append("`labq clean` has removed its outputs.")
    listed = [(path, info.st_size, spell_bytes(info.st_size), info.st_mtime) for path, info in found[:MAX_FILES]]
    return {"files": listed, "remarks": remarks}


def file(shelf: Shelf, asked: OfJob) -> BinaryIO:
    snapshot = shelf.current(asked.run)
    run, name = snapshot.view.run, shorten(asked.path, 200)
    if asked.path.startswith("/") or ".." in asked.path.split("/") or "\0" in asked.path:
        raise BadInput(f"{name} is not in the job's folder.")
    try:
        return open_inside(run, run.job(snapshot.job(asked.job).name).path / asked.path)
    except OSError as error:
        raise BadInput(f"{name} cannot be shown: {error.strerror}.") from None
