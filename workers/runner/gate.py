"""Keeps preloaded libraries out of a job's sight until it imports them, and checks then that they would be the same.

A library is the same if the variables that it read are unchanged, and no folder of the job's holds a module that would
have taken the place of one that it imported. A lazy package's module must also find the names that it imports
unpatched. If not, the job is started again, cold.
"""

from __future__ import annotations

import os
import sys
from _frozen_importlib import ModuleSpec

from .startup._labq_watch import apply, changes, is_installed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container, Iterable, Mapping
    from types import ModuleType
    from typing import Any

# What native code reads, unseen by us.
NATIVE = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "GOTO", "BLIS_", "DNNL_", "ONEDNN_", "NPY_"),
    *("TORCH", "PYTORCH", "ATEN_", "C10_", "GLOG_", "CUDA_", "CUBLAS", "CUDNN", "NCCL_"),
)
# Among those, the ones that are read only when a card or a group is first used.
READ_LATER = (
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "TORCHELASTIC_"),
    *("NCCL_SOCKET_IFNAME", "TORCH_NCCL_ASYNC_ERROR_HANDLING"),
)


def is_native(name: str) -> bool:
    return name.startswith(NATIVE) and not name.startswith(READ_LATER)


def native_variables() -> dict[str, str]:
    return {name: os.environ[name] for name in os.environ if is_native(name)}


def named_after(package: str, env: Mapping[str, str]) -> dict[str, str]:
    return {name: env[name] for name in env if name.startswith(f"{package.upper()}_")}


def find_clash(folders: Iterable[str], names: Container[str]) -> str | None:
    """Say which module in these folders has one of these names, if any has."""
    for folder in folders:
        try:
            entries = os.listdir(folder or ".")
        except OSError:
            continue
        for entry in entries:
            name, dot, _ = entry.partition(".")
            if name in names and (
                entry.endswith((".py", ".pyc", ".so")) if dot else os.path.exists(f"{folder or '.'}/{name}/__init__.py")
            ):
                return f"the project's {entry} has the name of a module that its libraries import"
    return None


class Preloaded:
    """One library, with all that its import brought in and did."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.modules: dict[str, ModuleType] = {}  # those still hidden
        self.links: dict[str, ModuleType] = {}  # by module, the earlier library's package that it is an attribute of
        self.cached: list[tuple[dict[str, Any], dict[str, Any]]] = []  # a lazy package's names, and those it added
        self.borrowed: dict[tuple[str, str], object] = {}  # by module and name, what it imported from others
        self.reads: dict[str, dict[str, str | None]] = {}  # by the package that read them
        self.scans: dict[str, dict[str, str]] = {}  # by a package that read all, those named after it
        self.native: dict[str, str] = {}
        self.exports: dict[str, str | None] = {}
        self.path: list[str] = []
        self.filters: tuple[list[Any], list[Any]] = ([], [])  # put before the others, and after them
        self.warnings: list[tuple[Any, ...]] = []
        self.output = b""

    def changed_variable(self, package: str | None) -> str | None:
        """One that would make a difference to `package`, or to the whole library."""
        for reader, reads in self.reads.items():
            for name, value in reads.items() if package in (None, reader) else ():
                if os.environ.get(name) != value:
                    return name
        for reader, found in self.scans.items():
            if package in (None, reader) and (changed := changes(found, named_after(reader, os.environ))):
                return min(changed)
        if package is None:
            return min((name for name, _ in native_variables().items() ^ self.native.items()), default=None)
        return None

    def patched_name(self) -> str | None:
        """One that the job has bound to something else, which a true import would now pick up."""
        for (module, name), value in self.borrowed.items():
            if getattr(sys.modules.get(module), "__dict__", {}).get(name, value) is not value:
                return f"{module}.{name}"
        return None

    def hide(self) -> None:
        for name, module in self.modules.items():
            del sys.modules[name]
            above, _, attribute = name.rpartition(".")
            package = None if above in self.modules else sys.modules.get(above)
            if package and vars(package).get(attribute) is module:
                self.links[name] = package
                del vars(package)[attribute]
        for names, added in self.cached:  # or a job would get them with no import, and so past the gate
            for name in added:
                names.pop(name, None)

    def show(self, package: str | None) -> None:
        names = [name for name in self.modules if name.partition(".")[0] == package] if package else [*self.modules]
        sys.modules.update({name: self.modules[name] for name in names})
        for name in names:
            module = self.modules.pop(name, None)
            if name in self.links:
                vars(self.links[name])[name.rpartition(".")[2]] = module

    def replay(self) -> None:
        for names, added in self.cached:
            names.update({name: added[name] for name in added if name not in names})
        apply(self.exports, os.environ)
        sys.path += [entry for entry in self.path if entry not in sys.path]
        warnings: Any = sys.modules["warnings"]
        for warning in self.warnings:
            warnings.warn_explicit(*warning)
        first, last = self.filters
        others = [each for each in warnings.filters if each not in first]
        warnings.filters[:] = first + others + [each for each in last if each not in others]
        warnings._filters_mutated()
        if self.output:
            os.write(2, self.output)


class Gate:
    """An import finder, ahead of all others."""

    def __init__(self, libraries: list[Preloaded], names: set[str], packages: set[str]) -> None:
        self.closed = libraries
        self.names = names  # of the top-level modules that were looked for while preloading
        self.packages = packages  # that count as libraries. What else they brought in may be imported by itself
        self.checked_path = set(sys.path)
        self.on_mismatch: Callable[[str], None] = lambda why: None
        self.on_open: Callable[[Preloaded], None] = lambda library: None

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        for library in self.closed:
            if name in library.modules:
                module = library.modules[name]
                real = vars(module).get("__spec__")
                spec = ModuleSpec(name, None)
                vars(spec).update(vars(real) if real else {})
                spec.loader = _Loader(self, library, module, real)  # type: ignore[assignment]
                return spec
        return None

    def open(self, wanted: Preloaded, name: str) -> None:
        added = [entry for entry in sys.path if isinstance(entry, str) and entry not in self.checked_path]
        self.checked_path.update(added)
        clash = find_clash((entry for entry in added if not is_installed(entry)), self.names)
        if clash:
            self.on_mismatch(clash)
        package = name.partition(".")[0]
        if package not in self.packages:
            self._check(wanted, package)
            wanted.show(package)
            return
        while wanted in self.closed:  # a library may rest on any before it
            library = self.closed[0]
            self._check(library, None)
            library.show(None)
            self.closed = [each for each in self.closed if each is not library]
            self.checked_path.update(library.path)
            self.on_open(library)
            library.replay()

    def _check(self, library: Preloaded, package: str | None) -> None:
        name = library.changed_variable(package)
        if name:
            self.on_mismatch(f"{name}, which {package or library.name} reads on import, differs between jobs")
        if package is None and (name := library.patched_name()):
            self.on_mismatch(f"the job has replaced {name}, which {library.name} imports")


class _Loader:
    """Opens the gate only for a true import, since `importlib.util.find_spec` also asks the finders."""

    def __init__(self, gate: Gate, library: Preloaded, module: ModuleType, spec: ModuleSpec | None) -> None:
        self._gate, self._library, self._module, self._spec = gate, library, module, spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        self._gate.open(self._library, spec.name)
        return self._module

    def exec_module(self, module: ModuleType) -> None:
        module.__spec__ = self._spec

    def __getattr__(self, name: str) -> object:
        return getattr(self._spec and self._spec.loader, name)
