"""Child processes for the reading whose cost a user controls, so that it cannot stop a daemon's heartbeat."""

from __future__ import annotations

import atexit
import marshal
import subprocess
from contextlib import suppress
from typing import Any

_MAX_IDLE = 2


class ChildDied(Exception):
    def __init__(self, code: int) -> None:
        super().__init__(code)
        self.code = code


class Children:
    """Of one program, which answers each request on its input. Idle ones are kept, since a start is slow."""

    def __init__(self, argv: list[str]) -> None:
        self._argv = argv
        self._idle: list[subprocess.Popen[bytes]] = []
        atexit.register(self._dismiss_idle)

    def ask(self, *request: Any) -> Any:
        while True:
            child, is_new = self._take()
            assert child.stdin and child.stdout
            try:
                # Each way as one block of bytes, since marshal reads a stream with a call for each object.
                marshal.dump(marshal.dumps(request), child.stdin)
                child.stdin.flush()
                reply = marshal.loads(marshal.load(child.stdout))
            except (EOFError, BrokenPipeError):
                if (code := _dismiss(child)) or is_new:
                    raise ChildDied(code) from None
                continue  # it had just left, for want of work
            if len(self._idle) < _MAX_IDLE:
                self._idle.append(child)
            else:
                _dismiss(child)
            return reply

    def _take(self) -> tuple[subprocess.Popen[bytes], bool]:
        with suppress(IndexError):
            while (child := self._idle.pop()).poll() is not None:
                _dismiss(child)
            return child, False
        # In a session of its own, so that a Ctrl-C for its parent does not cut a reading short.
        return subprocess.Popen(self._argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True), True

    def _dismiss_idle(self) -> None:
        while self._idle:
            _dismiss(self._idle.pop())


def _dismiss(child: subprocess.Popen[bytes]) -> int:
    child.communicate()  # it leaves when its input ends
    return child.returncode
