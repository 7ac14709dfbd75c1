"""What each party tells the others: what it holds, what it waits for, and how much it has used lately.

A note is a small JSON file that only its party writes. Anybody can write anything into the folder, so a note is read
only if it is a small regular file of the right shape, and it speaks for the account that owns it.
"""

from __future__ import annotations

import os
import pwd
import re
import secrets
import stat
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Annotated

import msgspec

from broker.meeting.locks import Folder
from labq.model.text import shorten

VERSION = 1  # new fields need no new one. Of another version's note, all but its `want` is heeded
HALF_LIFE_S = 6 * 3600.0  # of recent use
FRESH_S = 5.0  # a party that has not rewritten its note for this long is stopped, and waits for nothing

_NAME = re.compile(r"labq-turns\.([0-9a-f]{8})\.[0-9a-f]{8}")
_MAX_BYTES = 1 << 16
_MAX_DEPARTED = 1000
_FORGOTTEN_S = 20 * HALF_LIFE_S

_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e12)]


class Want(msgspec.Struct, frozen=True):
    """The next job of a party, which could start if it had the cards."""

    count: Annotated[int, msgspec.Meta(ge=1, le=1000)]
    cards: Annotated[list[str], msgspec.Meta(max_length=256)]  # the UUIDs that would do
    since: _Amount  # Unix time
    what: str = ""
    is_urgent: bool = False  # a person sits waiting at a terminal
    is_gathering: bool = False  # its turn has come, so cards are kept for it as they come free
    group_since: _Amount | None = None  # of a group across hosts: when it first asked, which is the same on them all


class Note(msgspec.Struct, frozen=True):
    version: Annotated[int, msgspec.Meta(ge=1, le=1 << 31)]
    written: _Amount  # Unix time
    name: str = ""  # its LABQ_USER, if that is set
    holds: dict[str, str] = {}  # by UUID, what runs there
    indexes: dict[str, Annotated[int, msgspec.Meta(ge=0, le=1000)]] = {}  # by UUID, as its nvidia-smi numbers them
    want: Want | None = None
    use_s: _Amount = 0.0  # card-seconds, of which each half-life has left half
    starts: Annotated[int, msgspec.Meta(ge=0, le=1 << 53)] = 0  # the cards that it has taken so far


@dataclass(frozen=True)
class Party:
    """A worker, or a terminal that has borrowed cards."""

    token: int
    uid: int
    note: Note
    is_present: bool = True

    @cached_property
    def person(self) -> str:
        account = _account(self.uid)
        return f"{shorten(self.note.name, 40)} ({account})" if self.note.name not in ("", account) else account

    def use_s(self, now: float) -> float:
        return decayed(self.note.use_s, now - self.note.written)

    def want(self, now: float) -> Want | None:
        is_heard = self.is_present and abs(now - self.note.written) < FRESH_S
        return self.note.want if is_heard else None


class Board:
    """The notes in one folder."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._departed: dict[str, Party | None] = {}  # by file, which no longer changes
        self._own: str | None = None

    def read(self) -> list[Party]:
        """One for each token. Of several files that give the same, the one that was written nearest to now counts."""
        parties = []
        departed: dict[str, Party | None] = {}
        names = os.listdir(self._folder.fd)
        present = self._folder.present()  # second, as a party attends before it writes
        for match in filter(None, map(_NAME.fullmatch, names)):
            if (token := int(match[1], 16)) in present:
                parties.append(self._read(match[0], token, is_present=True))
            elif (name := match[0]) in self._departed:
                departed[name] = self._departed[name]
            elif len(departed) < _MAX_DEPARTED:
                departed[name] = self._read(name, token, is_present=False)
        self._departed, now = departed, time.time()
        found = sorted(filter(None, [*departed.values(), *parties]), key=lambda it: -abs(now - it.note.written))
        return list({party.token: party for party in found}.values())

    def post(self, token: int, note: Note) -> None:
        """Raises OSError."""
        fd, fresh = self._folder.fd, f"labq-turns.{token:08x}.{secrets.token_hex(4)}"
        # O_EXCL follows no link, and opens no file of another's, which fs.protected_regular would refuse.
        file = os.open(partial := f".{fresh}", os.O_WRONLY | os.O_CREAT | os.O_EXCL, dir_fd=fd)
        try:
            os.fchmod(file, 0o644)
            os.write(file, msgspec.json.encode(note))
            try:
                os.rename(partial, self._own or fresh, src_dir_fd=fd, dst_dir_fd=fd)
                self._own = self._own or fresh
            except (PermissionError, IsADirectoryError):  # the note was removed, and something else has its name
                os.rename(partial, fresh, src_dir_fd=fd, dst_dir_fd=fd)
                self._own = fresh
        except OSError:
            os.unlink(partial, dir_fd=fd)
            raise
        finally:
            os.close(file)

    def inherit(self, me: Party) -> float:
        """Remove the notes that this person's earlier parties left, and return their use. So there are few files."""
        use_s, now = 0.0, time.time()
        self.read()
        for name, party in self._departed.items():
            if party and party.uid == me.uid:
                holds = any(party.token in self._folder.holders(uuid) for uuid in party.note.holds)
                if not holds and (party.person == me.person or now - party.note.written > _FORGOTTEN_S):
                    with suppress(OSError):  # another of her parties was first
                        os.unlink(name, dir_fd=self._folder.fd)
                        use_s += party.use_s(now)
        return use_s

    def _read(self, name: str, token: int, *, is_present: bool) -> Party | None:
        with suppress(OSError, ValueError, RecursionError, msgspec.MsgspecError):
            file = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=self._folder.fd)
            try:
                status = os.fstat(file)
                if stat.S_ISREG(status.st_mode) and status.st_nlink <= 1:
                    plain = msgspec.json.decode(os.read(file, _MAX_BYTES), type=dict)
                    if plain.get("version") != VERSION:
                        plain.pop("want", None)
                    return Party(token, status.st_uid, msgspec.convert(plain, Note), is_present)
            finally:
                os.close(file)
        return None


def as_text(text: str) -> str:
    """Fit for a note: short, and free of the surrogates that stand for a file name's undecodable bytes."""
    return shorten(text, 200).encode(errors="replace").decode()


def decayed(use_s: float, age_s: float) -> float:
    return float(use_s * 0.5 ** (max(0.0, age_s) / HALF_LIFE_S))


@cache
def _account(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"uid {uid}"
