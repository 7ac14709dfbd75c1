"""The cards as a party may use them: what NVML says, with the others' bookings laid over it."""

from __future__ import annotations

import time
from collections.abc import Collection
from dataclasses import replace

from broker.hosts import Card
from workers.gpus import Gpus
from workers.turns.seat import Seat, Withheld

_LINGER_S = 2.0  # NVML lists a process for a moment after its death


class CardView:
    def __init__(self, gpus: Gpus, seat: Seat) -> None:
        self._gpus, self._seat = gpus, seat
        self._withheld: dict[str, Withheld] = {}
        self._booked_at: dict[str, float] = {}  # when anybody's job was last known to be on a card

    def look(self) -> bool:
        """Ask only the meeting place, which is quick. Says whether anything changed there."""
        before = self._withheld
        self._withheld = self._seat.look([card.uuid for card in self._gpus.cards]) if self._gpus.cards else {}
        self.was_booked([uuid for uuid, why in (*before.items(), *self._withheld.items()) if why.is_booked])
        return before != self._withheld

    def was_booked(self, uuids: Collection[str]) -> None:
        self._booked_at.update(dict.fromkeys(uuids, time.monotonic()))

    def read(self, own: Collection[str]) -> list[Card]:
        """As of the last look. `own` are the cards that this party's jobs are on."""
        recent = {uuid for uuid, at in self._booked_at.items() if time.monotonic() - at < _LINGER_S}
        return [self._overlaid(card, card.uuid in own) for card in self._gpus.read(recent.union(own))]

    def _overlaid(self, card: Card, is_own: bool) -> Card:
        if not (why := self._withheld.get(card.uuid)):
            return card
        if is_own or not why.is_booked or (card.unusable and not card.is_busy):
            return replace(card, withheld=why.text)
        # What computes there is a colleague's job, which will give the card back. So it is worth waiting for.
        return replace(card, withheld=why.text, unusable=None, is_busy=False, taken=0)
