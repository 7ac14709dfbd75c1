"""What earlier jobs showed about a script, and the private files that remember it from run to run."""

from __future__ import annotations

import hashlib
import json
import marshal
import os
import secrets
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from broker import settings
from labq.files import write_text

if TYPE_CHECKING:
    from workers.runner.startup._labq_watch import Library, Note

VERSION = 1
SHORT_S = 5.0  # a job of up to this length always gains
WORTHWHILE = 0.05  # the share of a longer one that its imports must take
_MAX_FOLDERS = 32
_MAX_FILES = 500


@dataclass(frozen=True)
class ImportProfile:
    libraries: list[Library] = field(default_factory=list)  # in the order of their imports
    varying: list[str] = field(default_factory=list)  # variables that jobs set to different values
    folders: list[str] = field(default_factory=list)  # that jobs put on `sys.path`
    seconds: float = 0.0  # that the latest job took
    veto: str | None = None  # why it must start cold

    @property
    def import_s(self) -> float:
        return sum(library["seconds"] for library in self.libraries)

    @property
    def is_worthwhile(self) -> bool:
        return self.seconds <= max(SHORT_S, self.import_s / WORTHWHILE)

    def decides_like(self, other: ImportProfile) -> bool:
        """Whether jobs start alike under both. Their `seconds` always differ a little."""
        return self.is_worthwhile == other.is_worthwhile and replace(other, seconds=self.seconds) == self

    def extended(self, note: Note, cwd: Path, own: str) -> ImportProfile:
        """With what one more job showed. `own` is that job's directory: nothing that names it holds for another."""
        libraries, varying = {library["name"]: library for library in self.libraries}, set(self.varying)
        for seen in note["libraries"]:
            varying.update(name for name, value in seen["env"].items() if value and own in value)
            env = libraries.setdefault(seen["name"], seen)["env"]
            varying.update(name for name, _ in env.items() ^ seen["env"].items())
        inside = os.path.join(os.path.realpath(cwd), "")  # another run has another copy of the project
        folders = [os.path.join(os.path.realpath(cwd / each), "") for each in note["folders"] if own not in each]
        folders = [*self.folders, *(folder.removeprefix(inside) or "." for folder in folders)]
        return replace(
            self,
            libraries=list(libraries.values()),
            varying=sorted(varying),
            folders=list(dict.fromkeys(folders))[:_MAX_FOLDERS],
        )


def read_note(path: Path) -> Note | None:
    try:
        note: Note = marshal.loads(path.read_bytes())
    except (OSError, ValueError, EOFError):
        return None
    return note


def take_note(path: Path) -> Note | None:
    """Read and remove what a job wrote down as it left."""
    note = read_note(path)
    with suppress(OSError):
        path.unlink()
    return note


class ProfileCache:
    """One script's file. Losing it costs one cold job, so no error is raised."""

    def __init__(self, *identity: object) -> None:
        name = f"{hashlib.sha256(ascii(identity).encode()).hexdigest()[:32]}.json"
        self._path = settings.host_home() / "warm" / name

    def recall(self) -> ImportProfile | None:
        with suppress(OSError, ValueError, LookupError, TypeError):
            stored = json.loads(self._path.read_bytes())
            if stored["version"] == VERSION:
                profile = ImportProfile(**stored["lesson"])
                if profile.seconds + profile.import_s >= 0:  # or raises, if they are damaged
                    return profile
        return None

    def keep(self, profile: ImportProfile) -> None:
        with suppress(OSError):
            self._make_folder()
            write_text(self._path, json.dumps({"version": VERSION, "private": True, "lesson": asdict(profile)}))
            if len(files := list(self._path.parent.iterdir())) > _MAX_FILES:
                min(files, key=os.path.getmtime).unlink()

    def new_draft(self) -> Path:
        """Where a job may keep a draft of its note."""
        with suppress(OSError):
            self._make_folder()
        return self._path.with_suffix(f".{secrets.token_hex(4)}.draft")

    def _make_folder(self) -> None:
        self._path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._path.parent.mkdir(mode=0o700, exist_ok=True)  # a script may put a token in its environment

    def forget(self) -> None:
        with suppress(OSError):
            self._path.unlink()
