"""Notes what a job's Python processes touch in the project, for the rule in docs/explanation/source.md#the-same-code.

It only looks on. Each note is a letter, a text and a NUL. It is appended at once, so a job that is killed loses none,
and no descriptor stays open. workers/reads.py makes the file and reads it. Private.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping, Sequence
    from typing import Any

SUFFIX = ".reads"  # the notes lie beside LABQ_CONTEXT, and bear its name
BEGAN, UNSEEN, OPENED, NAMED, LISTED, SEARCHED, IMPORTED = "BUONLSI"
STARTUP = os.path.dirname(os.path.abspath(__file__))
INSTALLED = "/site-packages/"  # nothing below such a folder is frozen
CROWD = 32  # files of one folder, Python aside. With more, the folder is noted in their place

# These read no script or document but those that their arguments name.
HARMLESS = {
    *("date", "df", "echo", "file", "free", "getconf", "hostname", "id", "ldconfig", "lsb_release", "lscpu", "mkdir"),
    *("nproc", "nvidia-smi", "rocm-smi", "sleep", "true", "uname", "which", "whoami", "head", "tail", "cut", "wc"),
    *("c++", "cc", "g++", "gcc", "ld", "nvcc", "objdump", "ptxas"),
}
HARMLESS_GIT = {"branch", "config", "describe", "remote", "rev-list", "rev-parse", "status", "symbolic-ref", "version"}
# These list a folder only to find modules or installed packages in it.
SEARCHERS = ("importlib", "_frozen_importlib_external", "importlib_metadata", "pkg_resources", "labq_runner")


def unseen_program(argv: Sequence[str], env: Mapping[str, str], cwd: str) -> str | None:
    """The name of a program that this command starts, and that may read files unnoticed."""
    name, arguments = os.path.basename(argv[0]), list(argv[1:])
    if name in HARMLESS or arguments == ["--version"] or (name == "git" and _is_harmless_git(arguments)):
        return None
    if name in ("sh", "bash", "dash") and len(arguments) == 2 and arguments[0] == "-c":
        return _unseen_in_shell(arguments[1], env, cwd)
    folders = [""] if os.sep in argv[0] else env.get("PATH", os.defpath).split(os.pathsep)
    paths = (os.path.join(cwd, folder, argv[0]) for folder in folders)
    path = next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), None)
    if path is None:
        return None  # it will not start
    with open(path, "rb") as file:
        head = file.readline(256)
    is_labqs_wrapper = os.path.basename(os.path.dirname(path)).startswith(".python-")
    if head.startswith(b"#!") and not is_labqs_wrapper:
        words = os.fsdecode(head[2:]).split()
        program, *arguments = (words[1:] if words and os.path.basename(words[0]) == "env" else words) or [""]
    else:
        program = name
    is_python = os.path.basename(program).rstrip("0123456789.t") == "python"
    is_told = STARTUP in env.get("PYTHONPATH", "").split(os.pathsep) and "LABQ_CONTEXT" in env and "LABQ_FROZEN" in env
    return None if is_python and is_told and not _skips_startup(arguments) else name


def _is_harmless_git(arguments: list[str]) -> bool:
    while arguments[:1] == ["-C"]:
        arguments = arguments[2:]
    return bool(arguments) and arguments[0] in HARMLESS_GIT


def _unseen_in_shell(line: str, env: Mapping[str, str], cwd: str) -> str | None:
    """Only plain words between `|`, `&` and `;` are understood. A builtin or an assignment is not."""
    if set(line) & set("$`<*?[({~\\\n"):
        return "sh"
    for part in line.replace("2>&1", "").replace("&", ";").replace("|", ";").split(";"):
        if words := [word.strip("'\"") for word in part.split()]:
            name = os.path.basename(words[0])
            if name not in HARMLESS and name != "git" and not name.startswith("python"):
                return name
            if unseen := unseen_program(words, env, cwd):
                return unseen
    return None


def _skips_startup(arguments: Sequence[str]) -> bool:
    """Whether Python's own options keep it from running our sitecustomize."""
    words = iter(arguments)
    for word in words:
        if not word.startswith("-"):
            break
        for index, letter in enumerate("" if word.startswith("--") else word[1:], 2):
            if letter in "IESmc":
                return letter in "IES"
            if letter in "WX":
                if index == len(word):
                    next(words, None)
                break
    return False


def paths_in(words: Iterable[str]) -> set[str]:
    """Whatever in these arguments may be a path: each one, and its parts, as in `--files=a.txt,b.txt`."""
    gaps = str.maketrans(dict.fromkeys("=,:;|&<>@'\"[](){}", " "))
    return {part for word in words for part in (word, word.partition("=")[2], *word.translate(gaps).split()) if part}


class Places:
    """Turns a path into its place in the project, whether it leads into the job's copy, src/ or the original."""

    def __init__(self, frozen: str, sources: Iterable[str]) -> None:
        run, name = os.path.split(real := os.path.realpath(frozen))
        src = real if name == "src" else os.path.realpath(os.path.join(run, "src"))
        self._copies = [os.path.join(real, ""), os.path.join(src, "")]
        self._run = os.path.join(run, "")
        self._originals = [os.path.join(os.path.realpath(each), "") for each in sources if each]
        self._known: dict[str, str | None] = {real: None if INSTALLED in real else ""}

    def of_folder(self, path: str) -> str | None:
        """With a slash at its end, but empty for the top. None for a folder elsewhere, or of installed packages."""
        if not path.startswith(os.sep):
            path = os.path.join(os.getcwd(), path)
        if path not in self._known:
            if len(self._known) > 10_000:
                self._known.clear()
            self._known[path] = None if INSTALLED in path else self._find(os.path.join(os.path.realpath(path), ""))
        return self._known[path]

    def of_file(self, path: str) -> str | None:
        folder, name = os.path.split(path)
        return None if (place := self.of_folder(folder)) is None else place + name

    def of_named(self, path: str) -> str | None:
        if not os.path.exists(path):
            return None
        return self.of_folder(path) if os.path.isdir(path) else self.of_file(path)

    def _find(self, real: str) -> str | None:
        for root in self._copies if real.startswith(self._run) else self._originals:
            if real.startswith(root):
                place = real[len(root) :]
                return None if INSTALLED in f"/{place}" or "__pycache__/" in place else place
        return None


class Reads:
    def __init__(self, notes: str, places: Places) -> None:
        self._notes, self._places = notes, places
        self._noted: set[str] = set()
        self._crowds: dict[str, int] = {}
        self.handlers: dict[str, Callable[..., None]] = {
            "open": self._open,
            "exec": lambda code: self._file(getattr(code, "co_filename", "<")),  # also from cached bytecode
            "os.listdir": self._list,
            "os.scandir": self._list,
            "os.system": lambda line: self._start(None, ["sh", "-c", line], None, None),
            "subprocess.Popen": self._start,
            **dict.fromkeys(("os.exec", "os.posix_spawn"), lambda path, argv, env: self._start(path, argv, None, env)),
            **dict.fromkeys(("os.link", "os.rename", "os.symlink"), lambda path, *_: self._file(os.fsdecode(path))),
        }

    def note(self, kind: str, *texts: str | None) -> None:
        if fresh := {kind + text for text in texts if text is not None} - self._noted:
            self._noted |= fresh
            self.write(encode(fresh))

    def write(self, data: bytes) -> None:
        try:
            descriptor = os.open(self._notes, os.O_WRONLY | os.O_APPEND)
            try:
                if os.write(descriptor, data) == len(data):
                    return
            finally:
                os.close(descriptor)
        except OSError:
            pass
        try:
            os.unlink(self._notes)  # notes with a gap would pass for proof
        except OSError:
            return

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """Also a module that is not found, or is found elsewhere: a new file of its name would be imported."""
        try:
            if not isinstance(path, list) or any(self._places.of_folder(each) is not None for each in path):
                self.note(IMPORTED, name.rpartition(".")[2])
        except Exception:
            self.note(IMPORTED, name.rpartition(".")[2])

    def _open(self, path: Any, mode: object, flags: int) -> None:
        if not isinstance(path, int) and not flags & (os.O_WRONLY | os.O_TRUNC):
            self._file(os.fsdecode(path))

    def _file(self, path: str) -> None:
        if path.startswith("<") or INSTALLED in path:
            return
        head, slash, name = path.rpartition(os.sep)
        if (folder := self._places.of_folder(head or slash)) is None or OPENED + folder + name in self._noted:
            return
        if not name.endswith(".py"):
            self._crowds[folder] = self._crowds.get(folder, 0) + 1
            if self._crowds[folder] > CROWD:
                return self.note(NAMED, folder)
        self.note(OPENED, folder + name)

    def _list(self, path: Any) -> None:
        path = os.readlink(f"/proc/self/fd/{path}") if isinstance(path, int) else os.fsdecode(path or ".")
        if (folder := self._places.of_folder(path)) is not None:
            caller = str(sys._getframe(2).f_globals.get("__name__"))
            self.note(SEARCHED if caller.partition(".")[0] in SEARCHERS else LISTED, folder)

    def _start(self, program: Any, argv: Any, cwd: Any, env: Any) -> None:
        words = [os.fsdecode(word) for word in ([argv] if isinstance(argv, (str, bytes)) else argv)]
        words[:1] = [os.fsdecode(program or words[0])]
        variables = {os.fsdecode(name): os.fsdecode(it) for name, it in (os.environ if env is None else env).items()}
        folder = os.fsdecode(cwd or ".")
        self.note(UNSEEN, unseen_program(words, variables, folder))
        if os.path.basename(words[0]) != "git" or not _is_harmless_git(words[1:]):  # which is often given `-C .`
            self.note(NAMED, *(self._places.of_named(os.path.join(folder, path)) for path in paths_in(words)))


def encode(notes: Iterable[str]) -> bytes:
    return os.fsencode("\0".join([*notes, ""]))


def decode(data: bytes) -> list[str]:
    return os.fsdecode(data).split("\0")[:-1]


def _places() -> Places:
    return Places(os.environ["LABQ_FROZEN"], os.environ.get("LABQ_SOURCE", "").split("\n"))


def so_far(imported: Iterable[str] = ()) -> bytes:
    """Notes of what this process has done without a hook. A parent takes them once, with the names that it sought."""
    if "LABQ_FROZEN" not in os.environ:
        return b""
    places, modules = _places(), [each for each in list(sys.modules.values()) if type(each) is type(sys)]
    folders = [each for each in (*sys.path, *sys.path_importer_cache) if isinstance(each, str)]
    files = [file for each in modules if isinstance(file := vars(each).get("__file__"), str)]
    found: dict[str, Iterable[str | None]] = {
        IMPORTED: [name.partition(".")[0] for name in (*sys.modules, *imported)],
        SEARCHED: map(places.of_folder, folders),
        OPENED: map(places.of_file, files),
    }
    return encode({kind + text for kind, texts in found.items() for text in texts if text is not None})


def install(of_parent: bytes | None = None) -> None:
    """Begin to take notes, if the worker has asked for them."""
    notes = os.environ.get("LABQ_CONTEXT", "") + SUFFIX
    if not ("LABQ_FROZEN" in os.environ and os.path.isabs(notes) and os.path.exists(notes)):
        return
    reads = Reads(notes, places := _places())
    handlers = reads.handlers

    # Python calls this for every `id()` too. A plain function is the cheapest: a bound method costs several times more.
    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if event in handlers:
            try:
                handlers[event](*arguments)
            except Exception:  # which would become the job's own
                reads.note(UNSEEN, event)

    first = places.of_folder(sys.path[0]) if sys.path else None  # a forked job's own, which its parent never searched
    reads.write((of_parent or so_far()) + encode([BEGAN] if first is None else [BEGAN, SEARCHED + first]))
    sys.meta_path.insert(0, reads)
    sys.addaudithook(hear)
