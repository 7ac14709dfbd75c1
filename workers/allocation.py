"""Which cards, cores and memory a job gets: a pure function of the host, its bookings and the request."""

from __future__ import annotations

from dataclasses import replace

from broker.hosts import Booking, Card, Host, sized, suitable_cards
from labq.model.spec import Resources

_SLACK = 1e-9  # three thirds must make a whole


def allocate(host: Host, request: Resources) -> Booking | None:
    """What to book for a settled request, or None if it does not fit now."""
    request = sized(host, request)
    booking = _on_cards(host, request) if request.gpus else _on_cpus(host, request)
    if not booking or booking.cores > max(0, _free_cores(host)) + _SLACK:
        return None
    memory, ranks = request.memory or 0, request.ranks or 1
    if memory and 0 < host.memory < memory + sum(each.host_memory for each in host.bookings):
        return None
    return replace(booking, ranks=ranks, threads=max(1, booking.threads // ranks), host_memory=memory)


def spare(host: Host, waiting: Resources) -> Host:
    """The host without what a waiting request could use, so that what runs on the rest cannot delay it."""
    wanted = suitable_cards(host, waiting) if waiting.gpus else []
    wanted += [card for card in host.cards if card.withheld]  # only the waiting request can take its turn for those
    cards = [replace(card, unusable="is being kept free") if card in wanted else card for card in host.cards]
    cores = (waiting.cpus or 0) if waiting.gpus else host.cores
    return replace(host, cards=cards, bookings=[*host.bookings, Booking(cores=cores, host_memory=waiting.memory or 0)])


def cards_wanted(host: Host, request: Resources) -> tuple[int, list[Card]]:
    """How many more cards a request needs from the other parties on the host, and which would do.

    It needs none while it waits for something else as well, such as cores or this worker's own jobs.
    """
    request = sized(host, request)
    alone = replace(host, cards=[replace(card, withheld=None) for card in host.cards])
    if not request.gpus or not (booking := allocate(alone, request)):
        return 0, []
    fitting = [card for card in suitable_cards(alone, request) if _fits(alone, card, booking.share, booking.memory)]
    others = [card for card in fitting if not _booked_share(host, card)]
    return min(len(others), max(1, request.gpus - len(fitting) + len(others))), others


def has_room(host: Host, *, cardless_work: bool) -> bool:
    """Whether some job could start, or wait its turn for a colleague's card.

    On a host with cards, free cores count only while jobs without one are about.
    """
    if any(not card.unusable and _booked_share(host, card) < 1 - _SLACK for card in host.cards):
        return True
    return (cardless_work or not host.cards) and has_free_slot(host)


def has_free_slot(host: Host) -> bool:
    return allocate(host, Resources(gpus=0)) is not None


def _on_cpus(host: Host, request: Resources) -> Booking:
    cores = max(request.cpus or 0, (request.ranks or 1) * host.cores / host.slots)
    return Booking(cores=cores, threads=request.cpus or max(1, int(cores)))


def _on_cards(host: Host, request: Resources) -> Booking | None:
    count, memory = request.gpus or 0, request.gpu_memory or 0
    # A job has its cards to itself, unless it says how many may share one, or how much memory it needs.
    # AUTO is still here only when one worker judges another's room, and then counts as 1.
    share = 1 / max(1, request.per_gpu) if request.per_gpu else 0.0 if memory else 1.0
    fitting = [card for card in suitable_cards(host, request) if _fits(host, card, share, memory)]
    if len(fitting) < count:
        return None
    chosen = sorted(fitting, key=lambda card: (_booked_share(host, card), card.index))[:count]  # spread before sharing
    part = share or memory / min(card.memory for card in chosen)
    threads = request.cpus or max(1, int(host.cores * part * count / len(host.cards) + _SLACK))
    uuids = [card.uuid for card in sorted(chosen, key=lambda card: card.index)]
    indexes = sorted(card.index for card in chosen)
    return Booking(uuids, share, memory, cores=request.cpus or 0, threads=threads, indexes=indexes)


def _fits(host: Host, card: Card, share: float, memory: int) -> bool:
    booked = sum(booking.memory for booking in host.bookings if card.uuid in booking.cards)
    return (
        not card.unusable
        and not card.withheld
        and _booked_share(host, card) + (share or memory / card.memory) <= 1 + _SLACK
        and booked + memory <= card.memory - card.taken
    )


def _booked_share(host: Host, card: Card) -> float:
    return sum(b.share or b.memory / card.memory for b in host.bookings if card.uuid in b.cards)


def _free_cores(host: Host) -> float:
    return host.cores - sum(booking.cores for booking in host.bookings)
