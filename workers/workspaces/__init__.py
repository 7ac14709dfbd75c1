"""Workspaces: where an attempt's files are on this host. A worker touches a run's files only at paths that one gives.

A new kind is a subclass of `Workspace`, a case in `workspace_for`, and an entry in tests/workers/test_workspaces.py.
"""

from __future__ import annotations

from labq.model.attempt import Origin
from workers.remote.site import site
from workers.workspaces.base import AttemptPaths, HostFault, Superseded, Workspace
from workers.workspaces.own import OwnWorkspace
from workers.workspaces.remote import RemoteWorkspace
from workers.workspaces.scratch import ScratchWorkspace
from workers.workspaces.shared import SharedWorkspace

__all__ = [
    "AttemptPaths",
    "HostFault",
    "OwnWorkspace",
    "RemoteWorkspace",
    "ScratchWorkspace",
    "SharedWorkspace",
    "Superseded",
    "Workspace",
    "workspace_for",
]


def workspace_for(origin: Origin) -> Workspace:
    if origin.scratch:
        return ScratchWorkspace(origin)
    if here := site():
        return RemoteWorkspace(origin, here)
    return OwnWorkspace(origin) if origin.own_workdir else SharedWorkspace(origin)
