"""Submitting from Python."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from typing import Any

from producers.handle import Run, Status
from producers.planning.grid import plan_document, plan_function
from producers.recording.config import load_config
from producers.recording.planning import plan_recording
from producers.submitting.start import start

__all__ = ["Run", "Status", "submit", "submit_function"]


def submit(config: str | os.PathLike[str] | Mapping[str, Any]) -> Run:
    """Submit a grid or record config, given as a path or as a dict, and return at once.

    Raises `labq.errors.BadInput` or `labq.errors.NoBroker`, with nothing created.
    """
    document = load_config(config, ())
    planner = plan_recording if document.find(["ds_dir"]) else plan_document
    return start(planner(document), say=_warn)


def submit_function(function: str, /, **kwargs: Any) -> Run:
    """Submit one call of `pkg.mod.fn(**kwargs)`, with the current directory as its project."""
    return start(plan_function(function, kwargs, settings={}), say=_warn)


def _warn(note: str) -> None:
    warnings.warn(note, stacklevel=4)
