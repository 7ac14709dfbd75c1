"""The cluster under test, whose workers have two stand-in cards each. hub.py and colleagues.py have other kinds."""

import json
import os
import signal
import threading
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

import psutil

from broker.ledger import Ledger
from labq.errors import ExitCode, NoBroker
from tests.chaos.link import Link
from tests.lab import MARK, Lab
from tests.nvml.machine import Machine
from tests.waiting import wait_until

LEASE_S = 4
WORKERS = 3
CARDS = 2  # of each worker
PATIENCE_S = 120  # for whatever must happen in the end, on a busy machine
RUN_DIR = "runs/00000-sweep"  # in each project


@dataclass
class Hit:
    """A fault that may rightly cost an attempt: of any job on a worker, of one job or run, or with "" of any at all."""

    target: str
    began: float
    ended: float
    silent_since: float | None = None  # if it is a host's silence, which `began` only once it had lasted host_timeout


class Node:
    """A worker's host. Its processes have `name` in their environment."""

    def __init__(self, cluster, number):
        self._cluster, self.number, self.name, self.process = cluster, number, f"worker {number}", None

    def owns(self, process):
        """Whether a process is the worker, or comes from it."""
        with suppress(psutil.Error):
            env = process.environ()
            return (env.get(MARK), env.get("CHAOS_WORKER")) == (self._cluster.mark, self.name)
        return False

    def freeze_all(self):
        """Stop every process of the host, and return them."""
        stopped, new = [], [psutil.Process(self.process.pid)]
        while new:
            for each in new:
                with suppress(psutil.NoSuchProcess):
                    each.suspend()
            stopped += new
            new = [each for each in psutil.process_iter() if each not in stopped and self.owns(each)]
        return stopped


class SharingNode(Node):
    """One that shares the disk. `name` tells its worker from those that it had before."""

    def __init__(self, cluster, number):
        super().__init__(cluster, number)
        self.lives = 0
        self.link = Link(urlsplit(cluster.env["LABQ_BROKER"]).port)
        self._machine = Machine(cluster.hardware / f"nvml-{number}.json", cards=CARDS)

    def launch(self):
        self.lives += 1
        self.name = f"worker {self.number}.{self.lives}"
        env = {"LABQ_BROKER": self.link.url, "CHAOS_WORKER": self.name, "CUDA_VISIBLE_DEVICES": None}
        self.process = self._cluster.start_worker(wait=False, **env, **self._machine.env)

    def wait_joined(self):
        def has_joined():
            if self.process.poll() == ExitCode.NO_BROKER:
                self.launch()
            self.check()
            return self.host()

        wait_until(has_joined, f"{self.name} to join", PATIENCE_S)

    def check(self):
        assert self.process.poll() is None, f"{self.name} exited unasked; see {self.process.log}"

    def host(self):
        with suppress(NoBroker):
            return next((host for host in self._cluster.book.hosts() if host.pid == self.process.pid), None)


class Cluster(Lab):
    """What every kind of cluster has. Jobs write to `witness`, and `book` is its ledger."""

    def __init__(self, root, **settings):
        super().__init__(root, LABQ_LEASE_S=LEASE_S, **settings)
        self.nodes, self.hits, self.violations = [], [], []
        self.witness, self.book = self.root, None
        self.over = threading.Event()
        self.spawning = threading.Lock()

    def keys_for(self, kind, number):
        """Those that a run's config needs on this cluster."""
        return {}

    def job_dir(self, job):
        """Of a job as its log names it."""
        run, _, name = job.partition("/")
        return self.dir / run / RUN_DIR / "jobs" / name

    def spawn(self, *argv, **options):
        with self.spawning:  # Lab numbers the logs
            return super().spawn(*argv, **options)

    def patiently(self, call):
        """The answer of the ledger, once Redis is there to give one."""

        def answer():
            with suppress(NoBroker):
                return [call(self.book)]

        return wait_until(answer, "Redis", PATIENCE_S)[0]

    def latest_starts(self):
        """From the end of the jobs' log."""
        with open(self.witness / "jobs.jsonl", "rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - 200_000))
            return [json.loads(line) for line in log.read().split(b"\n")[:-1] if line.startswith(b'{"event": "start"')]

    def consumers(self):
        """Its own, and any that a producer started in its absence."""
        found = []
        for process in self.processes():
            with suppress(psutil.Error):
                if process.cmdline()[-2:] == ["-m", "results"]:
                    found.append(process)
        return found

    def thread(self, work, *arguments):
        """Start a thread whose failure is a violation."""

        def guarded():
            try:
                work(*arguments)
            except Exception as error:
                self.violations.append(str(error) if isinstance(error, AssertionError) else repr(error))

        thread = threading.Thread(target=guarded, daemon=True)
        thread.start()
        return thread


class SharedCluster(Cluster):
    """Redis, a consumer, and three workers that share the disk, each with a link of its own to Redis."""

    cards = WORKERS * CARDS
    kinds = ("grid", "stages", "record", "group", "spread")

    def __init__(self, root):
        settings = {"LABQ_IDLE_S": 1, "LABQ_ADVERTISE_ADDR": "127.0.0.1"}
        super().__init__(root, **settings, CHAOS_DIR=root, CHAOS_CARDS=self.cards, CHAOS_LONG_BEATS=100)
        self.hardware = self.root  # the folder that describes its hosts' cards, and has their meeting places

    def start(self):
        self.start_redis()
        self.book = self.ledger
        self.nodes = [SharingNode(self, number) for number in range(WORKERS)]
        for node in self.nodes:
            node.launch()
        self.consumer = self.start_consumer()
        for node in self.nodes:
            node.wait_joined()

    def start_redis(self):
        return super().start_redis("--appendfsync", "always")

    def keep_consumer(self):
        """Start the consumer if it was killed, as a service manager would. It exits if Redis is away just then."""

        def has_joined():
            if self.consumer.poll() in (-signal.SIGKILL, ExitCode.NO_BROKER):
                self.consumer = self.spawn("python", "-m", "results", cwd=self.root)
            assert self.consumer.poll() is None, f"the consumer exited unasked; see {self.consumer.log}"
            return any(each.pid == self.consumer.pid for each in self.patiently(Ledger.consumers))

        wait_until(has_joined, "the consumer", PATIENCE_S)

    def close(self):
        for node in self.nodes:
            node.link.close()
        super().close()
