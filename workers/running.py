"""Starting a job's runner, asking it to stop, and learning how the job ended. The other side is workers/runner/."""

from __future__ import annotations

import errno
import marshal
import math
import os
import re
import secrets
import select
import shutil
import signal
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any

from workers.endings import Ending, Exit
from workers.launch import Launch
from workers.program import set_up
from workers.survivors import end_survivors
from workers.warm.parents import RUNNER
from workers.warm.starts import STARTS, Start, runner_environment

if TYPE_CHECKING:
    from workers.runner.supervisor import StartOrder

_QUEUED_BYTES = 100_000  # of an order that a socket is sure to hold while the parent is busy
_POLL_MS = 50
_ASKS_LEASE = b"lease?\n"


def _pid_in(heard: bytes) -> int | None:
    ready = re.match(rb"ready (\d+)\n", heard)
    return int(ready[1]) if ready else None


class Runner:
    """A running attempt. A failure to start is not raised: `wait` reports it."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self._attempt = launch.dir
        self._log = self._attempt.rank_log(launch.rank)
        self._stop_file = launch.private("stop")
        self._mark = secrets.token_hex(8)
        self._began = time.monotonic()
        self._exit: Exit | None = None
        self._channel: socket.socket | None = None
        self._process: subprocess.Popen[bytes] | None = None  # the runner, unless a parent forked it
        self._pid: int | None = None
        self._how = Start()
        self._is_stopped = False
        self._channel_lock = threading.RLock()  # reentrant, since a signal handler may call `stop`
        self._wait_lock = threading.Lock()
        self._try_start(None)

    @property
    def pid(self) -> int | None:
        """The runner's, once there is one."""
        with self._channel_lock, suppress(OSError):
            if self._pid is None and self._channel:
                return _pid_in(self._channel.recv(32, socket.MSG_PEEK | socket.MSG_DONTWAIT))
        return self._pid

    def stop(self) -> None:
        """Ask the job to stop, with its grace. For any thread, at any time."""
        with self._channel_lock, suppress(OSError):
            self._is_stopped = True
            if self._channel:
                self._channel.send(b"s", socket.MSG_DONTWAIT)

    def wait(self) -> Exit:
        """Return once the job's last process is gone."""
        with self._wait_lock:
            while self._exit is None:
                ended = self._collect()
                if isinstance(ended, Exit):
                    self._exit = ended
                elif self._is_stopped:
                    self._exit = Exit(Ending.STOPPED, -signal.SIGTERM.value)
                else:
                    self._try_start(ended)
            return self._exit

    def _try_start(self, how: Start | None) -> None:
        try:
            self._start(how)
        except (OSError, ValueError) as error:
            self._exit = self._unfinished(Ending.NOT_STARTED, self._why_no_runner(error))

    def _start(self, how: Start | None) -> None:
        launch = self.launch
        argv, env = set_up(launch, self._mark)
        self._program, self._search_path = argv[0], env.get("PATH")
        self._how = how = how or STARTS.choose(launch, argv, env)
        order = self._order(argv, env | how.variables(launch))
        if how.parent and len(order) > _QUEUED_BYTES:
            return self._start(Start("its arguments and environment are very large"))
        channel, theirs = socket.socketpair()
        # Without the lock, for which the heartbeat may wait: a stalled disk blocks here.
        with ExitStack() as on_error, theirs:
            on_error.enter_context(channel)
            self._pid = None
            self._hand_over(order, env, channel, theirs)
            on_error.pop_all()
        with self._channel_lock:
            self._channel = channel
            if self._is_stopped:
                self.stop()

    def _hand_over(self, order: bytes, env: dict[str, str], channel: socket.socket, theirs: socket.socket) -> None:
        launch, how = self.launch, self._how
        with open(self._log, "ab", buffering=0) as log:
            channel.settimeout(None)  # whatever default the daemon has set
            theirs.settimeout(None)
            if how.parent:
                channel.sendall(order)  # first, so that the runner need not wait for this thread
                with suppress(OSError):  # it is dead, and `wait` does without it
                    how.parent.fork(theirs.fileno(), log.fileno(), launch.card_locks)
            else:
                self._process = subprocess.Popen(
                    [launch.python, "-S", RUNNER / "main.py"],
                    stdin=theirs.fileno(),
                    stdout=log,
                    stderr=log,
                    pass_fds=launch.card_locks,
                    cwd=launch.cwd,
                    env=runner_environment(env),
                    start_new_session=True,
                )
                self._pid = self._process.pid
                theirs.close()
                with suppress(OSError):  # it is dead already, and `wait` finds out why
                    channel.sendall(order)

    def _order(self, argv: list[str], env: dict[str, str]) -> bytes:
        launch = self.launch
        order: StartOrder = {
            "argv": [os.fsencode(argument) for argument in argv],
            "env": os.fsencode("\0".join(chain.from_iterable(env.items()))),
            "mark": self._mark.encode(),
            "cwd": os.fsencode(launch.cwd.absolute()),
            "program": self._how.program,
            "asked_at": time.monotonic(),
            "attempt": launch.attempt,
            "attempts_dir": bytes(self._attempt.path.parent),
            "stop_file": bytes(self._stop_file),
            "timeout_s": math.inf if launch.timeout_s is None else launch.timeout_s,
            "grace_s": launch.grace_s,
            "lease_s": launch.lease_s,
        }
        # Every Python 3 reads this version of marshal without an import, where json would double the runner's start.
        data = marshal.dumps(dict[str, Any](order), 2)
        return len(data).to_bytes(4, "big") + data

    def _collect(self) -> Exit | Start:
        """How the job ended, or how it must be started again."""
        launch, how, lines = self.launch, self._how, self._listen()
        if how.parent and not lines:
            if not self._is_stopped:
                STARTS.lose(launch, how.parent)
            return Start("its parent was gone")
        last = lines[-1].split(" ", 5) if lines else [""]
        may_have_survivors = last[0] in ("ready", "began") or (last[0] == "ended" and last[4] == "0")
        if self._pid and may_have_survivors:
            # Before the runner is reaped, so that its id cannot have gone to another session.
            end_survivors(self._pid, self._mark, self._log)
        ended = self._read_exit(last, self._process.wait() if self._process else None)
        start, why = next((line.split(" ", 2)[1:] for line in lines if line.startswith("began ")), ("cold", how.why))
        if start == "warm" and ended.code == -signal.SIGKILL and ended.ending is Ending.EXITED:
            with suppress(OSError):
                return self._restart(launch.private("restart").read_text(encoding="utf-8"), ended)
        STARTS.learn(launch, how, ended.seconds, succeeded=not ended.is_failure)
        return replace(ended, start=start, start_why=why or None)

    def _listen(self) -> list[str]:
        """All that the runner says. Nothing if its parent never forked it, and then no job has run or will."""
        assert self._channel
        heard = b""
        if not self._how.parent or self._is_forked():
            with suppress(ConnectionResetError):  # it left a stop request unread
                while part := self._channel.recv(4096):
                    heard += part
                    self._pid = _pid_in(heard) or self._pid
                    if _ASKS_LEASE in heard:
                        heard = heard.replace(_ASKS_LEASE, b"")
                        with suppress(OSError):
                            self._channel.sendall(b"%f\n" % self.launch.lease.renewed_at)
                    # A forked runner takes a while to unmap its parent's libraries, and holds nothing else.
                    if self._how.parent and b"\nended " in heard and heard.endswith(b"\n"):
                        break
        self._close()
        return heard.decode(errors="replace").split("\n")[:-1]

    def _is_forked(self) -> bool:
        """Wait for the parent. A runner says `ready` and then looks for a stop, so one of us sees the other."""
        assert self._channel and self._how.parent
        answer = select.poll()
        answer.register(self._channel, select.POLLIN)
        deadline = self._began + min(self._how.patience_s, self.launch.timeout_s or math.inf)
        while not answer.poll(_POLL_MS):
            with self._channel_lock:
                if self._is_stopped and self._how.program:
                    return bool(answer.poll(0))
            if time.monotonic() > deadline:
                self._how.parent.process.kill()  # which closes the channel, unless a runner has it
        return True

    def _restart(self, why: str, ended: Exit) -> Exit | Start:
        """The job found that its preloaded libraries are not what it would have imported, and killed itself."""
        STARTS.veto(self._how, why)
        with open(self._log, "a", encoding="utf-8") as log:
            log.write(f"labq: starting again, cold: {why}\n")
        if self.launch.rank is not None:  # its peers may have met it already, so the whole group runs again
            return replace(ended, ending=Ending.RESTART, error=why, start="warm", start_why=f"given up: {why}")
        self._attempt.logged.unlink(missing_ok=True)
        self._attempt.restarted.write_text(str(self._log.stat().st_size), encoding="ascii")
        return Start(f"started again: {why}")

    def _read_exit(self, last: list[str], status: int | None) -> Exit:
        match last:
            case ["ended", "exited", "0", seconds, _, _] if os.path.exists(self._stop_file):
                # `labq.should_stop` turned somebody else's SIGTERM into a clean exit, but the work is not done.
                return Exit(Ending.EXITED, -signal.SIGTERM.value, None, float(seconds))
            case ["ended", ending, code, seconds, _, why]:
                return Exit(Ending(ending), int(code), why or None, float(seconds))
            case ["not_started", number]:
                return self._unfinished(Ending.NOT_STARTED, self._why_no_job(int(number)))
            case ["too_old", version]:
                why = (
                    f"{self.launch.python} is Python {version}, and jobs need 3.8 or later. Set `python` to a newer one"
                )
                return self._unfinished(Ending.NOT_STARTED, why)
        if status is None:
            return self._unfinished(Ending.RUNNER_DIED, "the job's runner was killed")
        if -status in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):  # it had no handlers yet
            return self._unfinished(Ending.SIGNALLED, f"the job's runner got {signal.Signals(-status).name}")
        how = f"was killed by signal {-status}" if status < 0 else f"exited with code {status}"
        if last[0] or -status == signal.SIGKILL:
            return self._unfinished(Ending.RUNNER_DIED, f"the job's runner {how}")
        return self._unfinished(Ending.NOT_STARTED, f"{self.launch.python} does not work as a Python: it {how}")

    def _close(self) -> None:
        with self._channel_lock:
            if self._channel:
                self._channel.close()

    def _unfinished(self, ending: Ending, error: str) -> Exit:
        return Exit(ending, None, error, time.monotonic() - self._began)

    def _why_no_runner(self, error: OSError | ValueError) -> str:
        if not isinstance(error, OSError):
            return f"cannot start the job: {error}"
        if error.errno == errno.E2BIG:
            return "cannot start the job: its environment is too large"
        if error.filename == self.launch.python:
            return f"cannot run the interpreter {self.launch.python}: {error.strerror}"
        if error.filename in (self.launch.cwd, str(self.launch.cwd)):
            return f"cannot enter the working directory {self.launch.cwd}: {error.strerror}"
        return f"cannot start the job: {error.strerror}" + (f" ({error.filename})" if error.filename else "")

    def _why_no_job(self, number: int) -> str:
        program = self._program
        if os.sep in program:
            exists = os.path.exists(self.launch.cwd / program)
        else:
            exists = bool(shutil.which(program, path=self._search_path))
        if number == errno.ENOENT and exists:
            return f"cannot run {program}: the interpreter in its #! line does not exist, or the line ends in CRLF"
        if number == errno.ENOENT:
            beside = os.sep not in program and os.path.isfile(self.launch.cwd / program)
            return f"no such program: {program}" + (f". Write ./{program}, or name its interpreter" if beside else "")
        if os.sep in program and os.path.isdir(self.launch.cwd / program):
            return f"cannot run {program}: it is a directory"
        reasons = {
            errno.EACCES: "it is not executable. Use `chmod +x`, or name its interpreter",
            errno.ENOEXEC: "it is no program for this machine, and has no #! line",
            errno.E2BIG: "its arguments are too long",
        }
        return f"cannot run {program}: {reasons.get(number, os.strerror(number))}"
