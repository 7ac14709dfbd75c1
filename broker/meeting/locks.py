"""Booking a card host-wide, by locks on the meeting folder itself.

No file takes part, so there is none to remove, replace with a link, or make unreadable. A folder takes only shared
locks. So a card has a range of bytes, and a party locks the byte of its token there and then asks the kernel whether
any other is locked. Of two that do so at once, at least one sees the other, and lets go.

The locks belong to the open file description: they last while any process has the descriptor, and no longer.
These offsets are the part of the protocol that no later version may change.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import re
import struct
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

TOKENS = 1 << 32  # a party's token is a random number from 1 to below this

_PRESENCE = 1 << 59  # plus a token: that party lives
_CARDS = 1 << 60  # plus 28 bits of a digest of the UUID times TOKENS, plus a token: that party has that card
_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid


class Folder:
    """An open meeting folder. Raises OSError."""

    def __init__(self, path: Path, *, create: bool = True) -> None:
        self.path = path
        if create:
            _make_for_all(path)
        self.fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        with suppress(OSError):  # systemd's cleaner passes over a folder that is locked so
            fcntl.flock(self.fd, fcntl.LOCK_SH | fcntl.LOCK_NB)

    def close(self) -> None:
        os.close(self.fd)

    def is_gone(self) -> bool:
        """Whether it was removed or replaced, so that others now meet elsewhere."""
        try:
            return not os.path.samestat(os.stat(self.path), os.fstat(self.fd))
        except OSError:
            return True

    def attend(self, token: int) -> int:
        """A descriptor that shows the party to be alive."""
        return self._locked([_PRESENCE + token])

    def present(self) -> set[int]:
        """The tokens of the parties that live."""
        return self._tokens_at(_PRESENCE)

    def claim(self, uuids: Iterable[str], token: int) -> int:
        """A descriptor that holds the cards. It is a booking only if `holders` then finds nobody else on any."""
        return self._locked(_start_of(uuid) + token for uuid in uuids)

    def holders(self, uuid: str) -> set[int]:
        """The tokens of the parties that have the card, or are just trying for it."""
        return self._tokens_at(_start_of(uuid))

    def _locked(self, offsets: Iterable[int]) -> int:
        fd = os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=self.fd)
        try:
            for offset in offsets:
                fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, offset, 1, 0))
        except OSError:
            os.close(fd)
            raise
        return fd

    def _tokens_at(self, base: int) -> set[int]:
        """The kernel names one lock of a range, so the parts on either side of it are asked about in turn."""
        tokens, ranges = set(), [(base + 1, base + TOKENS)]
        while ranges:
            start, end = ranges.pop()
            if start >= end:
                continue
            question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, end - start, 0)
            kind, _, offset, length, _ = _FLOCK.unpack(fcntl.fcntl(self.fd, fcntl.F_OFD_GETLK, question))
            if kind == fcntl.F_UNLCK:
                continue
            if length != 1:  # no party's. It stops nobody, but hides the locks beneath it from this question
                return {each - base for each in self._listed() if base < each < base + TOKENS}
            tokens.add(offset - base)
            ranges += [(start, offset), (offset + 1, end)]
        return tokens

    def _listed(self) -> list[int]:
        """The locked single bytes, from the kernel's list of all locks, which is slow to read."""
        pattern = rf"OFDLCK .*:{os.fstat(self.fd).st_ino} (\d+) \1$"
        return list(map(int, re.findall(pattern, Path("/proc/locks").read_text(), re.MULTILINE)))


def let_go(fd: int) -> None:
    """Also for the processes that inherited the descriptor."""
    with suppress(OSError):
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_UNLCK, os.SEEK_SET, 0, 0, 0))
    os.close(fd)


def _start_of(uuid: str) -> int:
    return _CARDS + int(hashlib.sha256(uuid.encode()).hexdigest()[:7], 16) * TOKENS


def _make_for_all(path: Path) -> None:
    missing = [each for each in (path, *path.parents) if not each.exists()]
    for folder in reversed(missing):
        with suppress(FileExistsError):
            folder.mkdir()
            folder.chmod(0o1777)
    if not os.access(path, os.R_OK | os.W_OK | os.X_OK) and time.time() - path.stat().st_ctime < 1:
        time.sleep(0.1)  # a colleague has just made it, and is about to open it to all
