"""Processes and threads for a job's own code (see docs/helpers.md). Each name is imported when it is first used."""

from __future__ import annotations

from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from labq._children import ChildDied as ChildDied
    from labq._crew import worker_info as worker_info
    from labq.parallel.channel import TensorChannel as TensorChannel
    from labq.parallel.collector import Collector as Collector
    from labq.parallel.collector import Rollout as Rollout
    from labq.parallel.queues import Closed as Closed
    from labq.parallel.routines import Pipeline as Pipeline
    from labq.parallel.routines import Routine as Routine

_EXPORTS = {
    "ChildDied": "labq._children",
    "Closed": "labq.parallel.queues",
    "Collector": "labq.parallel.collector",
    "Pipeline": "labq.parallel.routines",
    "Rollout": "labq.parallel.collector",
    "Routine": "labq.parallel.routines",
    "TensorChannel": "labq.parallel.channel",
    "worker_info": "labq._crew",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> object:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_EXPORTS[name]), name)
