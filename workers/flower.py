"""Flower, as `celery -A workers flower` starts it: guarded, and kept true to the ledger (see docs/howto/flower.md).

Workers' events cannot tell everything: a lost worker sends none, and Celery calls a task started as soon as a worker
looks at it. So once a second each task that is not settled is compared with the ledger.
"""

from __future__ import annotations

import asyncio
import errno
import ipaddress
import logging
import os
import re
import socket
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NoReturn

from celery import states
from celery.events.state import TASK_EVENT_TO_STATE
from flower import command, urls
from flower.api.control import TaskRevoke
from flower.app import Flower
from tornado import web
from tornado.ioloop import PeriodicCallback
from tornado.options import options

from broker import settings
from broker.ledger import Ledger
from broker.tasks import Task, TaskEvent
from labq.errors import BadInput, LabqError, NoBroker

logger = logging.getLogger("labq.flower")

_EVERY_S = 1.0
_QUIET_S = 3.0  # for which a worker's own event may still be on its way
_UNSTARTED: Any = {"started": None, "revoked": None}  # times that are wrong for a task that waits


def install(ledger: Ledger, give_up: Callable[[LabqError], NoReturn]) -> None:
    """Call before Flower reads its options, so that the user's override these."""
    options.tasks_columns = "state,args,result,uuid,received,runtime,worker,kwargs"
    differences = _Differences()
    options.format_task = lambda task: differences.shown_in(task)  # the option refuses a method
    urls.handlers.insert(0, (r"/api/task/revoke/(.+)", _Cancel))

    class Monitor(Flower):  # type: ignore[misc]
        def start_http_server(self) -> int | None:
            self.mirror = _Mirror(ledger, self.events.state)
            differences.tasks = self.events.state.tasks.data
            _hide_broker_details(self.inspector)
            try:
                _guard()
                port: int | None = super().start_http_server()
            except LabqError as error:
                give_up(error)
            except (OSError, OverflowError) as error:
                give_up(_cannot_listen(error))
            if note := os.environ.get(settings.FLOWER_NOTE_VARIABLE):
                print(note, file=sys.stderr, flush=True)
            PeriodicCallback(self.mirror.catch_up, _EVERY_S * 1000).start()
            return port

    command.Flower = Monitor


class _Differences:
    """The table cuts its cells short. So `args`, which tasks have no use for, gets what differs between jobs."""

    def __init__(self) -> None:
        self.tasks: Mapping[str, Any] = {}  # Flower's, by id
        self._shared: dict[str, set[str]] = {}  # by run: each `name=value` that all of its tasks have
        self._seen: set[str] = set()

    def shown_in(self, shown: Any) -> Any:
        if task := Task.parse(shown.kwargs):
            if shown.uuid not in self._seen:
                self._catch_up()
            pairs = _pairs(task)
            shown.args = (
                ", ".join([pair for pair in pairs if pair not in self._shared.get(task.run, ())] or pairs) or task.job
            )
        return shown

    def _catch_up(self) -> None:
        known = {id: each.kwargs for id, each in list(self.tasks.items()) if each.kwargs}
        for task in filter(None, (Task.parse(known[id]) for id in known.keys() - self._seen)):
            self._shared.setdefault(task.run, set(_pairs(task))).intersection_update(_pairs(task))
        self._seen = set(known)


def _pairs(task: Task) -> list[str]:
    return re.split(r", (?=[^\s,=]+=)", task.params)


def _guard() -> None:
    options.address = options.address or "127.0.0.1"  # Flower's own default is every interface
    logins = options.basic_auth or []
    if not all(all(login.partition(":")) for login in logins):
        raise BadInput("Flower's login needs a user and a password. Set FLOWER_BASIC_AUTH to USER:PASSWORD.")
    if logins or options.auth:
        return
    if not options.unix_socket and not _is_loopback(options.address):
        raise BadInput(
            f"Flower does not listen on {options.address} without a login. "
            "Set FLOWER_BASIC_AUTH to USER:PASSWORD, or use `labq flower`, which makes one."
        )
    if not os.environ.get("FLOWER_UNAUTHENTICATED_API"):
        options.read_only = True
        logger.warning("There is no login, so Flower is read-only. For Terminate, use `labq flower`.")


def _is_loopback(address: str) -> bool:
    return all(ipaddress.ip_address(found[4][0]).is_loopback for found in socket.getaddrinfo(address, None))


def _cannot_listen(error: OSError | OverflowError) -> BadInput:
    if getattr(error, "errno", None) == errno.EADDRINUSE:
        return BadInput(f"Port {options.port} is in use on {options.address}. Choose another with --port=N.")
    where = options.unix_socket or f"{options.address}:{options.port}"
    return BadInput(
        f"Flower cannot listen on {where}: {getattr(error, 'strerror', error)}. Check --address and --port."
    )


def _hide_broker_details(inspector: Any) -> None:
    """Celery's statistics omit the password, but not a socket's URL or the TLS options, which may hold one."""
    update = inspector._on_update

    def scrubbed(worker: str, method: str, response: Any) -> None:
        if method == "stats" and (broker := response.get("broker")):
            broker.update(hostname=str(broker["hostname"]).rpartition("@")[2], ssl=bool(broker["ssl"]))
        update(worker, method, response)

    inspector._on_update = scrubbed


class _Cancel(TaskRevoke):  # type: ignore[misc]
    """Terminate and Revoke. Through the ledger they also reach a job that waits, or whose worker is cut off."""

    @web.authenticated
    async def post(self, taskid: str) -> None:
        if self.application.options.read_only:
            raise web.HTTPError(403, "Read only mode is enabled")
        if not (task := Task.parse(getattr(self.application.events.state.tasks.get(taskid), "kwargs", None))):
            await super().post(taskid)
            return
        try:
            done = await asyncio.to_thread(task.cancel, self.application.mirror.ledger, "it was terminated in Flower")
        except NoBroker as error:
            raise web.HTTPError(503, "%s", error) from None
        self.write({"message": f"Cancelled {task.job}" if done else "This attempt has ended already"})


class _Mirror:
    def __init__(self, ledger: Ledger, state: Any) -> None:
        self.ledger = ledger
        self._state = state
        self._differing: dict[str, tuple[TaskEvent, float]] = {}  # by task id: since when the ledger has said so

    async def catch_up(self) -> None:
        with suppress(NoBroker):
            running = await asyncio.to_thread(self.ledger.call, "running")
            tasks = self._state.tasks.data
            unheard = {id: fields for id, fields in running.items() if not getattr(tasks.get(id), "kwargs", None)}
            unsettled = {id: task.kwargs for id, task in tasks.items() if _is_unsettled(task)}
            unsettled |= {id: fields["kwargs"] for id, fields in unheard.items()}
            events = await asyncio.to_thread(lambda: {id: self._latest(kwargs) for id, kwargs in unsettled.items()})
            earlier, self._differing = self._differing, {}
            for id, latest in events.items():
                if latest and id in unheard:
                    host = f"celery@{(latest.host or '').partition(' ')[0]}"
                    self._tell(id, "started", host, latest.started, received=latest.started, **unheard[id])
                elif id in tasks:
                    self._correct(tasks[id], latest, earlier.get(id))

    def _latest(self, kwargs: str | None) -> TaskEvent | None:
        task = Task.parse(kwargs)
        return task.latest_event(self.ledger) if task else None

    def _correct(self, task: Any, latest: TaskEvent | None, earlier: tuple[TaskEvent, float] | None) -> None:
        if not latest:
            task.is_settled = bool(task.kwargs)  # else its first event is still to come
            return
        state = TASK_EVENT_TO_STATE.get(latest.event, latest.event.upper())
        if latest.is_guess and task.state in states.READY_STATES:
            task.result = task.exception or "it was stopped, and its job went back to the queue"
        elif task.state == state:
            task.result = latest.text
        else:
            since = earlier[1] if earlier and earlier[0].event == latest.event else time.monotonic()
            if time.monotonic() - since < _QUIET_S:
                self._differing[task.uuid] = (latest, since)
                return
            task.state = states.PENDING  # or Celery would take this event for one that came late
            fields = {states.FAILURE: {"exception": latest.text}, states.RECEIVED: _UNSTARTED}.get(state, {})
            self._tell(task.uuid, latest.event, task.worker.hostname, latest.started, result=latest.text, **fields)
        task.is_settled = latest.is_final
        self._state.search_engine.upsert(task)

    def _tell(self, id: str, event: str, host: str, at: float | None, **fields: Any) -> None:
        # With no `local_received`, the event is not taken for a sign of its worker's life.
        about = {"uuid": id, "hostname": host, "timestamp": at or time.time(), "local_received": None, "clock": 0}
        self._state.event({"type": f"task-{event}", **about, **fields})


def _is_unsettled(task: Any) -> bool:
    return bool(task.state != states.SUCCESS and not getattr(task, "is_settled", False))
