"""The states of a job, the phases of a run, and every move between them."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple


class State(str, Enum):
    """Where a job stands.

    WAITING    for a job that it depends on, or for a place in its run's window.
    QUEUED     its message is in the queue, or with a worker that has not started it.
    RUNNING    an attempt holds a lease. A retry, a lost worker or a stopped one sends it back to WAITING.
    SUCCEEDED  it exited 0 and gave its metrics. It runs again only if a resume forgets it, for --rerun.
    FAILED     its retries, or its allowance of lost workers, are used up.
    CANCELLED  somebody asked.
    SKIPPED    its `after` job did not succeed.
    PRUNED     a search gave up its point, before or after it started. It is no failure, and as a rule final.
    """

    WAITING = "waiting"
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    SKIPPED = "skipped"
    PRUNED = "pruned"

    def __str__(self) -> str:
        return self.value

    @property
    def is_final(self) -> bool:
        return self not in (State.WAITING, State.QUEUED, State.RUNNING)

    @property
    def is_good(self) -> bool:
        return self in (State.SUCCEEDED, State.PRUNED)


class Phase(str, Enum):
    """Where a run stands in the ledger."""

    SUBMITTING = "submitting"  # its producer is entering jobs, and none of them is published yet
    LIVE = "live"
    FINISHED = "finished"  # all its jobs have ended, and its files are written
    CLOSED = "closed"  # its mail is sent, its secrets are gone, and its keys expire

    @property
    def is_over(self) -> bool:
        return self in (Phase.FINISHED, Phase.CLOSED)


class Move(NamedTuple):
    before: tuple[State | Phase | None, ...]  # None: the ledger does not know it
    after: tuple[State | Phase | None, ...]


_FINAL = tuple(state for state in State if state.is_final)

# The ledger's Lua is given these two tables. It names the move that it makes, and refuses one that is not here.
JOB_MOVES = {
    "enter": Move((None,), (State.WAITING, *_FINAL)),  # as final, if it ended before a resume
    "publish": Move((State.WAITING,), (State.QUEUED,)),
    "recall": Move((State.QUEUED,), (State.WAITING,)),  # its run is paused, or at its limit
    "claim": Move((State.QUEUED,), (State.RUNNING,)),
    # A host by SSH that was given up for its silence is back, and no other attempt has been claimed.
    "reinstate": Move((State.WAITING, State.QUEUED, State.FAILED), (State.RUNNING,)),
    "requeue": Move((State.RUNNING,), (State.WAITING,)),
    "finish": Move((State.RUNNING,), (State.SUCCEEDED, State.FAILED, State.CANCELLED, State.PRUNED)),
    "withdraw": Move((State.WAITING, State.QUEUED), (State.CANCELLED, State.SKIPPED, State.PRUNED)),
    "resume": Move((State.FAILED, State.CANCELLED, State.SKIPPED), (State.WAITING,)),
    # Its files overrule the ledger: a resume read its metrics anew, or the run's end found its output damaged.
    "correct": Move(_FINAL, (State.SUCCEEDED, State.FAILED)),
    "forget": Move(_FINAL, (None,)),  # a resume took it out of the run, or will enter it afresh
}
RUN_MOVES = {
    "open": Move((None, *Phase), (Phase.SUBMITTING,)),  # a submit, or a resume at any time
    "seal": Move((Phase.SUBMITTING,), (Phase.LIVE,)),
    "finish": Move((Phase.LIVE,), (Phase.FINISHED,)),
    "close": Move((Phase.FINISHED,), (Phase.CLOSED,)),
}
