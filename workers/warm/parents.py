"""The worker's handle on one parent process. The other side is workers/runner/parent.py."""

from __future__ import annotations

import marshal
import socket
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from workers.runner.parent import Recipe

RUNNER = Path(__file__).resolve().parent.with_name("runner")
_LINGER_S = 60.0


class Parent:
    def __init__(self, python: Sequence[str], cwd: Path, env: dict[str, str], recipe: Recipe | None) -> None:
        """Returns at once. Requests wait in the socket while the parent imports."""
        self.used_at = time.monotonic()
        self.import_s = sum(library["seconds"] for library in recipe["libraries"]) if recipe else 0.0
        if recipe:
            env = {**env, "LABQ_RECIPE": marshal.dumps(dict[str, Any](recipe), 2).hex()}
        # The script's name is there for `ps`, which shows a forked job with its parent's command line.
        label = recipe["argv"][-1:] if recipe else []
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        try:
            # Its output is a file, as a job's is, so that `sys.stdout` is built alike.
            with theirs, tempfile.TemporaryFile() as output:
                theirs.settimeout(None)
                self.process = subprocess.Popen(
                    [*python, str(RUNNER / "main.py"), str(theirs.fileno()), *label],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=[theirs.fileno()],
                    cwd=cwd,
                    env=env,
                    start_new_session=True,
                )
        except BaseException:
            self._control.close()
            raise
        self._control.setblocking(False)

    def fork(self, channel: int, log: int, card_locks: Sequence[int] = ()) -> None:
        """Ask for a runner on these descriptors. If the parent dies first, the channel closes."""
        self.used_at = time.monotonic()
        socket.send_fds(self._control, [b"f"], [channel, log, *card_locks])

    def dismiss(self) -> None:
        """It serves what it has been asked, and leaves."""
        self.used_at = time.monotonic()
        self._control.close()

    def has_left(self) -> bool:
        """For one that was dismissed."""
        if time.monotonic() - self.used_at > _LINGER_S:
            self.process.kill()
        return self.process.poll() is not None
