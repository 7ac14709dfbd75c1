"""Keeping work whose cost grows with the run to a fixed share of the consumer's time."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Throttle:
    """After each piece of work it rests `rest_per_cost` times as long as that took, and at least `least_rest_s`."""

    def __init__(self, rest_per_cost: float, least_rest_s: float = 0.0, *, starts_resting: bool = False) -> None:
        self._rest_per_cost, self._least_rest_s = rest_per_cost, least_rest_s
        self._due_at = time.monotonic() + least_rest_s if starts_resting else 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    @contextmanager
    def working(self) -> Iterator[None]:
        """Work that raises stays due."""
        began = time.monotonic()
        yield
        now = time.monotonic()
        self._due_at = now + max(self._least_rest_s, self._rest_per_cost * (now - began))
