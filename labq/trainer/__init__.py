"""`labq.Trainer`, a small training loop for one process or several ranks (see docs/trainer.md)."""

from labq.trainer.base import Trainer

__all__ = ["Trainer"]
