"""Slots: real copies of a run's frozen source, in which one job after another works. Between them, each is reset.

Links would let a job alter the frozen source, and a fresh copy costs more than a short job. Finding what a job changed
costs one `lstat` for each file, since a copy has its original's size, mode and time until somebody writes to it.
"""

from __future__ import annotations

import os
import shutil
import stat
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from labq.files import is_folder, remove, write_text
from labq.model import codec

# No job's own work. What was compiled from an unchanged file serves the next job too.
BYTECODE = "__pycache__"

Signature = tuple[int, int, int]


def signature(info: os.stat_result) -> Signature:
    return info.st_mode, info.st_size, info.st_mtime_ns


@dataclass
class _Folder:
    mode: int
    # The time that its copy is given: well in the past, so that a change shows even where times are coarse.
    mtime_ns: int
    files: dict[str, Signature] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    folders: dict[str, _Folder] = field(default_factory=dict)


class Source:
    """A listing of src/, from which slots are made and against which they are compared. Places are relative paths."""

    def __init__(self, src: Path, shared: Collection[str], listing: Path) -> None:
        """The listing is stored, since a lost attempt's slot may have to be compared after src/ was frozen again."""
        self._src = src
        self._shared = {place.rstrip("/") for place in shared}
        for place in shared:
            (src / place if place.endswith("/") else (src / place).parent).mkdir(parents=True, exist_ok=True)
        if not listing.exists():
            listing.parent.mkdir(exist_ok=True)
            write_text(listing, codec.dumps(self._list("")))
        self._root = codec.loads(_Folder, listing.read_text("ascii"))

    def _list(self, place: str) -> _Folder:
        info = os.stat(self._src / place)
        folder = _Folder(stat.S_IMODE(info.st_mode), info.st_mtime_ns - 10**10)
        for parent, name in map(os.path.split, self._shared):
            if parent == place:
                folder.links[name] = os.path.relpath(self._src / place / name, self._src.with_name("slot") / place)
        with os.scandir(self._src / place) as entries:
            for entry in entries:
                if entry.name in folder.links or entry.name == BYTECODE:
                    continue
                if entry.is_symlink():
                    folder.links[entry.name] = os.readlink(entry)
                elif entry.is_dir():
                    folder.folders[entry.name] = self._list(os.path.join(place, entry.name))
                elif entry.is_file():
                    folder.files[entry.name] = signature(entry.stat())
        return folder

    def is_shared(self, place: str) -> bool:
        return place in self._shared

    def _folder(self, place: str) -> _Folder | None:
        folder: _Folder | None = self._root
        for name in filter(None, place.split("/")):
            folder = folder and folder.folders.get(name)
        return folder

    def copy_to(self, slot: Path, place: str = "") -> None:
        """Make `place` in a slot, where nothing is. One that src/ does not have is left so."""
        parent, name = os.path.split(place)
        if folder := self._folder(place):
            os.mkdir(slot / place)
            for child in (*folder.files, *folder.links, *folder.folders):
                self.copy_to(slot, os.path.join(place, child))
            os.chmod(slot / place, folder.mode)
            os.utime(slot / place, ns=(folder.mtime_ns, folder.mtime_ns))
        elif (around := self._folder(parent)) and name in around.links:
            os.symlink(around.links[name], f"{slot}/{place}")
        elif around and name in around.files:
            shutil.copy2(f"{self._src}/{place}", f"{slot}/{place}")

    def differences(self, slot: Path) -> tuple[list[str], list[str]]:
        """The topmost places that were made, changed or removed in a slot; and the folders whose own time changed."""
        touched: list[str] = []
        return list(self._compare(f"{slot}/", "", self._root, touched)), touched

    def _compare(self, slot: str, prefix: str, folder: _Folder, touched: list[str]) -> Iterator[str]:
        here = slot + prefix
        info = os.lstat(here)
        if (info.st_mtime_ns, stat.S_IMODE(info.st_mode)) != (folder.mtime_ns, folder.mode):
            touched.append(prefix)
            os.chmod(here, folder.mode)
            names = set(os.listdir(here)).difference(folder.files, folder.links, folder.folders, [BYTECODE])
            yield from (prefix + name for name in sorted(names))
            yield from (prefix + name for name, target in folder.links.items() if _target(here + name) != target)
        for name, known in folder.files.items():
            try:
                if signature(os.lstat(here + name)) != known:
                    yield prefix + name
            except FileNotFoundError:
                yield prefix + name
        for name, inner in folder.folders.items():
            if is_folder(here + name):
                yield from self._compare(slot, f"{prefix}{name}/", inner, touched)
            else:
                yield prefix + name

    def reset(self, slot: Path, differences: list[str], touched: list[str]) -> None:
        for place in differences:
            remove(slot / place)
            self.copy_to(slot, place)
        for place in {*touched, *map(os.path.dirname, differences)}:
            if folder := self._folder(place):
                for compiled in (slot / place / BYTECODE).glob("*.pyc"):
                    name = f"{compiled.name.partition('.')[0]}.py"
                    if name not in folder.files or os.path.join(place, name) in differences:
                        compiled.unlink()  # Python tells its source only by the size and the second
                os.utime(slot / place, ns=(folder.mtime_ns, folder.mtime_ns))


def _target(link: str) -> str | None:
    try:
        return os.readlink(link)
    except OSError:
        return None
