"""What a submit says about its frozen source: where jobs would notice it, and a copy that is large."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from copy import deepcopy

from labq.model.text import first_few
from producers.source import data
from producers.source.entries import DATA, GITIGNORE, IGNORE_OPTION, Copy, Link, is_within
from producers.source.snapshot import Snapshot
from producers.submission import SnapshotOptions

MUCH_BYTES = 100 * 10**6

_COMMAND = "the command"


def notes_on(snapshot: Snapshot, options: SnapshotOptions, commands: Sequence[Sequence[str]]) -> Iterator[str]:
    habits, entries = deepcopy(snapshot.habits), snapshot.entries
    habits.read(_COMMAND, "\n".join(map(" ".join, commands)).encode(errors="replace"))
    links = {place: entry for place, entry in entries.items() if isinstance(entry, Link) and entry.is_folder}
    linked = {place for place, link in links.items() if link.reason in (DATA, GITIGNORE, IGNORE_OPTION, "dataset")}
    if options.own_workdir:
        linked |= {place[:-1] for place in options.shared if place.endswith("/") and place[:-1] in entries}
    walker = habits.walks_root or habits.walks
    if missed := sorted(place for place in linked if habits.walks_root or (habits.walks and "/" in place)):
        yield (
            f"Warning: {walker} walks folders, and a walk from above does not enter {first_few(missed)}, since "
            "jobs get a link there. If it should, have the script walk {source}, which is the project itself."
        )
    elif missed := sorted(place for place in snapshot.too_large if "/" in place):
        yield (
            f"Warning: jobs get {first_few(missed)} as a link, since labq links no more than {data.MAX_UNFOLDED:,} "
            "files one by one. A walk from a folder above does not enter it. If jobs walk that, give it to them as "
            f"{{source}}/{os.path.dirname(missed[0])}. If not, list it under `shared`."
        )

    words = {os.path.normpath(word) for command in commands for part in command for word in part.split()}
    has_file_links = any(isinstance(entry, Link) and entry.reason == DATA for entry in entries.values())
    if habits.finds_files and has_file_links:
        yield f"Warning: {habits.finds_files} has `find -type f`, which skips the links to your data. Write `find -L`."
    for place in sorted(habits.installs.keys() & {_COMMAND, *words}):
        yield (
            f"Warning: {place} runs `{habits.installs[place]}`, which would point your environment at this run's "
            "frozen copy. Run it yourself before the submit, and take it out of the job."
        )

    if snapshot.bytes > MUCH_BYTES:
        weights: Counter[str] = Counter()
        for place, entry in entries.items():
            if isinstance(entry, Copy) and not is_within(place, options.shared):
                weights[place.partition("/")[0]] += entry.size
        again = ", and again for each job that runs at once" if options.own_workdir else ""
        most = "".join(f" {size / 1e6:,.0f} MB of it is {top}." for top, size in weights.most_common(1))
        yield (
            f"The frozen source copies {snapshot.bytes / 1e6:,.0f} MB{again}.{most} "
            "List what jobs only read under `snapshot.ignore`, and it is linked instead."
        )
