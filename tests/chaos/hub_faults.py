"""The faults of a hub and its hosts. A silence excuses nothing by itself: hub.py measures how long it was."""

import errno
import glob
import math
import os
import shutil
import signal
import time
from contextlib import contextmanager, suppress

import redis

from broker.remote.ssh import digest
from tests.chaos.cluster import LEASE_S, PATIENCE_S
from tests.chaos.faults import Fault, deck_of, look_for, send
from tests.chaos.hub import HOST_TIMEOUT_S, HUB, IS_ISOLATED
from tests.lab import is_alive
from tests.waiting import wait_until

_LINK = "-m broker.remote.link"
_LARGE_BYTES = 100_000


class HubFault(Fault):
    def while_it_waits(self):
        """Up to just short of host_timeout."""
        return self.rng.choice([self.moment(), self.rng.uniform(LEASE_S, HOST_TIMEOUT_S - LEASE_S)])

    def outlast_lease(self):
        super().outlast_lease(HOST_TIMEOUT_S + 1)

    def heard_again(self):
        self.node.wait_joined()
        return True

    # A host's link

    def cut_link(self):
        self.node.ssh.relay.cut()
        return self.heard_again()

    def kill_ssh(self):
        send(found := self.cluster.connections(f"{digest(self.node.ssh.name)}.ssh"), signal.SIGKILL)
        return found and self.heard_again()

    def drop_link(self):
        return self._fail(self.node.ssh.relay.down, self.while_it_waits())

    def stall_link(self):
        return self._fail(self.node.ssh.relay.stall, self.while_it_waits())

    def outlast_host_timeout(self):
        return self._fail(self.rng.choice([self.node.ssh.relay.down, self.node.ssh.relay.stall]))

    def _fail(self, how, seconds=None):
        how()
        self.pass_time(seconds)
        self.node.ssh.relay.heal()
        return self.heard_again()

    def kill_transfer(self):
        """While a large file is arriving: cut every link, or kill ssh, or the daemon that receives it."""

        def arriving():
            return (file for run in self.users.live() for file in glob.glob(f"{run.dir}/.labq/incoming-*/*"))

        def is_under_way():
            with suppress(FileNotFoundError):
                return any(os.path.getsize(file) > _LARGE_BYTES for file in arriving() if file not in before)

        before = set(arriving())  # left by earlier faults
        processes = self.rng.choice([self.cluster.own(_LINK), self.cluster.connections(), []])
        if has_found := look_for(is_under_way, 10 * LEASE_S):
            processes = [process for process in processes if is_alive(process.pid)]
            send(processes, signal.SIGKILL)
            for node in () if processes else self.cluster.nodes:
                node.ssh.relay.cut()
        return has_found

    def kill_link_daemon(self):
        send(found := self.cluster.own(_LINK), signal.SIGKILL)
        time.sleep(LEASE_S)
        return found

    def freeze_link_daemon(self):
        return (found := self.cluster.own(_LINK)) and self.freeze(found, self.any_time())

    # A host

    def replace_worker(self):
        wait_until(lambda: not is_alive(self.node.process.pid), f"{self.node.name} to exit", PATIENCE_S)
        return self.heard_again()

    def kill_host(self):
        with self.hitting(self.node.name):
            processes = self.node.freeze_all()
            self.node.ssh.relay.cut()
            send(processes, signal.SIGKILL)
        return self.replace_worker()

    def freeze_worker(self):
        return self.freeze([self.node.process]) and self.heard_again()

    def freeze_host(self):
        return self.freeze(self.node.freeze_all(), self.while_it_waits()) and self.heard_again()

    def fill_disk(self):
        """To the last byte, again whenever labq has made room, and until the jobs that were running have ended."""

        def is_quiet():
            try:
                os.posix_fallocate(file.fileno(), file.seek(0, os.SEEK_END), shutil.disk_usage(filler).free or 1)
            except OSError as error:
                assert error.errno == errno.ENOSPC, error
            return not self.runners()

        filler = self.node.ssh.home / "filler"
        with self.hitting(self.node.name), open(filler, "wb") as file:
            wait_until(is_quiet, f"the jobs of {self.node.name} to end", PATIENCE_S)
            time.sleep(LEASE_S)
            filler.unlink()
        return True

    # The hub

    def kill_consumer(self):
        send(found := self.cluster.consumers(), signal.SIGKILL)
        time.sleep(LEASE_S)
        return found

    def kill_redis(self):
        with self._durable():
            send(found := self.cluster.own("redis-server"), signal.SIGKILL)
        return found

    def freeze_redis(self):
        return (found := self.cluster.own("redis-server")) and self.freeze(found, self.any_time())

    def sleep_hub(self):
        with self._absence() as processes:
            time.sleep(self.rng.choice([LEASE_S, HOST_TIMEOUT_S + LEASE_S]))
        send(processes, signal.SIGCONT)
        return True

    def reboot_hub(self):
        with self.hitting(HUB), self._durable():
            with self._absence() as processes:
                send(processes, signal.SIGKILL)
                time.sleep(self.rng.choice([LEASE_S, HOST_TIMEOUT_S + LEASE_S]))
            self.cluster.labq("status")
        return True

    @contextmanager
    def _absence(self):
        """Stop every process of the hub. A producer that was submitting may have its run sealed without it."""
        cluster, stopped = self.cluster, []
        with cluster.spawning:
            while new := [each for each in cluster.own() if each not in stopped]:
                send(new, signal.SIGSTOP)
                stopped += new
            cluster.absences.append(absence := [time.time(), math.inf])
            started = {start["job"].partition("/")[0] for start in cluster.latest_starts()}
            for run in self.users.live():
                run.needs_resume |= run.name not in started or bool(run.resumes)
            yield stopped
            absence[1] = time.time()

    @contextmanager
    def _durable(self):
        """By default Redis puts off writes while its disk is busy, and a kill would lose them as a power cut does."""

        def is_set():
            with suppress(redis.RedisError):
                return self.cluster.book.redis.config_set("appendfsync", "no")

        wait_until(is_set, "Redis", PATIENCE_S)
        yield
        wait_until(is_set, "Redis", PATIENCE_S)


KINDS = deck_of(
    {
        ("mortal worker",): "kill_worker kill_host shut_down_host drain_worker requeue_worker",
        ("worker",): "cut_link kill_ssh drop_link stall_link outlast_host_timeout freeze_worker freeze_host kill_runner"
        + " fill_disk" * IS_ISOLATED,
        ("transfer",): "kill_transfer",
        ("link",): "kill_link_daemon freeze_link_daemon",
        ("consumer",): "kill_consumer freeze_consumer",
        ("producer",): "kill_producer kill_producer_while_submitting cancel_run resume_twice",
        ("redis",): "kill_redis freeze_redis",
        ("redis", "link", "consumer", "producer"): "sleep_hub reboot_hub",
    }
)
