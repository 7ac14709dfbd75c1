"""Listing folders, and sending their entries through a stream. A place is a path from a tree's top.

Each entry is a line of JSON, followed for a file by its bytes. Unlike tar, this keeps times to the nanosecond, can go
on in the middle of a file, and has no way to spell a hard link, a device or an owner.
"""

from __future__ import annotations

import hashlib
import json
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from broker.remote.wire import LinkDown
from labq.files import is_folder, remove

FILE, FOLDER, LINK = "file", "folder", "link"

_BLOCK_BYTES = 1 << 18
_MAX_LINE_BYTES = 1 << 16
_WHOLE, _TORN, _END = b"+", b"-", b"\n"


class Entry(NamedTuple):
    kind: str
    size: int = 0
    mtime_ns: int = 0
    mode: int = 0
    target: str = ""  # of a link


Tree = dict[str, Entry]  # each folder before what it holds


def tree_from(plain: Mapping[str, Any]) -> Tree:
    return {place: Entry(*entry) for place, entry in plain.items()}


def entry_of(path: str | Path, *, follow: bool = False) -> Entry | None:
    """None for what is gone, and for a socket, a pipe or a device."""
    with suppress(FileNotFoundError, NotADirectoryError):
        info = os.stat(path, follow_symlinks=follow)
        if stat.S_ISLNK(info.st_mode):
            return Entry(LINK, target=os.readlink(path))
        if stat.S_ISDIR(info.st_mode):
            return Entry(FOLDER, mtime_ns=info.st_mtime_ns)
        if stat.S_ISREG(info.st_mode):
            return Entry(FILE, info.st_size, info.st_mtime_ns, harmless(info.st_mode))
    return None


def harmless(mode: int) -> int:
    """Its owner may read and write it, strangers may not write it, and it has no setuid bit or the like."""
    return mode & 0o775 | 0o600


def scan(top: str | Path, wanted: Callable[[str], bool] = lambda place: True, prefix: str = "") -> Tree:
    """Follows no link, and enters no folder that is not wanted."""
    tree: Tree = {}
    with suppress(FileNotFoundError, NotADirectoryError):
        for name in sorted(os.listdir(top)):
            if wanted(place := prefix + name) and (entry := entry_of(f"{top}/{name}")):
                tree[place] = entry
                tree.update(scan(f"{top}/{name}", wanted, f"{place}/") if entry.kind == FOLDER else ())
    return tree


def is_plain(place: str) -> bool:
    return isinstance(place, str) and "\0" not in place and not {"", ".", ".."}.intersection(place.split("/"))


def is_within(path: str, top: str) -> bool:
    return f"{path}/".startswith(f"{top.rstrip('/')}/")


def stays_inside(place: str, target: str) -> bool:
    """Whether a link leads nowhere but into its topmost folder, given that the other links there do the same."""
    is_direct = target == os.path.normpath(target) and not os.path.isabs(target)  # `a/..` depends on what `a` is
    return is_direct and target.split("/").count("..") < place.count("/")


def reach(top: Path, place: str) -> Path:
    """The path of a place, after making real folders of all between. `top` must exist."""
    if not is_plain(place):
        raise ValueError(f"{place!r} is no place inside a folder")
    *folders, name = place.split("/")
    for folder in folders:
        _make_folder(top := top / folder)
    return top / name


def _make_folder(path: Path) -> None:
    if not is_folder(path):
        with suppress(FileNotFoundError, IsADirectoryError):  # another thread may be making it too
            path.unlink()
        path.mkdir(exist_ok=True)


def discard(top: Path, place: str) -> None:
    """Remove a place, unless the way there leads through a link."""
    if is_plain(place) and all(is_folder(top / folder) for folder in Path(place).parents[:-1]):
        remove(top / place)


class Staging:
    """Where files wait until they are whole. What a cut transfer has left here need not be sent again."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def held(self) -> dict[str, int]:
        return {name: entry.size for name, entry in scan(self.folder).items()}

    def path(self, place: str, entry: Entry) -> Path:
        return self.folder / staged_name(place, entry)

    def install(self, top: Path, tree: Tree) -> None:
        """Put what has arrived in its place."""
        for place, entry in tree.items():
            path = reach(top, place)
            if entry.kind == FOLDER:
                _make_folder(path)
                continue
            if entry.kind == LINK or is_folder(path):
                remove(path)
            if entry.kind == LINK:
                path.symlink_to(entry.target)
            else:
                os.replace(self.path(place, entry), path)
        for place, entry in tree.items():  # the newest checkpoint may be a folder
            if entry.kind == FOLDER and entry.mtime_ns and is_folder(top / place):
                os.utime(top / place, ns=(entry.mtime_ns, entry.mtime_ns), follow_symlinks=False)


def staged_name(place: str, entry: Entry) -> str:
    return hashlib.blake2b(ascii((place, entry.size, entry.mtime_ns)).encode(), digest_size=16).hexdigest()


def send(
    stream: IO[bytes],
    place: str,
    entry: Entry,
    path: str | Path,
    held: Mapping[str, int],
    *,
    append_at: int | None = None,
    go_on: Callable[[], bool] = lambda: True,
) -> bool:
    """False if the file is not as listed any more. Then the receiver passes over it."""
    if entry.kind != FILE:
        stream.write(json.dumps([place, entry, 0, False]).encode() + b"\n")
        return True
    offset = min(entry.size, held.get(staged_name(place, entry), 0) if append_at is None else append_at)
    try:
        file = open(path, "rb", buffering=0)  # noqa: SIM115
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return False
    with file:
        stream.write(json.dumps([place, entry, offset, append_at is not None]).encode() + b"\n")
        file.seek(offset)
        rest = entry.size - offset
        while rest and go_on() and (block := file.read(min(rest, _BLOCK_BYTES))):
            stream.write(len(block).to_bytes(4, "big"))
            stream.write(block)
            rest -= len(block)
        info = os.fstat(file.fileno())
    # One that has grown is taken to be a log, whose beginning is as good as it was.
    is_whole = not rest and (append_at is not None or info.st_mtime_ns == entry.mtime_ns or info.st_size > entry.size)
    stream.write(bytes(4) + (_WHOLE if is_whole else _TORN))
    return is_whole


def send_all(stream: IO[bytes], items: Iterable[tuple[str, Entry, str | Path]], held: Mapping[str, int]) -> None:
    for place, entry, path in items:
        send(stream, place, entry, path, held)
    end(stream)


def end(stream: IO[bytes]) -> None:
    stream.write(_END)


def receive(
    stream: IO[bytes],
    staging: Staging,
    *,
    admits: Callable[[str, Entry], bool] = lambda place, entry: True,
    appendable: Callable[[str], Path | None] = lambda place: None,
    count: Callable[[int], object] = lambda size: None,
) -> Iterator[tuple[str, Entry]]:
    """Yield what has come whole and is ready to be installed. What is to be appended is written in place instead."""
    while (line := stream.readline(_MAX_LINE_BYTES)) != _END:
        if not line.endswith(b"\n"):
            raise LinkDown("the stream was cut")
        place, plain, offset, is_appended = json.loads(line)
        entry = Entry(*plain)
        is_admitted = is_plain(place) and entry.kind in (FILE, FOLDER, LINK) and admits(place, entry)
        if entry.kind == FILE:
            path = None
            if is_admitted and is_appended:
                path = appendable(place)
            elif is_admitted:
                staging.folder.mkdir(exist_ok=True)
                path = staging.path(place, entry)
            is_admitted = _write(stream, path, entry, offset, count) and not is_appended
        if is_admitted:
            yield place, entry


def _write(stream: IO[bytes], path: Path | None, entry: Entry, offset: int, count: Callable[[int], object]) -> bool:
    def opener(name: str, _: int) -> int:
        return os.open(name, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)

    if path and offset > (entry_of(path) or Entry(FILE)).size:
        path = None
    with open(path, "wb", opener=opener) if path else nullcontext() as file:
        if file:
            file.seek(offset)
        count(offset)
        while size := int.from_bytes(stream.read(4), "big"):
            if size > _BLOCK_BYTES:
                raise LinkDown("the stream is damaged")
            block = stream.read(size)
            if file:
                file.write(block)
            count(size)
        if stream.read(1) != _WHOLE or not file or file.tell() != entry.size:
            return False
        file.flush()
        os.fchmod(file.fileno(), harmless(entry.mode))
        os.utime(file.fileno(), ns=(entry.mtime_ns, entry.mtime_ns))
    return True
