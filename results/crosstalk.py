"""Finding where a run's jobs could have met through files: in their common directory, or behind a link out of it.

The consumer looks, now and then and at the end, so this costs a job nothing and holds for any program.
"""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import psutil

from labq.model.folders import kind_of_folder
from labq.model.outcome import Notice
from labq.model.text import first_few
from results.rundir import RunDir
from results.view import RunView

_MOST_LINKS = 5_000  # looked behind, and as many entries in each linked folder
_GONE = "files that are gone again"
# What the user or her editor changes, and no job.
_OF_TOOLS = re.compile(r"(^|/)\.(env.*|git|idea|vscode|ipynb_checkpoints|DS_Store|#.*|.*\.sw.)(/|$)")
_IF_MEANT = "If jobs are meant to use it together, list it under `shared`."


@dataclass
class _Scan:
    """Collects what was written below a folder since some time, and the links that lead out of it."""

    since_ns: int
    meant: set[str]  # the places that jobs are to use together
    written: list[str] = field(default_factory=list)
    links: list[tuple[str, str]] = field(default_factory=list)  # each place, and its path

    def walk(self, folder: str, prefix: str) -> None:
        found, explained_ns = len(self.written), self.since_ns
        with os.scandir(folder) as entries:
            for entry in entries:
                place = prefix + entry.name
                with suppress(OSError):
                    info = entry.stat(follow_symlinks=False)
                    if entry.name in ("__pycache__", ".git") or place in self.meant:
                        explained_ns = max(explained_ns, info.st_mtime_ns)
                    elif entry.is_dir(follow_symlinks=False):
                        self.walk(entry.path, f"{place}/")
                        if any(meant.startswith(f"{place}/") for meant in self.meant):
                            explained_ns = max(explained_ns, info.st_mtime_ns)
                    elif min(info.st_mtime_ns, info.st_ctime_ns) > self.since_ns:
                        self.written.append(place)
                    elif entry.is_symlink():
                        self.links.append((place, entry.path))
        # A file that was written, read and removed again shows only in its folder's time.
        if len(self.written) == found and os.stat(folder).st_mtime_ns > explained_ns:
            self.written.append(f"{_GONE}, in {prefix or './'}")


def review(view: RunView) -> None:
    """Store what is found. What was found before a resume stays, since it bears on the jobs of that time."""
    stored = view.run.read_notices()
    found = {notice.code: notice for notice in (*stored, *_find(view))}
    if list(found.values()) != stored:
        view.run.write_notices(list(found.values()))


def written_by_jobs(run: RunDir) -> list[str]:
    """What a run's jobs have left in src/ or beside it since it was frozen, even where `shared` allows that."""
    scan = _Scan(run.info.stat().st_mtime_ns, set())
    scan.walk(str(run.src), "")
    names = [path.name for path in run.path.iterdir() if not path.is_symlink() and path.name[0] != "."]
    codes = {notice.code for notice in run.read_notices()}
    written = [place for place in scan.written if "shared_directory" in codes or not place.startswith(_GONE)]
    above = [f"../{name}" for name in names if "written_above" in codes and not RunDir.is_own_name(name)]
    return [*written, *run.read_info().carried, *above]


def _find(view: RunView) -> list[Notice]:
    """Since the run was last submitted or resumed."""
    plan, src = view.plan, view.run.src
    if not plan.frozen:
        return []
    since_ns = view.run.config.stat().st_mtime_ns
    scan = _Scan(since_ns, {place.rstrip("/") for place in plan.shared})
    above = []
    with suppress(OSError):
        scan.walk(str(src), "")
        for path in view.run.path.iterdir():  # `..` is the run directory, for every job
            if path.is_symlink() and not path.name.startswith("slot-"):
                scan.links.append((f"../{path.name}", str(path)))
            elif path.name[0] != "." and not RunDir.is_own_name(path.name) and path.lstat().st_mtime_ns > since_ns:
                above.append(f"../{path.name}")
    has_rivals = max(Counter(job.stage for job in view.jobs).values(), default=0) > 1
    notices = []
    if scan.written and has_rivals and not plan.own_workdir:
        text = (
            f"Jobs wrote into the working directory that they share ({first_few(sorted(scan.written))}), so one may "
            f"have read another's files. Add `workdir: own` to the config, and start a new run. {_IF_MEANT}"
        )
        notices.append(Notice("shared_directory", text))
    if above and has_rivals:
        named = first_few(sorted(above))
        text = f"Jobs wrote {named}, in the run directory, which they share. Have them write to {{out}}."
        notices.append(Notice("written_above", text))
    links = sorted(scan.links, key=lambda link: link[0].count("/"))[:_MOST_LINKS]
    folders = has_rivals or plan.own_workdir  # a lone job in a shared directory is meant to fill an ignored folder
    changed = {place: path for link in links for place, path in _changed(*link, scan, src, folders=folders)}
    own = _own_folders(view) if changed else set()
    changed = {place: path for place, path in changed.items() if own.isdisjoint(Path(path).parents)}
    if places := _not_in_use(changed) if changed else []:
        remedy = "Have jobs write to {out}, or move it out of their way"
        if not all(place.startswith("../") for place in places):
            remedy = f"{remedy if plan.own_workdir else 'Add `workdir: own` to the config'}. {_IF_MEANT}"
        text = (
            f"{first_few(places)} changed while jobs ran, among your own files. Jobs reach that through a link, so "
            f"they may have overwritten one of yours, or read each other's. {remedy.rstrip('.')}."
        )
        notices.append(Notice("written_through_link", text))
    return notices


def _own_folders(view: RunView) -> set[Path]:
    """Those outside the run directory in which the run is meant to write."""
    folders = [*(job.out for job in view.jobs), view.plan.dept and view.plan.dept.result]
    return {Path(folder).resolve() for folder in folders if folder}


def _changed(place: str, link: str, scan: _Scan, src: Path, *, folders: bool) -> Iterator[tuple[str, str]]:
    """The files behind a link that were written lately."""
    if _OF_TOOLS.search(place) or Path(real := os.path.realpath(link)).is_relative_to(src.resolve()):
        return
    if not os.path.isdir(real):
        found: Iterator[tuple[str, str]] = iter([(place, real)])
    elif folders and not kind_of_folder(real) and not os.path.basename(place).startswith("."):
        found = _files_in(real, place)
    else:
        return
    for name, path in islice(found, _MOST_LINKS):
        with suppress(OSError):
            info = os.stat(path)
            is_meant = any(f"{name}/".startswith(f"{meant}/") for meant in scan.meant)
            if os.path.isfile(path) and min(info.st_mtime_ns, info.st_ctime_ns) > scan.since_ns and not is_meant:
                yield name, path


def _files_in(real: str, place: str) -> Iterator[tuple[str, str]]:
    for folder, inner, names in os.walk(real):
        inner[:] = [name for name in inner if name != "__pycache__" and not kind_of_folder(f"{folder}/{name}")]
        yield from ((f"{place}{folder.removeprefix(real)}/{name}", f"{folder}/{name}") for name in names)


def _not_in_use(changed: dict[str, str]) -> list[str]:
    """A file that a process is writing is somebody else's, such as `tee`'s, or else will be seen when its job ends."""
    held = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            held |= {file.path for file in process.open_files() if getattr(file, "mode", "w") != "r"}
    return sorted(place for place, path in changed.items() if path not in held)
