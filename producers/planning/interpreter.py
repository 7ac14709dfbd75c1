"""Which Python runs a project's jobs, when its config does not say."""

from __future__ import annotations

import filecmp
import json
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from producers.planning.imports import Imports, Need
from producers.planning.modules import ask_python
from producers.planning.project import Project

# find_spec imports nothing for a top-level name. Start-up hooks may print, so the answer has the last line.
_PROBE = """\
import sys
sys.path[:] = [entry for entry in sys.path if entry]
import importlib.util, json
specs = {name: importlib.util.find_spec(name) for name in sys.argv[1:]}
found = {name: spec.origin or "" for name, spec in specs.items() if spec}
print("\\n" + json.dumps([sys.version_info[:2], found]))
"""
_OLDEST = [3, 8]
_DIFFERENCES_SHOWN = 3


@dataclass(frozen=True)
class _Environment:
    version: list[int]
    origins: dict[str, str]  # the file of each module that it has; empty for a namespace package

    def lacks(self, imports: Imports, least: Need) -> set[str]:
        return {name for name, need in imports.needs.items() if need >= least and name not in self.origins}

    def serves_better(self, other: _Environment, imports: Imports) -> bool:
        for need in (Need.CERTAIN, Need.LIKELY):
            if (own := self.lacks(imports, need)) != (others := other.lacks(imports, need)):
                return own < others
        return False


def project_python(source: Path) -> Path | None:
    """That of the project's own environment, which is activated or lies in it. None if it has none but labq's."""
    conda = os.environ.get("CONDA_PREFIX", "")
    # conda activates its base in every shell, and leaves an environment activated under a venv.
    is_base = os.environ.get("CONDA_DEFAULT_ENV") == "base" or os.path.isdir(f"{conda}/condabin")
    activated = os.environ.get("VIRTUAL_ENV") or ("" if is_base else conda)
    return next(_pythons([activated, source / ".venv", source / "venv"]), None)


def _pythons(prefixes: Iterable[str | Path]) -> Iterator[Path]:
    for prefix in filter(None, prefixes):
        python = Path(os.path.abspath(prefix), "bin", "python")
        if os.access(python, os.X_OK) and not os.path.samefile(prefix, sys.prefix):
            yield python


def choose_python(project: Project, commands: Iterable[Sequence[str]], modules: Sequence[str] = ()) -> None:
    """Take the project's environment if only it has what the commands and modules import. Say so if both would do."""
    if project.config.python or not project.check_files:
        return
    source, own = project.source, project_python(project.source)
    others = _pythons([source / ".venv", source / "venv", os.environ.get("CONDA_PREFIX", "")])
    if not (candidates := list(dict.fromkeys(filter(None, [own, *others])))):
        return
    imports, commands = Imports(source, project.environ().get("PYTHONPATH", "")), list(commands)
    for argv in commands:
        imports.add_command(argv)
    for module in modules:
        imports.add_module(module)
    # labq fills in a leading `python`. Any other command finds one on PATH.
    is_filled = bool(modules) or any(argv[0] in ("python", "python3") for argv in commands)
    path = project.environ().get("PATH")
    default = project.python if is_filled else shutil.which(min(imports.pythons, default="python"), path=path)
    usual = _examine(project, default, imports) if default and imports.has_python else None
    absent = [
        name for name in {argv[0] for argv in commands} - {"python", "python3"} if not shutil.which(name, path=path)
    ]
    rival = None  # the project's, if it would do as well
    for python in candidates:
        only_there = any(shutil.which(name, path=python.parent) for name in absent)
        is_wanted = imports.has_python and (python == own or not usual or usual.lacks(imports, Need.LIKELY))
        if not (only_there or is_wanted) or not (found := _examine(project, str(python), imports)):
            continue
        is_activated = default is not None and Path(default).parent == python.parent
        is_better = found.serves_better(usual, imports) if usual else not found.lacks(imports, Need.CERTAIN)
        if found.version >= _OLDEST and (only_there or is_activated or is_better):
            project.use_python(str(python))
            return
        if python == own and usual and not found.lacks(imports, Need.CERTAIN) - usual.lacks(imports, Need.CERTAIN):
            rival = found
    if usual and rival and (differences := list(_differences(usual, rival))):
        shown = "; ".join(differences[:_DIFFERENCES_SHOWN]) + ("; ..." if differences[_DIFFERENCES_SHOWN:] else "")
        spelt = f"./{own.relative_to(source)}" if own and own.is_relative_to(source) else own
        setting = f"set `python: {spelt}`" if project.document.path else f"add `--set python={spelt}`"
        project.notes.append(
            f"Jobs run with {default}, and the project's environment differs from it: {shown}. "
            f"To use the project's, {setting}. Naming either one ends this note."
        )


def _examine(project: Project, python: str, imports: Imports) -> _Environment | None:
    with suppress(ValueError, IndexError):
        return _Environment(*json.loads(ask_python(project, python, _PROBE, *imports.needs)[-1]))
    return None


def _differences(usual: _Environment, own: _Environment) -> Iterator[str]:
    if usual.version != own.version:
        yield "it has Python {}.{}, not {}.{}".format(*own.version, *usual.version)
    for name in sorted({*usual.origins, *own.origins}):
        here, there = usual.origins.get(name), own.origins.get(name)
        if here is None or there is None:
            yield f"it {'has' if here is None else 'lacks'} {name}"
        elif here and there and here != there:
            if (versions := (_version(name, there), _version(name, here)))[0] != versions[1] and all(versions):
                yield "it has {} {}, not {}".format(name, *versions)
            elif _are_different_scripts(here, there):
                yield f"it has another {name}"


def _are_different_scripts(one: str, other: str) -> bool:
    are_scripts = one.endswith(".py") and os.path.isfile(one) and os.path.isfile(other)
    return are_scripts and not filecmp.cmp(one, other, shallow=False)


def _version(name: str, origin: str) -> str | None:
    """Of the distribution that installed this file. importlib.metadata would read every one's list of files."""
    site = Path(origin).parents[1 if origin.endswith("/__init__.py") else 0]
    entry = b"\n" + os.fsencode(Path(origin).relative_to(site))
    for folder in sorted(site.glob("*.dist-info"), key=lambda folder: name.lower() not in folder.name.lower()):
        distribution, _, version = folder.stem.partition("-")
        with suppress(OSError):
            if distribution.lower() == name.lower() or entry in b"\n" + (folder / "RECORD").read_bytes():
                return version
    return None
