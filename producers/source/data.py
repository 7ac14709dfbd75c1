"""Making a project's data and ignored files behave as the originals do, as far as a budget allows.

A linked folder is noticed: a walk does not enter it, `rmtree` refuses it, and a new file lands among the user's. So it
becomes a real folder of links. A linked file is noticed when it is overwritten, so with `workdir: own` it is copied.
"""

from __future__ import annotations

import os
import re
import stat
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from itertools import islice

from labq.model.folders import kind_of_folder
from labq.model.secret_files import WEIGHTS, is_secret, looks_private
from producers.source import rules
from producers.source.entries import BIG_FILE, DATA, GITIGNORE, IGNORE_OPTION, Copy, Entry, Folder, Link, is_within
from producers.submission import SnapshotOptions

MAX_UNFOLDED = 20_000  # entries, of all folders together
MAX_COPIES = 1_000
MAX_SMALL_BYTES = 50 * 1024**2
MAX_CHECKPOINT_BYTES = 1024**3
CROWDED = 200  # files in one folder. So many are a dataset, which jobs only read

_CHECKPOINT = re.compile(f"{WEIGHTS.pattern}|ckpt|checkpoint|model|weights", re.I)


def unfold(
    entries: dict[str, Entry], options: SnapshotOptions, symlink: Callable[[str, str], Entry], *, is_walked: bool
) -> tuple[list[str], list[str]]:
    """Replace links to folders by folders of links. Returns the places that were, and those that are too large."""
    trees, too_large = {}, []
    for place, entry in entries.items():
        if isinstance(entry, Link) and entry.is_folder and _is_to_unfold(place, entry, options, is_walked):
            if tree := _tree(place, entry, options, symlink):
                trees[place] = tree
            else:
                too_large.append(place)
    unfolded: list[str] = []
    left = MAX_UNFOLDED
    for place, tree in sorted(trees.items(), key=lambda item: len(item[1])):
        if (left := left - len(tree)) >= 0:
            entries.update(tree)
        (unfolded if left >= 0 else too_large).append(place)
    return unfolded, too_large


def _is_to_unfold(place: str, link: Link, options: SnapshotOptions, is_walked: bool) -> bool:
    if is_within(place, options.shared):
        return False
    if options.own_workdir:
        return link.reason in (DATA, GITIGNORE, IGNORE_OPTION)
    # People count on outputs and caches landing in the project's own ignored folders. Such a folder stays a link
    # unless a walk from above it could miss something.
    if link.reason == GITIGNORE and "/" in place and os.listdir(link.target):
        return is_walked or rules.is_data_folder(link.target)
    return link.reason == DATA


def _tree(
    top: str, link: Link, options: SnapshotOptions, symlink: Callable[[str, str], Entry]
) -> dict[str, Entry] | None:
    """A folder's entries, or None if they are too many."""
    tree: dict[str, Entry] = {top: link}
    folders = deque([(top, link.target)])
    while folders:
        folder, path = folders.popleft()
        with suppress(OSError), os.scandir(path) as listing:  # one that cannot be read stays a link
            found = list(islice(listing, MAX_UNFOLDED + 1))
            if len(tree) + len(found) > MAX_UNFOLDED:
                return None
            tree[folder] = Folder.like(os.stat(path))
            for entry in found:
                place = f"{folder}/{entry.name}"
                if entry.is_symlink():
                    tree[place] = symlink(entry.path, os.path.realpath(entry))
                elif entry.name in rules.GIT_RULES and entry.is_file() and os.access(entry, os.R_OK):
                    tree[place] = Copy(entry.path, entry.stat().st_size, is_digested=False)
                elif not entry.is_dir():
                    tree[place] = Link(entry.path, link.reason)
                elif entry.name != "__pycache__":
                    kind = kind_of_folder(entry.path)
                    tree[place] = Link(entry.path, kind or link.reason, is_folder=True)
                    if not kind and not is_within(place, options.shared):
                        folders.append((place, entry.path))
    return tree


def copy_overwritable(
    entries: dict[str, Entry], options: SnapshotOptions, must_stay: Callable[[str, os.stat_result], bool]
) -> None:
    """Replace by copies the links that a job is likely to write through: to small files, and to checkpoints."""
    links = {
        place: entry.target
        for place, entry in entries.items()
        if isinstance(entry, Link) and not entry.is_folder and entry.reason in (DATA, GITIGNORE, BIG_FILE)
    }
    crowd = Counter(map(os.path.dirname, links))
    places = [place for place in links if crowd[os.path.dirname(place)] <= CROWDED]
    places.sort(key=lambda place: (not _CHECKPOINT.search(os.path.basename(place)), place.count("/"), place))
    small_left, checkpoints_left = MAX_SMALL_BYTES, MAX_CHECKPOINT_BYTES
    for place in places[:MAX_COPIES]:
        path, name = links[place], os.path.basename(place)
        with suppress(OSError):
            info = os.lstat(path)
            if not stat.S_ISREG(info.st_mode) or not os.access(path, os.R_OK) or is_within(place, options.shared):
                continue
            size, is_checkpoint = info.st_size, bool(_CHECKPOINT.search(name))
            if looks_private(place, size) or must_stay(place, info) or is_secret(name, rules.text_of(path, size)):
                continue
            if is_checkpoint and size <= checkpoints_left:
                checkpoints_left -= size
            elif size <= min(rules.BIG_BYTES, small_left):
                small_left -= size
            else:
                continue
            entries[place] = Copy(path, size, is_digested=rules.is_source(name))
