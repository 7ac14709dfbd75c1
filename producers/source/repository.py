"""A private git repository for the frozen source. It shows the state at submit, and cannot alter the user's.

It has its own HEAD, refs and index, and reads the user's objects and settings through one link, `original`.
"""

from __future__ import annotations

import os
import re
import secrets
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from labq.files import widened
from labq.model.paths import ORIGINAL_REPOSITORY, RunPaths
from labq.model.secret_files import is_secret
from producers.source import rules
from producers.source.entries import Copy, Entry, Folder, Link, create, folders_of, link_text
from producers.source.provenance import git

PATIENCE_S = 60.0

# A copy keeps its size and time, so with `checkStat` the user's index holds for it, and no file is read again.
_CONFIG = """\
[include]
	path = {original}/config
[core]
	repositoryFormatVersion = 1
	bare = false
	worktree = {worktree}
	hooksPath = {hooks}
	checkStat = minimal
	trustCtime = false
	fsmonitor = false
	untrackedCache = false
	sparseCheckout = false
[extensions]
	objectFormat = {format}
[gc]
	auto = 0
[maintenance]
	auto = false
"""
_PRE_PUSH = """\
#!/bin/sh
echo "labq: jobs do not push, since they work in a frozen copy. Set 'snapshot: false' if they must." >&2
exit 1
"""


@dataclass(frozen=True)
class Repository:
    """The user's, as it is at submit. Places are relative to `top`."""

    top: Path
    own: Path  # a worktree's part of .git, which holds its index
    common: Path
    format: str
    head: str
    refs: str
    tracked: list[str]
    changed: set[str]  # in the working tree, against the index
    untracked: set[str]

    @classmethod
    def around(cls, folder: Path) -> Repository | None:
        """None if git finds none, or cannot read it."""

        def ask(*arguments: str) -> str | None:
            return git(folder, *arguments, patience_s=PATIENCE_S)

        if not any(os.path.exists(each / ".git") for each in (folder, *folder.parents)):
            return None
        questions = [
            ("rev-parse", "--show-toplevel", "--git-dir", "--git-common-dir", "--show-object-format"),
            ("symbolic-ref", "--quiet", "HEAD"),
            ("for-each-ref", "--format=%(objectname) %(refname)"),
            ("ls-files", "-z", "--full-name", "--", ":/"),
            ("status", "--porcelain", "-z", "--no-renames", "--untracked-files=normal"),
        ]
        with ThreadPoolExecutor() as pool:
            where, branch, refs, files, status = pool.map(lambda question: ask(*question), questions)
        if where is None or refs is None or files is None or status is None or where.count("\n") != 4:
            return None
        *paths, format = where.split("\n")[:-1]
        top, own, common = (Path(os.path.realpath(folder / path)) for path in paths)
        head = f"ref: {branch}" if branch else ask("rev-parse", "HEAD") or ""
        lines = status.split("\0")[:-1]
        changed = {line[3:] for line in lines if line[1] not in " ?"}
        untracked = {line[3:].rstrip("/") for line in lines if line[1] == "?"}
        format = "sha256" if format == "sha256" else "sha1"  # an old git repeats the question
        return cls(top, own, common, format, head, refs, files.split("\0")[:-1], changed, untracked)

    def imitate_in(self, dest: Path, entries: dict[str, Entry]) -> None:
        """Give a repository to `dest`, the frozen copy of `top`."""
        # Git can compare only a copy. Anything else is declared unchanged, if it was, and otherwise differs.
        hidden = [
            place
            for place in self.tracked
            if place not in self.changed
            and not (isinstance(entry := entries.get(place), Copy) and entry.original == f"{self.top}/{place}")
        ]
        links = [place for place, entry in entries.items() if isinstance(entry, Link) and entry.is_folder]
        extras = [p for p, entry in entries.items() if isinstance(entry, Copy) and entry.original != f"{self.top}/{p}"]
        self._write(dest / ".git", "..", ".git/hooks", hidden, [*links, *extras])

    def imitate_around(self, dest: Path, source: Path, entries: dict[str, Entry]) -> None:
        """Give a repository to `dest`, the frozen copy of a folder below `top`.

        Git needs the whole tree under its true names, so it gets a stand-in: what had changed is copied, and links
        lead to the rest. Those serve a script that finds its files from `git rev-parse --show-toplevel`.
        """
        run, prefix = RunPaths(dest.parent), f"{source.relative_to(self.top)}/"
        private = run.private / f"git-{secrets.token_hex(3)}"
        tree: dict[str, Entry] = {}
        for folder in ["", *sorted(real := folders_of([prefix, *self.changed, *self.untracked]))]:
            with suppress(OSError):
                for name in os.listdir(self.top / folder):
                    place = os.path.join(folder, name)
                    path, inner = self.top / place, place.removeprefix(prefix) if place.startswith(prefix) else None
                    is_read = place in self.changed or name in rules.GIT_RULES
                    if place in real:
                        tree[place] = Folder()
                    elif is_read and (not inner or isinstance(entries.get(inner), Copy)) and _may_copy(path):
                        tree[place] = Copy(str(path), 0)
                    elif name != ".git" and not run.path.is_relative_to(path):  # which would close a loop
                        tree[place] = Link(str(run.src / inner if inner in entries else path), "")
        create(tree, private / "tree", self.top)
        hidden = [place for place in self.tracked if place not in self.changed]
        self._write(private, "tree", "../hooks", hidden, [p for p, entry in tree.items() if isinstance(entry, Link)])
        (dest / ".git").symlink_to(os.path.relpath(private, dest))

    def _write(self, private: Path, worktree: str, hooks: str, hidden: list[str], strangers: list[str]) -> None:
        """`strangers` may look untracked only in the copy: a link does not match `data/` in a .gitignore."""
        above_untracked = folders_of(self.untracked)
        strangers = [
            p for p in strangers if p not in above_untracked and self.untracked.isdisjoint({p, *folders_of([p])})
        ]
        excluded = "".join("\n/" + re.sub(r"([\\*?\[ ])", r"\\\1", place).replace("\n", "?") for place in strangers)
        for folder in ("objects/info", "refs/heads", "refs/tags", "info", "hooks"):
            (private / folder).mkdir(parents=True)
        original = private / ORIGINAL_REPOSITORY
        original.symlink_to(link_text(original, str(self.common), self.top))
        for name in ("shallow", "info/exclude", "info/attributes"):
            with suppress(FileNotFoundError):
                shutil.copyfile(self.common / name, private / name)
        for index in (*self.own.glob("index"), *self.own.glob("sharedindex.*")):
            shutil.copy2(index, private)  # with its time, by which git knows which entries to doubt
            (private / index.name).chmod(widened(stat.S_IMODE(index.stat().st_mode)))
        texts = {
            "HEAD": self.head,
            "packed-refs": self.refs,
            "config": _CONFIG.format(original=original.name, worktree=worktree, hooks=hooks, format=self.format),
            "objects/info/alternates": f"../{original.name}/objects\n",
            "info/exclude": f"{excluded}\n",
            "hooks/pre-push": _PRE_PUSH,
        }
        for name, text in texts.items():
            with open(private / name, "ab") as file:
                file.write(os.fsencode(text))
        (private / "hooks/pre-push").chmod(0o755)
        if hidden:
            marking = (f"--git-dir={private}", "update-index", "--skip-worktree", "-z", "--stdin")
            git(private / worktree, *marking, patience_s=PATIENCE_S, given="\0".join(hidden))


def _may_copy(path: Path) -> bool:
    info = path.lstat()
    is_small = stat.S_ISREG(info.st_mode) and info.st_size <= rules.BIG_BYTES and os.access(path, os.R_OK)
    return is_small and not is_secret(path.name, rules.text_of(str(path), info.st_size))


def give_repositories(dest: Path, source: Path, entries: dict[str, Entry]) -> None:
    """For the project, and for each submodule or other repository in it. One that git cannot read stays a link."""
    for place, entry in entries.items():
        if isinstance(entry, Link) and os.path.basename(place) == ".git" and not place.startswith("../"):
            folder = source if place == ".git" else Path(entry.target).parent
            if (repository := Repository.around(folder)) and repository.top == folder:
                prefix = place.removesuffix(".git")
                (dest / place).unlink()
                inner = {p.removeprefix(prefix): each for p, each in entries.items() if p.startswith(prefix)}
                repository.imitate_in(dest / prefix, inner)
    if ".git" not in entries and (repository := Repository.around(source)) and repository.top in source.parents:
        repository.imitate_around(dest, source, entries)
