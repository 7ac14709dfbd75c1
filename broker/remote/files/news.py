"""What hosts are copying for a run, or are held up by, for whoever waits for it. It fades unless it is said again."""

from __future__ import annotations

import json
import time
from typing import NamedTuple, cast

from broker.connection import reaching
from broker.ledger import Ledger

_FRESH_S = 3


class News(NamedTuple):
    text: str  # what follows the host's name in a sentence
    share: float | None = None  # of a copy, that is done
    is_trouble: bool = False


def post(ledger: Ledger, run: str, host: str, news: News) -> None:
    with reaching(ledger.url), ledger.redis.pipeline() as ask:
        ask.hset(f"labq:news:{run}", host, json.dumps([time.time(), *news]))
        ask.expire(f"labq:news:{run}", _FRESH_S)
        ask.execute()


def read(ledger: Ledger, run: str) -> dict[str, News]:
    """By host."""
    with reaching(ledger.url):
        found = cast("dict[str, str]", ledger.redis.hgetall(f"labq:news:{run}"))
    posts = {host: json.loads(text) for host, text in sorted(found.items())}
    return {host: News(*rest) for host, (at, *rest) in posts.items() if time.time() - at < _FRESH_S}
