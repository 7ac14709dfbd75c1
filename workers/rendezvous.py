"""How ranks find each other: this host's address, a port of their own, and torchrun's variables."""

from __future__ import annotations

import ipaddress
import os
import socket
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

import psutil

from broker import settings
from broker.groups import Meeting
from labq.errors import BadInput

_VIRTUAL = ("docker", "br-", "virbr", "cni", "flannel", "podman", "lxc", "lxd")


@dataclass(frozen=True)
class Endpoint:
    address: str
    interface: str | None  # to name to gloo and NCCL, where their own guess would be wrong


def _interfaces() -> dict[str, str]:
    """IPv4 address -> interface, for those that are up."""
    stats = psutil.net_if_stats()
    return {
        each.address: name.partition(":")[0]
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family == socket.AF_INET and (name not in stats or stats[name].isup)
    }


def loopback() -> Endpoint:
    return Endpoint("127.0.0.1", next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None))


def advertised() -> Endpoint:
    """Where other hosts reach this one."""
    interfaces, broker = _interfaces(), settings.broker_url()
    if wanted := os.environ.get("LABQ_ADVERTISE_ADDR", "").strip():
        address = next((each for each, name in interfaces.items() if name == wanted), None) or _resolve(wanted)
        if address not in interfaces:
            known = ", ".join(f"{name} ({address})" for address, name in interfaces.items())
            raise BadInput(f"LABQ_ADVERTISE_ADDR is {wanted!r}, which is not this host's. Choose from {known}.")
        return Endpoint(address, interfaces[address])
    if not broker or not (broker_host := urlsplit(broker).hostname):  # a socket: every worker is on this host
        return loopback()
    routable = [address for address in interfaces if not ipaddress.ip_address(address).is_loopback]
    # Debian gives the host's name 127.0.1.1, and gloo would tell that to the other hosts.
    if (named := _resolve(socket.gethostname())) in routable:
        return Endpoint(named, None)
    routable.sort(key=lambda address: (address != _route_to(broker_host), interfaces[address].startswith(_VIRTUAL)))
    return Endpoint(routable[0], interfaces[routable[0]]) if routable else loopback()


def own_addresses() -> list[str]:
    """Those at which other hosts might reach this one, the likeliest first."""
    if os.environ.get("LABQ_ADVERTISE_ADDR", "").strip():
        return [advertised().address]
    interfaces, named = _interfaces(), _resolve(socket.gethostname())
    routable = [address for address in interfaces if not ipaddress.ip_address(address).is_loopback]
    routable.sort(key=lambda address: (address != named, interfaces[address].startswith(_VIRTUAL)))
    return routable or [loopback().address]


def endpoint_at(address: str) -> Endpoint:
    return Endpoint(address, _interfaces().get(address))


def _resolve(name: str) -> str:
    with suppress(OSError, UnicodeError):
        return socket.gethostbyname(name)
    return ""


def _route_to(host: str) -> str:
    """This host's address on the way there. Connecting a datagram socket sends nothing."""
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        return str(probe.getsockname()[0])
    return ""


def reserve_port() -> socket.socket:
    """While this is open, the system hands its port to nobody else, and torch can still listen there."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


def rank_variables(meeting: Meeting, worker: str, run_id: str, attempt: int) -> list[dict[str, str]]:
    """What torchrun would set, for each rank of one worker."""
    workers, sizes = list(meeting.ranks), list(meeting.ranks.values())
    node = workers.index(worker)
    first, world_size = sum(sizes[:node]), sum(sizes)
    shared = {
        "MASTER_ADDR": meeting.address,
        "MASTER_PORT": meeting.port,
        "WORLD_SIZE": world_size,
        "LOCAL_WORLD_SIZE": sizes[node],
        "GROUP_RANK": node,
        "GROUP_WORLD_SIZE": len(workers),
        "ROLE_NAME": "default",
        "ROLE_WORLD_SIZE": world_size,
        "TORCHELASTIC_RUN_ID": run_id,  # by which Lightning knows that its ranks are started for it
        "TORCHELASTIC_RESTART_COUNT": attempt - 1,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_USE_AGENT_STORE": False,  # rank 0 serves the store
    }
    own = ({"RANK": first + local, "ROLE_RANK": first + local, "LOCAL_RANK": local} for local in range(sizes[node]))
    return [{name: str(value) for name, value in (shared | each).items()} for each in own]


def network_defaults(endpoint: Endpoint) -> dict[str, str]:
    names = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
    return dict.fromkeys(names, endpoint.interface) if endpoint.interface else {}
