"""The output roots that this user has submitted to, remembered for each directory that was submitted from."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from broker import settings
from labq.files import replacing
from labq.model.folders import kind_of_folder
from results.rundir import RunDir

_MEMOS = "outputs"


def remember(root: Path, directory: Path | None = None) -> None:
    """Note an output root, so that it is listed, and commands typed in `directory` find its runs by number."""
    memo = _memo(directory or Path.cwd())
    if root not in (roots := _read(memo)):  # as spelt, since another of them may lie on a disk that hangs
        with suppress(OSError):
            settings.host_home().mkdir(mode=0o700, parents=True, exist_ok=True)
            memo.parent.mkdir(exist_ok=True)
            _write(memo, [*roots, root])


def output_roots() -> list[Path]:
    """`runs`, and the others that were submitted to from this directory."""
    return _distinct([Path.cwd() / "runs", *_read(_memo(Path.cwd()))])


def every_root() -> list[Path]:
    """From any directory, on any host that shares LABQ_HOME. Some may be gone."""
    own = Path.cwd() / "runs"
    if any(run.is_run() for run in RunDir.under(own)):
        remember(own)  # the project may have been moved here, or last used with 0.1.0
    return _distinct(root for memo in _memos() for root in _read(memo))


def scan(folder: Path) -> list[Path]:
    """Remember the roots below a folder, and forget those there that are gone."""
    for memo in _memos():
        roots = _read(memo)
        kept = [root for root in roots if os.path.isdir(root) or not root.is_relative_to(folder)]
        if kept != roots:
            _write(memo, kept)
    found = _distinct(_roots_below(folder))
    for root in found:
        remember(root, root.parent)
    return found


def _roots_below(folder: Path) -> Iterator[Path]:
    if RunDir(folder).is_run():
        yield folder.parent
        return
    for place, names, _ in os.walk(folder):
        kinds = {name: kind_of_folder(os.path.join(place, name)) for name in names}
        if any(kind and os.path.isfile(RunDir(Path(place, name)).plan_file) for name, kind in kinds.items()):
            yield Path(place)
        if "runs" in names and os.path.islink(link := Path(place, "runs")):  # often to a larger disk
            with suppress(OSError):
                if any(run.is_run() for run in RunDir.under(link)):
                    yield link
        names[:] = [name for name, kind in kinds.items() if not kind]


def _distinct(roots: Iterable[Path]) -> list[Path]:
    first: dict[str, Path] = {}
    for root in roots:
        first.setdefault(os.path.realpath(root), root)
    return list(first.values())


def _memo(directory: Path) -> Path:
    return settings.host_home() / _MEMOS / hashlib.sha256(os.fsencode(directory)).hexdigest()[:16]


def _memos() -> list[Path]:
    return sorted(settings.host_home().parent.glob(f"*/{_MEMOS}/[!.]*"))


def _read(memo: Path) -> list[Path]:
    try:
        return [Path(os.fsdecode(root)) for root in memo.read_bytes().split(b"\0") if root]
    except OSError:
        return []


def _write(memo: Path, roots: Iterable[Path]) -> None:
    with replacing(memo, binary=True) as file:
        file.write(b"\0".join(map(os.fsencode, roots)))
