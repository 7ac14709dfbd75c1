"""What a frozen source is made of, and making it. Entries are listed by place, each after its folder."""

from __future__ import annotations

import hashlib
import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from labq.files import widened
from labq.model.code import ALIAS
from results.code.listing import file_content

# The reasons for a link that later steps go by.
GITIGNORE, IGNORE_OPTION, DATA, BIG_FILE = ".gitignore", "snapshot.ignore", "data folder", "big file"


@dataclass(frozen=True)
class Copy:
    original: str
    size: int
    is_digested: bool = True  # an old log or checkpoint is not, since it says nothing about the code


@dataclass(frozen=True)
class Folder:
    mode: int = 0o777

    @classmethod
    def like(cls, info: os.stat_result) -> Folder:
        for_group = stat.S_IWGRP if info.st_mode & stat.S_IRGRP else 0  # unless the umask takes it away
        return cls(info.st_mode & 0o777 | 0o700 | for_group)


@dataclass(frozen=True)
class Link:
    """Leads out of the frozen copy, so jobs see later changes."""

    target: str
    reason: str
    is_folder: bool = False


@dataclass(frozen=True)
class Alias:
    """A symbolic link from one place in the project to another. It stays within the frozen copy."""

    place: str
    is_digested: bool = True


Entry = Copy | Folder | Link | Alias


def create(entries: dict[str, Entry], dest: Path, project: Path) -> dict[str, str]:
    """Make `dest` with its entries, and return a digest of the content of each that is code, by place."""
    files = {}
    way_to = cache(lambda folder, target: link_text(Path(folder, "link"), target, project))
    dest.mkdir(parents=True)
    for place, entry in entries.items():
        path = f"{dest}/{place}"
        match entry:
            case Folder(mode):
                os.mkdir(path, widened(mode))
            case Link(target):
                folder, name = os.path.split(target)
                with suppress(FileExistsError):  # beside src/, from an earlier snapshot of this run
                    os.symlink(os.path.join(way_to(os.path.dirname(path), folder), name), path)
            case Alias(target, is_digested):
                os.symlink(os.path.relpath(dest / target, os.path.dirname(path)), path)
                if is_digested:
                    files[place] = ALIAS + target
            case Copy(original, _, is_digested):
                if (content := _copy(original, path, is_digested)) and is_digested:
                    files[place] = content
    return files


def link_text(link: Path, target: str, project: Path) -> str:
    """Relative if both ends lie in the project, so that the link holds when the project is moved or copied."""
    folder = Path(os.path.realpath(link.parent))
    is_inside = folder.is_relative_to(project) and Path(target).is_relative_to(project)
    return os.path.relpath(target, folder) if is_inside else target


def folders_of(places: Iterable[str]) -> set[str]:
    """Every folder that lies above one of the places."""
    folders: set[str] = set()
    for place in places:
        while (place := place.rpartition("/")[0]) and place not in folders:
            folders.add(place)
    return folders


def is_within(place: str, others: Iterable[str]) -> bool:
    """Whether a place is one of the others, or lies below one."""
    return any(f"{place}/".startswith(f"{other.rstrip('/')}/") for other in others)


def _copy(original: str, path: str, is_digested: bool) -> str | None:
    """Copy a file with its permissions and time. Returns what the digest is to say of it; None if it has gone."""
    content = hashlib.sha256()
    try:
        info = os.stat(original)
        with open(original, "rb") as reader, open(path, "xb") as writer:
            os.fchmod(writer.fileno(), widened(info.st_mode & 0o777))  # before any content, which may be private
            while block := reader.read(1 << 20):
                if is_digested:
                    content.update(block)
                writer.write(block)
    except FileNotFoundError:
        if os.path.lexists(original):
            raise
        return None
    os.utime(path, ns=(info.st_atime_ns, info.st_mtime_ns))  # or make and ninja would build everything again
    return file_content(info.st_mode, content.hexdigest())
