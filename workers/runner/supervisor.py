"""Runs one job, decides when it must end, and stays until its last process is gone.

Standard input is a socket to the worker, which sends a `StartOrder` and then an `s` to ask for a stop. If it closes,
the worker is dead. The runner answers in lines:

    too_old VERSION                        from main.py, and nothing follows
    ready PID                              the job may exist from here on
    began START WHY                        warm or cold, if the order has a `program`
    not_started ERRNO
    lease?                                 the worker answers with a line: when it last renewed the lease
    ended ENDING CODE SECONDS SURE WHY     SURE is 1 if no process can have escaped
"""

# Every job waits for these imports, so `signal`, `threading`, `json`, `contextlib` and `typing` are left out.
# ruff: noqa: SIM105

from __future__ import annotations

import _thread
import marshal
import os
import select
import time

from . import libc
from .fence import Fence
from .tree import Tree, fork, spawn

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from collections.abc import Callable
    from typing import TypedDict

    from .forked import Forker, Program

    class StartOrder(TypedDict):
        argv: list[bytes]
        env: bytes  # names and values in turn, between NULs. A forked job has no use for it
        mark: bytes
        cwd: bytes
        program: Program | None  # the same job, for a parent that can fork it
        asked_at: float  # on the monotonic clock
        attempt: int
        attempts_dir: bytes
        stop_file: bytes
        timeout_s: float
        grace_s: float
        lease_s: float

else:
    import _signal as signal

WORKER = 0
MARK = b"LABQ_RUNNER"
NEVER = float("inf")
SHORT_GRACE_S = 2.0  # the most for what a finished job left behind, and for a job whose worker is dead
SETTLE_S = 0.25
SWEEP_S = 0.05  # nothing announces a new orphan, so an ending job is looked at this often
STOP_SIGNALS = {signal.SIGTERM: "SIGTERM", signal.SIGINT: "SIGINT", signal.SIGHUP: "SIGHUP"}


class Supervisor:
    def __init__(self, order: StartOrder, signals: int, start: Callable[[], int]) -> None:
        self.order = order
        self.signals = signals
        self.sources = [WORKER, signals]
        self.started = time.monotonic()
        self.tree = Tree(start)
        self.fence = Fence(order["attempts_dir"], order["attempt"], order["lease_s"], lambda: _tell("lease?"))
        self.heard = b""
        self.ending: str | None = None  # the first reason stands
        self.why = ""
        self.term_at = self.kill_at = NEVER

    def run(self) -> None:
        # The wait for a parent's imports counts, as the job's own imports would.
        timeout_at = (self.order["asked_at"] if self.order["program"] else self.started) + self.order["timeout_s"]
        ready: list[int] = []
        while True:
            alive = self.tree.reap()
            if self.signals in ready or self.ending is None:
                self._read_signals()
            if self.ending is None and self.tree.code is not None:
                self._finish()
            if not alive:
                return
            if WORKER in ready:
                self._read_worker()
            self._obey_fence()
            now = time.monotonic()
            if self.ending is None and now >= timeout_at:
                self._end("timed_out", self.order["grace_s"])
            elif now >= self.kill_at:
                self.tree.kill()
            elif now >= self.term_at:
                self.tree.terminate()
            wait_s = SWEEP_S if self.ending else min(timeout_at, self.fence.due) - now
            ready = select.select(self.sources, [], [], max(wait_s, 0.0))[0]

    def _obey_fence(self) -> None:
        self.fence.look()
        may_run = self.fence.may_run()  # first, since the read that allows it may also have found a later attempt
        if self.fence.latest > self.order["attempt"]:
            # No grace: its checkpoint would overwrite its successor's.
            self._end("superseded", 0.0, f"attempt {self.fence.latest} has taken over")
        elif may_run:
            self.tree.resume()
        else:
            self.tree.suspend()

    def _finish(self) -> None:
        """The top process has ended unasked."""
        if self.tree.code in (-signal.SIGTERM, 128 + signal.SIGTERM):
            # A shutdown signals every process in turn, and ours may still be on its way.
            until = time.monotonic() + SETTLE_S
            while not self.ending and select.select([self.signals], [], [], max(until - time.monotonic(), 0.0))[0]:
                self._read_signals()
        if self.ending is None:
            self.ending = "exited"
            self.term_at = time.monotonic() + SETTLE_S  # a `tee` or a resource tracker is about to end by itself
            self.kill_at = self.term_at + min(self.order["grace_s"], SHORT_GRACE_S)

    def _read_signals(self) -> None:
        try:
            numbers = os.read(self.signals, 4096)
        except BlockingIOError:
            return
        for number, name in STOP_SIGNALS.items():
            if number in numbers:
                self._end("signalled", self.order["grace_s"], f"the job's runner got {name}")

    def _read_worker(self) -> None:
        try:
            data = os.read(WORKER, 4096)
        except OSError:
            data = b""
        *answers, self.heard = (self.heard + data.replace(b"s", b"")).split(b"\n")
        if answers:
            self.fence.hear(float(answers[-1]))
        if not data:
            self.sources.remove(WORKER)
            self._end("stopped", min(self.order["grace_s"], SHORT_GRACE_S))
        elif b"s" in data:
            self._end("stopped", self.order["grace_s"])

    def _end(self, ending: str, grace_s: float, why: str = "") -> None:
        if self.ending is None:
            self.ending, self.why = ending, why
            if grace_s:
                _touch(self.order["stop_file"])
                self.term_at = time.monotonic()
                self.tree.terminate()
        self.kill_at = min(self.kill_at, time.monotonic() + grace_s)


def _touch(path: bytes) -> None:
    """Create a file if that can be done within a moment."""
    done = _thread.allocate_lock()
    done.acquire()

    def create() -> None:
        try:
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666))
        except OSError:
            pass
        done.release()

    try:
        _thread.start_new_thread(create, ())
    except RuntimeError:
        return
    done.acquire(timeout=1.0)


def _catch_signals() -> int:
    """Return a pipe that carries the number of each signal that matters."""
    read, write = os.pipe()
    os.set_blocking(read, False)
    os.set_blocking(write, False)
    signal.set_wakeup_fd(write, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, *STOP_SIGNALS):
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    return read


def _receive() -> StartOrder:
    """Read a length and that many bytes, and not the stop request that may follow them."""
    size = int.from_bytes(os.read(WORKER, 4), "big")
    data = b""
    while len(data) < size:
        part = os.read(WORKER, size - len(data))
        if not part:
            break
        data += part
    if not data or len(data) < size:
        os._exit(1)  # the worker is dead
    order: StartOrder = marshal.loads(data)
    return order


def _spawn(order: StartOrder) -> int:
    words = order["env"].split(b"\0")
    return spawn(order["argv"], dict(zip(words[::2], words[1::2])))


def _tell(*words: object) -> None:
    try:
        os.write(WORKER, " ".join(map(str, words)).replace("\n", " ").encode(errors="replace") + b"\n")
    except OSError:
        pass


def main(forker: Forker | None = None) -> Callable[[], None]:
    """Returns only in a forked job, with the call that runs its program."""
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    signals = _catch_signals()
    order = _receive()
    try:
        os.chdir(order["cwd"])
    except OSError:
        os._exit(1)  # the worker tries without a parent, and learns why
    libc.overwrite_variable(MARK, order["mark"])
    _tell("ready", os.getpid())
    is_warm = False
    if forker and order["program"]:
        if select.select([WORKER], [], [], 0)[0]:  # it was stopped while the parent imported, and nobody may listen
            _tell("ended", "stopped", -signal.SIGTERM, 0.0, 1, "")
            os._exit(0)
        is_warm, why = forker.accept(order["program"])
        _tell("began", "warm" if is_warm else "cold", why)
    try:
        job = Supervisor(order, signals, fork if is_warm else lambda: _spawn(order))
    except OSError as error:
        _tell("not_started", error.errno)
        os._exit(0)
    if forker and not job.tree.top:
        os.close(signals)
        for number, handler in {**handlers, signal.SIGCHLD: signal.SIG_DFL}.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        return forker.run
    job.run()
    _tell("ended", job.ending, job.tree.code, time.monotonic() - job.started, int(job.tree.adopts), job.why)
    os._exit(0)  # a thread may be stuck in the file system, and a slot is waiting
