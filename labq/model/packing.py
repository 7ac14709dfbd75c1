"""How many alike jobs a card has room for. Workers pack by this, and the closing summary advises by it."""

from __future__ import annotations

from labq.model.outcome import Outcome

MOST = 16  # jobs on a card; each has a CUDA context of its own, and more only take turns
_CONTEXT_BYTES = 512 << 20
_HEADROOM = 1.2
_IDLE_SHARE = 0.025  # of a card's time, for each job of the first guess


def booked_memory(peak: float) -> int:
    """Never less than a CUDA context, since a short job may pass between two samples."""
    return int(max(peak, _CONTEXT_BYTES) * _HEADROOM)


def room_for(peak: float, capacity: float, busy: float, raised_to: int = 0) -> int:
    """How many jobs fit in a card's memory and are likely to help, or the number that a worker has `raised_to`.

    `busy` is the share of time that one keeps the card so. The guess is generous, as that overstates small kernels.
    """
    guess = round((1 - busy) / _IDLE_SHARE)
    return max(1, int(min(MOST, capacity / booked_memory(peak), max(guess, raised_to))))


def limit_after(crowded: Outcome) -> int:
    """The most jobs of its stage that may share a card, after an attempt ran out of memory on a shared one."""
    return max(1, crowded.gpu_use.jobs * 2 // 3) if crowded.gpu_use else 1
