"""Making a forked process into what `python script.py` or `python -m module` would have been."""

from __future__ import annotations

import _io
import atexit
import gc
import os
import sys
import time
from _frozen_importlib import BuiltinImporter
from _frozen_importlib_external import SourceFileLoader
from _operator import is_

from . import libc
from .gate import Gate, Preloaded, find_clash
from .startup import _labq_reads
from .startup._labq_watch import Watch, apply, is_installed

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from types import CodeType, TracebackType
    from typing import Any, TypedDict

    class Program(TypedDict):
        script: str | None
        module: str | None
        arguments: list[str]
        argv: list[str]  # the whole command
        env: dict[str, str | None]  # where the job's differs from the parent's
        folders: list[str]  # that it is known to import from
        note: str  # where to write what it imported
        restart: str  # where to write why it must start again, cold

else:
    import _signal as signal

HERE = os.path.dirname(__file__)
RENEWED = ("torch", "numpy.random")
FILES = (_io.TextIOWrapper, _io.BufferedWriter, _io.BufferedRandom)  # in the order in which they feed each other


class Forker:
    """Made in the parent. `accept` is called in a job's runner, and `run` in the job."""

    def __init__(self, refused: list[str], veto: str | None) -> None:
        self.refused = refused
        self.veto = veto  # why no job can be forked
        self.gate: Gate | None = None
        self.reads = b""  # the notes that each of its jobs begins with
        self._at_start = set(sys.modules)
        self._spared: dict[str, Any] = {}
        self._standard: dict[str, list[object]] = {}  # the globals of spared modules of the standard library
        self._foreign: set[str] = set()  # packages that the parent has
        atexit.register(self._choose_exit)  # before any library's hook, so that these run last
        atexit.register(_flush_files)

    def guard(self, gate: Gate) -> None:
        """Take over the preloaded libraries."""
        self.gate = gate
        loaded = dict(sys.modules)
        for library in gate.closed:
            loaded.update(library.modules)
        self._foreign = {name.partition(".")[0] for name in loaded} - {"__main__"}
        for name in loaded.keys() - self._at_start - {"__mp_main__"}:
            self._spared[name] = module = loaded[name]
            if type(module) is type(sys) and not is_installed(str(vars(module).get("__file__"))):
                self._standard[name] = [*vars(module).values()]
        libc.keep_for_ever(self._spared)
        # At exit torch takes its own operators out of its tables, one by one. That was half of a job's whole cost.
        for finalizer, info in loaded["weakref"].finalize._registry.items() if "weakref" in loaded else ():
            if getattr(info.func, "__module__", None) == "torch.library":
                finalizer.atexit = False

    def _choose_exit(self) -> None:
        """Taking the libraries apart copies most of the parent's pages, so do only as much of it as can matter."""
        if not self.gate:
            return
        kinds = [kind for kind in set(map(type, gc.get_objects())) if hasattr(kind, "__del__")]
        makers = {str(kind.__module__).partition(".")[0] for kind in kinds} - {"_io"}  # files are flushed
        # Another thread could import them anew, and so could the last flush of a stream of the job's own.
        has_own_stream = sys.stdout is not sys.__stdout__ or sys.stderr is not sys.__stderr__
        if not makers and not has_own_stream and len(os.listdir("/proc/self/task")) == 1:
            for name, before in self._standard.items():
                now = vars(self._spared[name]).values()
                if len(now) != len(before) or not all(map(is_, now, before)):  # it may hold an object of the job's
                    del self._spared[name]
            for name in self._spared:
                sys.modules.pop(name, None)
            # A spared module may hold a function of the job's, and so its globals. Python clears those of each module
            # that outlives the others, so tie each module's life to that of its globals.
            for name in {*sys.modules.keys() - self._at_start, "__main__"}:
                if type(module := sys.modules.get(name)) is type(sys):
                    vars(module)["__labq_module__"] = module
            return
        self._spared.clear()
        if makers - self._foreign:  # the job has finalisers of its own, and a library may hold their objects
            gc.unfreeze()

    def accept(self, program: Program) -> tuple[bool, str]:
        """Whether this job can be forked, with why not or with what."""
        if self.veto:
            return False, self.veto
        if sys.getfilesystemencoding() == "ascii":
            program = _as_started(program)
        self._program, script = program, program["script"]
        self._folder = os.path.dirname(os.path.realpath(script)) if script else os.getcwd()
        if script:
            self._file = os.path.join(os.getcwd(), script) if sys.version_info >= (3, 9) else script
            try:
                with open(script, "rb") as file:
                    self._source = file.read()
            except OSError:
                return False, f"{script} cannot be read"
        folders = {self._folder, *map(os.path.abspath, program["folders"])} - {HERE}  # call.py leaves its own
        clash = self.gate and find_clash(folders, self.gate.names)
        if clash:
            return False, clash
        names = [library.name for library in self.gate.closed] if self.gate else []
        return True, "; ".join([f"preloaded {', '.join(names) or 'no library'}", *self.refused])

    def run(self) -> None:
        program = self._program
        apply(program["env"], os.environ)
        if slot := program["env"].get("LABQ_FROZEN"):
            for steering in ("_labq_imports", "_labq_rmtree"):
                sys.modules[steering].move_to(slot)
        main = self._new_main()
        if not getattr(sys.flags, "safe_path", False):
            sys.path.insert(0, self._folder)
        for entry in [entry for entry, finder in sys.path_importer_cache.items() if finder is None]:
            del sys.path_importer_cache[entry]  # the folder may exist by now
        watch = Watch(program["note"])
        watch.known_path.update(map(os.path.abspath, program["folders"]))
        if self.gate:
            self._install(self.gate, watch)
        _labq_reads.install(self.reads)
        left_s = float(os.environ.get("LABQ_STACKS_AT", 0)) - time.time()
        if left_s > 0:  # as in startup/sitecustomize.py
            __import__("faulthandler").dump_traceback_later(left_s, file=2)
        try:
            if program["module"]:
                __import__("runpy")._run_module_as_main(program["module"])
            else:
                exec(self._compile(), main)
        except SystemExit:
            raise
        except BaseException:
            _hide_our_frames()
            raise

    def _new_main(self) -> dict[str, Any]:
        program, main = self._program, type(sys)("__main__")
        vars(main).update(__loader__=BuiltinImporter, __annotations__={}, __builtins__=sys.modules["builtins"])
        if sys.version_info >= (3, 14):
            del vars(main)["__annotations__"]
        if program["script"]:
            vars(main).update(__file__=self._file, __cached__=None, __loader__=SourceFileLoader("__main__", self._file))
        for name in {"__main__", "__mp_main__"}.intersection(sys.modules):
            sys.modules[name] = main
        sys.argv[:] = [program["script"] or "-m", *program["arguments"]]
        if hasattr(sys, "orig_argv"):
            sys.orig_argv = program["argv"]
        return vars(main)

    def _compile(self) -> CodeType:
        try:
            return compile(self._source, self._file, "exec", dont_inherit=True)
        except (SyntaxError, ValueError):  # Python words some of these otherwise for a file. Nothing has run yet
            os.execv(self._program["argv"][0], self._program["argv"])

    def _install(self, gate: Gate, watch: Watch) -> None:
        top, path = os.getpid(), self._program["restart"]

        def restart(why: str) -> None:
            """From any thread or forked child of the job. The worker finds the file."""
            with open(path, "w", encoding="utf-8", errors="replace") as file:
                file.write(why)
            os.killpg(top, signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)

        def disregard(library: Preloaded) -> None:
            apply(library.exports, watch.env)
            watch.known_path.update(library.path)

        _renew({name: module for library in gate.closed for name, module in library.modules.items() if name in RENEWED})
        gate.checked_path.update(watch.known_path)
        gate.on_mismatch = restart
        gate.on_open = disregard
        sys.meta_path.insert(0, gate)
        atexit.register(setattr, gate, "on_mismatch", lambda why: None)  # the libraries' own hooks may import
        libc.skip_earlier_destructors()


def _as_started(given: Any) -> Any:
    """With each text as this Python would read it from a command line. The worker spells them in UTF-8."""
    if isinstance(given, dict):
        return {_as_started(name): _as_started(item) for name, item in given.items()}
    if isinstance(given, list):
        return [_as_started(item) for item in given]
    return given and os.fsdecode(given.encode("utf-8", "surrogateescape"))


def _renew(hidden: dict[str, Any]) -> None:
    """Give the job its own of what modules draw or measure on import."""
    modules: dict[str, Any] = {**sys.modules, **hidden}
    if "torch" in modules:
        modules["torch"].default_generator.seed()
    if "numpy.random" in modules:
        modules["numpy.random"].seed()
    if "multiprocessing.process" in modules:
        modules["multiprocessing.process"].current_process().authkey = os.urandom(32)
        modules["multiprocessing.process"].ORIGINAL_DIR = os.getcwd()
    if "logging" in modules:
        modules["logging"]._startTime = time.time_ns() if sys.version_info >= (3, 13) else time.time()
    if "tempfile" in modules:
        modules["tempfile"].tempdir = None
    if "threading" in modules:
        modules["threading"].main_thread()._set_native_id()


def _flush_files() -> None:
    """A file that hangs on a frozen object is never collected, and so never closed."""
    files = [each for each in gc.get_objects() if issubclass(type(each), FILES)]
    for kind in FILES:
        for file in files:
            try:
                if isinstance(file, kind):
                    file.flush()
            except (OSError, ValueError, RuntimeError):
                continue


def _hide_our_frames() -> None:
    """Trim the traceback on its way out, and leave the printing and the exit code to the interpreter."""
    show = sys.excepthook

    def trimmed(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        while frames and frames.tb_frame.f_code.co_filename in (__file__, os.path.join(HERE, "main.py")):
            frames = frames.tb_next
        sys.excepthook, sys.last_traceback = show, frames
        show(kind, error.with_traceback(frames), frames)

    sys.excepthook = trimmed
