"""Folders of a project that are neither its code nor its data, such as an environment or a repository."""

from __future__ import annotations

import os
from pathlib import Path

from labq.model.paths import RunPaths
from labq.recording.layout import PRIVATE

_BY_NAME = {
    **dict.fromkeys((".git", ".hg", ".svn", ".jj"), "version control"),
    **dict.fromkeys(("site-packages", "node_modules", ".pixi"), "environment"),
}
_BY_MARKER = {"pyvenv.cfg": "environment", "conda-meta": "environment", "CACHEDIR.TAG": "cache", PRIVATE: "dataset"}


def kind_of_folder(path: str) -> str | None:
    """Why a folder is no part of the code, going by its name or a file that marks it."""
    if kind := _BY_NAME.get(os.path.basename(path)):
        return kind
    if os.path.isdir(RunPaths(Path(path)).private):
        return "earlier run"
    return next((kind for marker, kind in _BY_MARKER.items() if os.path.exists(os.path.join(path, marker))), None)
