"""Where a run came from: the project's commit, and the versions of the job's interpreter and packages."""

from __future__ import annotations

import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from producers.probing import output_of
from results.rundir import Commit, Interpreter, RunInfo

PATIENCE_S = 3.0

# Start-up hooks may print, so the answer is fenced. `sys` is the one module that no file of the user's can shadow.
_ASK_PYTHON = r"import sys; sys.stdout.write('\0'.join(['', sys.version.split()[0]] + sys.path + ['']))"


def with_provenance(info: RunInfo, python: str) -> RunInfo:
    """With its `git`, `python` and `packages` as they are now. What cannot be found out is None, or empty."""
    source = Path(info.source)
    with ThreadPoolExecutor() as pool:
        head = pool.submit(git, source, "rev-parse", "HEAD", "--symbolic-full-name", "HEAD")
        changes = pool.submit(git, source, "status", "--porcelain", "--untracked-files=no")
        answer = output_of([python, "-c", _ASK_PYTHON], source, dict(os.environ), PATIENCE_S) or ""
    version, *path = answer.split("\0")[1:-1] or [""]
    return replace(
        info,
        git=_commit(head.result(), changes.result()),
        python=Interpreter(python, version or None),
        packages=_packages([folder for folder in path if folder]),
    )


def git(folder: Path, *arguments: str, patience_s: float | None = None, given: str = "") -> str | None:
    """What git prints in `folder`; None if there is no git or no repository, or it takes too long."""
    # Inside a git hook these name the hook's repository, whichever folder is asked about.
    env = {key: value for key, value in os.environ.items() if key not in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")}
    return output_of(["git", "--no-optional-locks", *arguments], folder, env, patience_s or PATIENCE_S, given)


def _commit(head: str | None, changes: str | None) -> Commit | None:
    if head is None:
        return None
    commit, _, ref = head.strip().partition("\n")
    branch = ref.removeprefix("refs/heads/") if ref.startswith("refs/heads/") else None
    return Commit(commit, branch, None if changes is None else bool(changes))


def _packages(path: list[str]) -> dict[str, str]:
    """Versions from the names of metadata folders, which spares a file read for each package."""
    found: dict[str, str] = {}
    for folder in path:
        with suppress(OSError):
            for entry in sorted(os.listdir(folder)):
                stem, suffix = os.path.splitext(entry)
                if suffix in (".dist-info", ".egg-info"):
                    name, _, rest = stem.partition("-")
                    if version := rest.partition("-")[0] or _declared_version(Path(folder, entry)):
                        found.setdefault(re.sub(r"[_.]+", "-", name).lower(), version)  # the first is the one imported
    return dict(sorted(found.items()))


def _declared_version(egg_info: Path) -> str | None:
    with suppress(OSError):
        if match := re.search(r"^Version: *(\S+)", (egg_info / "PKG-INFO").read_text("utf-8", "replace"), re.MULTILINE):
            return match[1]
    return None
