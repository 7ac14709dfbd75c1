"""Checkpoint files: whole or absent, and free of code. docs/howto/trainer.md has the format."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from labq._nested import map_leaves
from labq.errors import BadInput, MachineFault
from labq.files import refuse_newer, replacing

FORMAT_KEY, FORMAT_VERSION = "labq_checkpoint", 1


class Checkpoints:
    """The last two checkpoints of one training. For rank 0 alone."""

    def __init__(self, out: Path) -> None:
        self.folder = out / "checkpoints"
        self.last, self.previous = self.folder / "last.pt", self.folder / "previous.pt"
        self._has_saved = False

    def load(self) -> dict[str, Any] | None:
        """The newest that is whole, or None if there is none yet."""
        damage = None
        for path in (self.last, self.previous):
            try:
                if path.exists():
                    return _read(path)
            except Damaged as error:
                print(f"labq: {error}", file=sys.stderr)
                damage = error
        if damage:
            raise BadInput(f"no checkpoint in {self.folder} can be read. Remove that directory to start anew")
        return None

    def save(self, state: Mapping[str, Any]) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            if not self._has_saved:
                for partial in self.folder.glob(".last.pt.*.partial"):  # of an attempt that was killed while saving
                    partial.unlink(missing_ok=True)
            with replacing(self.last, binary=True) as file:
                _write({FORMAT_KEY: FORMAT_VERSION, **_without_numpy_scalars(state)}, file)
                if not self._has_saved:
                    _check_loads(file.name)
                if self.last.exists():
                    os.replace(self.last, self.previous)
        except OSError as error:
            raise MachineFault(f"cannot write a checkpoint in {self.folder}: {error.strerror}") from error
        self._has_saved = True


class Damaged(Exception):
    """A file is no checkpoint, or only part of one."""


def load_weights(path: Path) -> dict[str, Any]:
    """From a checkpoint, a training's `out`, or a file with a model's `state_dict`."""
    try:
        state = Checkpoints(path).load() if path.is_dir() else _read(path) if path.exists() else None
    except Damaged as error:
        raise BadInput(f"{error}. Name a checkpoint, or a file with a model's state_dict") from None
    if state is None:
        raise BadInput(f"there is no checkpoint at {path}. Name a .pt file, or the `out` directory of a training")
    return state if FORMAT_KEY in state else {"model": state}


def milestones_as(kind: type, state: Any) -> Any:
    """A scheduler's state. MultiStepLR needs a Counter, which the `weights_only` of older torch releases refuses."""
    if isinstance(state, list):  # of the schedulers within another
        return [milestones_as(kind, each) for each in state]
    if type(state) is not dict:
        return state
    return {
        key: kind(item) if key == "milestones" and isinstance(item, dict) else milestones_as(kind, item)
        for key, item in state.items()
    }


def _read(path: str | Path, **options: Any) -> dict[str, Any]:
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, **options)
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # a cut file gives many kinds
        raise Damaged(f"{path} is damaged, or holds more than tensors and plain values") from error
    if not isinstance(state, dict):
        raise Damaged(f"{path} holds a {type(state).__name__}, and no checkpoint")
    refuse_newer(Path(path), state.get(FORMAT_KEY, FORMAT_VERSION), FORMAT_VERSION)
    return state


def _write(state: dict[str, Any], file: Any) -> None:
    try:
        torch.save(state, file)
    except RuntimeError as error:  # torch's zip writer hides a full disk behind an error of its own
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise
    file.flush()
    os.fsync(file.fileno())


def _check_loads(path: str) -> None:
    """Find out at the first checkpoint, and not on the day that it is needed."""
    try:
        _read(path, **({"mmap": True} if "mmap" in inspect.signature(torch.load).parameters else {}))
    except Damaged as error:
        raise BadInput(
            "the checkpoint would not load with weights_only=True. Keep only tensors, numbers, text, lists and dicts "
            "in extra_state, and in the state_dict of the model, the optimiser and the scheduler"
        ) from error.__cause__


def _without_numpy_scalars(state: Any) -> Any:
    """NumPy's numbers get into learning rates easily, and `weights_only` refuses them."""

    def convert(_: object, leaf: Any) -> Any:
        return leaf.item() if type(leaf).__module__ == "numpy" and getattr(leaf, "ndim", None) == 0 else leaf

    return map_leaves(convert, state, lambda each: not (isinstance(each, dict) or type(each) in (list, tuple)))
