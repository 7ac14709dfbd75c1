"""Which code a job ran, and whether two jobs ran the same (see docs/explanation/source.md#the-same-code)."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, reduce
from operator import or_

from labq.model.code import UNKNOWN, Listing, Reads, load_listing, load_reads
from labq.model.outcome import Outcome
from results.code.listing import is_document, recover_listing
from results.code.rule import counts, telling_files
from results.rundir import RunDir


@dataclass(frozen=True)
class Code:
    """Equal ones are the same code. For others, ask `differences`."""

    source: str  # the digest of the frozen source, or else the path of the run that has none
    run: RunDir = field(compare=False)  # which holds the records that the digests name
    is_frozen: bool = True
    has_run: bool = True
    reads: str | None = None
    went_on_from: tuple[tuple[str, str], ...] = ()  # other sources, each with what was read of it


class RunCode:
    """Reads what it needs of a run directory once, and only if it is asked about differing sources."""

    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._current = run.read_info().source_digest
        self._known: dict[object, Code] = {}

    def of(self, outcome: Outcome) -> Code:
        """What gave this outcome. For a job that has not run, the run's present source."""
        has_run = outcome.source is not None or outcome.started is not None
        earlier = tuple(sorted(outcome.went_on_from.items())) if outcome.went_on_from else ()
        key = (source := outcome.source if has_run else self._current, has_run, outcome.reads, earlier)
        if key not in self._known:
            self._known[key] = Code(source or str(self._run.path), self._run, bool(source), *key[1:])
        return self._known[key]


def differences(codes: Iterable[Code]) -> list[str]:
    """The files whose differences could have changed what these jobs gave. Empty if they ran the same code.

    Where there is no telling, an entry in brackets says why. A job that has not run adds its source and no reads, so
    `differences([earlier, waiting])` is what in the code keeps the one's result from standing for the other.
    """
    distinct = frozenset(codes)
    if len({code.source for code in distinct}) < 2 and not any(code.went_on_from for code in distinct):
        return []
    return list(_differences(distinct, frozenset(code.run for code in distinct)))


def edits_since(code: Code, listing: Listing) -> list[str]:
    """The same for a job that is still to run, whose source need not be frozen yet."""
    found: set[str] = set()
    for source, digest in ((code.source, code.reads), *code.went_on_from):
        before = _listing(code.run, source) if code.is_frozen else None
        found |= telling_files([before, listing], _reads(code.run, digest)) if before else {"its unknown source"}
    return sorted(found)


def counts_for(code: Code, place: str, listing: Listing, *, is_config: bool) -> bool:
    """Whether a change to a file that is linked, and so not in the listing, counts. Only a paper may not."""
    if not (is_config or is_document(place, listing.files, ())):
        return True
    digests = (code.reads, *dict(code.went_on_from).values())
    return counts(
        place, replace(listing, papers=frozenset({place})), reduce(or_, (_reads(code.run, it) for it in digests))
    )


@lru_cache(maxsize=4096)
def _differences(codes: frozenset[Code], runs: frozenset[RunDir]) -> tuple[str, ...]:
    """`runs` is part of the cache's key, since one run may have a record that another has lost."""
    found = {f"(the source of {code.run.path.name} is not frozen)" for code in codes if not code.is_frozen}
    frozen, reads = [code for code in codes if code.is_frozen], []
    for code in frozen:
        if code.has_run:
            reads.append(_reads(code.run, code.reads))
        for source, digest in code.went_on_from:  # an edit to what the earlier part never touched is no mix
            reads.append(_reads(code.run, digest))
            found |= _compare(frozenset({(code.run, source), (code.run, code.source)}), reads[-1])
    if len({code.source for code in frozen}) > 1 and not _fit_one_source(frozen):
        touched = reduce(or_, set(reads)) if reads else UNKNOWN
        found |= _compare(frozenset((code.run, code.source) for code in frozen), touched)
    return tuple(sorted(found))


def _fit_one_source(codes: Sequence[Code]) -> bool:
    """Whether all would have given the same under one of their sources, as when only a later stage's script changed."""

    def fits(code: Code, other: Code) -> bool:
        if not code.has_run:
            return code.source == other.source
        works = ((code.source, code.reads), *code.went_on_from)
        return not any(
            _compare(frozenset({(code.run, source), (other.run, other.source)}), _reads(code.run, digest))
            for source, digest in works
            if source != other.source
        )

    return any(all(fits(code, other) for code in codes) for other in {code.source: code for code in codes}.values())


@lru_cache(maxsize=1024)
def _compare(sources: frozenset[tuple[RunDir, str]], reads: Reads) -> frozenset[str]:
    listings = {source: listing for run, source in sources if (listing := _listing(run, source))}
    lost = {f"(the files of source {it} in {run.path.name} are not known)" for run, it in sources if it not in listings}
    return frozenset(lost | telling_files(list(listings.values()), reads))


@lru_cache(maxsize=32)
def _listing(run: RunDir, source: str) -> Listing | None:
    return load_listing(run, source) or recover_listing(run, source)


@lru_cache(maxsize=1024)
def _reads(run: RunDir, digest: str | None) -> Reads:
    return load_reads(run, digest) or UNKNOWN
