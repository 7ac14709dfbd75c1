"""The local cluster's private Redis: where it listens, and starting and stopping it."""

from __future__ import annotations

import hashlib
import logging
import os
import re
import shutil
import stat
import tempfile
import time
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import redis

from broker import ondemand, redis_program, settings
from broker.connection import OLDEST, client_for, is_too_old
from labq.errors import NoBroker
from labq.files import locked

logger = logging.getLogger("labq.cluster")

_SERVER = ondemand.Process("redis")


def socket_path() -> Path:
    path = settings.home() / "redis.sock"
    if re.fullmatch(r"[\w./-]{1,100}", str(path), re.ASCII):
        return path
    # A socket's path may have about 100 bytes, and this one must also stand in a URL.
    digest = hashlib.sha256(os.fsencode(path)).hexdigest()[:12]
    return Path("/tmp") / f"labq-{os.getuid()}-{digest}" / "redis.sock"


def url() -> str:
    return f"redis+socket://{socket_path()}"


def lock() -> AbstractContextManager[None]:
    """Held while Redis starts or stops, and until a new client is connected, so that it is never stopped under one."""
    return locked(ondemand.private_home() / "cluster.lock")


def is_up() -> bool:
    return _SERVER.pid() is not None


def has_data() -> bool:
    return (settings.home() / "redis").is_dir()


def start_redis() -> None:
    """Start Redis unless it runs, and wait until it answers. Call with the lock held."""
    for folder in {settings.home(), socket_path().parent}:
        make_private(folder)
    version = (is_up() and _wait_for_version()) or _start() or _start_afresh()
    if is_too_old(version):
        stop_redis(forget=True)
        cause = f"The redis-server on PATH is version {version}, and labq needs {OLDEST} or later."
        raise NoBroker(cause, redis_program.REMEDY)


def damaged_data() -> list[Path]:
    """The folders that were set aside since Redis could not load them."""
    return sorted(settings.home().glob("redis-damaged-*"))


def _start() -> str | None:
    """Returns the server's version, or None if it does not start on its data."""
    data = settings.home() / "redis"
    data.mkdir(exist_ok=True)
    if any(data.glob("appendonlydir/*.aof")) and not any(data.glob("appendonlydir/*.manifest")):
        return None  # Redis 7 would start empty, and write over those files
    options = {
        "port": "0",
        "unixsocket": str(socket_path()),
        "unixsocketperm": "700",
        "dir": str(data),
        "appendonly": "yes",
        "save": "",
        "loglevel": "warning",
    }
    flags = [word for name, value in options.items() for word in (f"--{name}", value)]
    ondemand.Process(_SERVER.name, (redis_program.find(), *flags)).ensure()
    return _wait_for_version()


def _start_afresh() -> str:
    """Set the data aside and start without it. If Redis fails even so, the data was not at fault, and is put back."""
    data, failure = settings.home() / "redis", _no_answer()
    if not any(data.iterdir()):
        raise failure
    aside = data.replace(tempfile.mkdtemp(prefix=time.strftime("redis-damaged-%Y%m%d-"), dir=data.parent))
    if not (version := _start()):
        shutil.rmtree(data)
        aside.replace(data)
        raise failure
    logger.warning(
        "The local Redis could not load its data, as after a power cut, so that is set aside in %s. Finished jobs are "
        "safe in their run directories: `labq resume` each run that was under way.",
        aside,
    )
    return version


def _wait_for_version() -> str | None:
    """None if the server exits."""
    deadline = time.monotonic() + 20
    with client_for(url()) as client:
        while True:
            try:
                version = str(client.info("server")["redis_version"])
                client.ping()
                return version
            except redis.BusyLoadingError:
                deadline = time.monotonic() + 20
            except (redis.ConnectionError, redis.TimeoutError):
                if not is_up():
                    return None
                if time.monotonic() > deadline:
                    raise _no_answer() from None
            time.sleep(0.005)


def _no_answer() -> NoBroker:
    return NoBroker(f"The local Redis does not answer: {_SERVER.last_log_line()}")


def stop_redis(*, forget: bool) -> None:
    """Stop Redis. With `forget`, delete its data too, which still holds closed runs' secrets. Hold the lock."""
    if _SERVER.stop(30) and forget:
        shutil.rmtree(settings.home() / "redis", ignore_errors=True)
    if socket_path().parent != settings.home():
        with suppress(OSError):
            socket_path().parent.rmdir()


def make_private(folder: Path) -> None:
    """Whoever can reach the socket can run code as this user."""
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode):
        raise NoBroker(f"{folder} is not a folder of yours.", "Set LABQ_HOME to one that is.")
    if found.st_mode & 0o077:
        folder.chmod(0o700)
