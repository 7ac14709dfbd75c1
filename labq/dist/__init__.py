"""Helpers for code that runs in several ranks (see docs/trainer.md). Importing this does not import torch."""

from labq.dist.joining import group

__all__ = ["group"]
