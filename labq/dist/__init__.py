"""Helpers for code that runs in several ranks (see docs/trainer.md). Importing this does not import torch."""

from labq.dist.joining import group

TYPE_CHECKING = False
if TYPE_CHECKING:
    from labq.dist.collectives import gather_dict, reduce_dict
    from labq.dist.local import run_group

__all__ = ["gather_dict", "group", "reduce_dict", "run_group"]

_HOMES = {"gather_dict": "collectives", "reduce_dict": "collectives", "run_group": "local"}


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name not in _HOMES:
        raise AttributeError(f"module 'labq.dist' has no attribute {name!r}")
    return getattr(import_module(f"labq.dist.{_HOMES[name]}"), name)
