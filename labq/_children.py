"""Starting, watching and stopping child processes, so that neither side can wait for a dead one. Private.

    with Child(work, 3, name="loader") as child:    # runs work(link, 3)
        for item in child:                          # what it passed to link.send, then its exception if it had one
            ...
        child.result                                # what it returned

Messages are pickled by value, so they outlive their sender, and a full pipe blocks the sender. Arguments go through
multiprocessing, so shared tensors, queues and events stay shared.
"""

from __future__ import annotations

import ctypes
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing import connection, reduction, util
from multiprocessing.process import BaseProcess
from typing import Any

from labq import _wire
from labq.errors import BadInput, JobFailed

POLL_S = 0.1  # for deaths that close no pipe, since a descendant holds it too
GRACE_S = 1.0
PR_SET_PDEATHSIG = 1

_ends: weakref.WeakSet[connection.Connection] = weakref.WeakSet()  # which no later fork may keep open


class ChildDied(JobFailed):
    """A child process ended without a result or an exception."""


class ChildTraceback(Exception):
    """The `__cause__` of a child's exception: its traceback there, as text."""


class Ended(Exception):
    """The child has returned, and all its messages have been received."""


class Link:
    """The child's end of the line to its parent."""

    def __init__(self, end: connection.Connection) -> None:
        self._end = end

    def send(self, item: object) -> None:
        self._end.send_bytes(dumps(("item", item), "an item for the parent"))

    def share(self, item: object, what: str) -> None:
        """`send`, but a large item goes through shared memory, so that it need not wait for the parent to read."""
        _wire.send(self._end, ("item", item), what)

    def receive(self) -> Any:
        return pickle.loads(self._end.recv_bytes())

    def poll(self, timeout_s: float | None = 0) -> bool:
        return self._end.poll(timeout_s)


class _Call:
    """A child's function and arguments. A fork inherits them; any other child is sent them once it has started.

    multiprocessing would send them itself, and block for ever on large ones if the child died while starting.
    """

    def __init__(self, target: Callable[..., object], args: Sequence[object]) -> None:
        self.parts, self.pickled = (target, args), b""

    def __reduce__(self) -> tuple[Any, ...]:
        self.pickled = bytes(reduction.ForkingPickler.dumps(self.parts))  # only now can descriptors be passed on
        return tuple, ()


class Child:
    """A process that runs `target(link, *args)`. It ends with this object, and with this process however that dies."""

    def __init__(self, target: Callable[..., object], *args: object, name: str, start_method: str | None = None):
        self.name = name
        self.result: Any = None
        self.failure: BaseException | None = None
        self.failed_at = 0.0  # on the host's monotonic clock; 0 for a death, which nothing else can have caused
        self._has_returned = False
        methods = multiprocessing.get_all_start_methods()
        method = start_method or multiprocessing.get_start_method(allow_none=True) or methods[0]
        if method not in methods:
            raise BadInput(f"start_method is {method!r}. Use one of {', '.join(methods)}")
        context: Any = multiprocessing.get_context(method)
        self._end, theirs = context.Pipe()
        _ends.add(self._end)
        parent = None if method == "forkserver" else os.getpid()
        # The kernel's signal comes when the starting thread ends, so it only suits the main one.
        is_tied = bool(parent) and threading.current_thread() is threading.main_thread()
        call = _Call(target, args)
        # No daemon, since those cannot have children, such as a DataLoader's.
        self._process: BaseProcess = context.Process(
            target=_run, args=(theirs, parent, is_tied, call), name=name, daemon=False
        )
        with theirs:
            try:
                self._process.start()
            except (pickle.PicklingError, AttributeError, TypeError, ValueError) as error:
                self._end.close()
                raise _wire.unpicklable(f"the function or an argument of {name}", error) from error
        self.pid = self._process.pid
        # With a priority, this also runs at exit, before multiprocessing waits for its children.
        self._finalize = util.Finalize(self, _end_process, (self._process, self._end), exitpriority=10)
        if call.pickled:
            with suppress(ConnectionError):
                self._end.send_bytes(call.pickled)

    def send(self, item: object) -> None:
        """Send to `link.receive`. If the child is gone, the next `receive` says why."""
        data = dumps(item, f"an item for {self.name}")
        with suppress(ConnectionError):
            self._end.send_bytes(data)

    def receive(self, timeout_s: float | None = None) -> Any:
        """The next item. After the last, raise the child's exception, `ChildDied` or `Ended`."""
        if not self._is_over():
            if not ready([self], timeout_s):
                raise TimeoutError(f"{self.name} sent nothing for {timeout_s:g} s")
            kind, value = self._read()
            if kind == "item":
                return value
            if kind == "returned":
                self.result, self._has_returned = value, True
            else:
                self.failure, self.failed_at = rebuild(self.name, *value) if value else (self._death(), 0.0)
        raise self.failure or Ended()

    def stop(self, patience_s: float = 0) -> None:
        """Wait that long for the child to end by itself, then end it. It is gone on return."""
        stop_all([self], patience_s)

    def __iter__(self) -> Iterator[Any]:
        with suppress(Ended):
            while True:
                yield self.receive()

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(GRACE_S if self._has_returned else 0)

    def _is_over(self) -> bool:
        return self._has_returned or self.failure is not None or self._end.closed

    def _read(self) -> Any:
        try:
            return _wire.receive(self._end) if self._end.poll() else ("failed", None)
        except EOFError:  # also when it died in the middle of a message
            return "failed", None

    def _death(self) -> ChildDied:
        _await([self._process], GRACE_S)
        code = self._process.exitcode
        if code is None or code >= 0:
            how = "closed its pipe" if code is None else f"exited with code {code}"
            return ChildDied(f"{self.name} {how} before it had finished. Its own output may say why")
        names = {each.value: each.name for each in signal.Signals}
        hint = ", as happens when memory runs out" if -code == signal.SIGKILL else ""
        return ChildDied(f"{self.name} was killed by {names.get(-code, f'signal {-code}')}{hint}")


def ready(children: Sequence[Child], timeout_s: float | None = None) -> list[Child]:
    """Wait for the children whose `receive` would not block. Empty after the timeout."""
    deadline = time.monotonic() + (float("inf") if timeout_s is None else timeout_s)
    while True:
        over = [child for child in children if child._is_over() or child._process.exitcode is not None]
        wait_s = 0 if over else max(0, min(POLL_S, deadline - time.monotonic()))
        heard = connection.wait([child._end for child in children if child not in over], wait_s)
        found = [child for child in children if child in over or child._end in heard]
        if found or time.monotonic() >= deadline:
            return found


def stop_all(children: Sequence[Child], patience_s: float = 0) -> None:
    """`Child.stop` for several at once: SIGTERM after the patience, and SIGKILL a moment later."""
    processes = [child._process for child in children if child._finalize.still_active()]
    try:
        _await(processes, patience_s)
        for process in processes:
            process.terminate()
        _await(processes, GRACE_S)
    finally:
        for child in children:
            child._finalize()


def dumps(value: object, what: str) -> bytes:
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        raise _wire.unpicklable(what, error) from error


def _await(processes: Sequence[BaseProcess], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while any(process.exitcode is None for process in processes) and time.monotonic() < deadline:
        time.sleep(0.005)


def _end_process(process: BaseProcess, end: connection.Connection) -> None:
    process.kill()
    process.join()
    end.close()


def rebuild(name: str, pickled: bytes, summary: str, text: str, when: float) -> tuple[BaseException, float]:
    try:
        error: BaseException = pickle.loads(pickled)
    except Exception:  # such as a class whose constructor does not take its own `args`
        error = JobFailed(f"{name} raised {summary}")
    error.__cause__ = ChildTraceback(f"in {name}\n{text}")
    return error, when


# In the child


def _run(end: connection.Connection, parent: int | None, is_tied: bool, call: _Call | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which then stops us
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.set_inheritable(end.fileno(), False)
    _ends.add(end)
    if is_tied and sys.platform == "linux":  # works even while a call into C holds the interpreter's lock
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=_die_with_parent, args=(parent,), name="labq-orphan-watch", daemon=True).start()
    try:
        target, args = call.parts if call else pickle.loads(end.recv_bytes())
        last = dumps(("returned", target(Link(end), *args)), "the returned value")
    except SystemExit:
        raise  # reported as a death with its code, rather than ending the parent as well
    except BaseException as error:
        last = pickle.dumps(("failed", describe(error)))
    for stream in (sys.stdout, sys.stderr):  # the parent may end us as soon as it has heard
        with suppress(Exception):
            stream.flush()
    with suppress(ConnectionError):
        end.send_bytes(last)


def describe(error: BaseException) -> tuple[bytes, str, str, float]:
    """The exception that is being handled, for `rebuild`."""
    when, pickled = time.monotonic(), b""
    with suppress(Exception):
        pickled = pickle.dumps(error)
    summary = "".join(traceback.format_exception_only(type(error), error)).strip()
    return pickled, summary, traceback.format_exc().rstrip(), when


def _die_with_parent(parent: int | None) -> None:
    watched = multiprocessing.parent_process()
    assert watched
    while watched.is_alive() and parent in (None, os.getppid()):
        watched.join(POLL_S * 2)
    os.kill(os.getpid(), signal.SIGKILL)


def _close_ends() -> None:
    for end in list(_ends):
        end.close()


os.register_at_fork(after_in_child=_close_ends)
