"""The frozen source: `survey` decides what a run's src/ is to hold, and `freeze` makes it.

See docs/explanation/source.md.
"""

from __future__ import annotations

import os
import re
import stat
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import filterfalse, islice
from pathlib import Path, PurePosixPath

from labq.errors import BadInput, MachineFault
from labq.model.code import ALIAS, Listing, store_listing
from labq.model.folders import kind_of_folder
from labq.model.secret_files import is_secret
from producers.config.schema import Grid
from producers.source import data, rules
from producers.source.entries import (
    BIG_FILE,
    DATA,
    GITIGNORE,
    IGNORE_OPTION,
    Alias,
    Copy,
    Entry,
    Folder,
    Link,
    create,
    folders_of,
)
from producers.source.habits import Habits, imported_names, joined_names
from producers.source.provenance import git
from producers.source.repository import give_repositories
from producers.source.rules import GitIgnore
from producers.submission import SnapshotOptions
from results.code.listing import content_of, list_source, source_digest
from results.rundir import RunDir

MAX_ENTRIES = 50_000
MAX_BYTES = 2 * 1024**3

_BESIDE_RUNS = re.compile(r"\.labq\.lock|[0-9]+-.*-error\.txt")


@dataclass(frozen=True)
class Snapshot:
    source: Path
    entries: dict[str, Entry]  # by place in src/, each after its folder; `../NAME` lies beside src/
    habits: Habits
    unfolded: list[str]  # folders of data or ignored files, made real
    too_large: list[str]  # for that, so that each is one link
    config: Path | None = None  # the one that is submitted

    @property
    def links(self) -> list[tuple[str, str]]:
        """What is not frozen, and why. An unfolded folder stands for the links in it."""
        tops = set(self.unfolded)
        links: dict[str, str] = {}
        for place, entry in self.entries.items():
            if isinstance(entry, Link):
                top = next(iter(folders_of([place]) & tops), None)
                links.setdefault(f"{top}/**" if top else place, entry.reason)
        return list(links.items())

    @property
    def files(self) -> int:
        return sum(isinstance(entry, Copy) for entry in self.entries.values())

    @property
    def bytes(self) -> int:
        return sum(entry.size for entry in self.entries.values() if isinstance(entry, Copy))


def survey(source: Path, options: SnapshotOptions, output: Path) -> Snapshot:
    """Decide what to copy and what to link. Creates nothing."""
    if not (os.path.isdir(source) and os.access(source, os.R_OK | os.X_OK)):
        raise BadInput(f"The source {source} is not a folder that you can read. Set `source` to the project's folder.")
    return _Survey(Path(os.path.realpath(source)), options, os.path.realpath(output)).run()


def freeze(snapshot: Snapshot, dest: Path, run: RunDir | None = None) -> str:
    """Create `dest`, and return a digest of the names and content that were copied. `run` keeps their listing."""
    try:
        digest = source_digest(files := create(snapshot.entries, dest, snapshot.source))
        give_repositories(dest, snapshot.source, snapshot.entries)
        if run:
            store_listing(run, digest, list_source(dest.joinpath, files, _config_place(snapshot), Grid.model_fields))
    except OSError as error:
        raise MachineFault(
            f"Cannot freeze the source: {error.filename2 or error.filename or dest}: {error.strerror}. "
            "Check the space and permissions there, or set `output` to another place."
        ) from None
    return digest


def listing_of(snapshot: Snapshot) -> Listing:
    """What `freeze` would list, from the originals."""
    files, originals = {}, {}
    for place, entry in snapshot.entries.items():
        if isinstance(entry, Alias) and entry.is_digested:
            files[place], originals[place] = ALIAS + entry.place, snapshot.source / entry.place
        elif isinstance(entry, Copy) and entry.is_digested:
            with suppress(FileNotFoundError):
                files[place], originals[place] = content_of(Path(entry.original)), Path(entry.original)
    return list_source(originals.__getitem__, files, _config_place(snapshot), Grid.model_fields)


def _config_place(snapshot: Snapshot) -> str | None:
    return os.path.relpath(snapshot.config.resolve(), snapshot.source) if snapshot.config else None


def check_arguments(snapshot: Snapshot, argv: Sequence[str]) -> None:
    """Refuse a relative path that exists from the source, but that a job would not find.

    `argv` may hold the arguments of many jobs: each distinct one is looked at once.
    """
    for path in dict.fromkeys(part for argument in argv for part in (argument, argument.partition("=")[2])):
        if not os.path.isabs(path) and os.path.exists(snapshot.source / path) and not _is_found(snapshot, path):
            raise BadInput(
                f"{path} exists from {snapshot.source}, but jobs work in a frozen copy and would not find it. "
                f"Write {{source}}/{path} for the original, or bring it into the copy with `snapshot.extra`."
            )


def _is_found(snapshot: Snapshot, path: str) -> bool:
    """Follow a relative path as the system would from the frozen copy."""
    place = "."
    parts = list(PurePosixPath(path).parts)
    while parts:
        place = os.path.normpath(os.path.join(place, parts.pop(0)))
        entry = snapshot.entries.get(place)
        if isinstance(entry, Link):
            return os.path.exists(os.path.join(entry.target, *parts))
        if isinstance(entry, Alias):
            return os.path.exists(os.path.join(snapshot.source, entry.place, *parts))
        if entry is None and os.path.basename(place) not in (".", ".."):
            return False
    return True


def _identity(info: os.stat_result) -> tuple[int, int]:
    return info.st_dev, info.st_ino


def _own_output() -> set[tuple[int, int]]:
    """The files that this process prints to, as in `labq grid > log`. They change as the run goes on."""
    found = set()
    for descriptor in (1, 2):
        with suppress(OSError):
            if stat.S_ISREG((info := os.fstat(descriptor)).st_mode):
                found.add(_identity(info))
    return found


class _Survey:
    """One walk over a project. Paths are real and absolute; places are relative to src/."""

    def __init__(self, source: Path, options: SnapshotOptions, output: str) -> None:
        self.source = source
        self.output = output
        self.entries: dict[str, Entry] = {}
        self.bytes = 0
        self.options = options
        self.habits = Habits()
        self.own_output = _own_output()
        self.secrets = {_identity(os.stat(path)) for path in options.secret_files if os.path.exists(path)}
        self.extra = _checked_extra(options.extra)
        self.extra_folders = folders_of(self.extra)
        try:
            self.ignore = rules.Patterns(options.ignore) if options.ignore else None
        except ValueError as error:
            raise BadInput(f"snapshot.ignore: {error}. Write each pattern as in a .gitignore file.") from None
        # .gitignore has no say over what git tracks, and patterns like `data/` or `lib/` often cover a package.
        tracked = git(source, "ls-files", "-z", "--cached", "--ignored", "--exclude-standard") or ""
        code = set(filter(rules.is_source, tracked.split("\0")))
        self.tracked = code | folders_of(code)

    def run(self) -> Snapshot:
        self._walk(str(self.source), "", GitIgnore.above(self.source), None)
        for place, original in sorted(self.extra.items()):
            for folder in sorted(folders_of([place])):
                if not isinstance(self.entries.setdefault(folder, Folder()), Folder):
                    raise BadInput(
                        f"snapshot.extra: {place} cannot be made, as {folder} is a file. Name another place."
                    )
            self._visit(original, place, GitIgnore(), None)
        self._link_neighbours()
        is_walked = bool(self.habits.walks)
        unfolded, too_large = data.unfold(self.entries, self.options, self._symlink_among_data, is_walked=is_walked)
        if self.options.own_workdir:
            data.copy_overwritable(self.entries, self.options, self._must_stay_linked)
        return Snapshot(self.source, self.entries, self.habits, unfolded, too_large)

    def _link_neighbours(self) -> None:
        """Put beside src/ what lies beside the project, if its code may mean that."""
        names, imported = set(self.habits.named_above), set()
        if climbers := self.habits.climbers:
            modules = {part for place in climbers for part in place.removesuffix(".py").split("/")}
            for place, entry in self.entries.items():
                if isinstance(entry, Copy) and rules.is_source(place):
                    text = rules.text_of(entry.original, entry.size)
                    imported |= (own := imported_names(text))
                    if place in climbers or own & modules:  # as with `from paths import TOP`
                        names |= joined_names(text)
            names |= imported | {f"{name}.py" for name in imported}
            with suppress(OSError):
                names &= {*os.listdir(self.source.parent)}
        for name in sorted(filterfalse(RunDir.is_own_name, names - {".", "..", ".git"})):
            path = self.source.parent / name
            if path == self.source and name in imported:  # the project is a package, imported by its folder's name
                self._add(f"../{name}", Link(RunDir(path).src.name, "the frozen copy, imported by this name"))
            elif os.path.exists(path) and path != self.source and not self._holds_output(os.path.realpath(path)):
                self._add(f"../{name}", Link(str(path), "outside the project, named in its code"))

    def _must_stay_linked(self, place: str, info: os.stat_result) -> bool:
        is_listed = self.ignore and self.ignore.verdict(place, is_dir=False)
        return bool(is_listed) or _identity(info) in self.secrets | self.own_output

    def _walk(self, folder: str, prefix: str, gitignore: GitIgnore, inherited: str | None) -> None:
        gitignore = gitignore.entering(folder)
        with os.scandir(folder) as listing:
            names = sorted(entry.name for entry in islice(listing, MAX_ENTRIES + 1))
        if len(names) > MAX_ENTRIES:
            raise self._too_large(f"{MAX_ENTRIES:,} files", Counter({prefix or "./": 1}))
        for name in names:
            path, place = os.path.join(folder, name), prefix + name
            if name != "__pycache__" and place not in self.extra and not self._is_ours(path):
                with suppress(FileNotFoundError):  # an editor's or a running job's temporary file
                    self._visit(path, place, gitignore, inherited)

    def _visit(self, path: str, place: str, gitignore: GitIgnore, inherited: str | None) -> None:
        """`inherited` is why the folder around would have been a link, had it not been needed as a real one."""
        info = os.lstat(path)
        if _identity(info) in self.own_output:
            return
        if stat.S_ISLNK(info.st_mode):
            real = os.path.realpath(path)
            if os.path.isdir(real) and (real == self.output or place in self.extra_folders):
                self._visit(real, place, GitIgnore(), "outside the project")
            else:
                self._add(place, self._symlink(path, real))
            return
        is_dir = stat.S_ISDIR(info.st_mode)
        if not os.access(path, os.R_OK | os.X_OK * is_dir):
            self._add(place, Link(path, "unreadable", is_dir))
            return
        reason = None if place in self.extra else self._ignored(path, place, is_dir, gitignore, inherited)
        if not is_dir:
            self._add(place, self._file(path, place, info, reason))
            return
        reason = kind_of_folder(path) or reason or (DATA if rules.is_data_folder(path) else None)
        if path == self.output:
            reason = "in the output folder"
        # An extra put through a link would land among the originals, and a link above the run would close a loop.
        if reason and not (place in self.extra_folders or self._holds_output(path)):
            self._add(place, Link(path, reason, is_folder=True))
        else:
            self._add(place, Folder.like(info))
            self._walk(path, place + "/", gitignore, reason)

    def _ignored(self, path: str, place: str, is_dir: bool, gitignore: GitIgnore, inherited: str | None) -> str | None:
        verdict = self.ignore.verdict(place, is_dir=is_dir) if self.ignore else None
        if verdict:
            return IGNORE_OPTION
        if verdict is False or place in self.tracked:
            return None
        return inherited or (GITIGNORE if gitignore.matches(path, is_dir=is_dir) else None)

    def _file(self, path: str, place: str, info: os.stat_result, reason: str | None) -> Entry:
        name = os.path.basename(path)
        if not stat.S_ISREG(info.st_mode):
            return Link(path, "not a regular file")
        text = b"" if reason else rules.text_of(path, info.st_size)
        self.habits.read(place, text)
        if _identity(info) in self.secrets or is_secret(name, text):
            return Link(path, "secret")
        if name == ".git":  # of a worktree or a submodule: it holds a path relative to the original
            return Link(path, "version control")
        if reason and name in rules.GIT_RULES:
            return Copy(path, info.st_size, is_digested=False)
        if reason or info.st_size > rules.BIG_BYTES:
            return Link(path, reason or BIG_FILE)
        return Copy(path, info.st_size)

    def _symlink(self, path: str, real: str) -> Entry:
        target = Path(real)
        if target.is_relative_to(self.source) and not any(self._is_ours(str(p)) for p in (target, *target.parents)):
            return Alias(str(target.relative_to(self.source)))
        written = os.readlink(path)  # kept if absolute, as it may resolve differently on each host
        return Link(written if os.path.isabs(written) else real, "symbolic link out of the project")

    def _symlink_among_data(self, path: str, real: str) -> Entry:
        entry = self._symlink(path, real)
        return replace(entry, is_digested=False) if isinstance(entry, Alias) else entry

    def _is_ours(self, path: str) -> bool:
        """Runs are left out, not linked: `glob("runs/**")` and `zip -r` follow links, and would never end."""
        folder, name = os.path.split(path)
        return folder == self.output and bool(_BESIDE_RUNS.fullmatch(name) or os.path.isdir(RunDir(Path(path)).private))

    def _holds_output(self, path: str) -> bool:
        return os.path.join(self.output, "").startswith(os.path.join(path, ""))

    def _add(self, place: str, entry: Entry) -> None:
        self.entries[place] = entry
        self.bytes += entry.size if isinstance(entry, Copy) else 0
        if len(self.entries) > MAX_ENTRIES or self.bytes > MAX_BYTES:
            many = len(self.entries) > MAX_ENTRIES
            weights: Counter[str] = Counter()
            for where, item in self.entries.items():
                top, slash, _ = where.partition("/")
                weights[top + slash if slash else "./"] += 1 if many else getattr(item, "size", 0)
            raise self._too_large(f"{MAX_ENTRIES:,} files" if many else f"{MAX_BYTES / 1024**3:g} GB", weights)

    def _too_large(self, limit: str, weights: Counter[str]) -> BadInput:
        return BadInput(
            f"{self.source} is too large to freeze: over {limit}, much of it in {weights.most_common(1)[0][0]}. "
            "Set `source` to the project's own folder, list what is not code under `snapshot.ignore`, "
            "or set `snapshot: false`."
        )


def _checked_extra(extra: dict[Path, str]) -> dict[str, str]:
    """The real path of each extra, by its place."""
    checked: dict[str, str] = {}
    for original, written in extra.items():
        place = os.path.normpath(written)
        if os.path.isabs(place) or place.split("/")[0] in (".", ".."):
            raise BadInput(f"snapshot.extra: {written!r} is no place inside src/. Give one like {original.name!r}.")
        if not os.path.exists(original):
            raise BadInput(f"snapshot.extra: {original} does not exist. Correct the path, or remove the entry.")
        if place in checked:
            raise BadInput(f"snapshot.extra: two entries have the place {place}. Give each its own.")
        checked[place] = os.path.realpath(original)
    return checked
