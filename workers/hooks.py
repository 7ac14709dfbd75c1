"""Where the worker meets Celery. Every use of a private Celery or kombu hook is here, with a test for each."""

from __future__ import annotations

import itertools
import logging
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from celery import bootsteps
from celery.concurrency.base import apply_target
from celery.concurrency.thread import ApplyResult, TaskPool
from celery.worker import state
from celery.worker.consumer import Consumer
from celery.worker.request import Request
from redis import ResponseError

from broker import settings
from workers.dispatch import Dispatcher
from workers.worker import Worker

logger = logging.getLogger("labq.worker")

_MAX_THREADS = 4096  # made as needed; it is admission that bounds them
_GATHER_EVENTS_S = 0.1

current = threading.local()  # `.dispatcher` and `.delivery`, in a task's thread


class CeleryIntake:
    def __init__(self, controller: Any) -> None:
        self._controller = controller

    def queues(self) -> list[str]:
        return sorted(self._controller.app.amqp.queues.consume_from)

    def begin_with(self, queue: str) -> None:
        """`add_queue`, before Celery has connected."""
        self._controller.app.amqp.queues.select_add(queue)

    def add_queue(self, queue: str) -> None:
        consumer = getattr(self._controller, "consumer", None)
        if consumer and getattr(consumer, "task_consumer", None):
            consumer.call_soon(consumer.add_task_queue, queue)

    def wake(self) -> None:
        """Have the loop ask again whether to pop. Left alone, it would sleep for up to a second."""
        if hub := getattr(self._controller, "hub", None):
            hub.call_soon(_nothing)

    def exit(self) -> None:
        if consumer := getattr(self._controller, "consumer", None):  # let its last events go out
            time.sleep(max(0.0, consumer.flush_at + _GATHER_EVENTS_S - time.monotonic()))
        state.should_stop = 0
        self.wake()


def _nothing() -> None:
    pass


class _Applied(ApplyResult):  # type: ignore[misc]
    def terminate(self, signum: int) -> None:
        """Celery calls this after `terminate_job`, which has done the work."""


class Pool(TaskPool):  # type: ignore[misc]
    """A thread per message. Its number stands in for the pid that Celery's terminate asks for."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.executor = ThreadPoolExecutor(_MAX_THREADS, thread_name_prefix="attempt")
        self._numbers = itertools.count(1)

    def on_apply(
        self,
        target: Callable[..., Any],
        args: Any = None,
        kwargs: Any = None,
        callback: Callable[..., Any] | None = None,
        accept_callback: Callable[..., Any] | None = None,
        **_: Any,
    ) -> _Applied:
        dispatcher: Dispatcher = self.app.labq_worker.dispatcher
        delivery = next(self._numbers)

        def apply() -> None:
            current.dispatcher, current.delivery = dispatcher, delivery
            try:
                apply_target(target, args, kwargs, callback, _despite_outage(accept_callback), pid=delivery)
            finally:
                dispatcher.done_with(delivery)

        dispatcher.expect(delivery)
        future: Future[None] = self.executor.submit(apply)
        return _Applied(future)

    def terminate_job(self, pid: int, signal: int | None = None) -> None:
        threading.Thread(target=self.app.labq_worker.dispatcher.cancel, args=[pid], daemon=True).start()


def _despite_outage(callback: Callable[..., Any] | None) -> Callable[..., None]:
    """Accepting a task sends an event, and a lost event is no reason to drop the message."""

    def call(*args: Any) -> None:
        try:
            if callback:
                callback(*args)
        except Exception as error:
            logger.debug("could not announce a task: %r", error)

    return call


class Unrevokable(Request):  # type: ignore[misc]
    """Celery drops a revoked id for hours, but the ledger sends that id again until its job starts or is cancelled."""

    def revoked(self) -> bool:
        return False


class QuietConsumer(Consumer):  # type: ignore[misc]
    """Starts a second sooner: workers need not meet each other, as the ledger holds all that they share."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "without_mingle": True, "without_gossip": True})
        self.flush_at = 0.0

    def on_send_event_buffered(self) -> None:
        """Send task events in batches. Celery would wake its loop and ask Redis for each of a job's three."""
        if self.hub and (now := time.monotonic()) >= self.flush_at:
            self.flush_at = now + _GATHER_EVENTS_S
            self.hub.call_soon(self.hub.call_later, _GATHER_EVENTS_S, self._flush_events)

    def on_close(self) -> None:
        """Called while a broker's error is handled. After an error reply Celery reconnects with no pause of its own."""
        super().on_close()
        if isinstance(sys.exc_info()[1], ResponseError):
            time.sleep(settings.tick_s())


class PopWhenOpen(bootsteps.StartStopStep):  # type: ignore[misc]
    """Pop a message only while the worker's policy takes one."""

    requires = ("celery.worker.consumer.tasks:Tasks",)

    def start(self, consumer: Any) -> None:
        channel, admission = consumer.task_consumer.channel, consumer.app.labq_worker.admission
        # A pop that is under way must be read: its message would otherwise lie in the socket, unseen by anybody.
        channel.qos.can_consume = lambda: admission.is_open or bool(channel._in_poll)
        channel.handlers["BRPOP"] = _despite_garbage(channel.handlers["BRPOP"])


def _despite_garbage(read: Callable[[], Any]) -> Callable[[], Any]:
    """kombu lets an entry that is no message at all stop the worker."""

    def call() -> Any:
        try:
            return read()
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            logger.warning("dropped an entry of the queue that is no Celery message: %r", error)
            return None

    return call


class Life(bootsteps.StartStopStep):  # type: ignore[misc]
    """Start the heartbeat, and take over the stop signals.

    Celery's own handlers halt its loop while the pool drains, so that Flower and control commands get no answer, and
    its cold shutdown cannot be told from a user's terminate.
    """

    requires = ("celery.worker.components:Pool",)

    def start(self, controller: Any) -> None:
        worker: Worker = controller.app.labq_worker

        def on_signal(number: int, _: Any) -> None:
            # In a thread, since the interrupted code may hold a lock that this needs.
            threading.Thread(target=lambda: worker.asked_to_stop(at_once=number == signal.SIGQUIT)).start()

        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT):
            signal.signal(number, on_signal)
        if signal.getsignal(signal.SIGHUP) not in (signal.SIG_IGN, signal.SIG_DFL):
            signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Celery would restart in place, and orphan the leases
        worker.start()
