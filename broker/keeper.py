"""The local cluster's keeper. It restarts what has died while a run is open, and stops Redis when nobody needs it."""

from __future__ import annotations

import logging
import os
import signal
import sys
import threading
import time
from typing import Any

from broker import installation, local, ondemand, renewal, settings
from broker.connection import reaching
from broker.ledger import Ledger
from broker.remote import registry
from labq.errors import LabqError

logger = logging.getLogger("labq.keeper")

_RESTART_S = 5  # the least time between two starts of one daemon


def other_clients(ledger: Ledger) -> int:
    """The connections to Redis besides this one."""
    with reaching(ledger.url):
        info: Any = ledger.redis.info("clients")
    return int(info["connected_clients"]) - 1


class Keeper:
    def __init__(self) -> None:
        self.ledger = Ledger(local.url())
        self.busy_at = time.monotonic()
        self.started_at: dict[str, float] = {}

    def check(self) -> None:
        if not installation.THIS.is_intact() and (python := renewal.working_python()):
            logger.warning("labq in %s was upgraded or deleted; going on with %s", sys.prefix, python)
            os.execv(python, [python, *ondemand.keeper().argv[1:]])  # keeps the process id and its lock
        with local.lock():
            if not local.is_up():
                logger.warning("Redis is gone; starting it again")
                local.start_redis()
            runs = self.ledger.open_runs()
            if runs:
                self.busy_at = time.monotonic()
            elif time.monotonic() - self.busy_at > settings.idle_s() and not other_clients(self.ledger):
                local.stop_redis(forget=True)
                os._exit(0)  # with the lock held, or a new cluster could take this keeper for its own
        if runs:
            renewal.replace_consumer(self.ledger)
            self.restart(ondemand.consumer(), unless=any(not each.on_demand for each in self.ledger.consumers()))
        if runs and self.ledger.needs_worker():
            self.restart(ondemand.worker(), unless=any(not host.on_demand for host in self.ledger.hosts()))
            self.restart(ondemand.link(), unless=not registry.in_use())

    def restart(self, daemon: ondemand.Process, *, unless: bool) -> None:
        now = time.monotonic()
        if not unless and now - self.started_at.get(daemon.name, -_RESTART_S) >= _RESTART_S and daemon.ensure():
            self.started_at[daemon.name] = now
            logger.info("started the %s", daemon.name)


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=stop.set).start())
    keeper = Keeper()
    while not stop.wait(settings.tick_s()) and settings.home().is_dir():
        try:
            keeper.check()
        except (LabqError, OSError) as error:
            logger.warning("%s", error)
    if not stop.is_set():  # LABQ_HOME was deleted, so no command could find this cluster again
        keeper.ledger.redis.shutdown(nosave=True)


if __name__ == "__main__":
    main()
