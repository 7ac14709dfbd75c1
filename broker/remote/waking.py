"""What commands ask of the link daemon, what they tell of it, and the logins that it cannot make by itself."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from broker import ondemand, settings
from broker.installation import THIS
from broker.remote import registry
from broker.remote.registry import Entry
from broker.remote.ssh import Connection, LoginRefused, Unreachable, digest
from labq.files import write_text
from labq.model.text import spell_seconds

_STOP_S = 10
_CALL_S = 30  # how long a command's call for a host holds, before its run is open


def chosen(allowed: Collection[str] | None) -> dict[str, Entry]:
    """The hosts that a run with this `hosts` key goes to."""
    return {name: entry for name, entry in registry.in_use().items() if allowed is None or name in allowed}


def wake(names: Collection[str]) -> None:
    """Have workers start on these hosts, without waiting for them."""
    if names:
        for name in names:
            _call(name).touch()
        ondemand.link().ensure()


def woken_at(name: str) -> float:
    try:
        return _call(name).stat().st_mtime
    except OSError:
        return 0.0


def is_called(name: str) -> bool:
    return 0 <= time.time() - woken_at(name) < min(_CALL_S, settings.idle_s())


def note_installation() -> None:
    write_text(_prefix_file(), THIS.prefix)


def stop_foreign_link() -> None:
    """Stop a link daemon of another environment, so that the hosts get this one's labq."""
    with suppress(OSError):
        if _prefix_file().read_text(encoding="utf-8") != THIS.prefix:
            ondemand.link().stop(_STOP_S)


def log_in(name: str, say: Callable[[str], None]) -> None:
    """Connect, and let ssh ask in the terminal for what it needs. Raises Unreachable."""
    try:
        Connection(name).open()
    except LoginRefused:
        if not settings.has_terminal():
            raise
        say(f"Logging in to {name}.")
        Connection(name).open(may_ask=True)


def renew_logins(allowed: Collection[str] | None, say: Callable[[str], None]) -> None:
    """For the hosts that need the user and have lost their connection. Call it when the run is under way."""
    for name, entry in chosen(allowed).items():
        if entry.asks and not Connection(name).is_open():
            if not settings.has_terminal():
                say(f"{name} may want a login before it gets jobs: {login_remedy(name)}.")
                continue
            try:
                log_in(name, say)
                wake([name])
            except Unreachable as error:
                say(f"Going on without {name}: {error}.")
            except KeyboardInterrupt:
                say(f"\nGoing on without {name}.")


def login_remedy(name: str) -> str:
    return f"type `labq host add {name}` in a terminal"


def spell_trouble(entry: Entry) -> str | None:
    if not (trouble := entry.trouble):
        return None
    if trouble.wants_login:
        return f"it wants a login ({trouble.text}); {login_remedy(entry.host.name)}"
    return trouble.text


def absences(allowed: Collection[str] | None) -> dict[str, str]:
    """What to say of each of a run's hosts that has failed since it was last called for."""
    return {
        name: f"{name} is down: {spell_trouble(entry)}"
        for name, entry in chosen(allowed).items()
        if entry.trouble and entry.trouble.at >= woken_at(name)
    }


def spell_age(entry: Entry) -> str:
    assert entry.trouble
    return f"last tried {spell_seconds(max(0, time.time() - entry.trouble.at))} ago"


def _call(name: str) -> Path:
    return settings.home() / f"host-{digest(name)}.wanted"


def _prefix_file() -> Path:
    return settings.home() / "link.prefix"
