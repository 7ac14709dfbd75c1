"""Which of a run's means are over jobs that ran different code."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

import msgspec

from labq.model.outcome import UNSTARTED, Outcome
from labq.model.spec import Job
from labq.model.states import State
from labq.model.text import first_few, shorten
from results.code import Code, differences


class MixedCode(msgspec.Struct, frozen=True):
    """How many points have numbers from more than one version of the code, and the files that differ."""

    points: int = 0
    files: list[str] = []
    can_rerun: bool = True


def mixed_files(results: Iterable[tuple[Outcome, Code]]) -> list[str]:
    """The files that differ between the jobs behind one number. Only those that succeeded are behind it."""
    return differences({code for outcome, code in results if outcome.state is State.SUCCEEDED})


class Mixing:
    """`mixed_files` for any of a run's jobs. It is false for a run that has had one source, which needs no asking."""

    def __init__(self, outcomes: Mapping[str, Outcome], code_of: Callable[[Outcome], Code]) -> None:
        self._outcomes, self._code_of = outcomes, code_of
        sources = {each.source for each in outcomes.values() if each.started or each.source}
        self._is_possible = len(sources) > 1 or any(each.went_on_from for each in outcomes.values())

    def __bool__(self) -> bool:
        return self._is_possible

    def among(self, jobs: Iterable[Job]) -> list[str]:
        outcomes = (self._outcomes.get(job.name, UNSTARTED) for job in jobs)
        return mixed_files((outcome, self._code_of(outcome)) for outcome in outcomes) if self else []


def spell_files(files: Sequence[str]) -> str:
    return first_few([shorten(name, 80) for name in files])
