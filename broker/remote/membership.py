"""Adding a host to this hub, removing one, and stopping what runs on them."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import TypeVar

from broker import cluster, ondemand
from broker.ledger import Ledger
from broker.remote import registry, waking
from broker.remote.control import Control, Disk, ask, hold
from broker.remote.files.fetching import Sweeper
from broker.remote.layout import RemoteHost
from broker.remote.registry import Entry
from broker.remote.ssh import Connection, socket_folder
from labq.errors import BadInput, LabqError, MachineFault

T = TypeVar("T")
Say = Callable[[str], None]

DEFAULT_DIR = ".labq"  # in the home there
_LEAST_ROOM = 100 << 20
_AT_ONCE = 16


@dataclass(frozen=True)
class Options:
    """Of `labq host add`. None keeps what the host has, and an empty value puts back the default."""

    dir: str | None = None
    python: str | None = None
    gpu_ids: list[str] | None = None
    maps: dict[str, str] | None = None


def for_each(names: Iterable[str], act: Callable[[str], T]) -> Iterator[tuple[str, T | LabqError]]:
    """Side by side. A host's failure is its result."""

    def attempt(name: str) -> tuple[str, T | LabqError]:
        try:
            return name, act(name)
        except LabqError as error:
            return name, error

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        yield from pool.map(attempt, names)


def add(name: str, options: Options, say: Say, *, asks: bool) -> tuple[Entry, Disk]:
    """A new host that fails is left as it was found, and a known one keeps its options."""
    with registry.editing() as known:  # stores the hub's id
        old = known.hosts.get(name)
    connection = Connection(name)
    with hold(name):
        host, made = _resolve(connection, options, old)
        control = Control(known.hub, host)
        try:
            disk = _usable_disk(control, is_new=not old)
            control.try_forwarding()
            python = control.install(say)
            offer = registry.offer_of(control.offer(python), name)
            if host.gpu_ids and not offer.cards:
                raise BadInput("it has no NVIDIA card, so leave out --gpu-ids")
        except LabqError:
            if not old:
                with suppress(MachineFault):
                    control.erase(made)
            raise
        with registry.editing() as known:
            known.hosts[name] = entry = Entry(host, python, offer, made, asks)
    if ondemand.link().pid():  # it may be pausing after a failure
        waking.wake([name])
    return entry, disk


def _usable_disk(control: Control, *, is_new: bool) -> Disk:
    try:
        if (disk := control.disk()).free < _LEAST_ROOM and is_new:
            raise MachineFault(f"{control.posting.host.dir} has only {disk.free >> 20} MiB free")
    except MachineFault as error:
        raise MachineFault(f"{error}. Make room there, or name another folder with --dir") from None
    return disk


def _resolve(connection: Connection, options: Options, old: Entry | None) -> tuple[RemoteHost, str | None]:
    """The host with absolute paths, and the outermost folder that labq has to create."""
    home = PurePosixPath(ask(connection, 'printf %s "$HOME"', "cannot find its home"))

    def absolute(path: str) -> str:
        return str(home / ("" if path == "~" else path.removeprefix("~/")))

    host = old.host if old else RemoteHost(connection.name, absolute(options.dir or DEFAULT_DIR))
    if options.dir is not None and absolute(options.dir or DEFAULT_DIR) != host.dir:
        raise BadInput(f"labq is in {host.dir} there. To move it, `labq host remove {host.name}` first")
    if options.python is not None:
        host = replace(host, python=absolute(options.python) if options.python else None)
    if options.gpu_ids is not None:
        host = replace(host, gpu_ids=options.gpu_ids or None)
    if options.maps is not None:
        host = replace(host, maps={here: absolute(there) for here, there in options.maps.items()})
    wanted = {f"-e {shlex.quote(path)}": f"--map names {path}, which is not there" for path in host.maps.values()}
    if host.python:
        quoted = shlex.quote(host.python)
        wanted[f"-f {quoted} -a -x {quoted}"] = f"--python names {host.python}, which is no program there"
    folders = [str(each) for each in (PurePosixPath(host.dir), *PurePosixPath(host.dir).parents)]
    tests = [*wanted, *(f"-e {shlex.quote(folder)}" for folder in folders)]
    codes = ask(connection, "".join(f"test {test}; echo $?\n" for test in tests), "cannot look at its files").split()
    for complaint, code in zip(wanted.values(), codes, strict=False):
        if code != "0":
            raise BadInput(f"{complaint}. Give the path as that host has it")
    missing = [folder for folder, code in zip(folders, codes[len(wanted) :], strict=False) if code != "0"]
    is_ours = host.dir == absolute(DEFAULT_DIR)  # another hub may have made it, and the last to leave removes it
    outermost = missing[-1] if missing else host.dir if is_ours else None
    return host, old.made if old else outermost


def remove(name: str, may_erase: Callable[[Control], None]) -> None:
    """Raises Unreachable, or what `may_erase` does, and the host then stays."""
    known, ledger = registry.load(), _ledger()
    control = Control(known.hub, known.hosts[name].host)
    control.connection.open()
    Sweeper(name).sweep()
    may_erase(control)
    with hold(name):
        entry = registry.load().hosts.get(name, known.hosts[name])
        control.stop_worker(entry.labq_python, _grace_s(ledger))
        control.erase(entry.made)
        forget(name)


def forget(name: str) -> None:
    """Here alone. Its jobs go to other workers."""
    with registry.editing() as known:
        known.hosts.pop(name, None)
    Connection(name).close()
    if ledger := _ledger():
        for worker in ledger.hosts():
            if worker.ssh_name == name:
                ledger.leave(worker.id)
        ledger.forget_host(name)


def stop_all(ledger: Ledger | None, say: Say) -> None:
    """For `labq down`. Only a host that is connected is asked: another's worker leaves by itself."""
    if registry.why_unused():
        return
    known, grace_s = registry.load(), _grace_s(ledger)
    working = {worker.ssh_name for worker in ledger.hosts()} if ledger else set()
    is_linked = bool(ondemand.link().pid())
    ondemand.link().stop(10)  # the connections stay, so workers can still report

    def stop(name: str) -> None:
        control = Control(known.hub, known.hosts[name].host)
        try:
            if (is_linked or name in working) and control.connection.is_open():
                control.stop_worker(known.hosts[name].labq_python, grace_s)
            elif name in working:
                raise MachineFault("there is no connection to it")
        finally:
            control.connection.close()
            control.files_socket.unlink(missing_ok=True)

    for name, error in for_each(known.hosts, stop):
        if error:
            say(f"{name} was not told to stop, and its worker leaves when its jobs have ended: {error}.")
    if known.hosts:
        with suppress(OSError):
            socket_folder().rmdir()


def _ledger() -> Ledger | None:
    return None if registry.why_unused() else cluster.connect_if_used()


def _grace_s(ledger: Ledger | None) -> float:
    entries = ledger.open_entries() if ledger else []
    return max((entry.plan.policy.grace_s for entry in entries), default=0)
