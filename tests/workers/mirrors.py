"""A hub and hosts in the test's own process: a real ledger and real sockets, with no ssh between them."""

import sys
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest

from broker.remote.files.serving import Files
from broker.remote.layout import Posting, RemoteHost
from broker.remote.wire import Server
from labq.model.outcome import Outcome
from workers import workspaces
from workers.remote import mirror
from workers.remote.environment import JobEnvironment
from workers.remote.site import Site


class Hosts:
    def __init__(self, ledger, root, stack):
        self.ledger, self._root, self._stack = ledger, root, stack
        self.handlers = Files(ledger).handlers()
        self.current = None  # the one on which attempts run; None for the hub

    def add(self, name, **options):
        socket = Path(self._stack.enter_context(tempfile.TemporaryDirectory()), "wire")  # its path must be short
        server = self._stack.enter_context(Server(socket, name, self.handlers))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        self._stack.callback(server.shutdown)
        self.current = Site(Posting("hub", RemoteHost(name, str(self._root / name), **options), str(socket)))
        self._stack.callback(self.current.close)
        return self.current

    def enter(self, entry, *jobs):
        self.ledger.open(entry)
        self.ledger.put_jobs(entry.id, [(job, Outcome()) for job in jobs])
        self.ledger.seal(entry.id)
        return entry


@pytest.fixture
def hosts(ledger, tmp_path_factory, monkeypatch):
    """Jobs get this very Python. tests/workers/remote/test_job_environment.py has the copying of one."""
    with ExitStack() as stack:
        hosts = Hosts(ledger, tmp_path_factory.mktemp("hosts"), stack)
        monkeypatch.setattr(workspaces, "site", lambda: hosts.current)
        monkeypatch.setattr(mirror, "environment_for", lambda *_: JobEnvironment(sys.executable))
        yield hosts
