"""Importing libraries in a parent, recording what each import read and did, and refusing one that is unsafe to fork."""

from __future__ import annotations

import os
import sys
from _functools import _lru_cache_wrapper  # type: ignore[import-not-found]

from . import openmp
from .gate import Gate, Preloaded, is_native, named_after, native_variables
from .startup._labq_watch import LAZY, allowed, apply, changes, is_installed, lazy_package_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

    from .startup._labq_watch import Library

STANDARD_LIBRARY = os.path.join(os.path.dirname(os.__file__), "")
GENERATED = ("_remote_module_non_scriptable",)  # which torch writes to a temporary folder and imports
CACHE = 0  # the opcode that pads an instruction


class Refusal(Exception):
    """Arguments: the library, and why it cannot be preloaded."""


class Sought:
    """An import finder that only notes names. One that was not found counts too: a project may have it."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        self.names.add(name.partition(".")[0])


def preload(wanted: list[Library], varying: list[str]) -> Gate:
    """Import the libraries, then put the interpreter back as it was, with them hidden behind a gate."""
    env, path, sought = dict(os.environ), list(sys.path), Sought()
    sys.meta_path.insert(0, sought)
    warnings: Any = __import__("warnings")
    filters = list(warnings.filters)
    libraries: list[Preloaded] = []
    exported = dict(env)
    for each in wanted:
        if libraries and each["name"] in sys.modules:  # an earlier one has brought it in
            continue
        apply(changes(dict(os.environ), exported), os.environ)
        apply(each["env"], os.environ)
        library = _load(each["name"], warnings)
        read = {name for reads in library.reads.values() for name in reads}
        for name in varying:
            if name in read or is_native(name) or any(name.startswith(f"{each.upper()}_") for each in library.scans):
                raise Refusal(library.name, f"it reads {name} on import, which differs between jobs")
        apply(library.exports, exported)
        libraries.append(library)
    sys.meta_path.remove(sought)
    for library in libraries:
        if lazy_package_of(library.name):  # it is imported late, when the script has had time to patch the rest
            library.borrowed = _borrowed(library)
    for library in reversed(libraries):
        library.hide()
    apply(changes(dict(os.environ), env), os.environ)
    sys.path[:], warnings.filters[:] = path, filters
    warnings._filters_mutated()
    names = sought.names.difference(sys.builtin_module_names)
    return Gate(libraries, names, {name.partition(".")[0] for name in allowed()})


def _load(name: str, warnings: Any) -> Preloaded:
    library = Preloaded(name)
    library.native = native_variables()
    env, path, modules, filters = dict(os.environ), list(sys.path), set(sys.modules), list(warnings.filters)
    files, states, written = _open_files(), _random_states(), os.fstat(2).st_size
    lazy = [(vars(each), set(vars(each))) for each in _lazy_modules()]
    show, environ = warnings._showwarnmsg_impl, type(os.environ)
    warnings._showwarnmsg_impl = lambda w: library.warnings.append((w.message, w.category, w.filename, w.lineno))
    os.environ.__class__ = _recording(environ, library, env)
    try:
        __import__(name)
    except (Exception, SystemExit) as error:
        raise Refusal(name, f"importing it by itself raised {type(error).__name__}") from None
    finally:
        os.environ.__class__, warnings._showwarnmsg_impl = environ, show
    sys.stdout.flush()
    sys.stderr.flush()
    library.output = os.pread(2, os.fstat(2).st_size - written, written)
    library.cached = [(names, {key: names[key] for key in names.keys() - before}) for names, before in lazy]
    library.exports = changes(env, dict(os.environ))
    library.path = [entry for entry in sys.path if entry not in path]
    kept = next((index for index, each in enumerate(warnings.filters) if each in filters), len(warnings.filters))
    library.filters = warnings.filters[:kept], [each for each in warnings.filters[kept:] if each not in filters]
    for each in [each for each in sys.modules if each not in modules]:
        place = _place(sys.modules.get(each.partition(".")[0]))
        if is_installed(place):
            library.modules[each] = sys.modules[each]
        elif (
            os.path.isabs(place) and not place.startswith(STANDARD_LIBRARY) and each not in ("__mp_main__", *GENERATED)
        ):
            raise Refusal(name, f"{each} is not an installed package, and may change")
    _check_forkable(name, files)
    if any(_random_states()[module] != state for module, state in states.items()):
        raise Refusal(name, "it seeds or draws random numbers on import")
    return library


def _lazy_modules() -> list[object]:
    """Those that import a name when it is first asked for. Their class is a lazy package's."""
    return [each for each in sys.modules.values() if str(type(each).__module__).partition(".")[0] in LAZY]


def _borrowed(library: Preloaded) -> dict[tuple[str, str], object]:
    """The classes and functions that its modules hold, under each module from which they may have imported them."""
    found: dict[tuple[str, str], object] = {}
    for module in library.modules.values():
        for name, value in getattr(module, "__dict__", {}).items():
            if issubclass(type(value), (type, type(_borrowed), type(len), _lru_cache_wrapper)):
                home = str(getattr(value, "__module__", ""))
                while home:
                    if getattr(sys.modules.get(home), "__dict__", {}).get(name) is value:
                        found[home, name] = value
                    home = home.rpartition(".")[0]
    return {place: value for place, value in found.items() if is_installed(_place(sys.modules[place[0]]))}


def _recording(environ: Any, library: Preloaded, before: dict[str, str]) -> Any:
    """A class for `os.environ` that notes who asks for what.

    A package that goes through all of it is taken to look for the names that begin with its own, as fsspec does.
    """
    scans = set()

    def caller() -> tuple[str, tuple[object, int]]:
        frame: Any = sys._getframe(2)
        while frame.f_globals.get("__name__") in ("os", "collections.abc", "_collections_abc"):
            frame = frame.f_back
        return str(frame.f_globals.get("__name__")).partition(".")[0], (frame.f_code, _instruction(frame))

    class Recording(environ):  # type: ignore[misc]
        __slots__ = ()

        def __iter__(self) -> Any:
            reader, place = caller()
            scans.add(place)
            library.scans[reader] = named_after(reader, before)
            return super().__iter__()

        def __getitem__(self, name: str) -> Any:
            reader, place = caller()
            if isinstance(name, str) and place not in scans:
                library.reads.setdefault(reader, {})[name] = before.get(name)
            return super().__getitem__(name)

    return Recording


def _instruction(frame: FrameType) -> int:
    """Where a frame is. Python 3.12 speeds up a loop while it runs, and from then on points into its cache entries."""
    code, offset = frame.f_code.co_code, frame.f_lasti
    while offset > 0 and code[offset] == CACHE:
        offset -= 2
    return offset


def _place(module: object) -> str:
    names = getattr(module, "__dict__", {})
    return str(names.get("__file__") or next(iter(names.get("__path__") or ()), ""))


def _open_files() -> set[str]:
    paths = (f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd"))
    return {os.readlink(path) for path in paths if os.path.lexists(path)}


def _random_states() -> dict[str, object]:
    readers = {
        "random": lambda module: module.getstate(),
        "numpy.random": lambda module: (module.get_state()[1].tobytes(), module.get_state()[2:]),
        "torch": lambda module: module.get_rng_state().tolist(),
    }
    return {name: read(sys.modules[name]) for name, read in readers.items() if name in sys.modules}  # type: ignore[no-untyped-call]


def _check_forkable(name: str, files: set[str]) -> None:
    """Fork once as a trial. That also makes OpenBLAS stop its threads."""
    opened = _open_files() - files
    cuda = sys.modules.get("torch.cuda")
    pid = os.fork()
    if not pid:
        try:
            os._exit(bool(cuda and cuda._is_in_bad_fork()))
        finally:
            os._exit(1)
    status = os.waitpid(pid, 0)[1]
    openmp.remove_file_of(pid)
    if status or any(path.startswith("/dev/nvidia") for path in opened):
        raise Refusal(name, "it touches CUDA on import")
    if opened:
        raise Refusal(name, f"it keeps {min(opened)} open")
    for _ in range(20):  # a thread that was joined is listed for a moment longer
        if len(os.listdir("/proc/self/task")) == 1:
            return
        __import__("time").sleep(0.01)
    raise Refusal(name, "it starts a thread on import")
