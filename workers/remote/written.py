"""Finding what jobs wrote outside their own folders. On the hub it would stay, and here it would go with the mirror."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from broker.remote.files import trees
from broker.remote.files.survey import COPY
from broker.remote.files.trees import FILE, FOLDER, Tree
from labq.model.paths import RunPaths

MOST_WATCHED = 5_000  # paths that are looked at after each job: folders before files, and the shallowest first

_OF_TOOLS = ("__pycache__", ".git")
_CLOCK_NS = 20_000_000  # by which a file's time may lag


class Watch:
    def __init__(
        self, run: RunPaths, source: Tree, data: Tree, copies: Path, *, is_own: bool, meant: Sequence[str]
    ) -> None:
        self._run, self._lock = run, threading.Lock()
        self._skipped = {*(str(run.src / place) for place in meant), str(run.jobs), str(run.private)}
        # How a job spells each top, from its working directory.
        self._names = {str(run.path): "..", str(run.src): "."}
        for place, entry in source.items():
            if entry.target.startswith(COPY):
                self._names[path := f"{copies}{entry.target.removeprefix(COPY)}"] = os.path.relpath(place, "src")
                if str(run.path / place) in self._skipped:
                    self._skipped.add(path)
        self._names[str(copies)] = "/"
        paths = [(entry, f"{copies}/{place}") for place, entry in data.items()]
        if not is_own:
            paths += [(it, f"{run.path}/{place}") for place, it in source.items() if trees.is_within(place, "src")]
        order = sorted((it.kind != FOLDER, path.count("/"), path) for it, path in paths if it.kind in (FILE, FOLDER))
        watched = [str(run.path), *(path for *_, path in order[: 2 * MOST_WATCHED] if self._is_wanted(path))]
        self._seen = {path: trees.entry_of(path) for path in watched[:MOST_WATCHED]}
        self._known = {hash(path) for _, path in paths} | {hash(f"{run.path}/{place}") for place in source}
        self._since_ns = time.time_ns() - _CLOCK_NS

    def _is_wanted(self, path: str) -> bool:
        if os.path.dirname(path) == str(self._run.path) and os.path.basename(path).startswith(("slot-", ".")):
            return False
        return not any(name in _OF_TOOLS for name in path.split("/")) and not any(
            trees.is_within(path, top) for top in self._skipped
        )

    def news(self) -> dict[str, str]:
        """The files that were made or changed since the last look: each one's path, by the name that a job uses."""
        with self._lock:
            return {self._name(path): path for top in list(self._seen) for path in self._changes(top)}

    def _changes(self, path: str) -> Iterator[str]:
        if (now := trees.entry_of(path)) == self._seen.get(path):
            return
        self._seen[path] = now
        if now and now.kind == FILE:
            yield path
        elif now and now.kind == FOLDER:
            if time.time_ns() - now.mtime_ns < _CLOCK_NS:  # it may change again within the same tick
                self._seen[path] = None
            with suppress(OSError):
                for inner in (f"{path}/{name}" for name in os.listdir(path)):
                    is_new = inner not in self._seen and hash(inner) not in self._known and self._is_wanted(inner)
                    if is_new and os.lstat(inner).st_ctime_ns >= self._since_ns:
                        yield from self._changes(inner)

    def _name(self, path: str) -> str:
        top = next(str(up) for up in Path(path, "x").parents if str(up) in self._names)
        return os.path.normpath(os.path.join(self._names[top], os.path.relpath(path, top)))
