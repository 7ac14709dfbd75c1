"""`labq slurm`: hold workers as Slurm jobs."""

from __future__ import annotations

import signal
import time
from pathlib import Path
from typing import Any

import click

from broker import cluster
from labq.errors import ExitCode
from producers.config import load, validate
from producers.config.fields import QueueName, Seconds
from producers.config.slurm import SlurmKeys
from producers.slurm.batch import Batch
from producers.slurm.holder import Holder
from producers.terminal.text import say


class _Options(SlurmKeys):
    queue: QueueName
    grace: Seconds
    idle: Seconds


@click.command()
@click.option("--workers", required=True, metavar="N", help="How many to hold.")
@click.option("--partition", metavar="NAME")
@click.option("--qos", metavar="NAME")
@click.option("--account", metavar="NAME")
@click.option("--gpus", metavar="[TYPE:]N", help="For each worker. Default: 1.")
@click.option("--cpus", metavar="N", help="For each worker.")
@click.option("--memory", metavar="SIZE", help="For each worker, as in 64GB.")
@click.option("--time", metavar="TIME", help="Each job's limit, as in 4h.")
@click.option("--setup", multiple=True, metavar="LINE", help="A line of shell to run first. Repeatable.")
@click.option("--option", "options", multiple=True, metavar="OPTION", help="One more for sbatch. Repeatable.")
@click.option("--queue", default="gpu", show_default=True, metavar="NAME", help="labq's queue to serve.")
@click.option("--grace", default="30s", show_default=True, metavar="TIME", help="The longest that jobs have.")
@click.option("--idle", default="5m", show_default=True, metavar="TIME", help="Leave after this long without work.")
@click.option("--logs", default="runs/slurm", show_default=True, type=click.Path(file_okay=False, path_type=Path))
@click.option("--dry-run", is_flag=True, help="Print the script, and submit nothing.")
def slurm(logs: Path, dry_run: bool, **given: Any) -> ExitCode:
    """Hold workers as Slurm jobs, until Ctrl-C or the queue stays empty.

    \b
      labq slurm --workers 4 --partition gpu --time 4h --memory 64GB
      labq slurm --workers 2 --setup 'module load cuda' --option=--exclusive
    """
    document = load({key: list(value) if isinstance(value, tuple) else value for key, value in given.items()})
    keys = validate(document, _Options)
    try:
        batch = keys.batch(keys.queue, keys.grace, Path.cwd())
    except ValueError as error:
        raise document.error(["time"], str(error)) from None
    if dry_run:
        print(batch.script(keys.idle), end="")
        return ExitCode.OK
    batch.check(say)
    ledger, busy_at = cluster.connect(), time.monotonic()

    def wanted() -> Batch | None:
        nonlocal busy_at
        if any(entry.plan.policy.queue == batch.queue for entry in ledger.open_entries()):
            busy_at = time.monotonic()
        elif time.monotonic() - busy_at > keys.idle:
            say(f"Queue {batch.queue} has stayed empty.")
            return None
        return batch

    holder = Holder(ledger, logs.absolute(), keys.idle, say)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda *_: setattr(holder, "stopping", True))
    holder.hold(wanted)
    return ExitCode.INTERRUPTED if holder.stopping else ExitCode.OK
