"""Judging how an attempt ended: whose fault it was, and the cause as a code and in words."""

from __future__ import annotations

import re
import signal
from contextlib import suppress
from dataclasses import replace

from labq.model.attempt import AttemptResult, AttemptSpec, Verdict
from labq.model.outcome import Cause, CauseCode, Outcome
from labq.model.spec import AUTO
from labq.model.states import State
from labq.reading.logs import last_error, last_lines
from labq.reading.scoring import keep_series, score
from workers.endings import Ending, Exit
from workers.forbidden import forbidden_read
from workers.frozen import missed_above
from workers.workspaces import AttemptPaths

# As torch, CUDA's libraries, JAX and TensorFlow put it.
_NO_GPU_MEMORY = re.compile(
    r"(CUDA|OutOfMemoryError).*out of memory|out of memory.*CUDA|CUDA_ERROR_OUT_OF_MEMORY|CU[A-Z]+_ALLOC_FAILED"
    r"|CU[A-Z]+_STATUS_\w*ALLOC\w*_FAILED|RESOURCE_EXHAUSTED: Out of memory|ResourceExhaustedError"
)
# The endings that are not the job's own exit. Each text may quote `Exit.error`, or the run's policy.
_CUT_SHORT = {
    Ending.STOPPED: (Verdict.STOPPED, CauseCode.STOPPED, "it was asked to stop"),
    Ending.RESTART: (Verdict.STOPPED, CauseCode.STOPPED, "it must start cold: {error}"),
    Ending.CARD_LOST: (Verdict.LOST, CauseCode.HOST_FAULT, "its card was lost: {error}"),
    # These two count as lost and not as stopped, or a job that kills its own runner would run for ever.
    Ending.RUNNER_DIED: (Verdict.LOST, CauseCode.HOST_FAULT, "its runner was killed"),
    Ending.SIGNALLED: (Verdict.LOST, CauseCode.HOST_FAULT, "its runner was killed"),
    Ending.SUPERSEDED: (Verdict.LOST, CauseCode.HOST_FAULT, "a later attempt began"),
    Ending.DISK_LOST: (Verdict.LOST, CauseCode.HOST_FAULT, "its file server was lost"),
    Ending.NOT_STARTED: (Verdict.FAILED, CauseCode.NOT_STARTED, "it could not start: {error}"),
    Ending.NOT_KEPT: (Verdict.FAILED, CauseCode.OUTPUT_DAMAGED, "its working directory could not be saved: {error}"),
    Ending.NOT_RETURNED: (Verdict.FAILED, CauseCode.OUTPUT_DAMAGED, "its files could not be brought home: {error}"),
    Ending.HOST_UNFIT: (Verdict.LOST, CauseCode.HOST_FAULT, "{error}"),
    Ending.TIMED_OUT: (Verdict.FAILED, CauseCode.TIMEOUT, "timeout: it ran for more than {policy.timeout_s:g} s"),
    Ending.QUIET: (
        Verdict.FAILED,
        CauseCode.QUIET_TIMEOUT,
        "quiet_timeout: it printed nothing and used no processor or card for {policy.quiet_timeout_s:g} s",
    ),
}
_HAS_CURVES = (Ending.STOPPED, Ending.HALTED, Ending.TIMED_OUT, Ending.QUIET)  # and may be its job's last attempt


def judge(spec: AttemptSpec, paths: AttemptPaths, begun: Outcome, ended: Exit) -> AttemptResult:
    stage = spec.work.stage
    outcome = replace(begun, seconds=round(ended.seconds, 3), start=ended.start, start_why=ended.start_why)
    if ended.ending in _HAS_CURVES or (ended.ending is Ending.EXITED and ended.code):
        keep_series(stage, paths.attempt, paths.folders)
    if ended.ending in _CUT_SHORT:
        verdict, code, text = _CUT_SHORT[ended.ending]
        cause = Cause(code, text.format(error=ended.error, policy=spec.policy))
        return AttemptResult(
            verdict, outcome.ended(State.CANCELLED if verdict is Verdict.STOPPED else State.FAILED, cause)
        )
    # The code of a halted rank is our doing.
    outcome = replace(outcome, exit_code=None if ended.ending is Ending.HALTED else ended.code)
    if outcome.exit_code == 0:
        outcome = score(stage, paths.attempt, paths.folders, outcome)
        return AttemptResult(Verdict.SUCCEEDED if outcome.state is State.SUCCEEDED else Verdict.FAILED, outcome)
    said = last_error(log := paths.attempt.rank_log(ended.rank))
    cause = _cause(outcome.exit_code, said and _with_placeholders(said, paths))
    lines = [said] if said else last_lines(log, 3)
    if cause.code is CauseCode.EXIT_CODE and (why := forbidden_read(lines, paths.cwd, paths.run_dir)):
        cause = replace(cause, text=why)
    elif (
        paths.original and cause.code is CauseCode.EXIT_CODE and (why := missed_above(lines, paths.cwd, paths.original))
    ):
        cause = replace(cause, text=f"{cause.text}. {why}")
    was_packed = stage.resources.per_gpu == AUTO and begun.gpu_use and begun.gpu_use.jobs > 1
    if was_packed and cause.code is CauseCode.OUT_OF_GPU_MEMORY:
        cause = replace(cause, text=f"{cause.text} on a shared card, so it runs again alone")
        return AttemptResult(Verdict.CROWDED, outcome.ended(State.FAILED, cause))
    if ended.rank is not None:
        cause = replace(cause, text=f"rank {ended.rank} failed first, {cause.text}")
    if not ended.rank:
        with suppress(OSError):
            outcome = replace(outcome, exception=paths.attempt.raised.read_text("utf-8", "replace"))
    return AttemptResult(Verdict.FAILED, replace(outcome, rank=ended.rank).ended(State.FAILED, cause))


def _with_placeholders(text: str, paths: AttemptPaths) -> str:
    """Each job has paths of its own, and jobs that fail alike must have one cause."""
    places = paths.places
    names = {"out": places.out, "config": places.config, **{f"{it}.out": at for it, at in places.upstream_out.items()}}
    for name, path in sorted(names.items(), key=lambda each: -len(each[1])):
        text = text.replace(path, f"{{{name}}}") if path else text
    return text


def _cause(code: int | None, said: str | None) -> Cause:
    """`said` is the last error in the job's log."""
    if code is not None and code < 0:
        names = {number.value: number.name for number in signal.Signals}
        hint = ", which the kernel sends when the host is out of memory" if code == -signal.SIGKILL else ""
        return Cause(CauseCode.SIGNAL, f"killed by {names.get(-code, f'signal {-code}')}{hint}")
    if said and _NO_GPU_MEMORY.search(said):
        return Cause(CauseCode.OUT_OF_GPU_MEMORY, "out of GPU memory")  # the rest of torch's differs from job to job
    if said and ("MemoryError" in said.partition(":")[0] or "DefaultCPUAllocator: can't allocate memory" in said):
        return Cause(CauseCode.OUT_OF_HOST_MEMORY, "out of host memory")
    text = ": ".join(filter(None, [f"exit code {code}" if code else None, said]))
    return Cause(CauseCode.EXIT_CODE, text or "for no cause that its log shows")
