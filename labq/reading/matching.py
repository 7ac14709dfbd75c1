"""Matching a user's regex in a child process, with a limit on its time.

`re` holds the interpreter's lock until a match is over, and a careless regex can take hours over one long line. In a
daemon's own process that would stop the heartbeat, and with it everybody's jobs.
"""

from __future__ import annotations

import errno
import os
import re
import signal
import sys
from pathlib import Path

from labq.reading import matcher
from labq.reading.children import ChildDied, Children
from labq.reading.matcher import Found

# Processor time, so that a busy host fails no job. An ordinary regex needs a hundredth of this.
PATIENCE_S = 10.0
PATIENCE_S_PER_MB = 2.0
# Settled now, since a daemon's virtual environment may be deleted while another's job still runs.
_ARGV = [os.path.realpath(sys.executable), "-I", "-S", "-c", Path(matcher.__file__).read_text(encoding="utf-8")]

_children = Children(_ARGV)


class TooSlow(Exception):
    def __init__(self) -> None:
        super().__init__(
            "its regex is too slow on this output. Begin it with fixed text and not `.*`, and nest no repeats, "
            "or use `text`. Then `labq resume` reads the stored output again, and runs nothing twice"
        )


class UsersRegex:
    """Its allowance of time grows with the text that it is given. Raises re.error for an invalid one."""

    def __init__(self, regex: str, patience_s: float | None = None) -> None:
        self._regex = re.compile(regex).pattern
        self._left_s = min(PATIENCE_S, patience_s or PATIENCE_S)

    def find(self, text: str) -> Found:
        self._left_s = max(0.01, self._left_s + PATIENCE_S_PER_MB * len(text) / 1e6)
        try:
            reply: tuple[Found, float] = _children.ask(self._regex, text, self._left_s)
        except ChildDied as death:
            if death.code == -signal.SIGPROF:
                self._left_s = 0
                raise TooSlow from None
            raise OSError(errno.EPIPE, "the process that matches its regex was killed") from None
        found, spent_s = reply
        self._left_s -= spent_s
        return found
