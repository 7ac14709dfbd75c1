"""A job's processes: starting the top one, and finding, signalling and reaping them all."""

# Every job waits for these imports, so `signal`, `subprocess`, `contextlib` and `typing` are left out.

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
else:
    import _signal as signal

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36


class Tree:
    """The top process and everything that descends from it.

    On Linux the runner adopts every orphan, so the job is gone exactly when the runner has no child. Elsewhere the
    top process's group stands for the job, and the worker looks for the rest afterwards.
    """

    def __init__(self, argv: list[bytes], env: dict[bytes, bytes]) -> None:
        self.adopts = _prctl(PR_SET_CHILD_SUBREAPER, 1) and os.path.exists("/proc/self/stat")
        self.top = _spawn(argv, env)
        self.code: int | None = None  # of the top process, once it has ended; negative for a signal
        self._asked: set[int] = set()
        self._killed = False

    def reap(self) -> bool:
        """Collect the processes that have ended, and tell whether any is left."""
        try:
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    return True
                self._asked.discard(pid)
                if pid == self.top and self.code is None:
                    self.code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
        except ChildProcessError:
            return not self.adopts and not self._killed and _send(-self.top, 0)

    def terminate(self) -> None:
        """Send SIGTERM to the top process or, once that has ended, to the orphans. Each gets it once.

        A process whose parent lives is spared: a script may need its data loaders in order to checkpoint.
        """
        if self.code is None:
            targets = [self.top]
        elif self.adopts:
            targets = _children().get(os.getpid(), [])
        else:
            targets = [-self.top]
        for pid in set(targets) - self._asked:
            self._asked.add(pid)
            _send(pid, signal.SIGTERM)
            _send(pid, signal.SIGCONT)

    def kill(self) -> None:
        if not self._killed:
            _send(-self.top, signal.SIGKILL)  # a whole group at once, which no fork can outrun
        self._killed = True
        if self.code is None:
            _send(self.top, signal.SIGKILL)
        if self.adopts:
            children = _children()
            doomed = children.pop(os.getpid(), [])
            for pid in doomed:
                _send(pid, signal.SIGKILL)
                doomed.extend(children.pop(pid, []))


def _spawn(argv: list[bytes], env: dict[bytes, bytes]) -> int:
    """Start a program, or raise the OSError that prevented it."""
    failure, report = os.pipe()
    pid = os.fork()
    if not pid:
        try:
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.setpgid(0, 0)  # so that a script's `kill 0` spares the runner
            _prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # for when the worker and the runner are killed together
            signal.set_wakeup_fd(-1)
            for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
                signal.signal(number, signal.SIG_DFL)
            os.execve(_locate(argv[0], env), argv, env)
        except OSError as error:
            os.write(report, b"%d" % (error.errno or 0))
        finally:
            os._exit(127)
    os.close(report)
    errno = os.read(failure, 16)
    os.close(failure)
    if errno:
        os.waitpid(pid, 0)
        raise OSError(int(errno), os.strerror(int(errno)))
    return pid


def _locate(program: bytes, env: dict[bytes, bytes]) -> bytes:
    """Search PATH as a shell does. `execvpe` would report a folder that we may not enter in place of the true fault."""
    if b"/" in program:
        return program
    folders = env.get(b"PATH", os.defpath.encode()).split(b":")
    denied = []
    for path in filter(os.path.isfile, (os.path.join(folder, program) for folder in folders)):
        if os.access(path, os.X_OK):
            return path
        denied.append(path)
    return denied[0] if denied else b""  # for `execve` to refuse, with the right error


def _prctl(option: int, value: int) -> bool:
    if sys.platform != "linux":
        return False
    try:
        import ctypes

        return bool(ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))) == 0)
    except (ImportError, OSError, AttributeError):  # a Python built without ctypes, or linked statically
        return False


def _children() -> dict[int, list[int]]:
    """Every process of the host, by its parent."""
    children: dict[int, list[int]] = {}
    for name in filter(str.isdecimal, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb", buffering=0) as file:
                parent = int(file.read().rpartition(b")")[2].split()[1])
        except (OSError, IndexError):
            continue
        children.setdefault(parent, []).append(int(name))
    return children


def _send(pid: int, number: int) -> bool:
    try:
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True
