"""How a job's processes ended, before anybody has judged whose fault that was."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum


class Ending(Enum):
    """Why a job ended. Of several reasons, the first stands."""

    EXITED = "exited"  # by itself, well or badly
    STOPPED = "stopped"  # `Runner.stop` reached it before it had exited
    HALTED = "halted"  # stopped, since another rank of its group had failed
    TIMED_OUT = "timed_out"
    QUIET = "quiet"  # stopped after its `quiet_timeout`
    DISK_LOST = "disk_lost"  # it failed while its file server gave errors
    SUPERSEDED = "superseded"  # a later attempt appeared
    SIGNALLED = "signalled"  # the runner got SIGTERM, SIGINT or SIGHUP, as when the host shuts down
    RESTART = "restart"  # a forked rank found that it must start cold
    NOT_STARTED = "not_started"
    RUNNER_DIED = "runner_died"
    NOT_KEPT = "not_kept"  # it exited 0, but its working directory could not be saved
    NOT_RETURNED = "not_returned"  # it succeeded on a host that shares no disk, and its files cannot come home
    HOST_UNFIT = "host_unfit"  # such a host is out of room, or lacks what the run needs
    CARD_LOST = "card_lost"  # it failed, and its card no longer answers


@dataclass(frozen=True)
class Exit:
    ending: Ending
    code: int | None = None  # of the job's top process, if known; negative for a signal
    error: str | None = None  # in plain words, where the ending alone does not say enough
    seconds: float = 0.0
    rank: int | None = None
    start: str | None = None  # warm or cold
    start_why: str | None = None

    @property
    def is_failure(self) -> bool:
        return self.ending is not Ending.EXITED or self.code != 0
