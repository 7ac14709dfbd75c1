"""Making jobs start afresh: they leave the ledger, and their folders move to replaced/.

What is to be done is written down first, and each step may be repeated. So after a kill, any resume finishes it.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

from broker.ledger import Ledger
from labq.errors import BadInput
from labq.files import refuse_newer, write_text
from labq.model import codec
from labq.model.paths import JobDir
from labq.model.states import State
from labq.model.text import first_few
from producers.submission import Say
from results.rundir import RunDir
from results.view import RunView

FORMAT = 1

_POLL_S = 0.05


@dataclass(frozen=True)
class Restart:
    again: list[str] = field(default_factory=list)  # jobs whose result stands until they have a new one
    changed: list[str] = field(default_factory=list)  # jobs whose result, if any, answers another question
    written: dict[str, str] = field(default_factory=dict)  # the job that wrote each of these places in src/
    held: list[str] = field(default_factory=list)  # places there that are out of sight until the jobs have succeeded

    @property
    def names(self) -> list[str]:
        return [*self.again, *self.changed]


def pending(run: RunDir) -> Restart | None:
    """What a resume that was killed has left undone."""
    try:
        stored = json.loads(run.restart.read_bytes())
        refuse_newer(run.restart, stored["format"], FORMAT)
        return codec.from_plain(Restart, stored)
    except FileNotFoundError:
        return None
    except (ValueError, LookupError, TypeError):
        raise BadInput(f"{run.restart} is damaged. Remove it, and give --rerun again.") from None


def carry_out(view: RunView, restart: Restart, say: Say) -> None:
    """Hold the run's lock."""
    run = view.run
    assert view.ledger
    write_text(run.restart, json.dumps({"format": FORMAT, **codec.to_plain(restart)}), durable=True)
    run.finished.unlink(missing_ok=True)
    for name in restart.again:  # the consumer may not have come to it yet
        if (outcome := view.outcomes.get(name)) and outcome.state is State.SUCCEEDED:
            run.job(name).accept(outcome)
    withdraw(view.ledger, view.id, restart.names, say)
    run.replaced.mkdir(exist_ok=True)
    for name in restart.changed:
        _shelve(run, run.earlier(name))
        _shelve(run, run.job(name))
    for name in restart.again:
        if (outcome := (job := run.job(name)).stored_outcome()).state is State.SUCCEEDED:
            job.accept(outcome)
            _shelve(run, run.earlier(name))
            job.path.rename(run.earlier(name).path)
        else:
            _shelve(run, job)
    homes = {place: run.earlier(f"{name}~src").path for place, name in restart.written.items()}
    for place, home in (homes | dict.fromkeys(restart.held, run.held)).items():
        if os.path.lexists(run.src / place):
            os.renames(run.src / place, home / place)  # this also removes the folders that it empties
    run.restart.unlink()


def withdraw(ledger: Ledger, run: str, names: Sequence[str], say: Say) -> None:
    """Returns when the ledger has forgotten these jobs, so that none has a process left."""
    if not names or not ledger.progress(run):
        return
    ledger.drop_jobs(run, names)
    if running := set(names).intersection(ledger.leased_jobs(run)):
        say(f"Waiting for running jobs to stop: {first_few(sorted(running))}")
    while running := {name for name in running if ledger.outcome(run, name)}:
        time.sleep(_POLL_S)


def _shelve(run: RunDir, job: JobDir) -> None:
    if job.path.exists():
        paths = (run.earlier(f"{job.path.name}~{number}").path for number in count(1))
        job.path.rename(next(path for path in paths if not path.exists()))
