"""Starting a job's runner, asking it to stop, and learning how the job ended. The other side is workers/runner/."""

from __future__ import annotations

import errno
import json
import marshal
import math
import os
import secrets
import shutil
import signal
import socket
import subprocess
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from results.rundir import JobDir

if TYPE_CHECKING:
    from workers.runner.supervisor import Order

RUNNER = Path(__file__).resolve().with_name("runner")
MARK = "LABQ_RUNNER"  # a variable whose value only one attempt's processes have


@dataclass(frozen=True)
class Launch:
    """One attempt at a command (`argv`) or a function. Its directory exists already."""

    python: str
    argv: list[str] | None
    function: str | None
    kwargs: dict[str, Any]
    params: dict[str, Any]  # for `labq.context()`
    cwd: Path
    env: dict[str, str] = field(repr=False)  # the job's whole environment
    run_dir: Path
    job: JobDir
    attempt: int
    out: Path
    source: Path | None  # the original project, if `cwd` is its frozen copy
    timeout_s: float | None
    grace_s: float
    lease_s: float
    rank: int | None = None  # in a group
    info: dict[str, Any] = field(default_factory=dict)  # more for `labq.injob.attempt_info`


class Ending(Enum):
    """Why a job ended. Of several reasons, the first stands."""

    EXITED = "exited"  # by itself, well or badly
    STOPPED = "stopped"  # `Runner.stop` reached it before it had exited
    HALTED = "halted"  # stopped, since another rank of its group had failed
    TIMED_OUT = "timed_out"
    SUPERSEDED = "superseded"  # a later attempt appeared, or the job's directory was unreadable for a lease
    SIGNALLED = "signalled"  # the runner got SIGTERM, SIGINT or SIGHUP, as when the host shuts down
    NOT_STARTED = "not_started"
    RUNNER_DIED = "runner_died"
    CARD_LOST = "card_lost"  # it failed, and its card no longer answers


@dataclass(frozen=True)
class Exit:
    ending: Ending
    code: int | None  # of the job's top process, if known; negative for a signal
    error: str | None  # in plain words, for SUPERSEDED, SIGNALLED, NOT_STARTED and RUNNER_DIED
    seconds: float
    rank: int | None = None

    @property
    def is_failure(self) -> bool:
        return self.ending is not Ending.EXITED or self.code != 0


class Runner:
    """A running attempt. A failure to start is not raised: `wait` reports it."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.pid: int | None = None  # None if not even the runner could be started
        self._attempt = launch.job.attempt(launch.attempt)
        self._log = self._attempt.rank_log(launch.rank)
        self._stop_file = self._attempt.path / f".stop{launch.rank or ''}"
        self._mark = secrets.token_hex(8)
        self._began = time.monotonic()
        self._exit: Exit | None = None
        self._channel: socket.socket | None = None
        self._channel_lock = threading.RLock()  # reentrant, since a signal handler may call `stop`
        self._wait_lock = threading.Lock()
        try:
            self._start()
        except (OSError, ValueError) as error:
            self._close()
            self._exit = self._unfinished(Ending.NOT_STARTED, self._why_no_runner(error))

    def stop(self) -> None:
        """Ask the job to stop, with its grace. For any thread, at any time."""
        with self._channel_lock, suppress(OSError):
            if self._channel:
                self._channel.send(b"s", socket.MSG_DONTWAIT)

    def wait(self) -> Exit:
        """Return once the job's last process is gone."""
        with self._wait_lock:
            if self._exit is None:
                self._exit = self._collect()
            return self._exit

    def _start(self) -> None:
        launch, folder = self.launch, self._attempt.path
        context_file, stop_file = folder / f".context{launch.rank or ''}.json", self._stop_file
        env = self._environment(context_file)
        argv = [launch.python, str(RUNNER / "call.py"), launch.function] if launch.function else launch.argv
        if not argv or not argv[0]:
            raise ValueError("the command is empty")
        if any("\0" in text for text in (*argv, *env, *env.values())):
            raise ValueError("an argument or an environment variable holds a NUL character")
        self._program, self._search_path = argv[0], env.get("PATH")
        info = {  # read by labq.injob
            "run_dir": launch.run_dir,
            "job_dir": launch.job.path,
            "out": launch.out,
            "attempt": launch.attempt,
            "params": launch.params,
            "kwargs": launch.kwargs,
            "logged": self._attempt.logged,
            "returned": self._attempt.returned,
            "stop_file": stop_file,
            **launch.info,
        }
        context_file.write_text(json.dumps(info, default=str), encoding="ascii")
        order: Order = {
            "argv": [os.fsencode(argument) for argument in argv],
            "env": {os.fsencode(name): os.fsencode(value) for name, value in env.items()},
            "attempt": launch.attempt,
            "attempts_dir": bytes(folder.parent),
            "stop_file": bytes(stop_file),
            "timeout_s": math.inf if launch.timeout_s is None else launch.timeout_s,
            "grace_s": launch.grace_s,
            "lease_s": launch.lease_s,
        }
        # Every Python 3 reads this version of marshal without an import, where json would double the runner's start.
        data = marshal.dumps(dict[str, Any](order), 2)
        self._channel, theirs = socket.socketpair()
        self._channel.settimeout(None)  # whatever default the daemon has set
        with theirs, open(self._log, "ab") as log:
            theirs.settimeout(None)
            self._process = subprocess.Popen(
                [launch.python, "-S", RUNNER / "main.py"],
                stdin=theirs.fileno(),
                stdout=log,
                stderr=log,
                cwd=launch.cwd,
                # The interpreter may need the job's libraries, but the runner must not import the job's modules.
                env={name: env[name] for name in env if not name.startswith("PYTHON") or name == "PYTHONHOME"},
                start_new_session=True,
            )
        self.pid = self._process.pid
        with suppress(OSError):  # it is dead already, and `wait` finds out why
            self._channel.sendall(len(data).to_bytes(4, "big") + data)

    def _environment(self, context_file: Path) -> dict[str, str]:
        launch = self.launch
        env = {
            "PYTHONUNBUFFERED": "1",
            **{name: value for name, value in launch.env.items() if name not in ("LABQ_SOURCE", "LABQ_FROZEN")},
            "PWD": str(launch.cwd),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(RUNNER / "startup"), launch.env.get("PYTHONPATH")])),
            "LABQ_JOB_DIR": str(launch.job.path),
            "LABQ_OUT": str(launch.out),
            "LABQ_ATTEMPT": str(launch.attempt),
            "LABQ_CONTEXT": str(context_file),
            MARK: self._mark,
        }
        if launch.source:
            env.update(LABQ_SOURCE=str(launch.source), LABQ_FROZEN=str(launch.cwd))
        return env

    def _collect(self) -> Exit:
        assert self._channel
        heard = b""
        with suppress(ConnectionResetError):  # it left a stop request unread
            while part := self._channel.recv(4096):
                heard += part
        self._close()
        last = heard.decode(errors="replace").rstrip("\n").rpartition("\n")[2].split(" ", 5)
        if last[0] == "ready" or (last[0] == "ended" and last[4] == "0"):
            # Before the runner is reaped, so that its id cannot have gone to another session.
            _end_survivors(self._process.pid, self._mark, self._log)
        status = self._process.wait()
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
        if -status in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):  # it had no handlers yet
            return self._unfinished(Ending.SIGNALLED, f"the job's runner got {signal.Signals(-status).name}")
        how = f"was killed by signal {-status}" if status < 0 else f"exited with code {status}"
        if heard or -status == signal.SIGKILL:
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


def _end_survivors(session: int, mark: str, log: Path) -> None:
    """Kill a job's processes without its runner's help, and wait until they are gone."""
    log_path = os.path.realpath(log)

    def belongs(process: psutil.Process) -> bool:
        with suppress(OSError, psutil.Error):
            return (
                os.getsid(process.pid) == session
                or process.environ().get(MARK) == mark
                or os.readlink(f"/proc/{process.pid}/fd/2") == log_path
            )
        return False

    def lives(process: psutil.Process) -> bool:
        with suppress(psutil.Error):  # a zombie with threads is still giving back its memory and its cards
            return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
        return False

    found: set[psutil.Process] = set()
    while True:
        for pid in psutil.pids():
            with suppress(psutil.Error):
                if pid != session and belongs(process := psutil.Process(pid)) and process not in found:
                    found.update([process, *process.children(recursive=True)])
        found = set(filter(lives, found))
        if not found:
            return
        for process in found:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)
