"""The hub's files, in parts that are known by their content, and the stream that carries them."""

from __future__ import annotations

import hashlib
import json
import os
import stat
import tarfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import IO, NamedTuple

from broker import settings
from broker.remote.environments.manifest import Part
from labq.files import write_text

_DIGESTS = "environment-digests-1.json"  # in LABQ_HOME. It spares reading gigabytes for each run


class Changed(Exception):
    """A file is no longer as it was listed."""


class File(NamedTuple):
    path: str  # on the hub
    size: int = 0
    mode: int = 0
    modified_ns: int = 0
    link: str = ""


Files = dict[str, File]  # by place in the copy


def file_at(path: str) -> File:
    found = os.stat(path)
    return File(path, found.st_size, 0o755 if found.st_mode & stat.S_IXUSR else 0o644, found.st_mtime_ns)


def walk(top: str, place: str, skip: Callable[[os.DirEntry[str]], bool] = lambda _: False) -> Files:
    """Without bytecode. A link that leads out of `top` stands for what it leads to."""
    inside = os.path.join(os.path.realpath(top), "")

    def below(folder: str, place: str, followed: tuple[str, ...]) -> Iterator[tuple[str, File]]:
        with os.scandir(folder) as entries:
            listed = [entry for entry in entries if entry.name != "__pycache__" and not skip(entry)]
        for entry in listed:
            real = os.path.realpath(entry.path) if entry.is_symlink() else ""
            if real.startswith(inside) and not followed:
                yield place + entry.name, File(entry.path, link=os.path.relpath(real, os.path.realpath(folder)))
            elif entry.is_dir():
                if real not in followed:
                    yield from below(entry.path, f"{place}{entry.name}/", (*followed, real) if real else followed)
            elif entry.is_file():
                yield place + entry.name, file_at(entry.path)

    return dict(below(top, f"{place}/" if place else "", ())) if os.path.isdir(top) else {place: file_at(top)}


def divide(files: Files, sites: Iterable[str]) -> dict[str, Files]:
    """A part for each package, also within a namespace such as `nvidia`, and for each of the other folders."""
    tops = tuple(f"{site}/" for site in sites)
    groups: dict[str, Files] = {}
    for place, file in files.items():
        top = next((top for top in tops if place.startswith(top)), "")
        first, *rest = place[len(top) :].split("/", 2)
        init = files.get(f"{top}{first}/__init__.py")
        is_whole = len(rest) < 2 or (init and init.size) or first.endswith("-info")
        groups.setdefault(top + first if is_whole else f"{top}{first}/{rest[0]}", {})[place] = file
    return groups


class Shipment:
    """Parts, with the files behind them."""

    def __init__(self, groups: Mapping[str, Files]) -> None:
        self.parts: list[Part] = []
        self._files: dict[str, Files] = {}
        path, known = settings.home() / _DIGESTS, {}
        with suppress(OSError, ValueError):
            known = json.loads(path.read_bytes())
        fresh = {}
        for name, unsorted in sorted(groups.items()):
            files = dict(sorted(unsorted.items()))
            label = f"{name} {next(iter(files.values())).path}"
            stamp = hashlib.sha256(json.dumps(files).encode()).hexdigest()[:20]
            if (entry := known.get(label, [""]))[0] != stamp:
                entry = fresh[label] = [stamp, _digest(files)]
            self.parts.append(Part(name, entry[1], sum(file.size for file in files.values())))
            self._files[entry[1]] = files
        if fresh:
            with suppress(OSError):
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                write_text(path, json.dumps(known | fresh))

    def send(self, keys: Iterable[str], stream: IO[bytes]) -> None:
        """As build.py unpacks it. Raises Changed, and then the part at hand is not marked as whole."""
        with tarfile.open(fileobj=stream, mode="w|", format=tarfile.GNU_FORMAT, bufsize=1 << 16) as archive:
            for key in keys:
                if key not in self._files:
                    raise Changed(key)
                for place, file in self._files[key].items():
                    _add(archive, place, file)
                end = tarfile.TarInfo(key)
                end.type = tarfile.DIRTYPE
                archive.addfile(end)


def _add(archive: tarfile.TarFile, place: str, file: File) -> None:
    member = tarfile.TarInfo(place)
    member.size, member.mode, member.linkname = file.size, file.mode, file.link
    if file.link:
        member.type = tarfile.SYMTYPE
        archive.addfile(member)
        return
    try:
        with open(file.path, "rb") as content:
            archive.addfile(member, content)
    finally:  # a file that is gone or shorter raises an error of its own
        if not os.path.exists(file.path) or file_at(file.path) != file:
            raise Changed(file.path)


def _digest(files: Files) -> str:
    digest = hashlib.sha256()
    for place, file in files.items():
        digest.update(json.dumps([place, file.size, file.mode, file.link]).encode())
        if not file.link:
            with open(file.path, "rb") as content:
                while block := content.read(1 << 20):
                    digest.update(block)
    return digest.hexdigest()[:24]
