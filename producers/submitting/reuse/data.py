"""What jobs read that is not frozen: linked files, and paths in their arguments. And whether that has changed.

A submit stamps only the top of each, so a dataset's size costs it nothing. What lies below is unchanged if nothing
there has a later time than that submit. The time of the last status change counts too, which `mv` and `cp -p` set.
"""

from __future__ import annotations

import glob
import math
import os
import re
import stat
import time
from collections.abc import Collection, Hashable, Iterator
from contextlib import suppress
from functools import lru_cache

from labq.model.commands import PLACEHOLDER
from labq.model.folders import kind_of_folder
from labq.model.spec import Job
from producers.source.entries import Copy, Link, folders_of, is_within
from producers.source.snapshot import Snapshot
from producers.submission import Submission

# Left by editors, shells and trackers, and no job's input.
LITTER = re.compile(
    r"__pycache__|\.(git|hg|svn|jj|idea|vscode|ipynb_checkpoints|DS_Store|(mypy|ruff|pytest)_cache|.*\.sw.)"
    r"|wandb|nohup\.out|slurm-.*\.out"
)
_GAPS = re.compile(r"""[\s=,:;|&<>@'"\[\](){}]+""")
_NO_DATA = re.compile(r"/$|//|/(dev(?!/shm/)|proc|sys)(/|$)")
_WILDCARD = re.compile(r"/[^/]*[*?%$].*", re.DOTALL)


def linked(snapshot: Snapshot, submission: Submission) -> tuple[dict[str, str], list[str]]:
    """The original of all that the source's digest leaves out, by place. Environments come apart, as a list."""
    links, environments, tops = {}, [], set(snapshot.unfolded)
    extra = {os.path.normpath(place): str(path) for path, place in submission.snapshot.extra.items()}
    for top in tops:
        place = max((it for it in extra if is_within(top, [it])), key=len, default=None)
        links[top] = extra[place] + top.removeprefix(place) if place else str(snapshot.source / top)
    for place, entry in snapshot.entries.items():
        is_loose = isinstance(entry, Link) or (isinstance(entry, Copy) and not entry.is_digested)
        if not is_loose or (tops and folders_of([place]) & tops):
            continue
        if isinstance(entry, Copy):
            links[place] = entry.original
        elif isinstance(entry, Link) and _is_environment(entry.target):
            environments.append(entry.target)
        elif isinstance(entry, Link) and os.path.isabs(entry.target):  # any other leads to the frozen copy
            links[place] = entry.target
    return {place: it for place, it in links.items() if not any(map(LITTER.fullmatch, place.split("/")))}, environments


def _is_environment(folder: str) -> bool:
    return folder.endswith("/.pixi") or any(os.path.exists(f"{folder}/{it}") for it in ("pyvenv.cfg", "conda-meta"))


class NamedPaths:
    """The absolute paths in a job's command, parameters, template and `env`. Relative ones are frozen or linked."""

    def __init__(self, submission: Submission) -> None:
        self._plan = plan = submission.plan
        variables = {**{name: [it] for name, it in submission.env.items()}, **submission.job_env}
        env = [_joined(parts) for name, parts in variables.items() if name not in ("PATH", "PYTHONPATH", "TMPDIR")]
        self._texts = {}
        for name, stage in plan.stages.items():
            texts = [*(stage.command or ()), *env, _joined(stage.template.parts) if stage.template else ""]
            self._texts[name] = [text for text in texts if "/" in text or "{source}" in text]
        self._fixed = [text for value in plan.params.values() if "/" in (text := str(value))]

    def of(self, job: Job) -> set[str]:
        texts = [text for it in (*job.point.values(), job.dataset) if it and "/" in (text := str(it))]
        if own := self._texts[job.stage]:
            words = {**self._plan.work(job).values(), **job.variables, "source": self._plan.source}
            # {out} and its like become a word that begins no absolute path.
            texts += [PLACEHOLDER.sub(lambda match: str(words.get(match["name"], "_")), text) for text in own]
        return {path for text in (*texts, *self._fixed) for path in _paths_in(text, self._plan.source)}


def _joined(parts: list[str]) -> str:
    return "".join(f"{{{part}}}" if index % 2 else part for index, part in enumerate(parts))


@lru_cache(maxsize=4096)
def _paths_in(text: str, source: str) -> set[str]:
    """A pattern stands for its folder. A path may hold a space, so the whole text is one too if it exists."""
    parts = [it.replace("\0", source) for it in _GAPS.split(text.replace("\0", "").replace(source, "\0"))]
    parts += [it for it in (text, text.partition("=")[2], *re.split("[\"']", text)) if os.path.exists(it)]
    paths = (_WILDCARD.sub("", os.path.expanduser(it)) for it in parts if it.startswith(("/", "~/")))
    return {path for path in paths if path and not _NO_DATA.match(path)}


def stamp(path: str) -> str:
    """Differs once the path leads to another file or folder. Empty if it leads nowhere."""
    with suppress(OSError, ValueError):
        info = os.stat(path)
        return str(info.st_ino) if stat.S_ISDIR(info.st_mode) else f"{info.st_ino} {info.st_size} {info.st_mtime_ns}"
    return ""


class Changes:
    """Looks at each file once, and no further than an answer needs. After `deadline`, it finds no more."""

    def __init__(self, deadline: float = math.inf) -> None:
        self.is_cut_short = False
        self._deadline = deadline
        self._walks: dict[Hashable, Iterator[tuple[int, str]]] = {}
        self._newest: dict[Hashable, tuple[int, str]] = {}

    def since(self, top: str, time_ns: int, left_out: Collection[str] = ()) -> str | None:
        """A file or folder at or below `top` that changed at that time or later.

        Give `left_out` for a folder of code. Environments and runs in that are then passed over too.
        """
        if (key := (top, *left_out)) not in self._walks:
            self._walks[key], self._newest[key] = self._times(top, left_out), (0, top)
        while self._newest[key][0] < time_ns and (found := next(self._walks[key], None)):
            self._newest[key] = max(self._newest[key], found)
        changed_ns, path = self._newest[key]
        return path if changed_ns >= time_ns else None

    def _times(self, top: str, left_out: Collection[str]) -> Iterator[tuple[int, str]]:
        paths, seen = [top], set()
        if not os.path.exists(top):  # it may be the stem of some names, or something that was made and removed
            paths = glob.glob(f"{glob.escape(top)}*")
            with suppress(OSError):
                yield os.stat(os.path.dirname(top)).st_mtime_ns, top
        while paths:
            if time.monotonic() > self._deadline:
                self.is_cut_short = True
                return
            path = paths.pop()
            try:
                if stat.S_ISLNK((info := os.lstat(path)).st_mode):
                    yield info.st_ctime_ns, path
                    info = os.stat(path)
                if stat.S_ISREG(info.st_mode):
                    yield info.st_ctime_ns, path
                elif stat.S_ISDIR(info.st_mode) and (info.st_dev, info.st_ino) not in seen:
                    seen.add((info.st_dev, info.st_ino))
                    if left_out and path != top and kind_of_folder(path):
                        continue
                    if not _got_bytecode(path, info):
                        yield info.st_ctime_ns, path
                    yield self._newest_file(path, left_out, paths)
            except OSError:  # as for a link that leads nowhere. If its target was removed, the folder of that shows it
                with suppress(OSError):
                    yield os.stat(os.path.dirname(os.path.realpath(path))).st_ctime_ns, path

    def _newest_file(self, folder: str, left_out: Collection[str], others: list[str]) -> tuple[int, str]:
        """Of the plain files in one folder. Its other entries are added to `others`."""
        newest = 0, folder
        with os.scandir(folder) as entries:
            for entry in entries:
                if time.monotonic() > self._deadline:
                    self.is_cut_short = True
                    break
                if not entry.is_file(follow_symlinks=False):
                    if not LITTER.fullmatch(entry.name) and entry.path not in left_out:
                        others.append(entry.path)
                elif (changed_ns := entry.stat().st_ctime_ns) > newest[0] and not LITTER.fullmatch(entry.name):
                    newest = changed_ns, entry.path
        return newest


def _got_bytecode(folder: str, info: os.stat_result) -> bool:
    """Whether the folder's time is that of its `__pycache__`, which a job's first import made."""
    with suppress(OSError):
        return 0 <= os.stat(f"{folder}/__pycache__").st_mtime_ns - info.st_ctime_ns < 200_000_000
    return False
