"""The one rule: which differences between frozen sources count, for jobs that touched this much of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from labq.model.code import ALIAS, Listing, Reads


def telling_files(listings: Sequence[Listing], reads: Reads) -> set[str]:
    """Every file that differs, except the papers and Python files that nothing shows the jobs to have used."""
    places = {place for listing in listings for place in listing.files}
    changed = {place for place in places if len({listing.files.get(place) for listing in listings}) > 1}
    return set(filter(_Use(listings, reads).counts, changed)) if changed else set()


def counts(place: str, listing: Listing, reads: Reads) -> bool:
    return _Use([listing], reads).counts(place)


def _folders_above(place: str) -> Iterator[str]:
    """From the top down."""
    yield ""
    yield from (place[: index + 1] for index, letter in enumerate(place) if letter == "/")


class _Use:
    def __init__(self, listings: Sequence[Listing], reads: Reads) -> None:
        self._reads = reads
        self._papers = {place for listing in listings for place in listing.papers}
        self._touched = {*reads.opened, *reads.named}
        self._mentioned: set[str] = set()
        for listing in listings:
            for place in list(self._touched):
                if (content := listing.files.get(place, "")).startswith(ALIAS):
                    self._touched.add(content.removeprefix(ALIAS))
            for place, names in listing.mentions.items():
                if reads.unseen or place in self._touched:
                    self._mentioned.update(names)
        holdings = [{*each.files, *(it for place in each.files for it in _folders_above(place))} for each in listings]
        self._everywhere = set.intersection(*holdings)

    def counts(self, place: str) -> bool:
        path, reads, is_python = PurePosixPath(place), self._reads, place.endswith(".py")
        if not (is_python or place in self._papers) or place in self._touched or path.name in self._mentioned:
            return True
        folders = list(_folders_above(place))
        # What was added or removed on the way to it, each with the folder in which that shows.
        news = [pair for pair in zip(folders, [*folders[1:], place], strict=True) if pair[1] not in self._everywhere]
        if any(folder in reads.listed for folder, _ in news):
            return True
        if is_python:
            return bool(reads.unseen) or any(self._would_import(folder, entry) for folder, entry in news)
        # Native code opens files unseen, but has their names from somewhere.
        is_near = folders[-1] in reads.listed or path.parent.name in self._mentioned
        is_near |= bool(reads.unseen) and path.suffix in self._mentioned  # as in `cat *.md`, or `${name}.md`
        return is_near or not reads.named.isdisjoint(folders)

    def _would_import(self, folder: str, entry: str) -> bool:
        path = PurePosixPath(entry)
        if path.name == "__init__.py":
            return path.parent.name in self._reads.imported
        return folder in self._reads.searched and path.name.removesuffix(".py") in self._reads.imported
