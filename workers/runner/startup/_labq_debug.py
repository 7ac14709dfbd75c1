"""Under `labq debug`: an exception that ends a Python process is printed, and then opened in pdb.

It listens for the interpreter's audit event, since libraries replace `sys.excepthook` itself.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import TracebackType
    from typing import Any


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "sys.excepthook":
        return
    show, kind, error, frames = arguments
    is_asked_for = not isinstance(error, Exception) or kind.__name__ == "BdbQuit"  # Ctrl-C, or `q` at a breakpoint
    if kind.__name__ == "ChildFailedError":  # torchrun's, after the rank that raised has had its pdb
        return
    if is_asked_for or not frames or not os.isatty(0) or hasattr(sys, "ps1") or sys.flags.inspect:
        return
    (show or sys.__excepthook__)(kind, error, frames)
    _post_mortem(frames)
    raise RuntimeError  # tells the interpreter not to print it again


def _post_mortem(frames: TracebackType) -> None:
    path, sys.path = sys.path, [os.path.dirname(os.__file__), *sys.path]  # pdb needs `cmd` and `code`: common names
    try:
        import fcntl
        import pdb
    finally:
        sys.path = path
    streams = sys.stdin, sys.stdout
    with open(os.environ.get("LABQ_CONTEXT", os.devnull), "ab") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)  # ranks that crash together get the terminal one after another
        sys.stdin, sys.stdout = sys.__stdin__, sys.__stdout__  # many scripts send their output to a log
        print("labq: pdb is where it was raised. `p NAME` prints, `u` goes up, `q` ends.", file=sys.__stderr__)
        try:
            pdb.post_mortem(frames)
        finally:
            sys.stdin, sys.stdout = streams


sys.addaudithook(_hear)
