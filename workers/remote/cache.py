"""Keeping a host's copies of source, data and environments within bounds: the least recently used go first.

Each run leaves a record of the paths that it used, with their sizes. A path goes with the last record that names it.
"""

from __future__ import annotations

import hashlib
import json
import math
import os
import secrets
import shutil
import threading
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from broker.remote.layout import HostPaths
from labq.files import remove, write_text

MOST_BYTES = 200 * 10**9
_SPARE_BYTES = 10**9  # or a twentieth of a small disk
_FULL_BYTES = 16 * 10**6  # or a fiftieth

Uses = Mapping[str, int]  # sizes, by absolute path


class Cache:
    def __init__(self, paths: HostPaths) -> None:
        self._paths = paths
        self.files = paths.cache / "files"  # frozen ones, each under its digest
        self.data = paths.cache / "data"  # each at the path that it has on the hub
        self.incoming = paths.cache / "incoming"
        self._records, self._trash = paths.cache / "uses", paths.path / "trash"
        self.copying = threading.Lock()  # of data, which runs may share
        self.full_at = -math.inf  # when the disk was last seen to be, on the monotonic clock
        self._lock = threading.Lock()
        self._held: dict[str, Uses] = {}  # by whoever uses them now

    def make(self) -> None:
        self._paths.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        for folder in (self.files, self.data, self._records):
            folder.mkdir(parents=True, exist_ok=True)

    def hold(self, holder: str, uses: Uses) -> None:
        with self._lock:
            self._held[holder] = uses

    def record(self, holder: str) -> None:
        if uses := self._held.get(holder):
            text = json.dumps(uses, sort_keys=True)
            write_text(self._records / f"{hashlib.sha256(text.encode()).hexdigest()[:16]}.json", text)

    def release(self, holder: str) -> None:
        with suppress(OSError):  # again, as it was used until now
            self.record(holder)
        with self._lock:
            self._held.pop(holder, None)

    def room(self) -> int:
        """What may still be written, with some to spare."""
        disk = shutil.disk_usage(self._paths.path)
        return disk.free - min(_SPARE_BYTES, disk.total // 20)

    def is_full(self) -> bool:
        disk = shutil.disk_usage(self._paths.path)
        if is_full := disk.free < min(_FULL_BYTES, disk.total // 50):
            self.full_at = time.monotonic()
        return is_full

    def trim(self, needed: int = 0) -> None:
        with self._lock:
            records: dict[Path, Uses] = {}
            for path in sorted(self._records.glob("*.json"), key=os.path.getmtime):
                with suppress(ValueError):
                    records[path] = json.loads(path.read_bytes())
            for path, uses in list(records.items()):
                sizes = {
                    name: size for each in (*records.values(), *self._held.values()) for name, size in each.items()
                }
                if sum(sizes.values()) <= MOST_BYTES and self.room() >= needed:
                    return
                in_use = {name for each in self._held.values() for name in each}
                if in_use >= uses.keys():
                    continue
                del records[path]
                kept = in_use.union(*records.values())
                for name in _apart_from(uses, kept):
                    self.discard(Path(name))
                path.unlink()
                self.empty_trash()

    def discard(self, path: Path) -> None:
        """At once, so that nothing is ever found half removed."""
        if os.path.lexists(path) and path.is_relative_to(self._paths.path):
            try:
                self._trash.mkdir(exist_ok=True)
                path.rename(self._trash / secrets.token_hex(8))
            except OSError:  # a full disk may have no room for a name
                remove(path)

    def empty_trash(self) -> None:
        for path in self._trash.glob("*"):
            with suppress(OSError):
                remove(path)


def _apart_from(paths: Iterable[str], others: Collection[str]) -> list[str]:
    """Those that neither hold one of the others nor lie in one."""
    above = {str(folder) for parent in set(map(os.path.dirname, others)) for folder in Path(parent, "x").parents}
    return [it for it in paths if it not in above and not any(str(up) in others for up in Path(it, "x").parents)]
