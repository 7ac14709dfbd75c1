"""Atomic writes, file locks, network file systems, group permissions and format versions. Private."""

from __future__ import annotations

import errno
import fcntl
import os
import secrets
import shlex
import stat
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any

from labq.errors import BadInput

# What a soft NFS mount, or a FUSE one, answers while its server is away.
_OUTAGE = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.ECONNABORTED, errno.EHOSTDOWN)

_unmasked: ContextVar[int] = ContextVar("unmasked", default=0)  # the bits that `sharing` has taken out of the umask
_umask_lock = threading.Lock()


@contextmanager
def replacing(path: Path, *, binary: bool = False, durable: bool = False) -> Iterator[IO[Any]]:
    """Open a file beside `path`, and rename it into place if the block ends well.

    With `durable`, the content also survives a power cut. In a group's folder, the file is the group's too.
    """
    partial = path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.partial")
    text: dict[str, Any] = {} if binary else {"encoding": "utf-8", "errors": "backslashreplace", "newline": ""}
    try:
        with open(partial, "wb" if binary else "w", **text) as file:
            _give_to_group(partial, 0o060)
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial, path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


def write_text(path: Path, text: str, *, durable: bool = False) -> None:
    with replacing(path, durable=durable) as file:
        file.write(text)


def exists_now(path: Path) -> bool:
    """Whether a file that another host may have made exists. If so, it can be opened from here on.

    A network file system remembers "no such file" for up to a minute. Call this wherever that answer would be acted on.
    """
    if _exists(path):
        return True
    if path.parent == path or not exists_now(path.parent):
        return False
    with suppress(OSError):  # NFS checks a folder that is opened, and forgets its answers if that has changed
        os.close(os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY))
    with suppress(OSError):  # FUSE asks again before it makes a name. This makes none, as a folder cannot be linked
        os.link(path.parent, path)
    return _exists(path)


def _exists(path: Path) -> bool:
    """From Python 3.14 on, `Path.exists` takes a server's error for absence."""
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def is_out_of_reach(folder: Path) -> bool:
    """Whether a folder's file server gives errors. That says nothing about whether the folder still exists."""
    try:
        os.close(os.open(folder, os.O_RDONLY))
    except OSError as error:
        return error.errno in _OUTAGE
    return False


def age_s(path: Path) -> float:
    """The time since a file was written, by the clock of the file server that stamped it."""
    try:
        with tempfile.NamedTemporaryFile(dir=path.parent) as probe:
            now = os.fstat(probe.fileno()).st_mtime
    except OSError:
        now = time.time()
    return now - path.stat().st_mtime


def is_groups(folder: Path) -> bool:
    """Whether a folder is a group's to work in: group-writable, with the setgid bit."""
    shared = stat.S_ISGID | stat.S_IWGRP
    with suppress(OSError):
        return folder.stat().st_mode & shared == shared
    return False


@contextmanager
def sharing(folder: Path) -> Iterator[None]:
    """In a group's folder, make new files group-writable, since another user's daemons may write there."""
    if not is_groups(next(filter(os.path.exists, (folder, *folder.parents)))):
        yield
        return
    before = unmask_group()
    token = _unmasked.set(before & 0o070)
    try:
        yield
    finally:
        _unmasked.reset(token)
        os.umask(before)


def unmask_group() -> int:
    """Have the umask take nothing from the group. Returns what it was."""
    with _umask_lock:
        before = os.umask(0o007)
        os.umask(before & ~0o070)
    return before


def widened(mode: int) -> int:
    """The mode for a copy. Within `sharing` the group gets what the umask took, but nothing that a chmod closed."""
    wider = mode | mode >> 3 & _unmasked.get()
    return wider if wider & stat.S_IRGRP else mode


def make_folder(path: Path) -> None:
    """Unless it exists. In a group's folder it is the group's too, whatever the umask."""
    with suppress(FileExistsError):
        path.mkdir()
        _give_to_group(path, 0o070)


def _give_to_group(path: Path, bits: int) -> None:
    if is_groups(path.parent):
        with suppress(OSError):  # not every file system has modes
            if bits & ~(mode := stat.S_IMODE(path.stat().st_mode)):
                path.chmod(mode | bits)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on a file, which is created if need be. It ends with the process at the latest."""
    try:
        fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)  # NFS locks only what is open for writing
    except PermissionError:
        if not path.exists():
            raise
        fd = os.open(path, os.O_RDONLY)  # another user's lock file
    try:
        with suppress(OSError):  # whoever may write in its folder must be able to lock it, whatever our umask
            mode = os.fstat(fd).st_mode
            if missing := path.parent.stat().st_mode & 0o666 & ~mode:
                os.fchmod(fd, stat.S_IMODE(mode) | missing)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
        except OSError as error:
            if error.errno != errno.EBADF:
                raise
            raise BadInput(
                f"{path} cannot be locked, since this file system locks only files that you may write. "
                f"Ask its owner to run: chmod a+w {shlex.quote(str(path))}"
            ) from None
        yield
    finally:
        os.close(fd)


def refuse_newer(path: Path, version: int, newest: int) -> None:
    """Every stored format has a version; docs/reference/formats.md lists them."""
    if version > newest:
        raise BadInput(f"{path} has format {version}, and this labq reads up to {newest}. Upgrade labq.")


def is_folder(path: str | Path) -> bool:
    """A real one, and no link to one."""
    try:
        return stat.S_ISDIR(os.lstat(path).st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return False


def remove(path: Path) -> None:
    """Whatever is there, read-only folders included. A link's target stays."""
    if not is_folder(path):
        with suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(path)
        return
    with suppress(PermissionError):  # another user's, in a group's folder
        os.chmod(path, 0o770)
    for name in os.listdir(path):
        remove(path / name)
    os.rmdir(path)
