"""Checking that a job's interpreter will find a module or a function, without importing any of the user's code."""

from __future__ import annotations

import ast
import os
import pkgutil
import re
from pathlib import Path

from producers.config.document import Key, clip, nearest
from producers.planning.imports import parse_quietly
from producers.planning.project import Project
from producers.probing import output_of

# find_spec imports nothing for a top-level name. The job's interpreter is asked, since its packages are not ours.
_PROBE = """\
import sys
source = sys.path.pop(0) if sys.path[0] == "" else ""
import importlib.util
sys.path.insert(0, source)
spec = importlib.util.find_spec(sys.argv[1])
print("missing" if spec is None else "\\n".join(["found", spec.origin or "", *(spec.submodule_search_locations or ())]))
"""
_PROBE_TIMEOUT_S = 10
_MAKES_NAMES = re.compile(r"import\s*\*|\b(__getattr__|__path__|globals|setattr|exec|modules)\b")


def check_module(project: Project, key: Key, dotted: str, *, is_function: bool) -> None:
    """Refuse a name that is certainly missing. What cannot be told from the files is left to the job."""
    top, *rest = dotted.split(".")
    extras = [Path(place).parts[0].partition(".")[0] for place in project.extra.values()]
    answer = [] if top in ("labq", *extras) else ask_python(project, project.python, _PROBE, top)
    if answer[:1] == ["missing"]:
        if top in _modules_in([project.config_dir]) or os.path.isdir(project.config_dir / top):
            advice = f"It is beside the config, but jobs start in {project.source}. Add `source: .` to the config."
        elif top in _modules_in([project.source / "src"]):
            advice = "It is under src/: install the project with `pip install -e .`, or set `source` to that folder."
        else:
            advice = _advice(top, _modules_in([project.source])) or "Install it, or set `source` or `python`."
        where = f"in {project.source} or in the packages of {project.python}"
        raise project.document.error(key, f"there is no module `{clip(top)}` {where}. {advice}")
    if answer[:1] != ["found"] or top == "__main__":
        return
    file, folders = project.source / answer[1], [project.source / folder for folder in answer[2:]]
    module = top
    for name in rest:
        inner = [folder / name for folder in folders if os.path.isdir(folder / name)]
        if not inner and name not in _modules_in(folders):
            _check_attribute(project, key, module, file, folders, name, is_function)
            return
        files = [*(folder / "__init__.py" for folder in inner), *(folder / f"{name}.py" for folder in folders)]
        file, module = next(filter(os.path.isfile, files), project.source), f"{module}.{name}"
        folders = inner if file.name != f"{name}.py" else []


def ask_python(project: Project, python: str, code: str, *arguments: str) -> list[str]:
    """The lines that the code prints in the project, or none if it fails."""
    answer = output_of([python, "-B", "-c", code, *arguments], project.source, project.environ(), _PROBE_TIMEOUT_S)
    return [] if answer is None else answer.removesuffix("\n").split("\n")


def _check_attribute(
    project: Project, key: Key, module: str, file: Path, folders: list[Path], name: str, is_function: bool
) -> None:
    """Only the project's own modules are judged: libraries make names in too many ways."""
    is_namespace = bool(folders) and not os.path.isfile(file)
    if not (file.is_relative_to(project.source) and (is_namespace or file.suffix == ".py")):
        return
    try:
        raw = b"" if is_namespace else file.read_bytes()
        defined = [node.name for node in parse_quietly(raw).body if isinstance(node, (ast.FunctionDef, ast.ClassDef))]
    except (OSError, SyntaxError, ValueError, RecursionError):
        return
    code = raw.decode(errors="replace")
    if not _MAKES_NAMES.search(code) and not re.search(rf"\b{re.escape(name)}\b", code):
        advice = _advice(name, [*_modules_in(folders), *(defined if is_function else [])]) or "Check the name."
        raise project.document.error(key, f"`{module}` has no `{clip(name)}`. {advice}")


def _modules_in(folders: list[Path]) -> list[str]:
    return [module.name for module in pkgutil.iter_modules([str(folder) for folder in folders])]


def _advice(name: str, names: list[str]) -> str | None:
    near = nearest(name, names)
    return near and f"Did you mean `{near}`?"
