"""What the hub does on one host: look at it, put labq and the sockets there, start and stop its worker, and leave."""

from __future__ import annotations

import os
import shlex
import subprocess
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

from broker import local, ondemand, settings
from broker.hosts import Host
from broker.remote.environments.bootstrap import install_labq
from broker.remote.layout import Posting, RemoteHost
from broker.remote.ssh import Connection, digest, last_line, socket_folder
from labq.errors import MachineFault
from labq.files import locked
from labq.model import codec
from labq.model.text import shorten

_ANSWER_S = 60  # for a command that only looks, which a hung mount can keep for ever


@dataclass(frozen=True)
class Disk:
    """The one that holds labq's folder on a host."""

    free: int  # bytes
    kind: str  # as `stat -f` names it
    clock_ahead_s: float  # of the host's over the hub's; 0 if that is within what can be told


def hold(name: str) -> AbstractContextManager[None]:
    """Taken to install labq on a host and to start or stop its worker, so that none of these undoes another."""
    return locked(ondemand.private_home() / f"host-{digest(name)}.lock")


def ask(connection: Connection, command: str, failure: str, timeout_s: float | None = _ANSWER_S) -> str:
    """A command's output. Raises MachineFault, which begins with `failure`, unless it succeeds."""
    if (done := connection.run(command, timeout_s=timeout_s)).returncode:
        said = last_line(done.stderr)
        raise MachineFault(f"{failure}: {said}" if failure else said)
    return done.stdout.decode(errors="replace")


class Control:
    """Every method raises MachineFault, with a text that follows the host's name."""

    def __init__(self, hub: str, host: RemoteHost) -> None:
        self.connection = Connection(host.name)
        # Not in labq's folder there, whose path may be too long for a socket. It stays the same from one connection
        # to the next, as a worker outlives them.
        self._folder = f"/tmp/labq-{hub}-{digest(host.name)}"
        self.posting = Posting(hub, host, f"{self._folder}/files.sock")
        self._root = shlex.quote(str(self.posting.paths.path))

    @property
    def files_socket(self) -> Path:
        """The hub's end of the one that wire.py serves."""
        return socket_folder() / f"{digest(self.connection.name)}.files"

    def disk(self) -> Disk:
        """Also creates this hub's folder, and sees that it can be written."""
        script = (
            f"mkdir -p {shlex.quote(self.posting.host.dir)} && umask 077 && mkdir -p {self._root} && cd {self._root} &&"
            " head -c 4096 /dev/zero >.probe;"
            f" code=$?; rm -f {self._root}/.probe; [ $code = 0 ] || exit 1;"
            " date +%s; df -Pk . | awk 'END {print $(NF-2)}'; stat -f -c %T . 2>/dev/null || echo unknown"
        )
        self.connection.open()
        before = time.time()
        try:
            clock, free_kib, kind, *_ = ask(self.connection, script, f"cannot write in {self.posting.host.dir}").split()
            ahead_s = max(0.0, int(clock) - time.time()) or min(0.0, int(clock) + 1 - before)
            return Disk(int(free_kib) << 10, kind, ahead_s)
        except ValueError:
            raise MachineFault("its `date` or `df` is not that of a Unix") from None

    def install(self, say: Callable[[str], None]) -> str:
        """The Python there that runs this hub's labq."""
        return install_labq(self.connection.run, self.posting.paths, say, self.posting.host.python)

    def forward(self, *, is_new: bool = False) -> None:
        """`is_new` says that the connection has carried no sockets yet."""
        sockets = {f"{self._folder}/redis.sock": local.socket_path(), self.posting.socket: self.files_socket}
        if not is_new:
            self.connection.cancel(sockets)
        self._make_folder(*sockets)
        self.connection.forward(sockets)

    def try_forwarding(self) -> None:
        """Leaves a running worker's sockets alone."""
        trial = {f"{self._folder}/trial.sock": self.files_socket}
        self._make_folder(*trial)
        try:
            self.connection.forward(trial)
        finally:
            self.connection.cancel(trial)

    def _make_folder(self, *stale: str) -> None:
        # Whoever can reach these sockets can run code on the hub. Those of a dead connection stay, and block new ones.
        folder = self._folder
        script = (
            f"{{ [ -d {folder} ] || mkdir -m 700 {folder}; }} || exit; [ -O {folder} ] && [ ! -L {folder} ] ||"
            f" {{ echo it belongs to somebody else >&2; exit 1; }}; chmod 700 {folder} && rm -f {' '.join(stale)}"
        )
        ask(self.connection, script, f"cannot keep its sockets in {folder}")

    def offer(self, python: str) -> Host:
        """What a worker would offer there."""
        answer = ask(self.connection, self._resident(python, "offer"), "")
        try:
            return codec.loads(Host, answer.strip().rpartition("\n")[2])
        except ValueError:
            raise MachineFault(f"its labq does not describe it: {last_line(answer.encode())}") from None

    def attend(self, python: str, errors: IO[bytes]) -> subprocess.Popen[bytes]:
        """Start the worker unless it runs. The command ends when the worker does, or when its input is closed."""
        return self.connection.spawn(self._resident(python, "attend"), subprocess.PIPE, errors)

    def stop_worker(self, python: str, grace_s: float) -> None:
        """Its jobs go back to the queue."""
        script = f"[ -x {shlex.quote(python)} ] || exit 0; {self._resident(python, 'stop', str(grace_s))}"
        ask(self.connection, script, "cannot stop its worker", grace_s + 2 * _ANSWER_S)

    def left_outputs(self) -> list[str]:
        """The files that wait there for `labq fetch`."""
        left = shlex.quote(str(self.posting.paths.left))
        found = ask(self.connection, f"[ ! -d {left} ] || find {left} -type f -print0", "cannot look for outputs")
        return [shorten(path, 200) for path in found.split("\0") if path]

    def erase(self, made: str | None) -> None:
        """Delete all that this hub has there, and the folders up to `made` if nothing else is in them."""
        inner = PurePosixPath(self.posting.host.dir)
        empty = [str(each) for each in (inner, *inner.parents) if made and each.is_relative_to(made)]
        script = (
            f"cd /; find {self._root} -type d ! -perm -700 -exec chmod u+rwx {{}} \\; 2>/dev/null;"
            f" rm -rf {self._root} {self._folder} || exit; rmdir {shlex.join(empty)} 2>/dev/null; exit 0"
        )
        ask(self.connection, script, f"cannot delete {self.posting.paths.path}", None)

    def _resident(self, python: str, *arguments: str) -> str:
        variables = {
            settings.HUB_VARIABLE: codec.dumps(self.posting),
            "LABQ_BROKER": f"redis+socket://{self._folder}/redis.sock",
            "LABQ_HOME": str(self.posting.paths.home),
            "LABQ_LEASE_S": str(settings.lease_s()),
            "LABQ_IDLE_S": str(settings.idle_s()),
        }
        if user := os.environ.get("LABQ_USER"):  # it tells apart people who share an account there
            variables["LABQ_USER"] = user
        exports = shlex.join(f"{name}={value}" for name, value in variables.items())
        command = shlex.join([python, "-m", "workers.remote.resident", *arguments])
        return f"cd {self._root} && export {exports} && exec {command}"
