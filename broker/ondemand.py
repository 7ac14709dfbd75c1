"""Processes that commands start when they need them.

Each holds a lock file until it exits, so that it is started once and can be signalled. Whether a worker or a consumer
is of any use is not asked here: the ledger lists those whose lease is current.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from broker import settings
from labq.errors import MachineFault
from labq.reading.logs import tail

_PACKAGES = ("labq", "broker", "workers", "producers", "results")
_LOG_LIMIT = 5_000_000


def private_home() -> Path:
    home = settings.home()
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise MachineFault(f"Cannot create {home}: {error.strerror}. Set LABQ_HOME to a folder of yours.") from None
    return home


@dataclass(frozen=True)
class Process:
    name: str
    argv: tuple[str, ...] = ()

    @property
    def log(self) -> Path:
        return settings.home() / f"{self.name}.log"

    @property
    def _lock(self) -> Path:
        return settings.home() / f"{self.name}.lock"

    def pid(self) -> int | None:
        """Its process id while it lives."""
        try:
            with open(self._lock, "rb", buffering=0) as lock:
                for _ in range(100):
                    try:
                        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                        return None
                    except BlockingIOError:
                        if text := os.pread(lock.fileno(), 32, 0):
                            return int(text)
                    time.sleep(0.02)  # somebody is starting it
        except FileNotFoundError:
            pass
        return None

    def ensure(self) -> bool:
        """Start it unless it lives. Says whether this call did."""
        home = private_home()
        while not self.pid():
            with open(self._lock, "ab", buffering=0) as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    continue
                lock.truncate(0)
                if self.log.exists() and self.log.stat().st_size > _LOG_LIMIT:
                    self.log.replace(self.log.with_suffix(".log.1"))
                with open(self.log, "ab") as log:
                    # The child inherits the lock, so that two commands started together get one daemon.
                    child = subprocess.Popen(
                        self.argv,
                        cwd=home,
                        env=_environment(),
                        stdin=subprocess.DEVNULL,
                        stdout=log,
                        stderr=log,
                        pass_fds=[lock.fileno()],
                        start_new_session=True,
                    )
                lock.write(str(child.pid).encode())
            threading.Thread(target=child.wait, daemon=True).start()
            return True
        return False

    def stop(self, timeout_s: float, number: int = signal.SIGTERM) -> bool:
        """Signal it if it lives, and wait for it to exit. Says whether it is gone."""
        if pid := self.pid():
            with suppress(ProcessLookupError):
                os.kill(pid, number)
        return wait_until(lambda: not self.pid(), timeout_s)

    def last_log_line(self) -> str:
        return f"{tail(self.log, 1) or 'it said nothing'} (its log is {self.log})"


def wait_until(condition: Callable[[], bool], timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while not (is_met := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return is_met


def worker() -> Process:
    return Process("worker", (sys.executable, "-m", "celery", "-q", "-A", "workers", "worker", "-Q", "gpu"))


def keeper() -> Process:
    return Process("keeper", (sys.executable, "-m", "broker.keeper"))


def link() -> Process:
    return Process("link", (sys.executable, "-m", "broker.remote.link"))


def consumer() -> Process:
    """One for each broker that this user submits to from this host. It serves only the runs that she opened."""
    url = settings.broker_url()
    whose = os.fsencode(f"{url} {settings.person()}")
    name = f"consumer-{hashlib.sha256(whose).hexdigest()[:8]}" if url else "consumer"
    return Process(name, (sys.executable, "-m", "results"))


def _environment() -> dict[str, str]:
    # The cards that one submitter sees limit her run, not a worker that will also serve her later runs.
    env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    ours = Path(__file__).resolve().parents[1]
    paths = [Path(entry).resolve() for entry in env.pop("PYTHONPATH", "").split(os.pathsep) if entry]
    harmless = [
        str(path)
        for path in paths
        if path == ours or not any((path / name).exists() or (path / f"{name}.py").exists() for name in _PACKAGES)
    ]
    if env.get("LABQ_LOCKS"):
        env["LABQ_LOCKS"] = str(settings.locks())  # a daemon starts in another folder
    if harmless:
        env["PYTHONPATH"] = os.pathsep.join(harmless)
    return {**env, "LABQ_HOME": str(settings.home().parent), settings.ON_DEMAND_VARIABLE: "1"}
