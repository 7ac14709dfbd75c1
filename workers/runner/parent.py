"""A parent: a Python that has started, and perhaps imported libraries, so that runners can be forked from it.

Its argument is a socket to the worker (workers/warm/parents.py). Each message on it brings a runner's channel and log,
and the locks on its cards, which the runner and the job keep open.
When it closes, the parent leaves; its runners do not need it. A parent with a `Recipe` can also fork the job itself.
"""

from __future__ import annotations

import _socket
import gc
import marshal
import os
import sys

from . import libc, openmp, supervisor
from .forked import Forker
from .preload import STANDARD_LIBRARY, Refusal, preload
from .startup._labq_reads import so_far
from .startup._labq_watch import lazy_package_of
from .tree import default_signals

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from collections.abc import Callable
    from typing import TypedDict

    from .startup._labq_watch import Library

    class Recipe(TypedDict):
        argv: list[str]  # the interpreter, its flags, and the script or module
        modules: list[str]  # of the standard library, which the program imports before it looks at the project
        libraries: list[Library]
        varying: list[str]  # variables that differ between jobs
        refused: list[str]  # why libraries were left out

else:
    import _signal as signal

RECIPE = "LABQ_RECIPE"  # a marshalled Recipe, in hexadecimal
MANY_JOBS = 16  # moving the libraries to huge pages costs as much as it saves this many jobs


def main() -> Callable[[], None]:
    """Returns only in a forked job, with the call that runs its program."""
    control = _socket.socket(fileno=int(sys.argv[1]))
    default_signals()
    forker = _prepare() if RECIPE in os.environ else None
    openmp.remove_file_of(os.getpid())
    installed = _installations() if forker else {}
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # no zombies
    gc.freeze()  # or each child's collections would copy every page
    gc.enable()
    forks = 0
    while True:
        _, passed, _, _ = control.recvmsg(1, _socket.CMSG_SPACE(64))
        if not passed or (forker and _installations() != installed):
            os._exit(0)
        channel, log, *card_locks = memoryview(passed[0][2]).cast("i")
        if not os.fork():
            openmp.remove_file_of(os.getpid())
            control.close()
            os.setsid()
            for source, target in ((channel, 0), (log, 1), (log, 2)):
                os.dup2(source, target)
            os.close(channel)
            os.close(log)
            return supervisor.main(forker)
        for descriptor in (channel, log, *card_locks):
            os.close(descriptor)
        forks += 1
        if forks == MANY_JOBS and forker and forker.gate:
            libc.use_huge_pages()


def _prepare() -> Forker:
    env = dict(os.environ)
    recipe: Recipe = marshal.loads(bytes.fromhex(os.environ.pop(RECIPE)))
    command, sys.argv = [*recipe["argv"][:-1], *sys.argv], recipe["argv"][-1:]
    forker = Forker(recipe["refused"], _why_start_matters())
    if forker.veto:
        return forker
    gc.disable()
    compile("", "", "exec")  # the first call builds the classes of syntax trees, which each job would do again
    for name in recipe["modules"]:
        __import__(name)
    if recipe["libraries"]:
        try:
            forker.guard(preload(recipe["libraries"], recipe["varying"]))
        except Refusal as refusal:  # an import cannot be undone, so begin anew without it
            name, why = refusal.args
            recipe["libraries"] = _without(name, recipe["libraries"])
            recipe["refused"].append(f"not {name}: {why}")
            os.ftruncate(2, 0)
            os.lseek(2, 0, os.SEEK_SET)
            os.execve(command[0], command, {**env, RECIPE: marshal.dumps({**recipe}, 2).hex()})
    forker.reads = so_far(forker.gate.names if forker.gate else ())
    return forker


def _without(name: str, libraries: list[Library]) -> list[Library]:
    """A lazy package's later modules go too. They would mostly be refused as well, each after a whole new import."""
    at, dropped = [each["name"] for each in libraries].index(name), f"{lazy_package_of(name) or name}."
    earlier = [each for each in libraries[:at] if not each["name"].startswith(f"{name}.")]
    return earlier + [each for each in libraries[at:] if not f"{each['name']}.".startswith(dropped)]


def _why_start_matters() -> str | None:
    """Whether the environment does something as Python starts that every job should have done for itself."""
    for name in ("sitecustomize", "usercustomize"):
        place = getattr(sys.modules.get(name), "__file__", None) or STANDARD_LIBRARY
        is_debians = os.path.dirname(place) == os.path.dirname(STANDARD_LIBRARY)
        if not is_debians and not place.endswith(os.path.join("runner", "startup", "sitecustomize.py")):
            return f"its environment has a {name} of its own"
    sys.stdout.flush()
    if os.fstat(2).st_size or len(os.listdir("/proc/self/task")) > 1 or sys.gettrace() or not libc.IS_AVAILABLE:
        return "its Python prints, traces or starts a thread as it starts, or has no ctypes"
    return None


def _installations() -> dict[str, int]:
    """Installing or removing a package changes these."""
    return {path: os.stat(path).st_mtime_ns for path in sys.path if path.endswith("-packages") and os.path.isdir(path)}
