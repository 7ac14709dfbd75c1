"""As much of a repository as lets git on a host name the submitted commit, and say what differed from it."""

from __future__ import annotations

import hashlib
import os
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from labq.files import write_text

MOST_COMMITS = 10_000  # `git describe` finds a tag among these


def stand_ins(private: Path, store: Path) -> dict[str, Path]:
    """Files to put in a frozen source's own .git in place of its link to the user's, by place there.

    They hold commits, the last one's folders, and the committed form of the files that had changed. No other content
    travels, and none of the user's settings, whose addresses may hold a token.
    """
    folder = store / hashlib.sha256(os.fsencode(f"{private}{private.stat().st_ino}")).hexdigest()[:12]
    if not folder.exists():
        store.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=store) as scratch:
            (fresh := Path(scratch, "git")).mkdir()
            write_text(fresh / "packed-refs", "")
            with suppress(subprocess.CalledProcessError, FileNotFoundError):  # there is no commit yet, or no git
                _fill(private, fresh)
            with suppress(OSError):  # another process was first
                fresh.rename(folder)
    return {str(path.relative_to(folder)): path for path in sorted(folder.rglob("*")) if path.is_file()}


def _fill(private: Path, folder: Path) -> None:
    def git(*arguments: str, given: str = "") -> list[list[str]]:
        argv = ["git", "--no-optional-locks", f"--git-dir={private}", *arguments]
        done = subprocess.run(argv, input=given.encode(), capture_output=True, check=True, cwd=private.parent)
        return [line.split() for line in done.stdout.decode(errors="replace").splitlines()]

    parents = {commit: above for commit, *above in git("rev-list", "--parents", f"-{MOST_COMMITS}", "HEAD")}
    refs = git("for-each-ref", "--format=%(objectname) %(refname) %(*objectname)", "refs/heads", "refs/tags")
    refs = [ref for ref in refs if ref[0] in parents or ref[-1] in parents]
    trees = [line[2] for line in git("ls-tree", "-r", "-d", "--full-tree", "HEAD") if line[1] == "tree"]
    changed = [line[2] for line in git("diff", "--raw", "--no-abbrev", "HEAD") if line[0][1:3] in ("10", "12")]
    objects = [*parents, *(ref[0] for ref in refs), *git("rev-parse", "HEAD^{tree}")[0], *trees, *changed]
    (packs := folder / "objects" / "pack").mkdir(parents=True)
    git("pack-objects", "--quiet", "--threads=1", str(packs / "pack"), given="\n".join(objects) + "\n")
    write_text(folder / "packed-refs", "".join(f"{ref[0]} {ref[1]}\n" for ref in refs))
    if ends := [commit for commit, above in parents.items() if not parents.keys() >= set(above)]:
        write_text(folder / "shallow", "\n".join(ends) + "\n")
