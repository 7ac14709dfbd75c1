"""Running a program as if the user's shell had started it, and leaving nothing of it behind.

    front       the process that the shell knows. It only waits, and ends as the program did
      holder    has the cards and the clock. In a process group of its own, so Ctrl-Z does not stop it
        program back in the front's group, so the terminal's keys and size reach it with nothing in between

If either of the first two is killed, the other ends the program.
"""

from __future__ import annotations

import math
import os
import resource
import signal
import subprocess
import sys
import termios
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NoReturn

import psutil

from broker import settings
from workers.runner.libc import PR_SET_CHILD_SUBREAPER, PR_SET_PDEATHSIG, prctl

TIME_IS_UP = 124  # the exit code, as with timeout(1)

_GRACE_S = 10.0
_WARNING_S = 300.0  # before the time is up, or a quarter of it if that is less
_POLL_S = 0.05
_KEYS = (signal.SIGINT, signal.SIGQUIT)
_STOPS = (signal.SIGTERM, signal.SIGHUP)


class _Stopped(BaseException):
    """The holder got the signal in `args`."""


def say(text: str) -> None:
    with suppress(OSError):  # the terminal may be closed
        os.write(2, os.fsencode(text) + b"\n")


def stand_in_for(hold: Callable[[], int]) -> NoReturn:
    """Call `hold` in the holder, and end with what it returns: an exit code, or a signal's number negated."""
    front = os.getpid()
    prctl(PR_SET_CHILD_SUBREAPER, 1)
    signal.pthread_sigmask(signal.SIG_BLOCK, _KEYS + _STOPS)
    if not (holder := os.fork()):
        try:
            prctl(PR_SET_PDEATHSIG, signal.SIGTERM)
            _handle(_KEYS + _STOPS, _raise_stopped)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _KEYS + _STOPS)
            _end_as(hold() if os.getppid() == front else 1)
        except _Stopped as stop:
            _end_as(-stop.args[0])
    _handle(_KEYS, lambda number: None)
    _handle(_STOPS, lambda number: os.kill(holder, number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _KEYS + _STOPS)
    with _terminal_restored():
        code = os.waitstatus_to_exitcode(os.waitpid(holder, 0)[1])
        _handle(_STOPS, lambda number: None)
        _end_descendants()
    _end_as(code)


def run(
    argv: list[str], env: dict[str, str], cwd: str, locks: Sequence[int], time_s: float | None, has_input: bool = True
) -> int:
    """For the holder. Returns once the program's last process is gone."""
    stops: list[int] = []
    group = os.getpgrp()

    def enter() -> None:
        os.setpgid(0, group)
        prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTTOU])

    prctl(PR_SET_CHILD_SUBREAPER, 1)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])  # it writes to the terminal from the background
    os.setpgid(0, 0)
    _handle(_KEYS + _STOPS, stops.append)
    try:
        stdin = None if has_input else subprocess.DEVNULL
        top = subprocess.Popen(argv, env=env, cwd=cwd, stdin=stdin, pass_fds=locks, preexec_fn=enter)
    except OSError as error:
        say(f"labq: cannot run {argv[0]}: {error.strerror}")
        return 127 if isinstance(error, FileNotFoundError) else 126
    end_at = time.monotonic() + (time_s or math.inf)
    warning_s = min(_WARNING_S, (time_s or 0) / 4)
    while top.poll() is None and not stops and (left_s := end_at - time.monotonic()) > 0:
        if left_s <= warning_s:
            say(f"\r\nlabq: {left_s:.0f} s of --time are left. Then this is stopped, so save your work.\r")
            warning_s = 0
        time.sleep(_POLL_S)
    code = top.returncode if top.returncode is not None else -stops[0] if stops else TIME_IS_UP
    if top.returncode is None and not stops:
        say("\r\nlabq: --time is up.\r")
    _end_descendants(top.pid)
    return code


def _end_descendants(top: int | None = None) -> None:
    """Ask each to end once its parent has, as a runner does, and kill what is left after the grace."""
    kill_at, asked = time.monotonic() + _GRACE_S, set()
    while children := [child for child in psutil.Process().children() if _is_ours(child)]:
        for child in children:
            with suppress(psutil.Error, OSError):
                family = [child, *child.children(recursive=True)]
                if time.monotonic() > kill_at:
                    for process in filter(_is_ours, family):
                        process.kill()
                elif child not in asked:
                    asked.add(child)
                    is_shell = child.pid == top == os.getpgid(child.pid)  # an interactive one ignores SIGTERM
                    child.send_signal(signal.SIGHUP if is_shell else signal.SIGTERM)
                    for process in family:
                        process.resume()
        time.sleep(_POLL_S)


def _is_ours(process: psutil.Process) -> bool:
    """Whether it is alive, may be signalled, and is no part of a local cluster that a command in the shell started."""
    try:
        process.send_signal(0)
        if process.status() == psutil.STATUS_ZOMBIE:
            return bool(process.num_threads() > 1)  # then it is still giving back its cards
        return process.name() != "redis-server" and settings.ON_DEMAND_VARIABLE not in process.environ()
    except psutil.Error:
        return False


@contextmanager
def _terminal_restored() -> Iterator[None]:
    """A program that is killed leaves the terminal in its own mode, and a shell leaves it to its own group."""
    modes = None
    with suppress(OSError, termios.error):
        modes = termios.tcgetattr(0) if os.tcgetpgrp(0) == os.getpgrp() else None
    yield
    with suppress(OSError, termios.error):
        if modes:
            signal.signal(signal.SIGTTOU, signal.SIG_IGN)
            try:
                os.killpg(os.tcgetpgrp(0), 0)
            except ProcessLookupError:
                os.tcsetpgrp(0, os.getpgrp())
            if os.tcgetpgrp(0) == os.getpgrp():  # and not if it was sent to the background since
                termios.tcsetattr(0, termios.TCSADRAIN, modes)


def _handle(numbers: Sequence[int], handler: Callable[[int], None]) -> None:
    for number in numbers:
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup, which the program must inherit
            signal.signal(number, lambda number, _: handler(number))


def _raise_stopped(number: int) -> None:
    _handle(_KEYS + _STOPS, lambda number: None)  # a second one would cut the cleaning up short
    raise _Stopped(number)


def _end_as(code: int) -> NoReturn:
    """By the program's own signal, if it died of one: only then does Ctrl-C end a loop in the shell."""
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if code != -signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    sys.exit(code if code >= 0 else 128 - code)
