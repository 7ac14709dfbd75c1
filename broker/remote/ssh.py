"""The one OpenSSH connection to a host, which every process of the hub shares through its control socket."""

from __future__ import annotations

import hashlib
import math
import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from broker import local, ondemand, settings
from labq.errors import BadInput, MachineFault
from labq.files import locked

_CONNECT_S = 10
_LOGIN_S = 40  # ssh's own limit ends with the key exchange
_FAILED = 255  # ssh's exit code for a failure of its own
_MARK = b"labq-output-begins\n"
# The login shell may be csh or fish, which quote differently, and may print a greeting. So it gets this one line, which
# all read alike, and sh takes the command from its input.
_READER = f"""exec sh -c 'IFS= read -r line; echo {_MARK.decode().strip()}; eval "$(printf %b "$line")"'"""
# These come before whatever ~/.ssh/config says, which is meant for the user's own sessions.
_MASTER = {
    "ControlMaster": "yes",
    "ClearAllForwardings": "yes",
    "ForwardAgent": "no",
    "ForwardX11": "no",
    "Tunnel": "no",
    "PermitLocalCommand": "no",
    "RemoteCommand": "none",
    "ServerAliveCountMax": "3",
}
_REFUSALS = re.compile(b"Permission denied|Host key verification failed|Too many authentication failures")


class Unreachable(MachineFault):
    """ssh has no connection to the host. The text is one line."""


class LoginRefused(Unreachable):
    """The host answers, and wants what only the user can give: a password, a second factor, or trust in its key."""


def check_name(name: str) -> None:
    if name == "local":
        raise BadInput("`local` stands for this machine. Give that host another name in ~/.ssh/config.")
    if not re.fullmatch(r"[\w\[][\w.@:%+=/\[\]-]{0,254}", name):
        raise BadInput(
            f"{name!r} is not a host's name. Write it as for ssh, such as gpu1 or ada@gpu1, and put ports and other "
            "options in ~/.ssh/config."
        )


def digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:10]


def socket_folder() -> Path:
    """Private, and short: a socket's path may have about 100 bytes, and ssh adds 17 to its own while it binds it."""
    folder = ondemand.private_home() / "links"
    if not re.fullmatch(r"[\w./-]{1,65}", str(folder), re.ASCII):
        folder = Path("/tmp") / f"labq-{os.getuid()}-{digest(str(folder))}"
    local.make_private(folder)
    return folder


class Connection:
    def __init__(self, name: str) -> None:
        check_name(name)
        self.name = name

    @property
    def _control(self) -> Path:
        return socket_folder() / f"{digest(self.name)}.ssh"

    def has_socket(self) -> bool:
        """Costs no process, and may be true of a connection that was killed."""
        return self._control.exists()

    def opened_at(self) -> int | None:
        """Tells this connection from the next, which has none of its forwardings."""
        with suppress(FileNotFoundError):
            return self._control.stat().st_mtime_ns
        return None

    def is_open(self) -> bool:
        return self.has_socket() and not self._tell("check").returncode

    def open(self, *, may_ask: bool = False) -> bool:
        """Connect unless there is a connection, and say whether this call did. Raises Unreachable.

        With `may_ask`, ssh uses the terminal, and the connection stays until it is closed. Any other ends when idle.
        """
        with locked(ondemand.private_home() / f"ssh-{digest(self.name)}.lock"):
            if self.is_open():
                return False
            self._control.unlink(missing_ok=True)
            options = {
                **_MASTER,
                "BatchMode": "no" if may_ask else "yes",
                "ControlPersist": "yes" if may_ask else str(math.ceil(settings.idle_s())),
                "ConnectTimeout": str(_CONNECT_S),
                # A connection that cost a password outlasts a longer silence.
                "ServerAliveInterval": str(math.ceil(settings.lease_s() * (2 if may_ask else 1 / 6))),
            }
            argv = self._argv("-N", "-f", *(f"-o{name}={value}" for name, value in options.items()))
            try:
                (_log_in if may_ask else _log_in_unasked)(argv)
            except OSError as error:
                raise Unreachable(f"cannot run {argv[0]}: {error.strerror}; install OpenSSH's client") from None
        return True

    def close(self) -> None:
        if self._control.exists():
            self._tell("exit")
            self._control.unlink(missing_ok=True)

    def run(
        self, command: str, *, send: Callable[[IO[bytes]], object] | None = None, timeout_s: float | None = None
    ) -> subprocess.CompletedProcess[bytes]:
        """Run a command in sh there, connecting first if need be. `send` writes its input. Raises Unreachable."""
        self.open()
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            child = self.spawn(command, output, errors)
            assert child.stdin
            try:
                with suppress(BrokenPipeError), child.stdin:  # its exit code says why it did not read on
                    if send:
                        send(child.stdin)
                child.wait(timeout_s)
            except subprocess.TimeoutExpired:
                raise Unreachable(f"it did not answer within {timeout_s:g} s") from None
            finally:
                child.kill()
                child.wait()
            output.seek(0)
            errors.seek(0)
            (greeting, has_begun, answer), said = output.read().partition(_MARK), errors.read()
        if child.returncode == _FAILED:
            raise Unreachable(f"the connection was lost: {last_line(said)}")
        if not has_begun:
            raise Unreachable(f"its login shell runs no command: {last_line(greeting + said)}")
        return subprocess.CompletedProcess(command, child.returncode, answer, said)

    @contextmanager
    def reading(self, command: str) -> Iterator[IO[bytes]]:
        """A command's output as it comes. Raises MachineFault if the command fails."""
        self.open()
        with tempfile.TemporaryFile() as errors, self.spawn(command, subprocess.PIPE, errors) as child:
            assert child.stdout
            try:
                while (line := child.stdout.readline()) and not line.endswith(_MARK):
                    pass
                yield child.stdout
                if child.stdout.read(1) or child.wait():
                    errors.seek(0)
                    raise MachineFault(last_line(errors.read()))
            finally:
                child.kill()

    def spawn(self, command: str, output: IO[bytes] | int, errors: IO[bytes] | int) -> subprocess.Popen[bytes]:
        """Start a command on the open connection. Its input is a pipe, and its output follows the shell's greeting."""
        argv = [*self._as_client("-T"), _READER]
        child = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=output, stderr=errors, start_new_session=True)
        assert child.stdin
        with suppress(BrokenPipeError):
            child.stdin.write(os.fsencode(command.replace("\\", "\\\\").replace("\n", "\\n") + "\n"))
            child.stdin.flush()
        return child

    def forward(self, sockets: Mapping[str, Path]) -> None:
        """Make each path there lead to a socket here. None may exist yet: sshd replaces no file."""
        if (done := self._tell("forward", *_forwards(sockets))).returncode:
            if not self.is_open():
                raise Unreachable(f"the connection was lost: {last_line(done.stderr)}")
            raise MachineFault(
                "its sshd does not forward Unix sockets. Ask its admin for `AllowStreamLocalForwarding yes` and "
                "`AllowTcpForwarding yes`, and see that your key has no `restrict` or `no-port-forwarding` in "
                "~/.ssh/authorized_keys there"
            )

    def cancel(self, sockets: Mapping[str, Path]) -> None:
        """Undo `forward`, if it was done. The files stay."""
        self._tell("cancel", *_forwards(sockets))

    def _tell(self, request: str, *flags: str) -> subprocess.CompletedProcess[bytes]:
        argv = self._as_client("-O", request, *flags)
        try:
            return subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=_LOGIN_S)
        except subprocess.TimeoutExpired:
            raise Unreachable(f"it did not answer within {_LOGIN_S} s") from None

    def _as_client(self, *flags: str) -> list[str]:
        # No config, whose forwardings would be added to ours; and no connection of its own if the shared one is gone.
        return self._argv("-F", os.devnull, "-oProxyCommand=false", "-oBatchMode=yes", *flags)

    def _argv(self, *flags: str) -> list[str]:
        program = ["ssh"]
        if command := os.environ.get("LABQ_SSH", "").strip():
            program = ["sh", "-c", f'{command} "$@"', "LABQ_SSH"]  # as git runs GIT_SSH_COMMAND
        return [*program, "-S", str(self._control), *flags, "--", self.name]


def _log_in(argv: Sequence[str]) -> None:
    """ssh keeps stderr, where a second factor's instructions appear."""
    if subprocess.run(argv, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL).returncode:
        raise Unreachable("the login failed")


def _log_in_unasked(argv: Sequence[str]) -> None:
    # A jump host's ssh does not inherit BatchMode, so it is left no terminal and no window to ask in.
    env = {**os.environ, "SSH_ASKPASS_REQUIRE": "never", "DISPLAY": ""}
    with tempfile.TemporaryFile() as errors:  # a pipe would be held open by the connection
        child = subprocess.Popen(
            argv, stdin=subprocess.DEVNULL, stdout=errors, stderr=errors, env=env, start_new_session=True
        )
        try:
            if not child.wait(_LOGIN_S):
                return
        except subprocess.TimeoutExpired:
            raise Unreachable(f"the login did not end within {_LOGIN_S} s") from None
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)  # with a jump host's ssh
                child.wait()
        errors.seek(0)
        said = errors.read()
    refusals = [line for line in said.splitlines() if _REFUSALS.search(line)]  # a jump host's is not the last line
    raise LoginRefused(last_line(refusals[-1])) if refusals else Unreachable(last_line(said))


def _forwards(sockets: Mapping[str, Path]) -> Sequence[str]:
    return [f"-R{there}:{here}" for there, here in sockets.items()]


def last_line(said: bytes) -> str:
    """Of what a host printed, safe for a terminal."""
    lines = [line.strip() for line in said.decode(errors="replace").splitlines() if line.strip()]
    return "".join(filter(str.isprintable, lines[-1]))[:400].rstrip(".") if lines else "it gave no reason"
