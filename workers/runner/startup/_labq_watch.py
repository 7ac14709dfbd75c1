"""Notes which heavy libraries a job imports, and in what surroundings, so that a parent can import them for the next.

It only looks on. The note is a marshalled `Note`, written at exit and read by workers/warm/profiles.py. A first job
also keeps a draft of it, which changes for as long as it imports. Private.
"""

from __future__ import annotations

import atexit
import marshal
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypedDict

    class Library(TypedDict):
        name: str
        env: dict[str, str | None]  # what the job had set or unset by the time it imported this
        seconds: float

    class Note(TypedDict):
        libraries: list[Library]
        folders: list[str]  # that the job put on `sys.path`


# joblib and threadpoolctl come with sklearn and set variables, which a script that imports them first must get too.
PACKAGES = ("joblib", "numpy", "pandas", "scipy", "sklearn", "threadpoolctl", "torch", "transformers")
PARTS = ("torch._dynamo", "torch.utils.tensorboard", "numpy.random")  # which their package does not import
SPLIT = ("scipy", "sklearn")  # whose subpackages are all such parts
LAZY = ("transformers",)  # whose every module is one
DRAFT_S = 0.25


def allowed() -> set[str]:
    return {*PACKAGES, *PARTS, *os.environ.get("LABQ_PRELOAD", "").replace(",", " ").split()}


def lazy_package_of(name: str) -> str | None:
    package, dot, _ = name.partition(".")
    return package if dot and package in LAZY else None


def is_installed(path: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))


def changes(old: dict[str, str], new: dict[str, str]) -> dict[str, str | None]:
    return {name: new.get(name) for name in {*old, *new} if old.get(name) != new.get(name)}


def apply(changed: dict[str, str | None], env: dict[str, str] | os._Environ[str]) -> None:
    for name, value in changed.items():
        if value is None:
            env.pop(name, None)
        else:
            env[name] = value


class Watch:
    def __init__(self, note: str, draft: str | None = None) -> None:
        self.note, self.draft, self.pid = note, draft, os.getpid()
        self._draft_at = 0.0
        self.allowed = allowed()
        self.env = dict(os.environ)  # as it would be if only libraries changed it
        self.known_path = set(sys.path)
        self.folders: dict[str, None] = {}
        self.libraries: dict[str, Library] = {}
        self._current = ""
        self._seen_env, self._seen_at = self.env, 0.0
        self._seen_raw: dict[bytes, bytes] = {}
        sys.meta_path.insert(0, self)
        atexit.register(self._finish)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if getattr(getattr(sys.modules.get(self._current), "__spec__", None), "_initializing", False):
            self._follow()
            if name in self.allowed and lazy_package_of(self._current):  # for a parent that must refuse that module
                self.libraries.setdefault(name, {**self.libraries[self._current], "name": name, "seconds": 0.0})
            return
        package, _, part = name.partition(".")
        if name in self.allowed or lazy_package_of(name) or (package in SPLIT and part.isalpha()):
            self._note_folders()
            self._current, self._seen_env, self._seen_at = name, dict(os.environ), time.monotonic()
            self.libraries.pop(name, None)  # it was only looked for, then
            self.libraries[name] = {"name": name, "env": changes(self.env, self._seen_env), "seconds": 0.0}
            self._draft()

    def _follow(self) -> None:
        """Nothing announces the end of an import, so the last import within it stands for that."""
        now = time.monotonic()
        self.libraries[self._current]["seconds"] += now - self._seen_at
        self._seen_at = now
        self.known_path.update(entry for entry in sys.path if isinstance(entry, str))
        raw = getattr(os.environ, "_data", {})  # comparing this is a hundred times as fast
        if raw != self._seen_raw:
            env = dict(os.environ)
            apply(changes(self._seen_env, env), self.env)
            self._seen_env, self._seen_raw = env, dict(raw)
        if now >= self._draft_at:
            self._draft()

    def _draft(self) -> None:
        if self.draft:
            self._draft_at = time.monotonic() + DRAFT_S
            self._write(self.draft, self._current)

    def _note_folders(self) -> None:
        for entry in sys.path:
            if isinstance(entry, str) and entry not in self.known_path and not is_installed(entry):
                self.folders[entry] = None

    def _finish(self) -> None:
        self._note_folders()
        self._write(self.note)

    def _write(self, path: str, under_way: str = "") -> None:
        libraries = [each for name, each in [*self.libraries.items()] if name in sys.modules or name == under_way]
        if os.getpid() == self.pid and (libraries or self.folders):
            try:
                with open(path, "wb") as file:
                    file.write(marshal.dumps({"libraries": libraries, "folders": list(self.folders)}, 2))
            except (OSError, ValueError):
                return
