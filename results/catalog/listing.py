"""The rows that list runs, and the search among them."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

import msgspec

from broker import settings
from labq.errors import LabqError
from labq.model.codec import Json
from labq.model.values import type_scalar
from results.catalog.digest import RUNNING, Digest, Size, load, measure, save, stamp_of
from results.rundir import RunDir

INTERRUPTED = "interrupted"

_FIRST_SIZES_S = 2.0  # for the runs that have not been measured since they last changed
_SIZES_AGAIN_S = 0.05  # for the others, since their owner may have removed files


@dataclass
class Row:
    run: RunDir
    state: str  # as in `labq status`
    digest: Digest
    project: str
    copy_of: Path | None = None
    size: Size | None = None

    @property
    def created(self) -> float:
        """Unix time."""
        try:
            return datetime.fromisoformat(f"{self.digest.created[:-2]}:{self.digest.created[-2:]}").timestamp()
        except ValueError:
            return 0.0

    def as_json(self) -> Json:
        digest, best, size = self.digest, self.digest.best, self.size
        score = best and {"metric": best.metric, "value": best.value if math.isfinite(best.value) else str(best.value)}
        return {
            "dir": str(self.run.path),
            "number": self.run.number,
            **{key: getattr(digest, key) for key in ("name", "user", "created", "counts", "note", "tags", "params")},
            "project": self.project,
            "state": self.state,
            "best": best and score and score | {"params": best.params, "complete": best.is_complete},
            "mixed_code": digest.mixed.files,
            "copy_of": self.copy_of and str(self.copy_of),
            "bytes": size and size.bytes,
            "measured": size.at if size and size.bytes is not None else None,
        }


@dataclass
class Listing:
    rows: list[Row] = field(default_factory=list)  # oldest first
    gone: list[Path] = field(default_factory=list)  # roots
    faults: list[str] = field(default_factory=list)  # of the runs that cannot be read


def list_runs(roots: Iterable[Path], words: Sequence[str] = (), *, refresh: bool = False) -> Listing:
    """Those that fit every word, as yet without sizes. With `refresh`, no stored digest is trusted."""
    listing, reader = Listing(), _Reader(refresh)
    for root in roots:
        try:
            runs = RunDir.under(root)
        except OSError as error:
            listing.faults.append(f"{root} cannot be read: {error.strerror}.")
            continue
        if not runs and not root.is_dir():
            listing.gone.append(root)
        for run in runs:
            try:
                if (row := reader.row(run)) and all(_fits(row, word) for word in words):
                    listing.rows.append(row)
            except (LabqError, OSError) as error:
                listing.faults.append(str(error))
    listing.rows.sort(key=lambda row: row.created)
    return listing


def add_sizes(rows: Sequence[Row], *, refresh: bool = False) -> None:
    """Measure as many as there is time for, the longest unmeasured first. The others keep their stored size."""
    deadline, known = time.monotonic() + (math.inf if refresh else _FIRST_SIZES_S), []
    for row in reversed(rows):
        row.size = load(row.run, Size)
        if row.size and row.size.stamp == row.digest.stamp and not refresh:
            known.append((row.size, row))
        elif (left_s := deadline - time.monotonic()) > 0:
            row.size = measure(row.run, row.digest.stamp, left_s)
    deadline = time.monotonic() + _SIZES_AGAIN_S
    for size, row in sorted(known, key=lambda pair: pair[0].at):
        if size.took_s < deadline - time.monotonic():
            row.size = measure(row.run, size.stamp, _FIRST_SIZES_S)


class _Reader:
    def __init__(self, refresh: bool) -> None:
        self._refresh = refresh
        self._open: set[str] | None = None

    def row(self, run: RunDir) -> Row | None:
        """None for a folder that is no run."""
        digest = None if self._refresh else load(run, Digest)
        if not digest and not run.is_run():
            return None
        state, stamp = None, stamp_of(run)
        if stamp is None:
            state = RUNNING if self._is_running(run) else INTERRUPTED
            stamp = RUNNING if state == RUNNING else f"{state} {run.log.stat().st_size if run.log.exists() else 0}"
        if not digest or digest.stamp != stamp:
            from results.catalog.digesting import digest_from_disk

            digest = digest_from_disk(run, stamp)
            if state != RUNNING:  # or it might replace the consumer's, which is newer
                save(run, digest)
        row = Row(run, state or digest.verdict, digest, digest.project)
        if state == RUNNING:  # a resume may have changed these, while no consumer is there to say so
            plan = run.read_plan(with_jobs=False)[0]
            row.digest = msgspec.structs.replace(digest, note=plan.note or "", tags=plan.tags or [])
        if digest.dir != str(run.path):
            original = run.original()
            row.project = run.relocation().project
            row.copy_of = original.path if original else None
        return row

    def _is_running(self, run: RunDir) -> bool:
        """Its heartbeat is the consumer's, and workers go on without one."""
        if run.living_in(settings.lease_s()):
            return True
        if self._open is None:
            from results.catalog.digesting import open_runs

            self._open = open_runs()
        return run.read_info().id in self._open and not run.original()


def _fits(row: Row, word: str) -> bool:
    digest, (name, equals, wanted) = row.digest, word.partition("=")
    if equals and name == "tag" and wanted.casefold() in map(str.casefold, digest.tags):
        return True
    if equals and name in digest.params:
        if any(_is_same(text, wanted) for text in digest.params[name]):
            return True
        if name not in digest.cut:
            return False
        from results.catalog.digesting import values_of

        return any(_is_same(text, wanted) for text in values_of(*row.run.read_plan()).get(name, ()))
    if equals:  # a command may have it written out, as `--lr=1e-3`. `lr=0.1` is not in `lr=0.15`
        words = (each.lstrip("-+").strip(",.;:") for text in (digest.note, *digest.commands) for each in text.split())
        return any(key == name and _is_same(text, wanted) for key, _, text in (each.partition("=") for each in words))
    texts = [row.run.path.name, Path(row.project).name, row.state, digest.created[:10], digest.note, *digest.tags]
    texts += [*digest.commands, *digest.params, *(text for values in digest.params.values() for text in values)]
    return word.casefold() in "\n".join(texts).casefold()


def _is_same(text: str, wanted: str) -> bool:
    """1e-3 is 0.001, but 1 is not true."""
    first, second = type_scalar(text), type_scalar(wanted)
    return text == wanted or (first == second and isinstance(first, bool) == isinstance(second, bool))
