"""What came of a job: its state, its metrics, why it did not succeed, and where it ran."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from enum import Enum

from labq.model.states import State


class CauseCode(str, Enum):
    """Why an attempt or a job did not succeed, for programs. docs/reference/run-directory.md describes each."""

    EXIT_CODE = "exit_code"
    SIGNAL = "signal"
    OUT_OF_GPU_MEMORY = "out_of_gpu_memory"
    OUT_OF_HOST_MEMORY = "out_of_host_memory"
    TIMEOUT = "timeout"
    QUIET_TIMEOUT = "quiet_timeout"
    NOT_STARTED = "not_started"
    METRIC_MISSING = "metric_missing"
    SLOW_PATTERN = "slow_pattern"
    OUTPUT_DAMAGED = "output_damaged"
    HOST_FAULT = "host_fault"
    STOPPED = "stopped"
    CANCELLED = "cancelled"
    DEPENDENCY = "dependency"
    PRUNED = "pruned"
    TARGET_MET = "target_met"
    OTHER = "other"

    @classmethod
    def _missing_(cls, value: object) -> CauseCode:
        return cls.OTHER  # a later release's code


@dataclass(frozen=True)
class Cause:
    code: CauseCode
    text: str  # one line for people, equal for alike failures. No program looks inside it


@dataclass(frozen=True)
class Notice:
    """A reason to doubt a job's result, or a cost that its owner would not expect. A sound job has none."""

    code: str  # docs/reference/run-directory.md lists them
    text: str  # the doubt and its remedy, in whole sentences that are equal for alike jobs


@dataclass(frozen=True)
class GpuUse:
    memory: int  # bytes, at the job's peak
    capacity: int  # bytes of its smallest card
    jobs: int  # the most that one of its cards held
    busy: float | None = None  # the share of time that it kept a card busy while it was alone there


@dataclass(frozen=True)
class Share:
    """One host's part in an attempt."""

    host: str
    ranks: int
    gpus: list[int]  # nvidia-smi indexes


@dataclass(frozen=True)
class Outcome:
    """Where a job stands, and what its latest attempt gave. The fields are the keys of result.json."""

    state: State = State.WAITING
    attempts: int = 0
    metrics: dict[str, int | float] = field(default_factory=dict)
    cause: str | None = None  # with `cause_code`, the two parts of a `Cause`
    cause_code: CauseCode | None = None
    hint: str | None = None  # what may help with the cause: the lines nearest to a missing metric
    notices: list[Notice] = field(default_factory=list)
    exit_code: int | None = None  # negative for a signal
    exception: str | None = None  # the class of what a function raised, with its module
    rank: int | None = None  # the one of a group that failed first
    worker: str | None = None  # its id, since a host may have several
    host: str | None = None  # of a group across hosts, all their names
    gpus: list[int] = field(default_factory=list)  # nvidia-smi indexes, host after host
    shares: list[Share] | None = None  # only of a group across hosts
    gpu_use: GpuUse | None = None
    started: float | None = None  # Unix time
    seconds: float | None = None
    start: str | None = None  # warm or cold
    start_why: str | None = None  # why it was cold, or what was preloaded
    source: str | None = None  # the digest of the frozen source that it ran
    reads: str | None = None  # the digest of the record of what it touched there; see labq/model/code.py
    went_on_from: dict[str, str] | None = None  # `reads` by source, of work under other sources that it took up
    scored: str | None = None  # a digest of the metrics' definitions that it was read with
    inputs: list[str] | None = None  # the generations whose records say what it ran with; its last attempt's is last
    outputs: str | None = None  # a digest of the names, sizes and times in its out/ and work/, as it left them
    ran_as: str | None = None  # its id then. A resume may since have restated the job, on an assumption
    reused_from: str | None = None  # RUN/JOB that ran in its place

    def ended(self, state: State, cause: Cause | None = None) -> Outcome:
        return replace(self, state=state, cause=cause.text if cause else None, cause_code=cause.code if cause else None)


UNSTARTED = Outcome()  # of a job that nothing is known of yet
