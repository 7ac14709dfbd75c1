"""One party's place at the meeting: the cards that it has, its note, and what it makes of the others'."""

from __future__ import annotations

import logging
import os
import secrets
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from broker import settings
from broker.hosts import Card, Turns
from broker.meeting.locks import TOKENS, Folder, let_go
from broker.meeting.notes import FRESH_S, VERSION, Board, Note, Party, Want, as_text, decayed
from broker.meeting.survey import REMEDY, survey
from labq.model.text import shorten
from workers.turns.rule import Waiter, assign, is_overdue, to_drain

logger = logging.getLogger("labq.worker")

POLL_S = 0.04  # while it waits for a card; nothing announces that a lock has gone

_REWRITE_S = 1.0
_PATIENCE_S = 3.0  # with a party that has all the cards that it asked for, and does not take them
_PARDON_S = 60.0  # after which it is heard again, as it may only have been slow
_FIRST_S = 0.5  # in line, before a job gathers: a colleague's next job takes a moment to ask
_SETTLE_S = 1.0  # for the holders to lock their cards again, after the folder was replaced


class Withheld(NamedTuple):
    """Why a card may not be taken."""

    text: str  # continues "GPU 0"
    is_booked: bool = False  # another party has it, as against one that is next in turn


@dataclass(eq=False)
class Claim:
    cards: Sequence[str]
    what: str
    fd: int | None  # the cards are booked for as long as any process has it. None while there is no meeting place


class Seat:
    """For one thread at a time. Where the meeting place cannot be used, it says so once, and every card is free."""

    def __init__(self, cards: Sequence[Card] = ()) -> None:
        self._token = 1 + secrets.randbelow(TOKENS - 1)
        name, indexes = as_text(os.environ.get("LABQ_USER", "")), {card.uuid: card.index for card in cards}
        self._me = Party(self._token, os.geteuid(), Note(VERSION, time.time(), name, indexes=indexes))
        self._place: tuple[Folder, Board, int] | None = None  # with the descriptor of its presence
        self._claims: list[Claim] = []
        self._want: Want | None = None
        self._starts = 0
        self._unsettled_until = 0.0
        self._others_starts: dict[int, int] = {}
        self._overtaken = 0  # the cards that others have taken while this want waited
        self._first_since: float | None = None  # from when this want has been first in line for a free card
        self._served: dict[tuple[int, float], float] = {}  # by token and want: since when all its cards are free
        self._fault: tuple[float, str] | None = None  # the latest, and when it was
        self._has_left = False
        self.unserved: list[Want] = []  # of other parties, for which too few cards were free at the last look

    @property
    def is_waiting(self) -> bool:
        return self._want is not None

    def wait_for(self, want: Want | None) -> None:
        """One with the same `since` is the same job, and keeps its place."""
        want = want and replace(want, what=as_text(want.what))
        if want and self._want and want.since == self._want.since:
            want = replace(want, is_gathering=self._want.is_gathering)
        else:
            self._overtaken, self._first_since = 0, None
        if want != self._want:
            self._want = want
            self._post()

    def look(self, uuids: Sequence[str]) -> dict[str, Withheld]:
        """Those of these cards that it may not take now, each with the reason. Call it at least once a second."""
        if not (place := self._attend()):
            return {}
        folder, board, _ = place
        if abs(time.time() - self._me.note.written) >= _REWRITE_S:
            self._post()
        if time.monotonic() < self._unsettled_until:
            return dict.fromkeys(uuids, Withheld("is kept free while the meeting place is made anew"))
        try:
            parties = {party.token: party for party in (*board.read(), self._me)}
            return self._judge(uuids, folder, parties)
        except OSError as error:
            self._complain(error)
            return {}

    def turns(self) -> Turns:
        """To be shown."""
        found = Turns(str(settings.locks()))
        if self._place:
            with suppress(OSError):
                found = survey(self._place[0], self._place[1].read())
        if self._fault and time.monotonic() - self._fault[0] < FRESH_S:
            return Turns(found.place, found.people, self._fault[1])
        return found

    def take(self, uuids: Sequence[str], what: str, *, keep_waiting: bool = False) -> Claim | None:
        """None if another party was quicker. `keep_waiting` is for a job that passes the one which waits."""
        claim, own = Claim(uuids, as_text(what), None), self._own_cards()
        if self._place:
            try:
                claim.fd = self._place[0].claim(uuids, self._token)
                if any(self._place[0].holders(uuid) - {self._token} for uuid in uuids if uuid not in own):
                    let_go(claim.fd)
                    return None
            except OSError as error:
                self._complain(error)
        self._claims.append(claim)
        self._starts += len(uuids)
        self._want = self._want if keep_waiting else None
        self._post()
        return claim

    def give_back(self, claim: Claim) -> None:
        self._claims.remove(claim)
        self._post()  # first, so that whoever finds the card free also finds the right count
        if claim.fd is not None:
            let_go(claim.fd)

    def leave(self) -> None:
        """Its note stays, for its use."""
        self._want, self._has_left = None, True
        self._post()
        self._close()

    def _judge(self, uuids: Sequence[str], folder: Folder, parties: Mapping[int, Party]) -> dict[str, Withheld]:
        now, own = time.time(), self._own_cards()
        holds: Counter[str] = Counter()
        use: dict[str, float] = {}
        for party in parties.values():
            holds[party.person] += len(party.note.holds) if party.is_present else 0
            use[party.person] = use.get(party.person, 0.0) + party.use_s(now)

        def as_waiter(party: Party, want: Want) -> Waiter:
            return Waiter(party.token, party.person, want, holds[party.person], use[party.person])

        waiters = [as_waiter(party, want) for party in parties.values() if (want := party.want(now))]
        # Also the cards that only others may use, as those may well be all that they need.
        every = {*uuids, *(uuid for waiter in waiters for uuid in waiter.want.cards)}.difference(own)
        holders = {uuid: min(tokens) for uuid in every if (tokens := folder.holders(uuid) - {self._token})}
        free = every.difference(holders)
        still = {token for token, party in parties.items() if now - party.note.written > 2 * _REWRITE_S}
        waiters = self._without_dawdlers(waiters, free, still)
        kept, others = assign(free, waiters), [each for each in waiters if each.token != self._token]
        served = Counter(each.token for each in kept.values())
        self.unserved = [each.want for each in others if served[each.token] < each.want.count]
        self._count_starts(parties)
        if self._want and self._want.count > 1 and not self._want.is_gathering:
            busy = {each.person for each in others}.union(+holds).difference([self._me.person])
            rivals = [use[person] for person in busy]
            self._consider_gathering(as_waiter(self._me, self._want), rivals, is_first=self._token in served)
        due = kept | to_drain(list(own), as_waiter(self._me, Want(1, [], now)), others, kept)
        reasons = {uuid: Withheld(f"is kept for {it.person}") for uuid, it in due.items() if it.token != self._token}
        reasons |= {uuid: Withheld(_booked_by(parties.get(token), uuid), True) for uuid, token in holders.items()}
        return {uuid: reasons[uuid] for uuid in uuids if uuid in reasons}

    def _without_dawdlers(self, waiters: Sequence[Waiter], free: set[str], still: set[int]) -> list[Waiter]:
        """Idle cards go to anybody, also if a note goes on asking for them.

        A party that stands `still` is no dawdler. Its want lapses by itself, and counts again as soon as it is back.
        """
        now = time.monotonic()
        wants = {(each.token, each.want.since): each for each in waiters}
        timed = {key for key, each in wants.items() if each.token not in still}
        self._served = {key: since for key, since in self._served.items() if key in timed and now - since < _PARDON_S}
        late = {key: since for key, since in self._served.items() if now - since > _PATIENCE_S}
        heard = [each for key, each in wants.items() if key not in late]
        counts = Counter(each.token for each in assign(free, heard).values())
        self._served = late | {
            key: self._served.get(key, now)
            for key, each in wants.items()
            if each.token != self._token and counts[each.token] >= min(each.want.count, len(set(each.want.cards)))
        }
        return heard

    def _count_starts(self, parties: Mapping[int, Party]) -> None:
        starts = {token: party.note.starts for token, party in parties.items() if token != self._token}
        self._overtaken += sum(max(0, count - self._others_starts.get(token, count)) for token, count in starts.items())
        self._others_starts = starts

    def _consider_gathering(self, me: Waiter, rivals: Sequence[float], *, is_first: bool) -> None:
        """A job for several cards keeps its turn once it has come."""
        now = time.monotonic()
        self._first_since = (self._first_since or now) if is_first else None
        if now - (self._first_since or now) >= _FIRST_S or is_overdue(me, self._overtaken, rivals):
            self._want = replace(me.want, is_gathering=True)
            self._post()

    def _own_cards(self) -> dict[str, str]:
        return {uuid: claim.what for claim in self._claims for uuid in claim.cards}

    def _post(self, inherited_s: float = 0.0) -> None:
        now, last = time.time(), self._me.note
        age_s = max(0.0, now - last.written)
        use_s = decayed(last.use_s, age_s) + len(last.holds) * age_s + inherited_s
        note = replace(last, written=now, holds=self._own_cards(), want=self._want, use_s=use_s, starts=self._starts)
        self._me = Party(self._token, self._me.uid, note)
        if self._place:
            try:
                self._place[1].post(self._token, note)
            except OSError as error:
                self._complain(error)

    def _attend(self) -> tuple[Folder, Board, int] | None:
        if self._place and self._place[0].is_gone():
            self._close()
            self._unsettled_until = time.monotonic() + _SETTLE_S
        if not self._place and not self._has_left:
            try:
                self._join(Folder(settings.locks()))
            except OSError as error:
                self._complain(error)
        return self._place

    def _join(self, folder: Folder) -> None:
        try:
            self._place = folder, (board := Board(folder)), folder.attend(self._token)
        except OSError:
            folder.close()
            raise
        for claim in self._claims:
            former, claim.fd = claim.fd, folder.claim(claim.cards, self._token)
            if former is not None:  # under the same number, which a job that is just starting may have been given
                os.dup2(claim.fd, former, inheritable=False)
                os.close(claim.fd)
                claim.fd = former
        self._post(board.inherit(self._me))

    def _close(self) -> None:
        if self._place:
            folder, _, presence = self._place
            self._place = None
            let_go(presence)
            with suppress(OSError):
                folder.close()

    def _complain(self, error: OSError) -> None:
        if not self._fault:
            logger.warning("Cannot take fair turns in %s: %s. %s", settings.locks(), error.strerror, REMEDY)
        self._fault = time.monotonic(), str(error.strerror)


def _booked_by(party: Party | None, uuid: str) -> str:
    what = party and shorten(party.note.holds.get(uuid, ""), 100)
    return f"is booked by {party.person if party else 'a colleague'}" + (f" for {what}" if what else "")
