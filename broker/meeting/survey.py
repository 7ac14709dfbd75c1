"""Who has which card, who waits, and who has used how much: the meeting place as people are shown it."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from broker.hosts import HeldCard, Person, Turns, WaitingJob
from broker.meeting.locks import Folder
from broker.meeting.notes import VERSION, Board, Party
from labq.model.text import shorten

REMEDY = "Have everybody on that host set LABQ_LOCKS to one local folder of mode 1777."

_MOST = 32  # people in a listing, and cards or jobs of one
_LEAST_USE_S = 1.0


@dataclass
class _Tally:
    holds: dict[str, HeldCard] = field(default_factory=dict)
    waits: list[WaitingJob] = field(default_factory=list)
    use_s: float = 0.0


def look_at(path: Path) -> Turns:
    """For one who takes no part. It creates nothing."""
    try:
        with closing(Folder(path, create=False)) as folder:
            return survey(folder, Board(folder).read())
    except FileNotFoundError:
        return Turns(str(path))
    except OSError as error:
        return Turns(str(path), trouble=error.strerror)


def survey(folder: Folder, parties: Iterable[Party]) -> Turns:
    """A card counts as held only if its lock says so too. Raises OSError."""
    now, trouble = time.time(), None
    tallies: dict[str, _Tally] = {}
    for party in parties:
        tally, note = tallies.setdefault(party.person, _Tally()), party.note
        tally.use_s += party.use_s(now)
        for uuid, what in list(note.holds.items())[:_MOST]:
            if party.token in folder.holders(uuid):
                tally.holds[uuid] = HeldCard(note.indexes.get(uuid), shorten(uuid, 50), shorten(what, 100))
        if want := party.want(now):
            tally.waits.append(WaitingJob(want.count, shorten(want.what, 100), round(max(0.0, now - want.since), 1)))
        if party.is_present and note.version != VERSION:
            trouble = f"{party.person} takes turns by version {note.version}, and this labq by {VERSION}"
    if (mode := os.fstat(folder.fd).st_mode) & 0o007 != 0o007 and mode & 0o2070 != 0o2070:
        trouble = "other accounts may not write there"
    people = [
        Person(name, sorted(it.holds.values(), key=lambda card: card.index or 0), it.waits[:_MOST], round(it.use_s, 1))
        for name, it in tallies.items()
        if it.holds or it.waits or it.use_s >= _LEAST_USE_S
    ]
    people.sort(key=lambda person: (-len(person.holds), not person.waits, -person.use_s))
    return Turns(str(folder.path), people[:_MOST], trouble)
