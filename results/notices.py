"""The warnings about a run that the terminal, the page and the mail all show. A sound run has none."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Hashable, Iterator

from labq.model.outcome import Notice
from labq.model.spec import Job
from labq.model.text import counted, shorten
from results.analysis.aggregate import point_key
from results.code.mixing import MixedCode, spell_files
from results.counts import spell_counts
from results.earlier import Earlier, rerun_refusal
from results.rundir import RunDir
from results.view import RunView

_MOST = 8
_JOBS_NAMED = 2


def warnings_of(view: RunView) -> list[str]:
    """Each once, however many jobs it concerns."""
    jobs: dict[Notice, list[str]] = {}
    for job in view.jobs:
        for notice in view.result(job).notices:
            jobs.setdefault(notice, []).append(job.name)
    lines = [*_of_reruns(view), *spell_mixed(view.run, mixed_code(view))]
    lines += [notice.text for notice in view.run.read_notices()]
    for notice, names in jobs.items():
        lines.append(f"{_spell_jobs(names) if len(names) > 1 else names[0]}: {notice.text}")
    more = [f"There are {len(lines) - _MOST:,} more: see `notices` in jobs/<job>/result.json."] if lines[_MOST:] else []
    return [f"Warning: {shorten(line, 700)}" for line in lines[:_MOST]] + more


def _of_reruns(view: RunView) -> Iterator[str]:
    if view.run.restart.exists():
        yield f"A resume was about to start jobs afresh. If it was killed, `labq resume {view.run.number}` goes on."
    if earlier := {name: each.now for name, each in view.results.items() if isinstance(each, Earlier)}:
        text = (
            f"The numbers of {_spell_jobs(list(earlier))} are the old ones, from before --rerun "
            f"(now {spell_counts(Counter(earlier.values()))}). Their files are in replaced/."
        )
        if any(state.is_final for state in earlier.values()):
            text += f" `labq resume {view.run.number}` finishes the rerun."
        yield text


def _spell_jobs(names: list[str]) -> str:
    """As `5 jobs (a, b, ...)`."""
    named = ", ".join(names[:_JOBS_NAMED]) + (", ..." if len(names) > _JOBS_NAMED else "")
    return f"{counted(len(names), 'job')} ({named})"


def mixed_code(view: RunView) -> MixedCode:
    if view.plan.dataset or not (mixing := view.mixing()):  # a recording has no means
        return MixedCode()
    points: dict[Hashable, list[Job]] = {}
    for job in view.jobs:
        points.setdefault(point_key(job), []).append(job)
    found = list(filter(None, map(mixing.among, points.values())))
    return MixedCode(len(found), sorted({name for files in found for name in files}), not rerun_refusal(view.plan))


def spell_mixed(run: RunDir, mixed: MixedCode) -> list[str]:
    """One line, or none."""
    if not mixed.points:
        return []
    points, files = counted(mixed.points, "point"), spell_files(mixed.files)
    remedy = f"labq resume {shlex.quote(str(run.path))} --rerun stale" if mixed.can_rerun else "start a new run."
    return [f"Mixed code: the jobs of {points} ran different versions of {files}. For one version: {remedy}"]
