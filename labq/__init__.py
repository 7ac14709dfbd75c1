"""What a job's own code may use. All of it is optional, and harmless outside a job (see docs/jobs.md)."""

from labq.injob import Context, context, log, should_stop

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from labq import data as data
    from labq import dist as dist
    from labq import parallel as parallel
    from labq.trainer import Trainer as Trainer

__all__ = ["Context", "context", "log", "should_stop"]  # what `import *` may take without importing torch
__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name in ("data", "dist", "parallel"):
        return import_module(f"labq.{name}")
    if name == "Trainer":
        return import_module("labq.trainer").Trainer
    raise AttributeError(f"module 'labq' has no attribute {name!r}")
