"""What commands and functions import, read from the project's files. Nothing is run."""

from __future__ import annotations

import ast
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from enum import IntEnum
from pathlib import Path

_MAX_FILES = 300
_MAX_BYTES = 1 << 20
_PYTHON = re.compile(r"python[0-9.]*")
_WORD = re.compile(r"""[^\s;|&()'"`=]+""")
_COMMENT = re.compile(r"(?<!\S)#.*")
_PICKS_ENVIRONMENT = re.compile(
    r"\b(uv|poetry|pipenv|pdm|hatch|pixi|conda|(micro)?mamba|docker|apptainer|singularity) (run|exec)\b"
    r"|[ /]activate(\s|;|$)|(?<!/usr)/bin/python"
)
_CATCHES_IMPORT = re.compile(r"\b(ImportError|ModuleNotFoundError|(Base)?Exception)\b")


class Need(IntEnum):
    OPTIONAL = 0  # the code goes on without it
    LIKELY = 1  # in a function or a branch
    CERTAIN = 2


class Imports:
    """Gathers `needs`, the top-level modules that an environment has to give, through the project's own modules."""

    def __init__(self, source: Path, python_path: str) -> None:
        self.needs: dict[str, Need] = {}
        self.has_code = False
        self.pythons: set[str] = set()  # the names by which an interpreter is called, such as `python3`
        self._source = source
        self._roots = [source, source / "src", *(source / each for each in python_path.split(os.pathsep) if each)]
        self._seen: dict[Path, Need] = {}
        self._tried: set[tuple[Path, str]] = set()  # words that may name a file, and the folder to look in
        self._pending: list[tuple[Path, Path, Need]] = []

    @property
    def has_python(self) -> bool:
        return self.has_code or bool(self.pythons)

    def add_command(self, argv: Sequence[str]) -> None:
        self._add_text(" ".join(argv), self._source, argv)

    def add_module(self, dotted: str) -> None:
        """For `python -m` or a function, which start in the project's folder."""
        self.has_code = True
        self._import(f"{dotted}.__main__", self._source, Need.CERTAIN)
        self._follow()

    def _add_text(self, text: str, folder: Path, arguments: Sequence[str] = ()) -> None:
        if not re.match(r"python3? ", text) and _PICKS_ENVIRONMENT.search(text):
            return
        words = _WORD.findall(text)
        for before, word in zip(["", *words], words, strict=False):
            if before == "-m" and re.fullmatch(r"[A-Za-z_][\w.]*", word) and any(map(_PYTHON.fullmatch, words)):
                self.add_module(word)
        self.pythons.update(filter(_PYTHON.fullmatch, words))
        for before, code in zip(["", *arguments], arguments, strict=False):
            if before == "-c" and _PYTHON.fullmatch(arguments[0]):
                self._read_code(code, self._source / "-c", self._source, Need.CERTAIN)
        for word in dict.fromkeys([*words, *arguments]):
            if (folder, word) in self._tried:
                continue
            self._tried.add((folder, word))
            name = re.sub(r"^(\$\{?\w+\}?)?/", "", word) if word.startswith(("$", "/")) else word  # "$HERE/train.py"
            if path := next(filter(os.path.isfile, (self._source / word, folder / name, self._source / name)), None):
                self._add_file(path)
        self._follow()

    def _add_file(self, path: Path) -> None:
        if path in self._seen or path.suffix not in ("", ".py", ".sh", ".bash", ".zsh"):
            return
        first = _read(path, 200).partition(b"\n")[0]
        if path.suffix == ".py" or re.match(rb"#!.*python", first):
            self.has_code = True
            self._pending.append((path, path.parent, Need.CERTAIN))
        elif path.suffix or re.match(rb"#!.*sh\b", first):
            self._seen[path] = Need.CERTAIN
            self._add_text(_COMMENT.sub("", _read(path).decode(errors="replace")), path.parent)

    def _follow(self) -> None:
        while self._pending and len(self._seen) < _MAX_FILES:
            path, start, need = self._pending.pop(0)
            if self._seen.get(path, -1) < need:
                self._seen[path] = need
                self._read_code(_read(path), path, start, need)

    def _read_code(self, code: str | bytes, path: Path, start: Path, need: Need) -> None:
        """`start` is the folder that Python puts first on its path."""
        try:
            found = list(_statements(parse_quietly(code), need))
        except (SyntaxError, ValueError, RecursionError):  # perhaps written for a newer Python
            lines = re.findall(rb"^(?:import|from) (\w[\w.]*)", os.fsencode(code), re.MULTILINE)
            found = [(ast.Import([ast.alias(name.decode())]), need) for name in lines]
        for node, how in found:
            for alias in node.names:
                if isinstance(node, ast.Import):
                    self._import(alias.name, start, how)
                elif not node.level:
                    self._import(f"{node.module}.{alias.name}", start, how)
                elif node.level <= len(path.parents):
                    parts = [*(node.module or "").split("."), alias.name]
                    self._pending += [(file, start, how) for file in _files(path.parents[node.level - 1], parts)]

    def _import(self, dotted: str, start: Path, need: Need) -> None:
        parts = dotted.split(".")
        files = _files(start, parts)
        if not files and parts[0] not in sys.stdlib_module_names and parts[0] != "labq":
            self.needs[parts[0]] = max(need, self.needs.get(parts[0], need))
            # The project's own package, which its environment may reach through an editable install.
            files = next(filter(None, (_files(root, parts) for root in self._roots)), [])
        self._pending += [(file, start, need) for file in files]


def parse_quietly(code: str | bytes) -> ast.Module:
    """Without Python's warnings about the user's code, such as an invalid escape. Her jobs print those."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(code)


def _files(root: Path, parts: Sequence[str]) -> list[Path]:
    """Those under `root` that importing this name would run."""
    files = []
    for part in filter(None, parts):
        files += list(filter(os.path.isfile, (root / part / "__init__.py", root / f"{part}.py")))[:1]
        if not os.path.isdir(root := root / part):
            break
    return files


def _read(path: Path, limit: int = _MAX_BYTES) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(limit)
    except OSError:
        return b""


def _statements(node: ast.AST, need: Need) -> Iterator[tuple[ast.Import | ast.ImportFrom, Need]]:
    if isinstance(node, (ast.Import, ast.ImportFrom)):
        yield node, need
    for field in ("body", "orelse", "finalbody", "handlers", "cases"):
        children = getattr(node, field, None)
        if children and (most := _most_needed(node, field)) is not None:
            for child in children:
                yield from _statements(child, min(need, most))


def _most_needed(node: ast.AST, field: str) -> Need | None:
    """What an import in this block of a statement can be at most. None if the block never runs."""
    if isinstance(node, ast.If) and field == "body":
        test = ast.unparse(node.test)
        return None if test.endswith("TYPE_CHECKING") else Need.CERTAIN if "__main__" in test else Need.LIKELY
    if isinstance(node, ast.Try) and field in ("body", "orelse"):
        handlers = [each for each in node.handlers if not each.type or _CATCHES_IMPORT.search(ast.unparse(each.type))]
        goes_on = handlers and not re.search(r"\braise\b|\bexit\(", ast.unparse(handlers[0]))
        return Need.OPTIONAL if goes_on else Need.CERTAIN
    if isinstance(node, ast.With):
        return Need.OPTIONAL if _CATCHES_IMPORT.search(ast.unparse(node.items[0])) else Need.CERTAIN
    return Need.CERTAIN if isinstance(node, (ast.Module, ast.ClassDef)) else Need.LIKELY
