"""What a hub tells a host about an environment."""

import hashlib
import json
from typing import Any, Dict, List, NamedTuple

READY = ".ready"  # in an environment's folder, once it is whole and has been seen to work


class Unfit(Exception):
    """The environment cannot be matched on this host. The text gives the reason and the remedy."""


class Part(NamedTuple):
    """Files that are sent and kept as one: mostly a package."""

    name: str
    key: str  # a digest of their places and content
    size: int  # bytes


class Manifest(NamedTuple):
    """A place is a path from the top of the environment's copy."""

    kind: str  # labq, readers or jobs
    python: Dict[str, Any]  # as probe.machine describes the hub's
    parts: List[Part]
    site: str  # the place of the copy's own site-packages
    sites: List[str]  # the places of all such folders, in the order of the hub's sys.path
    moves: Dict[str, str]  # the place of each folder of the hub's that travels
    conda: str  # the hub's prefix, if this is a conda environment. Its parts then hold the interpreter
    glibc: Dict[str, str]  # the oldest that each package with compiled code accepts
    compiled: List[str]  # the places of modules that were compiled on the hub, and do not say what they need
    imports: List[str]  # modules that must load in the copy

    @property
    def name(self) -> str:
        """Of its folder."""
        return self.kind + "-" + hashlib.sha256(json.dumps(self, sort_keys=True).encode()).hexdigest()[:16]


def parts_from(plain: List[Any]) -> List[Part]:
    return [Part(*part) for part in plain]


def manifest_from(plain: List[Any]) -> Manifest:
    manifest = Manifest(*plain)
    return manifest._replace(parts=parts_from(manifest.parts))
