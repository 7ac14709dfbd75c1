"""Finding the cluster: the broker that the environment names, or else the local one, started if need be."""

from __future__ import annotations

import time

from broker import local, ondemand, settings
from broker.connection import address_of, greet, reaching
from broker.hosts import Host
from broker.ledger import Ledger
from labq.errors import MachineFault

_WORKER_START_S = 60


def is_local() -> bool:
    return settings.broker_url() is None


def name() -> str:
    """What to call this cluster in a message, or to tell it from another."""
    url = settings.broker_url()
    return address_of(url) if url else f"the local cluster in {settings.home()}"


def connect() -> Ledger:
    if url := settings.broker_url():
        greet(url)
        return Ledger(url)
    ledger = Ledger(local.url())
    revive(ledger)
    return ledger


def connect_if_used() -> Ledger | None:
    """As `connect`, but a local cluster that is down and holds nothing is not started."""
    return connect() if not is_local() or local.is_up() or local.has_data() else None


def revive(ledger: Ledger) -> None:
    """Start the local Redis and its keeper, unless they run."""
    with local.lock(), reaching(ledger.url):
        local.start_redis()
        ledger.redis.ping()  # this connection stays open, and the keeper stops no Redis that has a client
        ondemand.keeper().ensure()


def standing_workers(ledger: Ledger) -> list[Host]:
    """The workers that somebody started by hand, and that take work."""
    return [host for host in ledger.hosts() if not host.on_demand and not host.stopping]


def _is_local(host: Host, pid: int) -> bool:
    return host.pid == pid and not host.ssh_name and bool(host.bookings or not host.stopping)


def local_workers(ledger: Ledger) -> list[Host]:
    """The local cluster's workers, once there is one. One that is finishing its last jobs stands for its successor."""
    daemon = ondemand.worker()
    deadline = time.monotonic() + _WORKER_START_S
    starts = 0
    while time.monotonic() < deadline:
        if hosts := standing_workers(ledger):
            return hosts
        if pid := daemon.pid():
            if hosts := [host for host in ledger.hosts() if _is_local(host, pid)]:
                return hosts
        elif starts:
            break
        else:
            starts += daemon.ensure()
        time.sleep(0.02)
    raise MachineFault(f"The local worker did not start: {daemon.last_log_line()}")
