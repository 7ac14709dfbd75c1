"""Paths as messages spell them, and whether one lies in another."""

from __future__ import annotations

import os
import shlex
from pathlib import Path


def short_path(path: Path, *, quoted: bool = False) -> str:
    text = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
    return shlex.quote(text) if quoted else text


def nearest_existing(path: Path) -> Path:
    """The path itself, or else the folder in which it would be made."""
    return next(filter(os.path.exists, (path, *path.parents)))


def holds(folder: Path, path: Path) -> bool:
    """Whether `path` is `folder` or lies in it, or is reached through a link that lies in it."""
    real, steps = os.path.realpath(folder), (path.absolute(), *path.absolute().parents)
    # Each step as the entry that it is in its own folder, which may be a link.
    entries = (Path(os.path.normpath(Path(os.path.realpath(step.parent), step.name))) for step in steps)
    return any(place.is_relative_to(real) for place in (Path(os.path.realpath(path)), *entries))
