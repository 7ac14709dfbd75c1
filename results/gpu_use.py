"""What to tell a run's owner about her jobs' use of their cards."""

from __future__ import annotations

from collections import defaultdict
from statistics import fmean

from labq.model.outcome import Outcome
from labq.model.packing import room_for
from labq.model.spec import AUTO, MAIN_STAGE
from results.view import RunView

_BUSY = 0.625  # up to which packing is sure to help


def remarks(view: RunView) -> list[str]:
    """For each stage, how it was packed, or that it could have been."""
    measured: dict[str, list[Outcome]] = defaultdict(list)
    for job in view.jobs:
        if (outcome := view.outcome(job)).gpu_use and outcome.state.is_good:
            measured[job.stage].append(outcome)
    return list(filter(None, (_remark(view, stage, outcomes) for stage, outcomes in measured.items())))


def _remark(view: RunView, stage: str, outcomes: list[Outcome]) -> str | None:
    request, uses = view.plan.stages[stage].resources, [each.gpu_use for each in outcomes if each.gpu_use]
    peak, capacity = max(use.memory for use in uses), min(use.capacity for use in uses)
    shares = [use.busy for use in uses if use.busy is not None]
    jobs = "Jobs" if stage == MAIN_STAGE else f"Jobs of {stage}"
    figures = f"{jobs} used up to {peak / 2**30:.1f} of a card's {capacity / 2**30:.0f} GiB"
    if shares:
        figures += f", and one alone kept it busy {fmean(shares):.0%} of the time"
    if request.per_gpu == AUTO:
        crowd = max(use.jobs for use in uses)
        return f"{figures}. " + (f"Up to {crowd:g} shared a card." if crowd > 1 else "Each had its card to itself.")
    cards = {(outcome.host, index) for outcome in outcomes for index in outcome.gpus}
    took_turns = sum(len(outcome.gpus) for outcome in outcomes) > len(cards)
    if request.per_gpu or request.gpu_memory or request.nodes > 1 or not (took_turns and peak and shares):
        return None
    room = room_for(peak, capacity, fmean(shares)) if fmean(shares) <= _BUSY else 1
    return f"{figures}. `resources: {{per_gpu: auto}}` would put up to {room} on a card." if room > 1 else None
