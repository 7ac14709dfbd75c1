"""The hub's daemon that keeps a connection to each host, and a worker there, while there is work.

Workers outlive it, so it can be stopped and started again at any time.
"""

from __future__ import annotations

import logging
import os
import re
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import suppress

from broker import cluster, installation, settings
from broker.hosts import Host
from broker.ledger import Ledger
from broker.remote import registry, waking
from broker.remote.control import Control, hold
from broker.remote.files.fetching import Sweeper
from broker.remote.layout import RemoteHost
from broker.remote.registry import Trouble
from broker.remote.services import handlers
from broker.remote.ssh import Connection, LoginRefused, Unreachable, last_line
from broker.remote.wire import Handler, Server
from labq.errors import LabqError, MachineFault

logger = logging.getLogger("labq.link")

_LOOK_S = 0.1
_LINGER_S = 30
_SWEEP_S = 10  # between looks for outputs that are no longer wanted on a host
# The longest pauses between attempts, which double from one second.
_DOWN_PAUSE_S = 15
_FAULT_PAUSE_S = 300
_REFUSED_PAUSE_S = 3600  # at once, since servers ban an address after a few failed logins


class Link:
    """To one host. Each attempt has a thread of its own, so that a host that hangs holds up no other."""

    def __init__(self, name: str, hub: str, services: Mapping[str, Handler]) -> None:
        self.name, self._hub, self._services = name, hub, services
        self._sweeper = Sweeper(name)
        self._server: Server | None = None
        self._thread: threading.Thread | None = None
        self._session: subprocess.Popen[bytes] | None = None
        self._host: RemoteHost | None = None  # as it was when the session began
        self._pid: int | None = None  # the worker's, there
        self._has_joined = self._was_refused = False
        self._failures, self._retry_at, self._tried_at = 0, 0.0, 0.0

    @property
    def is_active(self) -> bool:
        return bool(self._thread and self._thread.is_alive())

    def want(self, woken_at: float) -> None:
        """Begin an attempt if one is due. A command's call makes it so, since the user may have mended something."""
        if self.is_active:
            return
        has_logged_in = self._was_refused and Connection(self.name).has_socket()
        if time.time() >= self._retry_at or woken_at > self._tried_at or has_logged_in:
            self._tried_at = time.time()
            self._thread = threading.Thread(target=self._attempt, name=self.name, daemon=True)
            self._thread.start()

    def follow(self, host: RemoteHost | None, workers: list[Host]) -> None:
        """Take in the host's present options, or that it was removed, and what the ledger says of its worker."""
        if (session := self._session) and host != self._host:
            self._has_joined = True  # so that this end is taken for no fault
            assert session.stdin
            session.stdin.close()
        elif not self._has_joined and (worker := next((each for each in workers if each.pid == self._pid), None)):
            self._has_joined, self._failures = True, 0
            logger.info("%s: its worker has joined", self.name)
            registry.update(self.name, offer=registry.offer_of(worker, self.name), trouble=None)

    def close(self) -> None:
        if self._server:
            self._server.shutdown()
            self._server.server_close()

    def _attempt(self) -> None:
        self._has_joined = self._was_refused = False
        try:
            self._attend()
            self._retry_at = self._tried_at + 1
        except Exception as error:
            if not isinstance(error, (LabqError, OSError)):
                logger.exception("%s: the link failed", self.name)
            self._was_refused = isinstance(error, LoginRefused)
            longest_s = _DOWN_PAUSE_S if isinstance(error, Unreachable) else _FAULT_PAUSE_S
            pause_s = _REFUSED_PAUSE_S if self._was_refused else min(longest_s, 2 ** min(self._failures, 10) - 0.5)
            self._failures, self._retry_at = self._failures + 1, time.time() + pause_s
            logger.warning("%s: %s", self.name, error)
            trouble = Trouble(str(error).rstrip("."), time.time(), isinstance(error, Unreachable), self._was_refused)
            with suppress(LabqError, OSError):
                registry.update(self.name, trouble=trouble, **({"asks": True} if self._was_refused else {}))
        finally:
            if session := self._session:
                with suppress(BrokenPipeError), session:
                    session.kill()
            self._session = self._pid = None

    def _attend(self) -> None:
        """Returns when the worker has left."""
        connection = Connection(self.name)
        if is_new := connection.open():
            registry.update(self.name, asks=False)
        with tempfile.TemporaryFile() as errors:
            with hold(self.name):
                if not (entry := registry.load().hosts.get(self.name)):
                    connection.close()
                    return
                control = Control(self._hub, entry.host)
                if not self._server:
                    self._server = Server(control.files_socket, self.name, self._services)
                    threading.Thread(target=self._server.serve_forever, daemon=True).start()
                opened_at = connection.opened_at()
                control.forward(is_new=is_new)  # first, as a worker that is there already waits for it
                python = control.install(lambda text: logger.info("%s: %s", self.name, text))
                registry.update(self.name, labq_python=python)
                self._host = entry.host
                self._session = session = control.attend(python, errors)
                assert session.stdout
                found = (re.fullmatch(rb"labq-worker (\d+)\n", line) for line in session.stdout)
                self._pid = next((int(match[1]) for match in found if match), None)
                if connection.opened_at() != opened_at:  # any command opens another. From here on, the session ends
                    raise Unreachable("the connection was lost")
            while (code := session.poll()) is None:
                self._sweeper.sweep()
                with suppress(subprocess.TimeoutExpired):
                    session.wait(_SWEEP_S)
            errors.seek(0)
            said = last_line(errors.read())
        if code > 0 and not connection.is_open():
            raise Unreachable("the connection was lost")
        if not self._has_joined:
            raise MachineFault(f"its worker did not start: {said}")
        logger.info("%s: its worker has left", self.name)
        if connection.is_open():
            self._sweeper.sweep()


class Links:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._services = ledger, handlers(ledger)
        self._links: dict[str, Link] = {}
        self._allowed: dict[tuple[str, str], list[str] | None] = {}  # the `hosts` of each live run's generation
        self._workers: list[Host] = []
        self._sought: set[str] = set()
        self._read_at = 0.0

    def check(self) -> bool:
        """Says whether there is anything to stay for."""
        known = registry.load()
        if time.monotonic() - self._read_at > settings.tick_s() / 2:
            self._read_at = time.monotonic()
            self._read_ledger()
        for name in known.hosts.keys() - self._links.keys():
            self._links[name] = Link(name, known.hub, self._services)
        for name, link in list(self._links.items()):
            entry, woken_at = known.hosts.get(name), waking.woken_at(name)
            link.follow(entry.host if entry else None, [each for each in self._workers if each.ssh_name == name])
            is_needed = any(allowed is None or name in allowed for allowed in self._allowed.values())
            if entry and (is_needed or name in self._sought or waking.is_called(name)):
                link.want(woken_at)
            elif not entry and not link.is_active:
                self._links.pop(name).close()
        has_work = bool(self._allowed and known.hosts) or not self._sought.isdisjoint(known.hosts)
        return has_work or any(link.is_active for link in self._links.values())

    def _read_ledger(self) -> None:
        allowed = {}
        for run in self._ledger.open_runs():
            if (progress := self._ledger.progress(run)) and not progress.phase.is_over:
                if (key := (run, progress.generation)) in self._allowed:
                    allowed[key] = self._allowed[key]
                elif entry := self._ledger.entry(run):
                    allowed[key] = entry.plan.policy.hosts
        self._allowed, self._workers, self._sought = allowed, self._ledger.hosts(), self._ledger.sought()


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    waking.note_installation()
    links, busy_at = Links(cluster.connect()), time.monotonic()
    # After an upgrade the keeper starts the new release's daemon, which brings that release to the hosts.
    while time.monotonic() - busy_at < min(_LINGER_S, settings.idle_s()) and installation.THIS.is_intact():
        try:
            if links.check():
                busy_at = time.monotonic()
        except (LabqError, OSError) as error:
            logger.warning("%s", error)
            time.sleep(settings.tick_s())
        time.sleep(_LOOK_S)
    os._exit(0)  # a handler's thread may be waiting for a host


if __name__ == "__main__":
    main()
