"""What a job's own code may use. All of it is optional, and harmless outside a job (see docs/reference/jobs.md).

Public are the names in `__all__`, here and in the modules that it lists, and `Trainer`, which is not listed so that
`import *` needs no torch. Each is imported when it is first used. The other modules hold what labq's packages share,
and are private.
"""

from __future__ import annotations

import sys

from labq.injob import Context, context, log, should_stop

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from collections.abc import Callable

    from labq import data, dist, errors, parallel
    from labq.trainer.base import Trainer as Trainer

__all__ = ["Context", "context", "data", "dist", "errors", "log", "parallel", "should_stop"]
__version__ = "0.2.0"


def _lazy_getattr(package: str, **modules: str) -> Callable[[str], object]:
    """A package's `__getattr__`. It imports a name from its module in `modules`, or a submodule in `__all__`."""

    def find(name: str) -> object:
        from importlib import import_module

        module = sys.modules[package]
        if name not in modules and name not in module.__all__:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        found = getattr(import_module(modules[name]), name) if name in modules else import_module(f"{package}.{name}")
        setattr(module, name, found)
        return found

    return find


__getattr__ = _lazy_getattr(__name__, Trainer="labq.trainer.base")
