"""A hub's local cluster with three hosts by SSH. As root they are isolated, and have a small disk."""

import math
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import redis

from broker.ledger import Ledger
from labq.errors import NoBroker
from tests.accounts import are_possible
from tests.chaos.cluster import CARDS, LEASE_S, PATIENCE_S, WORKERS, Cluster, Hit, Node
from tests.lab import is_alive
from tests.nvml import machine
from tests.sshhosts import SshHosts
from tests.waiting import wait_until

HOST_TIMEOUT_S = 3 * LEASE_S
HUB = "worker hub"
IS_ISOLATED = are_possible()

_ROOM = "900m"
_FAR_S = 0.04  # the delay of the last host's link
_SILENT_S = LEASE_S / 3  # two heartbeats
_CLOCKS_S = 0.5  # by which the ledger's count of a silence may differ from ours


class SshNode(Node):
    """`process` is its worker, which the hub starts and replaces."""

    def __init__(self, cluster, number):
        super().__init__(cluster, number)
        self.ssh = ssh = cluster.ssh.start(f"gpu{number}", isolated=IS_ISOLATED, room=_ROOM if IS_ISOLATED else None)
        ssh.relay.delay_s = _FAR_S if number == WORKERS - 1 else 0
        ssh.env |= cluster.machine_env(ssh.name, ssh.common_inside) | {"CHAOS_WORKER": self.name}
        self.heard_at = time.time()

    def host(self):
        with suppress(NoBroker):
            own = (host for host in self._cluster.book.hosts() if host.ssh_name == self.ssh.name)
            return next((host for host in own if is_alive(host.pid)), None)

    def wait_joined(self):
        """Until a worker of its own has been heard after this moment."""
        since = time.time()
        host = wait_until(lambda: self.heard_at > since and self.host(), f"{self.name} to be heard", PATIENCE_S)
        self.process = psutil.Process(host.pid)

    def check(self):
        assert is_alive(self.process.pid), f"{self.name} exited unasked"

    def logs(self):
        return list(self.ssh.home.glob(".labq/*/home/*/worker.log"))


class HubCluster(Cluster):
    """The hub has cards too. `absences` are the times at which it slept or was off, as [from, until]."""

    cards = (WORKERS + 1) * CARDS
    kinds = ("grid", "stages", "record", "group", "spread", "pinned")

    def __init__(self, root):
        super().__init__(root, LABQ_IDLE_S=900, CUDA_VISIBLE_DEVICES=None)
        self.ssh, self.absences = SshHosts(self), []
        self.witness = self.ssh.common
        self.python = self.root / "jobs-venv/bin/python"  # without packages, so that its copies are small

    def start(self):
        shutil.copy(Path(machine.__file__).with_name("pynvml.py"), self.witness)
        (self.witness / "probes").mkdir()
        (self.witness / "jobs.jsonl").touch()
        for name in ("probes", "jobs.jsonl"):  # hosts have another account
            (self.witness / name).chmod(0o777)
        self.run(sys.executable, "-m", "venv", "--without-pip", self.python.parents[1])
        self.nodes = [SshNode(self, number) for number in range(WORKERS)]
        self.env |= self.machine_env("hub", self.witness) | {"CHAOS_WORKER": HUB}
        # With the short lease, a connection is dropped whenever a busy machine is silent for three seconds.
        self.labq("host", "add", *self.names, timeout=5 * PATIENCE_S, LABQ_LEASE_S=None)
        for node in self.nodes:
            node.ssh.relay.cut()
        # A first group over all hosts starts every daemon, and brings the jobs' environment to each.
        ddp = {"ranks": WORKERS, "nodes": WORKERS}
        config = self.config(source=".", command="true", ddp=ddp, hosts=self.names, python=str(self.python))
        self.labq("grid", config, timeout=5 * PATIENCE_S)
        where = self.run(sys.executable, "-c", "from broker import local; print(local.url())").stdout.strip()
        self.book = Ledger(where, LEASE_S)
        self.thread(self._listen)
        for node in self.nodes:
            node.wait_joined()

    @property
    def names(self):
        return [node.ssh.name for node in self.nodes]

    def machine_env(self, name, witness):
        """For a machine that sees the witness at this path."""
        machine.Machine(self.witness / f"{name}.json", cards=CARDS)
        env = {"LABQ_TEST_NVML": witness / f"{name}.json", "PYTHONPATH": witness, "CHAOS_DIR": witness}
        return env | {"CHAOS_CARDS": self.cards, "CHAOS_OUTPUTS": 1, "CHAOS_LONG_BEATS": 12 * HOST_TIMEOUT_S}

    def keys_for(self, kind, number):
        """Isolated hosts do not reach the hub. No other worker can take the place of a pinned run's."""
        hosts = {"spread": self.names, "pinned": [self.names[number % WORKERS]]}
        keys = {"python": str(self.python), "host_timeout": f"{HOST_TIMEOUT_S}s"}
        return keys | ({"hosts": hosts[kind]} if kind in hosts else {})

    def own(self, words=""):
        """The hub's processes. Redis and ssh overwrite their environment, but stay in their folder."""
        found = []
        for process in self.running(words):
            with suppress(psutil.Error):
                is_here = any(Path(process.cwd()).is_relative_to(top) for top in (self.root / "home", self.dir))
                if is_here and process.name() != "sleep":  # which holds a host's namespaces
                    found.append(process)
        return found

    def _listen(self):
        """Note each host's silences, from the times of its heartbeats."""
        while not self.over.wait(0.1):
            with suppress(NoBroker, redis.RedisError):
                hosts = self.book.hosts()
                leases = dict(self.book.redis.zrange("labq:daemons", 0, -1, withscores=True))
                for node in self.nodes:
                    beats = (leases.get(host.id, 0) - LEASE_S for host in hosts if host.ssh_name == node.ssh.name)
                    last, now = node.heard_at, max(beats, default=0)
                    if now - last > _SILENT_S:
                        due = self._timed_out_at(last)
                        self.hits.append(Hit(node.name, due if due < now else math.inf, now, silent_since=last))
                    node.heard_at = max(last, now)

    def _timed_out_at(self, since):
        due = since + HOST_TIMEOUT_S - _CLOCKS_S
        for began, ended in self.absences:
            if began < due and ended > since:
                due += ended - max(began, since)
        return due

    def close(self):
        """`SshHosts` ends the processes, through this class's base."""
        if ssh := vars(self).pop("ssh", None):
            self.keep_logs()
            ssh.close()
        else:
            super().close()

    def keep_logs(self):
        """A host's disk goes with it."""
        for node in self.nodes:
            for log in node.logs():
                shutil.copy(log, self.root / f"{node.ssh.name}-worker.log")
