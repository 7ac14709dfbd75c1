"""The few calls that only the C library offers. Each does nothing where it is not to be had."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
MADV_COLLAPSE = 25

_libc: Any = None
if sys.platform == "linux":
    try:
        import ctypes

        _libc = ctypes.CDLL(None)
        _libc.prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
        _libc.getenv.restype = ctypes.c_void_p
    except (ImportError, OSError, AttributeError):  # a Python built without ctypes, or linked statically
        _libc = None
IS_AVAILABLE = _libc is not None


def prctl(option: int, value: int) -> bool:
    return bool(_libc and _libc.prctl(option, value, 0, 0, 0) == 0)


def overwrite_variable(name: bytes, value: bytes) -> None:
    """Change a variable where /proc/PID/environ reads it, which `putenv` does not. Its length cannot change."""
    place = _libc and _libc.getenv(name)
    if place and _libc.strlen(ctypes.c_void_p(place)) == len(value):
        _libc.memcpy(ctypes.c_void_p(place), value, ctypes.c_size_t(len(value)))


def skip_earlier_destructors() -> None:
    """At exit, run the C exit handlers registered from now on, flush C's streams, and stop there. glibc only."""
    if _libc and hasattr(_libc, "on_exit"):
        _libc.on_exit(_libc._exit, None)
        _libc.__cxa_atexit(_libc.fflush, None, None)


def use_huge_pages() -> None:
    """For the heap as it is now. A fork and an exit then go through a 512th of the entries. From Linux 6.1 on."""
    with open("/proc/self/maps", "rb") as maps:
        areas = [line.split() for line in maps]
    for span, mode, _, _, _, *name in areas:
        if _libc and mode == b"rw-p" and name in ([], [b"[heap]"]):
            start, end = (int(each, 16) for each in span.split(b"-"))
            _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), MADV_COLLAPSE)


def keep_for_ever(thing: object) -> None:
    """Not even the interpreter's exit frees it."""
    if _libc:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
