"""The app that `celery -A workers` finds, and its tasks."""

from __future__ import annotations

import logging
import sys
import time
import traceback
from contextlib import suppress
from typing import Any, NoReturn

import click
from celery import signals
from celery.exceptions import Ignore
from celery.worker.control import inspect_command

from broker import cluster, installation, settings
from broker.app import make_app
from broker.ledger import MESSAGE_VERSION, TASKS, Ledger
from broker.records import Ticket
from broker.remote.layout import posting
from labq.errors import JobFailed, LabqError, NoBroker
from labq.model import codec
from labq.model.attempt import Verdict
from labq.model.encoding import restart_in_utf8
from labq.model.states import State
from workers import checkup, hooks
from workers.dispatch import Handled
from workers.worker import Worker

logger = logging.getLogger("labq.worker")


def _give_up(error: LabqError) -> NoReturn:
    print(f"labq: {error}", file=sys.stderr)
    sys.exit(error.exit_code)


if _command := click.get_current_context(silent=True):  # this is the `celery` program
    restart_in_utf8()
try:
    # A hub's worker waits for its link, which may drop at any moment.
    ledger = Ledger(url) if posting() and (url := settings.broker_url()) else cluster.connect()
except LabqError as error:
    _give_up(error)

app = make_app(ledger.url)
app.conf.update(worker_pool="workers.hooks:Pool", worker_consumer="workers.hooks:QuietConsumer")
app.steps["worker"].add(hooks.Life)
app.steps["consumer"].add(hooks.PopWhenOpen)

if _command and _command.invoked_subcommand == "flower":
    from workers import flower

    flower.install(ledger, _give_up)


@inspect_command()  # type: ignore[untyped-decorator]
def labq_checkup(_: Any, **asked: str) -> dict[str, Any]:
    """For `labq doctor`."""
    return checkup.report(app.labq_worker.id, **asked)


@signals.worker_init.connect  # type: ignore[untyped-decorator]
def _size_up(sender: Any, **_: Any) -> None:
    try:
        app.labq_worker = worker = Worker(ledger.for_worker(), hooks.CeleryIntake(sender))
    except LabqError as error:
        _give_up(error)
    except Exception:  # Celery would swallow it, and go on without a worker
        sys.exit(traceback.format_exc())
    sender.concurrency = len(worker.gpus.cards) or worker.slots
    logger.setLevel(logging.INFO)  # what starts and ends is worth a line, at Celery's default level too


def _run_attempt(task: Any, version: int, **message: Any) -> dict[str, float]:
    if version != MESSAGE_VERSION:
        logger.warning(
            "leaving a message of version %s for another worker; this one reads %s", version, MESSAGE_VERSION
        )
        time.sleep(1)
        task.signature_from_request().apply_async()
        raise Ignore
    ticket = codec.from_plain(Ticket, message)
    if settings.is_on_demand() and not installation.THIS.is_intact():  # the job would fail, through no fault of its own
        logger.warning("stopping, since labq in %s was upgraded or deleted", sys.prefix)
        app.labq_worker.drain()
        with suppress(NoBroker):  # the ledger also publishes a missing message again
            ledger.give_back(ticket)
        raise Ignore
    handled: Handled | None = hooks.current.dispatcher.handle(hooks.current.delivery, ticket)
    if handled is None:
        raise Ignore  # the same task id comes again, here or elsewhere, unless this was a duplicate
    verdict, outcome = handled.result.verdict, handled.result.outcome
    if handled.state is State.PRUNED:
        task.send_event("task-pruned", result=repr(outcome.metrics), retry=False)
        raise Ignore
    if handled.state is None or verdict in (Verdict.STOPPED, Verdict.CROWDED):
        with suppress(Exception):  # the broker may be away, and the event is only for Flower
            task.send_event("task-revoked", terminated=True, signum=None, expired=False, retry=False)
        raise Ignore
    if verdict is not Verdict.SUCCEEDED:
        raise JobFailed(outcome.cause)
    return outcome.metrics


for _name in TASKS.values():
    app.task(_run_attempt, name=_name, bind=True, throws=(JobFailed,), typing=False, Request=hooks.Unrevokable)
