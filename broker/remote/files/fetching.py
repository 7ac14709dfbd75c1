"""Bringing home, or removing, the outputs that `leave` has kept on a host. No worker need be running there."""

from __future__ import annotations

import logging
import os
import shlex
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from broker import ondemand
from broker.remote.files.trees import FILE, Entry, Staging, harmless
from broker.remote.ssh import Connection, Unreachable, digest, last_line
from labq.errors import MachineFault
from labq.files import remove, write_text
from labq.model.left import Left
from labq.model.paths import JobDir

logger = logging.getLogger("labq.link")

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 20.0, 3600.0  # before a removal that failed is tried again


def fetch(job: JobDir, left: Left, count: Callable[[int], object]) -> None:
    """A fetch that was cut goes on where it was. Raises MachineFault or OSError."""
    staging, connection = Staging(job.path / ".fetch.partial"), Connection(left.host)
    staging.folder.mkdir(exist_ok=True)
    tree = {place: Entry(FILE, *rest) for place, rest in left.files.items()}
    for place, entry in tree.items():
        with open(path := staging.path(place, entry), "ab") as file:
            count(file.tell())
            if file.tell() < entry.size:
                there = shlex.quote(f"{left.folder}/{place}")
                command = f"exec tail -c +{file.tell() + 1} {there}" if file.tell() else f"exec cat {there}"
                with connection.reading(command) as stream:
                    while file.tell() <= entry.size and (block := stream.read(1 << 18)):
                        count(file.write(block))
        if path.stat().st_size != entry.size:
            path.unlink()
            raise MachineFault(f"{left.folder}/{place} has changed on {left.host}. Copy it by hand")
        path.chmod(harmless(entry.mode))
        os.utime(path, ns=(entry.mtime_ns, entry.mtime_ns))
    staging.install(job.path, tree)
    remove(staging.folder)
    job.left.unlink()
    abandon(left)
    Sweeper(left.host).sweep()


def give_up(job: JobDir, left: Left) -> None:
    """Raises MachineFault, and then the job still lists them."""
    _remove_there(left.host, left.folder)
    job.left.unlink()
    remove(job.path / ".fetch.partial")


def abandon(left: Left) -> None:
    """Leave it to a `Sweeper`, for a caller that must not wait for a host."""
    write_text(ondemand.private_home() / f"host-{digest(left.host)}.{digest(left.folder)}.unwanted", left.folder)


class _Retry(NamedTuple):
    at: float  # on the monotonic clock
    pause_s: float


class Sweeper:
    """Removes what was abandoned on one host. A removal that fails is retried after ever longer pauses."""

    def __init__(self, host: str) -> None:
        self._host = host
        self._retries: dict[Path, _Retry] = {}  # by note

    def sweep(self) -> None:
        for note in ondemand.private_home().glob(f"host-{digest(self._host)}.*.unwanted"):
            if (retry := self._retries.get(note)) and time.monotonic() < retry.at:
                continue
            try:
                _remove_there(self._host, note.read_text("utf-8"))
                note.unlink()
            except FileNotFoundError:  # another process has swept it
                continue
            except MachineFault as error:
                pause_s = min(2 * retry.pause_s, _LONGEST_PAUSE_S) if retry else _FIRST_PAUSE_S
                self._retries[note] = _Retry(time.monotonic() + pause_s, pause_s)
                logger.info("%s: %s", self._host, error)
                if isinstance(error, Unreachable):  # each further note might cost another failed login
                    return


def _remove_there(host: str, folder: str) -> None:
    if os.path.basename(os.path.dirname(folder)) != "left":  # see HostPaths
        raise MachineFault(f"{folder} on {host} is no folder of labq's, so it stays")
    if (done := Connection(host).run(f"rm -rf -- {shlex.quote(folder)}")).returncode:
        raise MachineFault(f"{folder} could not be removed on {host}: {last_line(done.stderr)}")
