"""Which of a job's earlier attempts a later one went on from, so that their numbers are one series."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from labq.files import exists_now
from labq.model.paths import AttemptDir, JobDir
from labq.model.spec import Stage
from labq.reading.files import logged_calls
from labq.reading.parts import Part

Steps = dict[str, list[float]]  # by the name of what was reported at them


@dataclass(frozen=True)
class History:
    """Attempts, oldest first. Both lists end with the one that is being read."""

    certain: list[AttemptDir]
    possible: list[AttemptDir]  # also those of which there is no telling
    redone: list[AttemptDir]  # those of which the next one repeated some steps


def logged_steps(attempt: AttemptDir) -> Steps:
    steps: Steps = {}
    for step, _, numbers in logged_calls(Part(attempt.logged)) if attempt.logged.is_file() else ():
        if step is not None:
            for name in numbers:
                steps.setdefault(name, []).append(step)
    return steps


def history_of(stage: Stage, last: AttemptDir, steps_of: Callable[[AttemptDir], Steps]) -> History:
    job = JobDir(last.path.parent.parent)
    numbers = range(1, int(last.path.name)) if last.path.name.isdecimal() else ()
    attempts = [*(job.attempt(number) for number in numbers if exists_now(job.attempt(number).log)), last]
    steps = [steps_of(attempt) for attempt in attempts] if attempts[1:] else []
    certain = possible = len(attempts) - 1
    resumes_by_itself = False
    while possible:
        found = _found(attempts[possible])
        if found and found.get("checkpoint"):
            has_resumed: bool | None = True
            resumes_by_itself = bool(stage.checkpoint and not stage.checkpoint.args)
        else:
            has_resumed = _steps_go_on(steps[:possible], steps[possible])
        if has_resumed is None:
            has_resumed = False if found is None else (stage.is_trainer or resumes_by_itself or None)
        if has_resumed is False:
            break
        if has_resumed and certain == possible:
            certain -= 1
        possible -= 1
    redone = [each for each, *pair in zip(attempts, steps, steps[1:], strict=False) if _goes_back(*pair)]
    return History(attempts[certain:], attempts[possible:], redone)


def output_of(attempt: AttemptDir) -> Part:
    """Its log, less what a warm start printed before it was given up."""
    start = 0
    with suppress(OSError, ValueError):
        start = int(attempt.restarted.read_bytes())
    return Part(attempt.log, start, encoding="utf-8")


def _found(attempt: AttemptDir) -> dict[str, str | None] | None:
    with suppress(OSError, ValueError):
        return dict(json.loads(attempt.found.read_bytes()))
    return None


def _goes_back(earlier: Steps, later: Steps) -> bool:
    """Not to the very first step, at which a name may be logged on every start."""
    return any(min(earlier[name]) < later[name][0] <= max(earlier[name]) for name in earlier.keys() & later.keys())


def _steps_go_on(earlier: Sequence[Steps], later: Steps) -> bool | None:
    """Whether an attempt's steps take up those before it, or begin again. None if they do not show it."""
    answers = set()
    for name, (first, *_) in later.items():
        before = [step for steps in earlier for step in steps.get(name, ())]
        if before and first <= min(before):
            answers.add(False)
        elif before and (first in before or first > max(before)):  # not any later one: an episode ends where it will
            answers.add(True)
    # One name that goes on is enough, since another may be logged at step 0 on every start.
    return any(answers) if answers else None
