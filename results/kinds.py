"""Which kind of run is summed up in which way."""

from __future__ import annotations

from results.recording.summing import Recording
from results.search.steering import Searching
from results.summing import Summing
from results.view import RunView

_BY_KIND: dict[str, type[Summing]] = {"record": Recording}


def summing_of(view: RunView, earlier: Summing | None = None) -> Summing:
    """For a view that has been refreshed. `earlier` serves on, unless a resume has changed the plan."""
    kind = Searching if view.plan.search else _BY_KIND.get(view.plan.kind, Summing)
    return earlier if earlier and earlier.plan is view.plan else kind(view)
