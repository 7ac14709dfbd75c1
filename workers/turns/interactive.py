"""Borrowing cards for a terminal, ahead of everybody's queued jobs. It needs no broker and no worker."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from broker.hosts import Card
from broker.meeting.notes import Want
from labq.errors import BadInput
from labq.model.text import counted
from workers.gpus import Gpus
from workers.turns.seat import POLL_S, Claim, Seat
from workers.turns.view import CardView

_NVML_S = 0.5  # between looks at what strangers do, and between looks at the meeting place once it has its cards


@dataclass(frozen=True)
class Loan:
    cards: list[Card]
    fds: list[int]  # a child that inherits these keeps the cards booked if this process is killed


@contextmanager
def borrow(count: int, what: str, on_wait: Callable[[str], None]) -> Iterator[Loan]:
    """Wait for `count` cards. `on_wait` is told why, whenever that changes. A host with no cards lends none."""
    gpus = Gpus()
    if not gpus.cards or not count:
        yield Loan([], [])
        return
    if count > len(gpus.cards):
        raise BadInput(f"That needs {count} GPUs, and this host has {len(gpus.cards)}. Ask for fewer.")
    seat, done = Seat(gpus.cards), threading.Event()
    view = CardView(gpus, seat)

    def stay() -> None:
        while not done.wait(_NVML_S):
            view.look()

    try:
        cards, claim = _wait(seat, view, count, what, on_wait)
        (thread := threading.Thread(target=stay, name="turns", daemon=True)).start()
        try:
            yield Loan(cards, [] if claim.fd is None else [claim.fd])
        finally:
            done.set()
            thread.join()
            seat.give_back(claim)
    finally:
        seat.leave()


def _wait(
    seat: Seat, view: CardView, count: int, what: str, on_wait: Callable[[str], None]
) -> tuple[list[Card], Claim]:
    since, read_at, told = time.time(), 0.0, None
    while True:
        if view.look() or time.monotonic() - read_at > _NVML_S:
            cards, read_at = view.read(()), time.monotonic()
        usable = [card for card in cards if not card.unusable]
        chosen = [card for card in usable if not card.withheld][:count]
        if len(chosen) == count and (claim := seat.take([card.uuid for card in chosen], what)):
            return chosen, claim
        could_start, was_waiting = len(usable) >= count, seat.is_waiting
        seat.wait_for(Want(count, [card.uuid for card in usable], since, what, is_urgent=True) if could_start else None)
        reasons = ", ".join(f"GPU {each.index} {why}" for each in cards if (why := each.unusable or each.withheld))
        if reasons != told and (was_waiting or not could_start):  # its own note may be all that it took
            on_wait(f"Waiting for {counted(count, 'GPU')}: {(told := reasons)}.")
        time.sleep(POLL_S)
