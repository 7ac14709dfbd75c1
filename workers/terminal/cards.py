"""The cards of a session, as the booking that a worker would have made."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from broker import settings
from broker.hosts import Booking, Card, Host
from labq.errors import BadInput
from labq.model.session import Session
from labq.model.spec import Resources
from labq.model.text import counted, spell_seconds
from workers.allocation import allocate
from workers.gpus import Gpus
from workers.machine import usable_cores
from workers.terminal.foreground import say
from workers.turns.interactive import borrow


@contextmanager
def booked(session: Session, request: Resources) -> Iterator[tuple[Booking, Sequence[int]]]:
    """Wait for the cards. Yields their booking, and the descriptors that hold it."""
    host = socket.gethostname()
    of_one_rank = 0 if request.gpus == 0 else 1 if request.ranks else max(1, request.gpus or 1)
    count = of_one_rank if session.gpus is None else session.gpus
    gpus = Gpus() if count else None
    if not (gpus and gpus.cards):
        if gpus and session.gpus:
            raise BadInput(f"{host} has no GPU to give: {gpus.absence}. Log in to a host with one, or drop --gpus.")
        if gpus:
            say(f"Running without a GPU, since on {host} {gpus.absence}. Cards of other hosts are not offered.")
        yield _booking(None, [], request), ()
        return
    # Inside a `labq shell` or a job, waiting would be for the very cards that this process holds.
    held = [card for card in gpus.cards if card.uuid in os.environ.get("LABQ_GPU_UUIDS", "").split(",")]
    if count > len(held or gpus.cards):
        has = f"{'the session around this one' if held else host} has {len(held or gpus.cards)}"
        raise BadInput(f"It needs {counted(count, 'GPU')}, and {has}. Ask for fewer with --gpus.")
    if held:
        yield _booking(gpus, held[:count], request), ()
        return
    with borrow(count, session.what, say) as loan:
        limit = f"for {spell_seconds(session.time_s)} at most" if session.time_s else "until this ends"
        say(f"GPU {', '.join(str(card.index) for card in loan.cards)} of {host} booked, {limit}.")
        if any(card.memory < (request.gpu_memory or 0) for card in loan.cards):
            say("That is a smaller card than the job's `gpu_memory`. CUDA_VISIBLE_DEVICES limits the choice.")
        yield _booking(gpus, loan.cards, request), loan.fds


def _booking(gpus: Gpus | None, cards: Sequence[Card], request: Resources) -> Booking:
    cores = usable_cores()
    host = Host("", "", queues=[], cores=cores, slots=settings.slots(cores), cards=gpus.cards if gpus else [])
    cpus = request.cpus and min(request.cpus, cores)
    booking = allocate(host, Resources(gpus=len(cards), gpu_ids=[card.uuid for card in cards], cpus=cpus))
    assert booking
    return replace(booking, in_bus_order=bool(gpus and gpus.are_in_bus_order()))
