"""Processes and threads for a job's own code (see docs/reference/helpers.md)."""

from labq import _lazy_getattr

TYPE_CHECKING = False
if TYPE_CHECKING:
    from labq._children import ChildDied
    from labq.parallel.channel import TensorChannel
    from labq.parallel.collector import Collector, Rollout
    from labq.parallel.queues import Closed
    from labq.parallel.routines import Pipeline, Routine

__all__ = ["ChildDied", "Closed", "Collector", "Pipeline", "Rollout", "Routine", "TensorChannel"]
__getattr__ = _lazy_getattr(
    __name__,
    ChildDied="labq._children",
    Closed="labq.parallel.queues",
    Collector="labq.parallel.collector",
    Pipeline="labq.parallel.routines",
    Rollout="labq.parallel.collector",
    Routine="labq.parallel.routines",
    TensorChannel="labq.parallel.channel",
)
