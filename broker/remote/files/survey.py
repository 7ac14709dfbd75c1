"""What a host needs of the hub's files to run a run's jobs. The hub serves no others."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from broker.records import RunEntry
from broker.remote.files.history import stand_ins
from broker.remote.files.trees import FILE, FOLDER, LINK, Entry, Tree, entry_of, is_within, scan
from broker.remote.wire import Refused
from labq.model import codec
from labq.model.commands import placeholders
from labq.model.digests import digest_of_file
from labq.model.folders import kind_of_folder
from labq.model.paths import ORIGINAL_REPOSITORY, PROJECT, RunPaths
from labq.model.secret_files import CONFIG, SCANNED_BYTES, is_dotenv, is_secret, looks_private
from labq.model.shell import MAY_ASK, asked_for
from labq.model.spec import Job, Plan

# A link in `Survey.source` leads to a relative path, to a path of the host's, or to one of these.
COPY, WITHHELD = "copy:", "/stays-on-the-hub"
BEFORE_PATH = r"""(?<![^\s=:,"'\[(@])"""  # what may stand before an absolute path within a text
_PATH = re.compile(rf"""{BEFORE_PATH}/[^\s:,;"'\])]+""")
_NOT_DATA = ("environment", "cache", "version control", "earlier run")


def mapped(path: str, maps: Mapping[str, str]) -> str | None:
    """Where a path of the hub's is found on a host."""
    top = max((top for top in maps if is_within(path, top)), key=len, default=None)
    return None if top is None else os.path.normpath(f"{maps[top]}/{path[len(top) :]}")


class Survey:
    """Raises Refused for a run that cannot be mirrored."""

    def __init__(self, entry: RunEntry, jobs: Sequence[Job], maps: Mapping[str, str]) -> None:
        self._plan, self._maps, self._run = entry.plan, maps, RunPaths(entry.dir.resolve())
        self._dataset = os.path.realpath(entry.plan.dataset.ds_dir) if entry.plan.dataset else None
        self.source: Tree = {}  # by place in the run directory
        self.originals: dict[str, Path] = {}  # where each of its files is read
        self.digests: dict[str, str] = {}  # of those that a host may keep
        self.data: Tree = {}  # by absolute path, less the first slash
        self.roots: dict[str, int] = {}  # the topmost paths of the data, and the size of each
        self.expected: dict[str, str] = {}  # paths that the host must have, and the hub's path of each
        if why := why_not_mirrored(entry.plan):
            raise Refused(why)
        self._list_source()
        self.unsent = self._find_unsent(entry)  # the shell's variables that a file of src/ asks for, by its place
        for text in dict.fromkeys(_texts(entry, jobs)):
            self._look_for_paths(text.replace(PROJECT, entry.plan.source))

    def _list_source(self) -> None:
        run = self._run

        def wanted(place: str) -> bool:
            top, _, rest = place.partition("/")
            if top == run.private.name:
                return not rest or rest.startswith(("git-", "code/source-")) or rest == "code"
            is_beside = not top.startswith("slot-") and os.path.islink(run.path / top)
            return (top in (run.src.name, run.info.name) or is_beside) and not place.endswith("/__pycache__")

        found = scan(run.path, wanted)
        with_code = {os.path.dirname(place) for place, entry in found.items() if entry.kind == FILE}
        for place, entry in found.items():
            if entry.kind == LINK:
                self._add_link(place, entry, is_among_code=os.path.dirname(place) in {"", *with_code})
            elif entry.kind == FOLDER:
                self.source[place] = entry
            elif not place.endswith("/objects/info/alternates"):
                self._add_file(place, run.path / place)
        for place in found:
            if (link := run.path / place).name == ORIGINAL_REPOSITORY:
                for inner, path in stand_ins(link.parent, run.private / "history").items():
                    self._add_file(f"{os.path.dirname(place)}/{inner}", path)

    def _find_unsent(self, entry: RunEntry) -> dict[str, list[str]]:
        names, found = {*(entry.secrets.base_env or ())} - {*entry.secrets.env, *entry.secrets.job_env}, {}
        for place, path in self.originals.items():
            if is_dotenv(os.path.basename(place)):
                names -= set(re.findall(r"(?m)^\s*(?:export\s+)?(\w+)\s*=", path.read_text("utf-8", "replace")))
            elif place.endswith(MAY_ASK) and self.source[place].size <= SCANNED_BYTES:
                found[place.removeprefix("src/")] = _asked_for(path, self.source[place])
        return {place: sorted(asked & names) for place, asked in found.items() if asked & names}

    def _add_file(self, place: str, path: Path) -> None:
        if entry := entry_of(path):
            self.source[place], self.originals[place] = entry, path
            self.digests[place] = _digest(path, entry)

    def _add_link(self, place: str, link: Entry, *, is_among_code: bool) -> None:
        path = self._run.path / place
        written, real = os.path.normpath(path.parent / link.target), os.path.realpath(path)
        inner, found = place.removeprefix("src/"), entry_of(real)
        if is_within(written, str(self._run.path)):
            target = os.path.relpath(written, path.parent)
        elif path.name == ORIGINAL_REPOSITORY:
            target = WITHHELD
        elif place.startswith(self._run.private.name) or real == self._dataset:
            return
        elif there := self._find(written):
            target = there
        elif not found:  # it may lead somewhere on the host
            target = written
        elif found.kind == FOLDER and kind_of_folder(real) in _NOT_DATA:
            return
        elif found.kind == FILE and is_dotenv(path.name) and os.access(real, os.R_OK):
            self.source[place], self.originals[place] = found._replace(mode=0o600), Path(real)
            return
        elif _is_private(real, inner if is_among_code else inner.partition("/")[0], found):
            target = WITHHELD
        else:
            self._add_data(real)
            target = COPY + real
        self.source[place] = Entry(LINK, target=target)

    def _find(self, path: str) -> str | None:
        """Where the host's maps say that it is."""
        there = (mapped(path, self._maps) or mapped(os.path.realpath(path), self._maps)) if self._maps else None
        if there and os.path.exists(path):
            self.expected[there] = path
        return there

    def _add_data(self, root: str) -> None:
        if root not in self.roots:
            self.roots[root] = self._walk(root, root, ())

    def _walk(self, path: str, root: str, above: tuple[str, ...]) -> int:
        """Returns the size. A link that leaves the root is followed, since it would lead nowhere on the host."""
        entry = entry_of(path)
        if above and entry and (entry.kind == LINK or path in self._maps) and (there := self._find(path)):
            entry = Entry(LINK, target=there)
        elif entry and entry.kind == LINK:
            real, top = os.path.realpath(path), os.path.realpath(root)
            if above and is_within(real, top):
                entry = Entry(LINK, target=os.path.relpath(root + real[len(top) :], os.path.dirname(path)))
            elif os.path.exists(real) and not any(is_within(folder, real) for folder in above):
                entry = entry_of(real)
        if not entry or (entry.kind != LINK and not os.access(path, os.R_OK)):
            return 0
        if entry.kind != FOLDER:
            if is_secret(os.path.basename(path), b""):
                return 0
            self.data[path[1:]] = entry
            return entry.size
        real = os.path.realpath(path)
        if above and (kind_of_folder(path) in _NOT_DATA or path.endswith("/__pycache__") or real == self._dataset):
            return 0
        self.data[path[1:]] = Entry(FOLDER)
        return sum(self._walk(f"{path}/{name}", root, (*above, real)) for name in sorted(os.listdir(path)))

    def _look_for_paths(self, text: str) -> None:
        project, whole = self._plan.source, text if text.startswith("/") else text.partition("=")[2]
        for named in [whole] if whole.startswith("/") and os.path.exists(whole) else _PATH.findall(text):
            if "{" in named:
                named = os.path.dirname(named.partition("{")[0])
            is_from_project, path = is_within(named, project), os.path.normpath(named)
            if path in (self._plan.python, self._plan.dataset and self._plan.dataset.ds_dir):
                continue
            nearest = path if os.path.exists(path) else os.path.dirname(path)
            if mapped(named, self._maps):
                self._find(nearest)
            elif is_from_project:
                self._add_named(path)
            elif os.path.dirname(nearest) != nearest and os.path.exists(nearest):
                self.expected[nearest] = nearest

    def _add_named(self, path: str) -> None:
        project, found = self._plan.source, entry_of(path, follow=True)
        place = os.path.relpath(path, project)
        if there := self._find(path):
            self.data[path[1:]], self.roots[path] = Entry(LINK, target=there), 0
            return
        if is_within(project, path):
            why = "is the whole project. Jobs work in its frozen copy, so use a relative path"
        elif not found:
            why = "does not exist, and what jobs wrote there would not come home. Have them write to {out}"
        elif found.kind == FOLDER and kind_of_folder(path) in _NOT_DATA:
            why = "is an environment, a cache or a whole run, and those are not copied. Name what jobs need in it"
        elif is_secret(os.path.basename(path), b"") or _is_private(path, place.removeprefix("../"), found):
            why = "may be a secret, and is not copied. Pass that in `env`"
        else:
            self._add_data(path)
            return
        raise Refused(f"{path} {why}, or say where it is there with `labq host add --map`")


def why_not_mirrored(plan: Plan) -> str | None:
    """Why no host by SSH can run it, with the remedy."""
    if not plan.frozen:
        return "`snapshot: false` has jobs work in the project itself, which is not there. Remove that key"
    if plan.dept:
        return "DePT's jobs write into `output.root` and the data root, so they need a disk that is shared"
    for stage in plan.stages.values():
        names = {name for word in [*(stage.command or ()), *stage.env.values()] for name in placeholders(word)}
        if stage.after and stage.command and not plan.own_workdir and not any(it.endswith(".out") for it in names):
            return (
                f"`{stage.name}` does not name {{{stage.after}.out}}, so it may need files from the directory that "
                "jobs share, and each host has its own. Add `workdir: own`"
            )
    return None


def _texts(entry: RunEntry, jobs: Sequence[Job]) -> Iterator[str]:
    """All in which a job may be given a path."""
    for stage in entry.plan.stages.values():
        yield from stage.command or ()
        yield from stage.template.parts[::2] if stage.template else ()
    yield from (text for name, text in entry.secrets.env.items() if name != "PYTHONPATH")  # part of the environment
    for parts in entry.secrets.job_env.values():
        yield "".join(f"{{{part}}}" if index % 2 else part for index, part in enumerate(parts))
    pending = [codec.to_plain([entry.plan.params, [[job.point, job.dataset] for job in jobs]])]
    while pending:
        if isinstance(item := pending.pop(), str):
            yield item
        elif isinstance(item, (list, tuple, dict)):
            pending += item.values() if isinstance(item, dict) else item


def _is_private(path: str, place: str, entry: Entry) -> bool:
    text, name = b"", os.path.basename(path)
    if entry.kind == FILE and entry.size <= SCANNED_BYTES and name.lower().endswith(CONFIG):
        with suppress(OSError):
            text = Path(path).read_bytes().replace(b"\0", b"")
    return looks_private(place, entry.size) or is_secret(name, text)


@lru_cache(maxsize=1 << 14)
def _digest(path: Path, as_listed: Entry) -> str:
    return digest_of_file(path)


@lru_cache(maxsize=1 << 14)
def _asked_for(path: Path, as_listed: Entry) -> frozenset[str]:
    return asked_for(f".{path.name.rpartition('.')[2]}", path.read_bytes())
