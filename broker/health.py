"""Whether a Redis is set up to keep a ledger."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from broker.connection import reaching
from broker.ledger import Ledger
from labq.errors import NoBroker


def redis_warnings(ledger: Ledger) -> list[str]:
    return redis_risks(ledger) or []


def redis_risks(ledger: Ledger) -> list[str] | None:
    """Each names a way to lose the ledger, and the remedy. INFO is asked, since hosted servers refuse CONFIG."""
    info: Any = {}
    with suppress(NoBroker), reaching(ledger.url):  # an ACL may deny it
        info = ledger.redis.info()
    if not info:
        return None
    warnings = []
    if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        warnings.append(
            f"Redis may evict keys ({policy}), and with them a run's jobs. Set `maxmemory-policy noeviction`."
        )
    if not info.get("aof_enabled", True):
        warnings.append("Redis does not persist each change, so a restart loses runs. Set `appendonly yes`.")
    return warnings
