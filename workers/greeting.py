"""Finding, by trial, the addresses at which a group's hosts reach each other, where some of them are reached by SSH.

Those share no network with a broker to judge by, and a host may have many addresses or a firewall. So before any rank
starts, each member calls at its leader's door, and is called back. Ranks that cannot meet would hang.
"""

from __future__ import annotations

import secrets
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import IO

from broker.groups import Door
from workers.rendezvous import Endpoint, endpoint_at, own_addresses

_CONNECT_S = 5.0
_POLL_S = 0.1
_LINE = 100
_REMEDY = (
    "DDP across hosts needs TCP between them on any port. Set LABQ_ADVERTISE_ADDR in each one's profile if they have "
    "such a network, or else leave one out with `hosts`, or lower `ddp.nodes`"
)


class Apart(Exception):
    """Two hosts of a group do not reach each other. The text names them, and has the remedy."""


class Reception:
    """The leader's side. It listens until it is closed."""

    def __init__(self, host: str) -> None:
        addresses = own_addresses()
        self._listener = socket.create_server(("", 0))
        self._listener.settimeout(_POLL_S)
        self.door = Door(host, addresses, self._listener.getsockname()[1], secrets.token_hex(8))

    def close(self) -> None:
        self._listener.close()

    def receive(self, members: int, keep_waiting: Callable[[], bool]) -> Endpoint | None:
        """This host's end, once all have called. One that fails says why itself, and has the group stopped."""
        reached: list[str] = []
        while len(reached) < members and keep_waiting():
            with suppress(OSError, ValueError, OverflowError):
                caller, (address, _) = self._listener.accept()
                caller.settimeout(_CONNECT_S)
                with caller, caller.makefile("rw", encoding="ascii") as talk:
                    word, port = talk.readline(_LINE).split()
                    if word == self.door.word:
                        _say(talk, "welcome")
                        _say(talk, answer := _call_back(address, int(port)))
                        if answer == "ok":
                            reached.append(caller.getsockname()[0])
        return endpoint_at(reached[0]) if len(reached) == members else None


def call_at(door: Door, host: str) -> tuple[str, Endpoint]:
    """A member's side. Returns the leader's address from here, and this host's end. Raises Apart."""
    failures, own = [], own_addresses()
    source = (own[0] if len(own) == 1 else "", 0)  # LABQ_ADVERTISE_ADDR leaves no choice
    with socket.create_server(source) as listener:
        for address in door.addresses:
            try:
                with (
                    socket.create_connection((address, door.port), _CONNECT_S, source) as leader,
                    leader.makefile("rw", encoding="ascii", errors="replace") as talk,
                ):
                    leader.settimeout(6 * _CONNECT_S)  # it may be calling others back
                    _say(talk, f"{door.word} {listener.getsockname()[1]}")
                    if talk.readline(_LINE) != "welcome\n":
                        raise OSError("another machine has that address")
                    here = leader.getsockname()[0]
                    if (answer := talk.readline(_LINE).strip()) != "ok":
                        raise Apart(f"{door.host} cannot reach {host} at {here} ({answer or 'it hung up'}). {_REMEDY}")
                    return address, endpoint_at(here)
            except OSError as error:
                failures.append(f"{address} ({error.strerror or error})")
    raise Apart(f"{host} cannot reach {door.host} at {', '.join(failures)}. {_REMEDY}")


def _call_back(address: str, port: int) -> str:
    try:
        socket.create_connection((address, port), _CONNECT_S).close()
    except OSError as error:
        return error.strerror or str(error)
    return "ok"


def _say(talk: IO[str], line: str) -> None:
    print(line, file=talk, flush=True)
