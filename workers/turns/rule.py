"""Whose turn it is. A pure function of the notes, so that every party comes to the same answer by itself."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from broker.meeting.notes import Want

GROUP_PATIENCE_S = 60.0


@dataclass(frozen=True)
class Waiter:
    token: int
    person: str
    want: Want
    holds: int  # the cards that its person has now, through any party
    use_s: float  # its person's


def rank(waiter: Waiter) -> tuple[float, ...]:
    """Terminals, then jobs that are gathering cards, then whoever would hold fewer, then whoever has used less."""
    want = waiter.want
    if want.is_urgent or want.is_gathering:
        return 0 if want.is_urgent else 1, want.since, waiter.token
    return 2, waiter.holds + want.count, waiter.use_s, want.since, waiter.token


def assign(free: Collection[str], waiters: Sequence[Waiter]) -> dict[str, Waiter]:
    """For whom each free card is kept. One that nobody waits for goes to anybody."""
    kept: dict[str, Waiter] = {}
    for waiter in (line := sorted(waiters, key=rank)):
        cards = [card for card in waiter.want.cards if card in free and card not in kept]
        cards.sort(key=lambda card: sum(card in other.want.cards for other in line))  # leave others what they need
        kept |= dict.fromkeys(cards[: waiter.want.count], waiter)
    return kept


def is_overdue(me: Waiter, overtaken: int, others: Collection[float]) -> bool:
    """Whether a job for several cards starts to gather them, though smaller ones always rank before it.

    `overtaken` counts the cards on which others have started a job since it began to wait. `others` is the recent use
    of each other person who has work. Without regard to that, long and large jobs would leave them crumbs.
    """
    return overtaken >= len(me.want.cards) and any(me.use_s <= use_s for use_s in others)


def must_make_way(cards: Collection[str], since: float, booked_at: float, now: float, unserved: Sequence[Want]) -> bool:
    """Whether a group that has these cards, and still waits for its other hosts, gives them back.

    It does so at once for an older group, so two groups never wait for each other. For any other job it does so in the
    end, which breaks a circle of waiting through that job. Its patience grows with its age, or it could starve.
    """
    rivals = [want for want in unserved if any(card in cards for card in want.cards)]
    if any(want.group_since is not None and want.group_since < since for want in rivals):
        return True
    return bool(rivals) and now - booked_at > max(GROUP_PATIENCE_S, booked_at - since)


def to_drain(own: Sequence[str], me: Waiter, others: Sequence[Waiter], kept: dict[str, Waiter]) -> dict[str, Waiter]:
    """Which of a party's own cards get no further job, and for whom. A shared card would otherwise never come free.

    `me` stands for the party as if it asked for one card.
    """
    drained: dict[str, Waiter] = {}
    for waiter in sorted(others, key=rank):
        missing = waiter.want.count - sum(each is waiter for each in kept.values())
        for card in [card for card in reversed(own) if card in waiter.want.cards and card not in drained][:missing]:
            if rank(waiter) < rank(Waiter(me.token, me.person, me.want, me.holds - len(drained) - 1, me.use_s)):
                drained[card] = waiter
    return drained
