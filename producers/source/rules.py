"""What a file or folder of a project is: source, data, an environment, a secret, or ignored.

See docs/explanation/source.md.
"""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from labq.model.secret_files import CONFIG, SCANNED_BYTES

BIG_BYTES = 10 * 1024**2
MANY_FILES = 1_000
PROBE_PER_FOLDER = 5_000
PROBE_IN_ALL = 20_000
GIT_RULES = (".gitignore", ".gitattributes")  # git does not read these through a link

_SOURCE = (
    *(".py", ".pyx", ".sh", ".bash", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp"),
    *(".f90", ".go", ".java", ".jl", ".lua", ".m", ".pl", ".r", ".rs"),
)


def is_source(name: str) -> bool:
    return name.lower().endswith(_SOURCE)


def text_of(path: str, size: int) -> bytes:
    """The content of a script or config of ordinary size, and nothing for any other file."""
    if size <= SCANNED_BYTES and path.lower().endswith(_SOURCE + CONFIG):
        with suppress(OSError), open(path, "rb") as file:
            return file.read().replace(b"\0", b"")  # which makes UTF-16 searchable too
    return b""


def is_data_folder(path: str) -> bool:
    """Whether a folder is large and has no source file, as far as a look at a bounded number of names can tell."""
    if os.path.exists(os.path.join(path, "__init__.py")):
        return False
    files = size = seen = 0
    for entry in islice(_breadth_first(path), PROBE_IN_ALL):
        seen += 1
        if entry.is_dir(follow_symlinks=False):
            continue
        if is_source(entry.name):
            return False
        files += 1
        if files <= MANY_FILES and size <= BIG_BYTES:
            with suppress(OSError):
                size += entry.stat(follow_symlinks=False).st_size
    return files > MANY_FILES or size > BIG_BYTES or seen - files > MANY_FILES


def _breadth_first(path: str) -> Iterator[os.DirEntry[str]]:
    folders = deque([path])
    while folders:
        with suppress(OSError), os.scandir(folders.popleft()) as entries:
            for entry in islice(entries, PROBE_PER_FOLDER):
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
                yield entry


class Patterns:
    """A list of patterns as in .gitignore. Raises ValueError for a malformed one."""

    def __init__(self, lines: Sequence[str]) -> None:
        from pathspec import GitIgnoreSpec  # slow to import, and many projects have no pattern

        try:
            self._files = GitIgnoreSpec.from_lines(lines)
            # Asked about `out/`, pathspec differs from git on `out/**` and `!*/`. Without the slashes it agrees.
            self._folders = GitIgnoreSpec.from_lines([re.sub(r"(?<=[^!])/\s*$", "", line) for line in lines])
        except re.error as error:
            raise ValueError(error.msg) from None

    def verdict(self, path: str, *, is_dir: bool) -> bool | None:
        """True if a relative path is ignored, False if a `!` pattern takes it back, None if no pattern speaks of it."""
        return (self._folders if is_dir else self._files).check_file(path).include


@dataclass(frozen=True)
class GitIgnore:
    """The .gitignore files that bear on one folder, innermost first, each with the folder that it lies in."""

    files: tuple[tuple[str, Patterns], ...] = ()

    @classmethod
    def above(cls, source: Path) -> GitIgnore:
        """The rules that `source` inherits from the repository around it."""
        chain = [source, *source.parents]
        top = next((depth for depth, folder in enumerate(chain) if os.path.exists(folder / ".git")), 0)
        rules = cls()
        for depth in range(top, 0, -1):
            rules = rules.entering(str(chain[depth]))
            if rules.matches(str(chain[depth - 1]), is_dir=True):
                return cls()  # the project is none of that repository's business, as in a home kept in git
        return rules

    def entering(self, folder: str) -> GitIgnore:
        path = os.path.join(folder, ".gitignore")
        if not (os.path.isfile(path) and os.access(path, os.R_OK)):
            return self
        lines = Path(path).read_text("utf-8-sig", "surrogateescape").splitlines()
        try:
            patterns = Patterns(lines)
        except ValueError:
            patterns = Patterns([line for line in lines if _is_pattern(line)])  # git passes over a malformed line
        return GitIgnore(((os.path.join(folder, ""), patterns), *self.files))

    def matches(self, path: str, *, is_dir: bool) -> bool:
        for folder, patterns in self.files:
            verdict = patterns.verdict(path.removeprefix(folder), is_dir=is_dir)
            if verdict is not None:
                return verdict
        return False


def _is_pattern(line: str) -> bool:
    try:
        Patterns([line])
    except ValueError:
        return False
    return True
