"""Helpers for code that runs in several ranks (see docs/howto/trainer.md)."""

from labq import _lazy_getattr

TYPE_CHECKING = False
if TYPE_CHECKING:
    from labq.dist.collectives import gather_dict, reduce_dict
    from labq.dist.joining import group
    from labq.dist.local import run_group

__all__ = ["gather_dict", "group", "reduce_dict", "run_group"]
__getattr__ = _lazy_getattr(
    __name__,
    gather_dict="labq.dist.collectives",
    group="labq.dist.joining",
    reduce_dict="labq.dist.collectives",
    run_group="labq.dist.local",
)
