"""Replacing the local cluster's daemons when their environment or their settings no longer suit. No job is stopped."""

from __future__ import annotations

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from broker import ondemand, settings
from broker.connection import reaching
from broker.hosts import Daemon, Host
from broker.installation import THIS
from broker.ledger import Ledger
from broker.remote import waking
from labq.files import write_text
from labq.model.text import counted

_STOP_S = 10


def renew(ledger: Ledger) -> dict[str, str]:
    """Before a submit, make the daemons this command's own if they are idle, or if their installation has changed.

    Returns a remedy for each way in which the worker still differs from one that this command would start.
    """
    if sys.executable not in (known := _known_pythons())[:1]:
        with suppress(OSError):
            write_text(_pythons_file(), "\0".join(dict.fromkeys([sys.executable, *filter(os.path.exists, known)])))
    is_idle = not ledger.needs_worker()
    replace_consumer(ledger, if_foreign=is_idle)
    if is_idle:
        waking.stop_foreign_link()
    pid = ondemand.worker().pid()
    here = (host for host in ledger.hosts() if host.on_demand and host.pid == pid and not host.ssh_name)
    if not (host := next(here, None)):
        return {}
    differences = _differences(host)
    if not (is_outdated(host) or (is_idle and (differences or _is_foreign(host)))):
        return dict.fromkeys(differences, "That changes with the first submit after the open runs have ended.")
    with reaching(ledger.url):  # not SIGTERM, since a worker that is already stopping would requeue its jobs
        ledger.redis.set(_key(host.id), "", ex=3600)
    ondemand.wait_until(lambda: all(each.stopping for each in ledger.hosts() if each.id == host.id), _STOP_S)
    if not is_idle and (running := sum(len(each.bookings) for each in ledger.hosts() if each.id == host.id)):
        text = f"The local worker's environment has changed, so it is replaced after {counted(running, 'running job')}."
        return {text: "Other jobs wait until then. To go on sooner: `labq down`, then `labq resume` each run."}
    return {}


def is_asked_to_leave(ledger: Ledger, worker: str) -> bool:
    with reaching(ledger.url):
        return bool(ledger.redis.exists(_key(worker)))


def is_outdated(daemon: Daemon) -> bool:
    """Whether the installation of one of this host's daemons was upgraded or deleted under it."""
    return daemon.installation is not None and not daemon.installation.is_intact()


def replace_consumer(ledger: Ledger, *, if_foreign: bool = False) -> None:
    """Its successor takes up its runs where it left them."""
    process = ondemand.consumer()
    for each in ledger.consumers():
        if each.pid == process.pid() and (is_outdated(each) or (if_foreign and _is_foreign(each))):
            process.stop(_STOP_S)


def working_python() -> str | None:
    """The interpreter of the latest submitter whose labq still imports."""
    for python in dict.fromkeys([*_known_pythons(), sys.executable]):
        with suppress(OSError):
            if not subprocess.run([python, "-c", "import broker.keeper, celery"], capture_output=True).returncode:
                return python
    return None


def _differences(host: Host) -> list[str]:
    found = []
    if (slots := settings.slots(host.cores)) != host.slots:
        found.append(f"The local worker is busy, and keeps its {counted(host.slots, 'CPU slot')} in place of {slots}.")
    if settings.gpu_ignore() != host.gpu_ignore:
        found.append(f"The local worker is busy, and keeps LABQ_GPU_IGNORE={','.join(host.gpu_ignore)}.")
    if host.turns and host.turns.place != str(settings.locks()):
        found.append(f"The local worker is busy, and keeps LABQ_LOCKS={host.turns.place}.")
    if (theirs := host.installation) and theirs.version != THIS.version:
        found.append(f"The local worker is busy, and runs labq {theirs.version} of {theirs.prefix}.")
    return found


def _is_foreign(daemon: Daemon) -> bool:
    return daemon.installation is not None and daemon.installation.prefix != THIS.prefix


def _key(worker: str) -> str:
    return f"labq:leave:{worker}"


def _pythons_file() -> Path:
    return settings.home() / "pythons"


def _known_pythons() -> list[str]:
    """Those that have submitted to this cluster, the latest first."""
    try:
        return _pythons_file().read_text(encoding="utf-8").split("\0")
    except (OSError, ValueError):
        return []
