"""The hosts that this hub was given, and what it remembers of each."""

from __future__ import annotations

import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from broker import ondemand, settings
from broker.hosts import Card, Host
from broker.remote.layout import RemoteHost
from labq.errors import BadInput
from labq.files import locked, write_text
from labq.model import codec

VERSION = 1


@dataclass(frozen=True)
class Trouble:
    """Why the latest attempt to put a worker on a host failed."""

    text: str
    at: float  # seconds since the epoch
    is_unreachable: bool = False  # otherwise the fault came after the login
    wants_login: bool = False


@dataclass(frozen=True)
class Entry:
    host: RemoteHost
    labq_python: str  # there: the one that labq was last installed for
    offer: Host  # its worker as last seen, with nothing booked, so that a run is placed before that worker is up
    made: str | None = None  # the outermost folder that labq created for `host.dir`
    asks: bool = False  # its login needed a terminal the last time
    trouble: Trouble | None = None


@dataclass(frozen=True)
class Registry:
    version: int = VERSION
    hub: str = field(default_factory=lambda: secrets.token_hex(6))  # names this hub's folders on its hosts
    hosts: dict[str, Entry] = field(default_factory=dict)


def path() -> Path:
    return settings.host_home() / "hosts.json"


def load() -> Registry:
    try:
        data = json.loads(path().read_text(encoding="utf-8-sig"))
        if isinstance(data, dict) and (version := data.get("version")) != VERSION and isinstance(version, int):
            raise BadInput(f"{path()} has version {version}, which this labq cannot read. Upgrade labq.")
        return codec.from_plain(Registry, data)
    except FileNotFoundError:
        return Registry()
    except ValueError as error:
        raise BadInput(f"{path()} is damaged ({error}). Delete it, and `labq host add` each host again.") from None


def why_unused() -> str | None:
    """Why runs from this process do not go to the hosts. They belong to the local cluster of the machine itself."""
    if settings.broker_url():
        return "a shared broker is set (LABQ_BROKER)"
    return "this is inside a Slurm allocation" if settings.home() != settings.host_home() else None


def in_use() -> dict[str, Entry]:
    return {} if why_unused() else load().hosts


@contextmanager
def editing() -> Iterator[Registry]:
    """Change `hosts` in place."""
    ondemand.private_home()
    path().parent.mkdir(mode=0o700, exist_ok=True)  # inside a Slurm allocation, that was another folder
    with locked(path().with_suffix(".lock")):
        yield (registry := load())
        write_text(path(), json.dumps(codec.to_plain(registry), indent=1), durable=True)


def update(name: str, **changes: Any) -> None:
    """Does nothing for a host that is not listed."""
    if (entry := load().hosts.get(name)) and replace(entry, **changes) != entry:
        with editing() as registry:
            if name in registry.hosts:
                registry.hosts[name] = replace(registry.hosts[name], **changes)


def offer_of(worker: Host, name: str) -> Host:
    """What lasts of a worker's description."""
    cards = [Card(card.index, card.uuid, card.name, card.memory) for card in worker.cards]
    lasting = {key: getattr(worker, key) for key in ("cores", "slots", "cuda", "amd_cards", "memory")}
    return Host(name, name, [], cards=cards, on_demand=True, ssh_name=name, **lasting)
