"""What labq keeps on a host, and what a worker there knows of its hub."""

from __future__ import annotations

import hashlib
import os
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from broker import settings
from labq.model import codec


@dataclass(frozen=True)
class RemoteHost:
    """As `labq host add` was told."""

    name: str  # whatever ssh takes
    dir: str  # labq's folder there; absolute
    python: str | None = None  # an environment there for jobs, in place of a copy of the hub's
    gpu_ids: list[str] | None = None
    maps: dict[str, str] = field(default_factory=dict)  # where a path of the hub's is found there


@dataclass(frozen=True)
class HostPaths:
    """One hub's folder on a host. Hubs share nothing, so that removing it leaves nothing behind and breaks no other."""

    path: Path

    @classmethod
    def of(cls, host: RemoteHost, hub: str) -> HostPaths:
        # Hosts may share a home by NFS, and each still needs a folder of its own.
        return cls(Path(host.dir, f"{hub}-{hashlib.sha256(host.name.encode()).hexdigest()[:6]}"))

    @property
    def home(self) -> Path:
        """The worker's LABQ_HOME."""
        return self.path / "home"

    @property
    def environments(self) -> Path:
        """labq's own, and those of jobs, by content."""
        return self.path / "environments"

    @property
    def cache(self) -> Path:
        """Frozen files and linked data, by content."""
        return self.path / "cache"

    @property
    def left(self) -> Path:
        """Outputs that wait for `labq fetch`."""
        return self.path / "left"

    @property
    def runs(self) -> Path:
        """What the jobs that run here need of their run directories."""
        return self.path / "runs"


@dataclass(frozen=True)
class Posting:
    """What a hub tells a worker that it starts."""

    hub: str  # an id that stays the same for a user's LABQ_HOME on one machine, and is safe as a file name
    host: RemoteHost
    socket: str  # the forwarded one of wire.py

    @property
    def paths(self) -> HostPaths:
        return HostPaths.of(self.host, self.hub)


@cache
def posting() -> Posting | None:
    """None for a worker that shares its submitters' disk."""
    return codec.loads(Posting, text) if (text := os.environ.get(settings.HUB_VARIABLE)) else None
