"""The list of runs, and the parts of one run's page."""

from __future__ import annotations

import threading
from contextlib import suppress
from pathlib import Path

import msgspec

from broker import settings
from labq.errors import LabqError, NoBroker
from labq.model.codec import Json
from labq.model.states import State
from labq.model.text import shorten, spell_seconds
from producers.commands.runs import best_in_words
from producers.commands.ui.shelf import OpenRun, Shelf, Snapshot, key_of
from producers.following import spell_state, status_of, why_unattended
from producers.terminal.progress import eta_s, spell_waits
from results.catalog import roots
from results.catalog.listing import Row, list_runs
from results.page.inside import open_inside
from results.page.overview import segments
from results.page.rendering import part_of

_REPORT_BYTES = 6_000_000
_LARGE_REPORT_BYTES = 400_000


class Search(msgspec.Struct):
    words: str = ""
    everyones: bool = False


class OfRun(msgspec.Struct):
    run: str


def listing(shelf: Shelf, asked: Search) -> Json:
    """Newest first, and searched as by `labq runs`."""
    found, user = list_runs(roots.every_root(), asked.words.split()), settings.user()
    rows = [row for row in reversed(found.rows) if asked.everyones or row.digest.user == user]
    others = sum(row.digest.user != user for row in found.rows)
    return {"runs": [_listed(shelf, row) for row in rows], "others": others, "faults": found.faults[:20]}


def _listed(shelf: Shelf, row: Row) -> Json:
    digest = row.digest
    counts = {state: digest.counts.get(state.value, 0) for state in State}
    planned, live = sum(counts.values()), {}
    if row.state == "running":
        with suppress(LabqError, OSError):
            snapshot = shelf.current(key_of(row.run))
            counts, planned, live = dict(snapshot.view.counts()), snapshot.kind.planned(), _state_and_eta(snapshot)
    return {
        "key": key_of(row.run),
        "title": row.run.path.name,
        "project": Path(row.project).name,
        "dir": str(row.run.path),
        "user": shorten(digest.user, 40),
        "created": row.created,
        "verdict": row.state,
        "shares": segments(counts, planned),
        "best": digest.best and best_in_words(digest.best),
        "note": shorten(digest.note, 300),
        "tags": digest.tags,
        **live,
    }


def _state_and_eta(snapshot: Snapshot) -> Json:
    view = snapshot.view
    status = status_of(view)
    left_s = eta_s(view, snapshot.kind.planned()) if status.state == "running" and not status.paused else None
    return {
        "verdict": "paused" if status.paused else status.state,
        "state": spell_state(status.state, view.progress, view.plan.policy.priority),
        "eta": spell_seconds(left_s) if left_s else "",
    }


def head(shelf: Shelf, asked: OfRun) -> Json | bytes:
    opened = shelf.open(asked.run)
    if stored := _from_report(opened, "head"):
        return stored
    snapshot = opened.current()
    view, top = snapshot.view, snapshot.head() | _state_and_eta(snapshot)
    news: list[str | None] = [opened.trouble]
    if view.ledger and view.progress:
        with suppress(NoBroker):
            news += [*spell_waits(view), why_unattended(view, view.ledger)]
    elif top["verdict"] == "interrupted" and not opened.trouble:
        news.append("This run has not finished, and no broker here has it. Resume goes on with it.")
    elif top["verdict"] == "running" and not opened.trouble:
        news.append("This run is on another broker, so only the jobs that have ended are known here.")
    return top | {"remarks": [*filter(None, news), *top["remarks"]], "written": ""}


def table(shelf: Shelf, asked: OfRun) -> bytes:
    opened = shelf.open(asked.run)
    return _from_report(opened, "table") or opened.current().table_json


def analysis(shelf: Shelf, asked: OfRun) -> Json:
    return shelf.current(asked.run).analysis()


def faults(shelf: Shelf, asked: OfRun) -> object:
    return shelf.current(asked.run).faults()


def _from_report(opened: OpenRun, part: str) -> bytes | None:
    """Reading every job of a large run takes a while. Until that is done, a finished run's report has the same rows."""
    run = opened.run
    if opened.snapshot or not run.finished.exists():
        return None
    with suppress(OSError, ValueError), open_inside(run, run.report) as file:
        report = file.read(_REPORT_BYTES)
        if len(report) > _LARGE_REPORT_BYTES and (stored := part_of(report.decode(), part)):
            threading.Timer(0.5, _load, [opened]).start()
            return stored.encode()
    return None


def _load(opened: OpenRun) -> None:
    with suppress(LabqError, OSError):
        opened.current()
