"""The worker's life, apart from Celery: the heartbeat, and stopping."""

from __future__ import annotations

import logging
import os
import threading
import time
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

from broker import cluster, renewal, settings
from broker.health import redis_warnings
from broker.hosts import Daemon, Host, route, unmanaged
from broker.ledger import Ledger
from broker.remote.layout import posting
from labq.errors import NoBroker
from labq.model.spec import LOCAL, Policy
from workers.admission import Admission
from workers.dispatch import Dispatcher
from workers.gpus import Gpus
from workers.machine import usable_cores, usable_memory
from workers.rendezvous import advertised

logger = logging.getLogger("labq.worker")

_MIN_TICK_S = 0.2
_ORPHANED_S = 7 * 86400  # how long a hub's worker holds results for a hub that is silent
_PRUNING_TICK_S = 0.2  # while a job may be pruned, since it runs on until a heartbeat brings the order


class Intake(Protocol):
    """What the worker needs from Celery."""

    def queues(self) -> list[str]: ...
    def begin_with(self, queue: str) -> None: ...
    def add_queue(self, queue: str) -> None: ...
    def wake(self) -> None: ...
    def exit(self) -> None: ...


class Worker:
    def __init__(self, ledger: Ledger, intake: Intake) -> None:
        self._ledger = ledger
        self._intake = intake
        self.gpus = Gpus()
        if os.environ.get("LABQ_ADVERTISE_ADDR"):
            advertised()  # refuse a wrong one now, and not at the first group
        me, cores = Daemon.this_process(), usable_cores()
        self.id, self.slots = me.id, settings.slots(cores)
        offer = Host(**vars(me), queues=intake.queues(), cores=cores, slots=self.slots, memory=usable_memory())
        host = replace(offer, batch_job=settings.batch_job(), gpu_ignore=settings.gpu_ignore())
        if posted := posting():  # hosts' own names may be the same, or mean nothing to the user
            host = replace(host, name=posted.host.name, ssh_name=posted.host.name)
        if me.on_demand:  # taking up a queue later costs its first job a second or two
            intake.begin_with(route(Policy.queue, [host.ssh_name or LOCAL]))
        self._tick_s, self._idle_s = settings.tick_s(), settings.idle_s()
        self._beat = threading.Event()
        self.admission = Admission(host, self.gpus, intake.wake)
        self.dispatcher = Dispatcher(ledger, self.admission, self._beat.set)
        self._busy_at = time.monotonic()

    # The heartbeat

    def start(self) -> None:
        if self.gpus.cards:
            logger.info("offering GPU %s", ", ".join(f"{card.index} ({card.name})" for card in self.gpus.cards))
            threading.Thread(target=self.admission.packer.keep_sampling, name="sampler", daemon=True).start()
            threading.Thread(target=self.admission.keep_taking_turns, name="turns", daemon=True).start()
        else:
            logger.info("%s, so offering %d CPU slots", self.gpus.absence, self.slots)
            if text := unmanaged(self.admission.host()):
                logger.warning("%s", text)
        for warning in redis_warnings(self._ledger):
            logger.warning("%s", warning)
        # A thread of its own, since Celery's loop stands still while it reconnects.
        threading.Thread(target=self._keep_beating, name="heartbeat", daemon=True).start()

    def _keep_beating(self) -> None:
        reachable = True
        while not self.dispatcher.draining or self.dispatcher.is_busy:
            self._beat.clear()
            try:
                self._tick()
                if not reachable:
                    logger.warning("the broker is back")
                reachable = True
            except NoBroker as error:
                if reachable:
                    logger.warning("%s Running jobs go on.", error)
                reachable = False
            except Exception:
                logger.exception("the heartbeat failed")
            self._leave_if_idle()
            time.sleep(min(_MIN_TICK_S, self._tick_s))
            if not self.dispatcher.draining:
                self._beat.wait(self._pause_s() - _MIN_TICK_S)
        with suppress(NoBroker):
            self._ledger.leave(self.id)
        self._intake.exit()

    def _leave_if_idle(self) -> None:
        idle_s = time.monotonic() - self._busy_at
        if (settings.is_on_demand() or settings.batch_job()) and not self.dispatcher.is_busy and idle_s > self._idle_s:
            self.drain()
        if posting() and idle_s > _ORPHANED_S and not self.admission.host().bookings:
            self.requeue()  # which ends the wait for the hub. What the jobs wrote stays on disk

    def _pause_s(self) -> float:
        is_urgent = any(attempt.spec.may_be_pruned for attempt in self.dispatcher.attempts().values())
        return min(self._tick_s, _PRUNING_TICK_S) if is_urgent else self._tick_s

    def _tick(self) -> None:
        attempts, asked_at = self.dispatcher.attempts(), time.monotonic()
        tick = self._ledger.tick(host := self.admission.host(), attempts)
        self.dispatcher.obey(tick, attempts, asked_at)
        live = [run for run in tick.runs.values() if run.may_start_jobs]
        own = [run for run in live if host.serves(run.queue, run.hosts)]
        if attempts or (own if host.ssh_name else live):  # the keeper would start the hub's worker again
            self._busy_at = time.monotonic()
        for queue in {route(run.queue, run.hosts) for run in own if run.hosts or host.on_demand}:
            if queue not in self._intake.queues():
                self._intake.add_queue(queue)
        if settings.is_on_demand():
            if not self.dispatcher.draining and not posting() and cluster.standing_workers(self._ledger):
                logger.info("making way for a worker that was started by hand")
                self.drain()
            if not self.dispatcher.draining and renewal.is_asked_to_leave(self._ledger, self.id):
                logger.info("making way for a worker with the latest submitter's environment and settings")
                self.drain()
        self.admission.refresh(self._intake.queues(), tick.runs)

    # Stopping

    def drain(self) -> None:
        """Take no more work, and exit when the running jobs have ended."""
        self.dispatcher.draining = True
        self.admission.close()
        self._beat.set()

    def requeue(self) -> None:
        """Ask the running jobs to stop, send them back to the queue, and exit."""
        self.dispatcher.requeue()
        self.drain()

    def asked_to_stop(self, *, at_once: bool) -> None:
        running = len(self.dispatcher.attempts())
        if at_once or self.dispatcher.draining or settings.batch_job():  # Slurm's SIGKILL follows shortly
            logger.warning("stopping; %d running jobs go back to the queue", running)
            self.requeue()
        else:
            self.drain()  # first, or a signal in answer to this line could be taken for the first again
            logger.warning("stopping after %d running jobs; signal again to requeue them", running)
