"""The results consumer. It holds the runs that it may serve, and wakes their followers when they change."""

from __future__ import annotations

import gc
import logging
import os
import signal
import sys
import threading
import time
from contextlib import suppress

from broker import cluster, mail_check, settings
from broker.hosts import Daemon
from broker.ledger import Ledger
from broker.records import RunEntry
from labq.errors import LabqError, NoBroker
from labq.files import exists_now
from results.follower import RunFollower
from results.mail.smtp import examine_server
from results.rundir import RunDir

logger = logging.getLogger("labq.consumer")

_YIELD_S = 1.5  # longer than a standing consumer's heartbeat


class Consumer:
    def __init__(self, ledger: Ledger) -> None:
        self._record = Daemon.this_process()
        self.id = self._record.id
        self.stopping = False
        self._ledger = ledger
        self._followers: dict[str, RunFollower] = {}
        self._passed_over: set[str] = set()  # until the next heartbeat
        self._unheld_since: dict[str, float] = {}
        self._mail_check = threading.Thread()

    def run(self) -> None:
        cursor, reachable = None, True
        tick_s, idle_s = settings.tick_s(), settings.idle_s()
        tick_at = busy_at = time.monotonic()
        while not self.stopping:
            try:
                if time.monotonic() >= tick_at:
                    tick_at = time.monotonic() + tick_s
                    self._tick()
                changed, cursor = self._ledger.events(cursor, min(0.25, tick_at - time.monotonic()))
                for run in changed:
                    self._attend(run)
                reachable = True
            except NoBroker as error:
                if reachable:
                    logger.warning("%s", error)
                reachable = False
                time.sleep(tick_s / 2)
            if any(follower.is_alive() for follower in self._followers.values()):
                busy_at = time.monotonic()
            elif settings.is_on_demand() and time.monotonic() - busy_at > idle_s:
                break
            time.sleep(0.025)  # lets a burst of events become one read
        self._leave()

    def _tick(self) -> None:
        """Reap, renew the holds, and look at every open run: an event may have been missed."""
        runs = self._ledger.tick(self._record).runs
        self._passed_over.clear()
        self._unheld_since = {run: since for run, since in self._unheld_since.items() if run in runs}
        for run, follower in list(self._followers.items()):
            if not (run in runs and follower.is_alive() and self._ledger.lease_run(run, self.id)):
                self._followers.pop(run).dismiss()
        for run in runs.keys() - self._followers.keys():
            self._attend(run)
        if not self._mail_check.is_alive() and mail_check.is_asked(self._ledger, self.id):
            self._mail_check = threading.Thread(target=self._check_mail, daemon=True)  # the server may be slow
            self._mail_check.start()

    def _check_mail(self) -> None:
        with suppress(NoBroker):
            mail_check.answer(self._ledger, self.id, examine_server(None, os.environ))

    def _attend(self, run: str) -> None:
        if (follower := self._followers.get(run)) and follower.is_alive():
            follower.wake.set()
        elif run not in self._passed_over:
            self._passed_over.add(run)
            progress = self._ledger.progress(run)
            try:
                entry = self._ledger.entry(run) if progress and (follower or not progress.held) else None
            except (ValueError, KeyError, TypeError) as error:
                logger.debug("cannot read run %s: %r", run, error)
                return
            if entry and self._may_take(entry) and self._ledger.lease_run(run, self.id):
                self._followers[run] = RunFollower(self._ledger, entry)
                self._followers[run].start()

    def _may_take(self, entry: RunEntry) -> bool:
        """One that a producer started has her account and her mail settings, so it yields to a standing one."""
        if self._record.on_demand and not cluster.is_local():
            if not entry.is_mine:
                return False
            waited_s = time.monotonic() - self._unheld_since.setdefault(entry.id, time.monotonic())
            if waited_s < _YIELD_S and any(not each.on_demand for each in self._ledger.consumers()):
                return False
            del self._unheld_since[entry.id]
        return _is_within_reach(RunDir(entry.dir))

    def _leave(self) -> None:
        for follower in self._followers.values():
            follower.dismiss()
        with suppress(NoBroker):
            for run, follower in self._followers.items():
                follower.join(5)
                self._ledger.release_run(run, self.id)
            self._ledger.leave(self.id)


def _is_within_reach(run: RunDir) -> bool:
    """Whether this consumer can write there, or no other could do better and so this one must say what is wrong."""
    if cluster.is_local():  # without a look at a disk that may have stalled
        return True
    with suppress(OSError):
        if exists_now(run.info) and run.info.stat().st_uid == os.getuid():
            return True
    return os.access(run.info, os.R_OK) and os.access(run.path, os.W_OK)


def main() -> None:
    if sys.argv[1:]:
        print("usage: python -m results\n\nThe results consumer. It takes no arguments; LABQ_BROKER names its Redis.")
        sys.exit(0 if sys.argv[1] in ("-h", "--help") else 2)
    # A large run is millions of objects that stay. Looking through them for cycles took a third of the time of its
    # tables, and no other run's thread moves meanwhile.
    gc.set_threshold(100_000, 10, 100)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    try:
        # Its producer has reached the broker and may be gone, so an outage at this moment is one to wait out.
        url = settings.broker_url() if settings.is_on_demand() else None
        consumer = Consumer(Ledger(url) if url else cluster.connect())
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(consumer, "stopping", True))
        logger.info("consuming the results of %s", cluster.name())
        consumer.run()
    except LabqError as error:
        print(f"labq: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
